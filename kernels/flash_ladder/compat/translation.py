"""Arguments that FlashAttention-2 and -3 share, turned into `attention`'s options."""

import operator
from typing import Any

import torch
from torch import Tensor

from flash_ladder.mods import built_in
from flash_ladder.runtime import as_mods
from flash_ladder.runtime.arguments import check_tensor
from flash_ladder.runtime.as_mods import Given


def options(**named: Any) -> Given:
    """Those that are not None. A call with only plain options is the quickest on the host."""
    return {name: value for name, value in named.items() if value is not None}


def scores(scale: float | None, causal: bool, window_size: Any, softcap: float) -> Given:
    """A negative side of the window is unbounded, and a softcap that is not positive is off."""
    try:
        left, right = map(operator.index, window_size)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size must be two ints, -1 for unbounded, not {window_size!r}"
        ) from None
    window = (None if left < 0 else left, None if right < 0 else right)
    return {"scale": scale, "causal": causal, "window": window, "softcap": max(softcap, 0.0)}


def splits(num_splits: int) -> int | None:
    """1 forbids splits. Any other number leaves them to the kernels."""
    return 1 if num_splits == 1 else None


def dropout(dropout_p: float) -> Given:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, not {dropout_p}")
    return {"dropout": dropout_p} if dropout_p else {}


def with_alibi(slopes: Tensor, diagonal: Tensor, q: Tensor, k: Tensor, given: Given) -> Given:
    """Add ALiBi, whose slopes are `(heads,)` or `(batch, heads)`. They get no gradient."""
    each = diagonal.shape[0], q.shape[-2]
    shape = each[1:] if getattr(slopes, "ndim", None) == 1 else each
    check_tensor("alibi_slopes", slopes, shape, (torch.float32,), q.device)
    mod = built_in.alibi(slopes.detach().expand(each), diagonal)
    return as_mods.with_mod("alibi_slopes", mod, k, given)
