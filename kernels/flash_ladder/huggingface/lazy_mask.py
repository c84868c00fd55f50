"""The mask that a model is given: eager attention's, but stored only if the model reads it.

Models are written for eager attention's mask, which holds 0 where a query sees a key and a large
negative number elsewhere. Some add it to scores of their own, and some slice it. Most only hand it
to their layers, and for those it should cost no memory.
"""

from typing import Any

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.huggingface.prepared import Prepared

# What asks only about a tensor's shape, layout or kind. `torch.compile` asks for the last three.
_LAYOUT = ("property", "size", "dim", "len", "numel", "stride", "storage_offset", "untyped_storage")
_DESCRIBED = ("shape", "ndim", "dtype", "device")


class LazyMask(Tensor):
    """A pattern that acts as eager attention's additive mask in any torch operation."""

    prepared: Prepared
    stored: Tensor | None
    """The additive mask, once an operation has needed it. The model may have written to it."""

    @staticmethod
    def of(prepared: Prepared) -> "LazyMask":
        """Return a mask of the pattern's shape, over one element of memory."""
        batch, queries, keys = prepared.pattern.shape
        element = torch.full((), torch.nan, dtype=prepared.dtype, device=prepared.pattern.device)
        mask = element.expand(batch, 1, queries, keys).as_subclass(LazyMask)
        mask.prepared, mask.stored = prepared, None
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name in _DESCRIBED and torch.compiler.is_dynamo_compiling():
            return _described(args[0].prepared, name)
        if (
            name in _LAYOUT
            or name in _DESCRIBED
            or (name.startswith("is_") and name != "is_nonzero")
        ):
            return super().__torch_function__(func, types, args, kwargs)
        if args and isinstance(mask := args[0], LazyMask) and mask.stored is None:
            if name in ("contiguous", "detach"):
                return mask
            if name == "to" and (moved := _moved(mask, *args[1:], **kwargs)) is not None:
                return moved
            if name == "getitem" and (rows := _rows_picked_by(mask, args[1])):
                return LazyMask.of(mask.prepared.rows(*rows))
        return func(*stored(args), **{key: stored(value) for key, value in kwargs.items()})


def stored(value: Any) -> Any:
    """Replace each `LazyMask` in an operation's argument with the tensor that it stands for."""
    if type(value) in (list, tuple):
        return type(value)([stored(each) for each in value])
    if not isinstance(value, LazyMask):
        return value
    if value.stored is None:
        seen, dtype = value.prepared.pattern.dense()[:, None], value.prepared.dtype
        value.stored = seen.new_zeros((), dtype=dtype).where(seen, torch.finfo(dtype).min)
    return value.stored


def _described(prepared: Prepared, name: str) -> Any:
    """Answer for a property. Under a default device, dynamo would ask `Tensor` for it for ever."""
    (batch, queries, keys), device = prepared.pattern.shape, prepared.pattern.device
    shape = torch.Size((batch, 1, queries, keys))
    return {"shape": shape, "ndim": 4, "dtype": prepared.dtype, "device": device}[name]


def _moved(mask: LazyMask, *arguments: Any, **keywords: Any) -> LazyMask | None:
    """Return what `Tensor.to` gives with these arguments, if it changes at most the device."""
    probe = torch.empty(0, dtype=mask.prepared.dtype, device=mask.prepared.pattern.device)
    result = probe.to(*stored(arguments), **keywords)
    if result.dtype == probe.dtype and result.device != probe.device:
        return LazyMask.of(mask.prepared.to(result.device))
    return mask if result is probe else None


def _rows_picked_by(mask: LazyMask, index: Any) -> tuple[int, int] | None:
    """Return the first query that `index` picks and the end, if it cuts nothing else."""
    if not isinstance(index, tuple) or [type(each) for each in index] != [slice] * 4:
        return None
    batch, queries, keys = mask.prepared.pattern.shape
    sizes = batch, 1, queries, keys
    ranges = [range(size)[cut] for cut, size in zip(index, sizes, strict=True)]
    picked = [(each.start, each.stop, each.step) for each in ranges]
    start, stop, step = picked.pop(2)
    cuts_only_rows = picked == [(0, size, 1) for size in (batch, 1, keys)]
    return (start, stop) if cuts_only_rows and step == 1 and start < stop else None


@torch_internals.constant_for_dynamo
def _name_of(func: Any) -> str:
    """Return a torch function's name. Most properties are just "property"."""
    name = func.__name__.strip("_")
    if name != "get":
        return name
    name = func.__self__.__name__
    return name if name in (*_DESCRIBED, "T", "mT", "H", "mH", "data", "real") else "property"
