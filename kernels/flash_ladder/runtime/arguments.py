"""Check one tensor argument against the shape, dtype and device that it must have."""

from typing import Any

import torch
from torch import Tensor

Shape = tuple[int | str, ...]  # a name stands for any size

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def check_tensor(
    name: str,
    tensor: Any,
    shape: Shape,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
    beside: str = "q",
) -> None:
    """Raise unless the tensor is as it must be. `beside` names what is on `device` already."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be a tensor of {wanted}, not {described(tensor)}")
    if not _fits(tensor.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({wanted}), not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but {beside} is on {device}")


def _fits(found: torch.Size, shape: Shape) -> bool:
    for size, wanted in zip(found, shape, strict=False):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return len(found) == len(shape)


def check_integers(
    name: str, tensor: Any, shape: Shape, device: torch.device, beside: str = "the cache"
) -> None:
    check_tensor(name, tensor, shape, (torch.int32, torch.int64), device, beside)


def unbound(name: str, fused: Any, rows: tuple[str, ...], count: int) -> tuple[Any, ...]:
    """The `count` tensors that a `(*rows, count, heads, dim)` tensor holds."""
    if not isinstance(fused, Tensor) or fused.ndim != len(rows) + 3 or fused.shape[-3] != count:
        wanted = ", ".join((*rows, str(count), "heads", "dim"))
        raise ValueError(f"{name} must have shape ({wanted}), not be {described(fused)}")
    return fused.unbind(-3)


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
