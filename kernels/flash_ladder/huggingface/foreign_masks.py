"""The route of a layer whose mask is not a pattern of ours: any 4-D tensor, or none at all.

Such a tensor becomes the call's bias. Nothing is known of its values, so every pair is visited.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import packing, routing, running
from flash_ladder.huggingface.pattern import Pattern
from flash_ladder.huggingface.routes import Route
from flash_ladder.huggingface.running import Given

_HIDDEN = -1e4  # an additive mask hides a key with this or less


def check(mask: Any, shape: tuple[int, int, int]) -> None:
    """Refuse what is not a mask for a layer whose `(batch, queries, keys)` is `shape`."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise UnsupportedError("the model's attention mask is not a 4-D tensor")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise UnsupportedError(f"the attention mask is {mask.dtype}, not bools or floats")
    sizes = mask.shape[0], *mask.shape[2:]
    if any(size != 1 and size != wanted for size, wanted in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"the attention mask is {tuple(mask.shape)}, but (batch, queries, keys) is {shape}"
        )


def route(mask: Tensor, apart: Pattern | None, dtype: torch.dtype) -> Route:
    """Return the call that follows `mask`, and keeps the sequences of `apart` from each other."""
    is_boolean = mask.dtype == torch.bool
    bias = routing.bias_of(mask, dtype) if is_boolean else mask
    if apart is not None:
        bias = bias.where(apart.dense()[:, None], -math.inf)
    return Route({"bias": bias}, may_see_nothing=is_boolean)


def sequences(mask: Tensor | None, everything: Pattern, given: Given) -> Pattern | None:
    """Return the packed sequences as a pattern, or None. Only a model's first layer has to look."""
    if not packing.may_show(given, everything.shape):
        return None
    inputs = mask, *given.values()
    return running.shared(lambda: _sequences(mask, everything, given), everything.shape, inputs)


def _sequences(mask: Tensor | None, everything: Pattern, given: Given) -> Pattern | None:
    batch, queries, keys = everything.shape
    pattern = replace(everything, diagonal=keys - queries)
    if mask is not None:  # a key that no query sees is padding
        pattern = replace(pattern, is_token=_shows(mask.amax((1, 2))).expand(batch, keys))
    if queries != keys:
        # Nothing says where the queries lie among the keys. To tell their padding from packing,
        # take them to end with the last key that is seen: a static cache has empty ones after it.
        if pattern.is_token is not None:
            last = (pattern.indices(keys) * pattern.is_token).max()
            pattern = replace(pattern, diagonal=last + 1 - queries)
        packing.refuse_any(pattern, given)
        return None
    apart = packing.keep_apart(pattern, given)
    if apart is None or (starts := apart.starts) is None:
        return None
    if mask is not None and pattern.is_token is not None and "cu_seq_lens_q" not in given:
        # A mask that hides the token before a restart was made with these positions in mind. It
        # may let later tokens see several sequences on purpose, so it has the last word.
        key = pattern.indices(keys).expand(batch, keys)
        before = packing.previous(key, pattern.is_token)
        entries = mask.expand(batch, -1, keys, keys)[
            pattern.indices(batch)[:, None], :, key, before
        ]
        starts = starts & ~(starts & ~_shows(entries.amax(2))).any(1, keepdim=True)
        if packing.shows_none(starts):
            return None
    return replace(everything, starts=starts)


def _shows(entries: Tensor) -> Tensor:
    return entries if entries.dtype == torch.bool else entries > _HIDDEN
