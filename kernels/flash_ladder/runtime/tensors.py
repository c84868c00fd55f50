"""The caller's tensors in the form that the kernels take. Only one that cannot be is copied."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_ladder.abi import NULL, Address

ROOM = 256 * 1024


def rows(tensor: Tensor, width: int | None = None) -> Tensor:
    """The tensor with a batch mode, and with contiguous rows, `width` long and 16-byte aligned."""
    if tensor.ndim == 3:
        tensor = tensor[None]
    if width is not None and tensor.shape[-1] < width:
        tensor = pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if _suits(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def _suits(tensor: Tensor) -> bool:
    *steps, column = tensor.stride()
    return column == 1 and not (math.gcd(*steps) * tensor.itemsize | tensor.data_ptr()) & 15


def table(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor with its last mode contiguous. Booleans become bytes."""
    if tensor.stride(-1) != 1 or dtype not in (None, tensor.dtype):
        tensor = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def in_tiles(table: Tensor) -> Tensor:
    """The table with rows that start on 16 bytes, as TMA needs. Its shape stays as it is."""
    if _suits(table):
        return table
    *front, width = table.shape
    return table.new_empty((*front, -(-width // 8) * 8))[..., :width].copy_(table)


def indices(table: Tensor) -> Tensor:
    """A table as contiguous int32. An int64 that does not fit stays out of range, unwrapped."""
    if table.dtype == torch.int64:
        table = table.clamp(-(2**31), 2**31 - 1).int()
    return table.contiguous()


def span(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def with_room(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, with `ROOM` bytes of its own allocation from its first element on.

    Blackwell's drivers are reported to fault on a tensor map that is not dense, if under 128 KiB
    is mapped after its base. Only a small tensor can lack that, so the copy is cheap.
    """
    if tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize >= ROOM:
        return tensor
    roomy, count = tensor.new_empty(ROOM // tensor.itemsize), span(tensor) // tensor.itemsize
    roomy[:count] = tensor.as_strided((count,), (1,))
    return roomy.as_strided(tensor.shape, tensor.stride())


def address(tensor: Tensor | None, offset: int = 0) -> Address:
    """Of the part of a contiguous tensor that starts that many bytes in, or NULL if it is empty."""
    return (
        NULL if tensor is None or offset == tensor.nbytes else Address(tensor.data_ptr() + offset)
    )


def writable(given: Tensor | None, width: int) -> Tensor | None:
    """The caller's own tensor for a result, with a batch mode, if a kernel can write there."""
    if given is None or given.shape[-1] != width or not _suits(given):
        return None
    return given[None] if given.ndim == 3 else given


def delivered(written: Tensor, given: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """A kernel's result, in the caller's shape, and in the caller's tensor if given."""
    if given is not None and given.data_ptr() == written.data_ptr():
        return given
    if written.shape[-1] == shape[-1] and given is None:
        # Not a view, as autograd sees it, so that the caller may change it in place.
        return written if written.ndim == len(shape) else written.squeeze_(0)
    target = written.new_empty(shape) if given is None else given
    return target.copy_(written[..., : shape[-1]].reshape(shape))
