"""The mask that a model is given: eager attention's, but stored only if the model reads it.

Models are written for eager attention's mask, which holds 0 where a query sees a key and a large
negative number elsewhere. Some add it to scores of their own, and some slice it. Most only hand it
to their layers, and for those a causal mask should cost no memory.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import hooks, packing, refusals
from flash_ladder.huggingface.pattern import Pattern

_HIDDEN = -1e4  # an additive mask hides a key with this or less


class LazyMask(Tensor):
    """A `Pattern` that acts as eager attention's additive mask in any torch operation."""

    pattern: Pattern
    stored: Tensor | None
    """The additive mask, once an operation has needed it. The model may have written to it."""

    @staticmethod
    def of(pattern: Pattern, dtype: torch.dtype) -> "LazyMask":
        batch, queries, keys = pattern.shape
        one_element = torch.full((), torch.nan, dtype=dtype, device=pattern.device)
        mask = one_element.expand(batch, 1, queries, keys).as_subclass(LazyMask)
        mask.pattern, mask.stored = pattern, None
        return mask

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_no_values(func):
            return super().__torch_function__(func, types, args, kwargs)
        if args and isinstance(mask := args[0], LazyMask) and mask.stored is None:
            if func in (Tensor.contiguous, Tensor.detach):
                return mask
            if func is Tensor.to and mask._is_already(*args[1:], **kwargs):
                return mask
            if func is Tensor.__getitem__ and (rows := mask._rows_picked_by(args[1])):
                return LazyMask.of(mask.pattern.rows(rows.start, rows.stop), mask.dtype)
        return func(*_stored(args), **{name: _stored(value) for name, value in kwargs.items()})

    def _is_already(self, *arguments: Any, **keywords: Any) -> bool:
        """Say whether `Tensor.to` would do nothing with these arguments."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return probe.to(*_stored(arguments), **keywords) is probe

    def _rows_picked_by(self, index: Any) -> range | None:
        """Return the queries that `index` picks, if it is a slice that cuts nothing else."""
        if not isinstance(index, tuple) or [type(each) for each in index] != [slice] * 4:
            return None
        whole = [range(size) for size in self.shape]
        picked = [each[cut] for each, cut in zip(whole, index, strict=True)]
        rows, _ = picked.pop(2), whole.pop(2)
        return rows if picked == whole and rows.step == 1 else None


def _reads_no_values(func: Any) -> bool:
    """Say whether `func` asks only about a tensor's shape, layout or kind."""
    name = func.__name__.strip("_")
    if name == "get":  # a property
        return func.__self__.__name__ not in ("T", "mT", "H", "mH", "data", "real")
    is_predicate = name.startswith("is_") and name != "is_nonzero"
    layout = ("stride", "storage_offset", "untyped_storage")  # `torch.compile` asks for these
    return is_predicate or name in ("size", "dim", "len", "numel", *layout)


def _stored(value: Any) -> Any:
    """Replace each `LazyMask` in an operation's argument with the tensor that it stands for."""
    if type(value) in (list, tuple):
        return type(value)(map(_stored, value))
    if not isinstance(value, LazyMask):
        return value
    if value.stored is None:
        zero = torch.zeros((), dtype=value.dtype, device=value.device)
        value.stored = zero.where(value.pattern.dense()[:, None], torch.finfo(value.dtype).min)
    return value.stored


def make(
    *, config: Any = None, dtype: torch.dtype = torch.float32, **arguments: Any
) -> Tensor | None:
    """Build a model's mask from the arguments that transformers gives every mask function."""
    from transformers.masking_utils import prepare_padding_mask, sdpa_mask

    refusals.check_config(config)
    seen = sdpa_mask(config=config, **arguments)
    batch, queries, keys = (arguments[name] for name in ("batch_size", "q_length", "kv_length"))
    device, given = torch.device(arguments.get("device", "cpu")), hooks.packing_arguments()
    if seen is None and arguments.get("allow_is_bidirectional_skip"):
        # Eager attention gets no mask here. One is needed only to tell the layers of packing.
        pattern = replace(
            Pattern.everything((batch, queries, keys), device), packing_arguments=given
        )
        is_packed = packing.starts(pattern, given) is not None
        return LazyMask.of(pattern, dtype) if is_packed else None

    first_query, first_key = (int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset"))
    is_token = prepare_padding_mask(arguments.get("attention_mask"), keys, first_key)
    chunk = getattr(config, "attention_chunk_size", None)
    pattern = Pattern(
        (batch, queries, keys),
        device,
        seen=None if seen is None else seen[:, 0],
        diagonal=first_query - first_key,
        is_token=None if is_token is None else is_token[:, first_key : first_key + keys].bool(),
        is_chunked=seen is not None and chunk is not None and chunk == arguments.get("local_size"),
        packing_arguments=given,
    )
    return LazyMask.of(pattern, dtype)


def read(mask: Tensor, shape: tuple[int, int, int]) -> Pattern:
    """Return the pattern in the mask of a layer whose `(batch, queries, keys)` is `shape`."""
    if isinstance(mask, LazyMask) and mask.stored is None and mask.pattern.shape == shape:
        return mask.pattern
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise UnsupportedError("the model's attention mask is not a 4-D tensor")
    if isinstance(mask, LazyMask):
        given = mask.pattern.packing_arguments
        return replace(read(_stored(mask), shape), packing_arguments=given)
    if mask.dtype != torch.bool:
        is_plain = mask.is_floating_point() and ((mask == 0) | (mask <= _HIDDEN)).all()
        if mask.requires_grad or not is_plain:
            raise UnsupportedError("the attention mask adds a bias to the scores")
        mask = mask == 0
    if (mask[:, 1:] != mask[:, :1]).any():
        raise UnsupportedError("the attention mask differs between heads")
    if any(size not in (1, wanted) for size, wanted in zip(mask[:, 0].shape, shape, strict=True)):
        raise ValueError(
            f"the attention mask is {tuple(mask.shape)}, but (batch, queries, keys) is {shape}"
        )
    seen = mask[:, 0].expand(shape)
    return Pattern(shape, mask.device, seen, 0 if shape[1] == shape[2] else None, seen.any(1))
