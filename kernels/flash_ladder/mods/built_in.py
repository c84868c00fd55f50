"""The mods behind `bias`, `chunk` and some of `compat`'s arguments.

Each is traced once for each kind of tensor, not on every call. So they cost little host time, and
`torch.compile` keeps its graph whole.

A *diagonal* is, for each sequence, the key that lines up with its first query.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.mods import tracing
from flash_ladder.mods.tracing import TracedMods

_Mods = dict[str, Callable[..., Tensor]]


def by_pair(table: Tensor, is_followed: bool) -> TracedMods:
    """Add a `(batch, heads, queries, keys)` table to the scores or, if it is boolean, mask them.

    Any of its sizes may be 1. The kernel then reads an entry once for a whole row or column, and
    sums its gradient. If a `score_mod` follows, which could bring a score of -inf back, such
    entries become a mask.
    """
    # Under `torch.compile` a size may be a symbol. A branch on it gives a constant, and a guard.
    varies = [False if size == 1 else True for size in table.shape]  # noqa: SIM211
    return _traced(_by_pair, (table,), is_followed, *varies)


def _by_pair(table: Tensor, is_followed: bool, *varies: bool) -> _Mods:
    def entry(*pair: Tensor) -> Tensor:
        index = zip(pair, varies, strict=True)
        return table[tuple(i if it_varies else i.new_zeros(()) for i, it_varies in index)]

    if table.dtype == torch.bool:
        return {"mask_mod": entry}
    if not is_followed:
        return {"score_mod": lambda score, *pair: score + entry(*pair)}

    def sees(*pair: Tensor) -> Tensor:
        return entry(*pair) != -math.inf

    return {
        "score_mod": lambda score, *pair: score + torch.where(sees(*pair), entry(*pair), 0.0),
        "mask_mod": sees,
    }


def chunks(size: int, diagonal: Tensor, first_key: Tensor | None) -> TracedMods:
    """A query sees only its own chunk of keys. A sequence's chunks start at its `first_key`."""
    if first_key is not None:
        return _traced(_chunks, (diagonal, first_key), size)
    program, tensors = _traced(_chunks, (diagonal, torch.zeros_like(diagonal)), size)
    return TracedMods(f"chunk {size};{program}", tensors)


def _chunks(diagonal: Tensor, first_key: Tensor, size: int) -> _Mods:
    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        position = q_idx + diagonal[b]
        start = position - (position - first_key[b]) % size
        return (kv_idx >= start) & (kv_idx < start + size)

    return {"mask_mod": mask_mod}


def from_key(first_key: Tensor) -> TracedMods:
    """Hide the keys before each sequence's `first_key`."""
    return _traced(_from_key, (first_key,))


def _from_key(first_key: Tensor) -> _Mods:
    return {"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx >= first_key[b]}


def alibi(slopes: Tensor, diagonal: Tensor) -> TracedMods:
    """Take `slopes[sequence, head]` off the score for each key of distance from the diagonal."""
    return _traced(_alibi, (slopes, diagonal))


def _alibi(slopes: Tensor, diagonal: Tensor) -> _Mods:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score - slopes[b, h] * ((q_idx + diagonal[b]).float() - kv_idx.float()).abs()

    return {"score_mod": score_mod}


def _traced(make: Callable[..., _Mods], tables: tuple[Tensor, ...], *constants: Any) -> TracedMods:
    """Trace `make(*tables, *constants)`, whose mods must first read the tables in that order."""
    kinds = tuple((table.dtype, table.ndim) for table in tables)
    return TracedMods(_program(make, kinds, constants), list(tables))


@torch_internals.constant_for_dynamo
@functools.lru_cache(maxsize=1024)
def _program(
    make: Callable[..., _Mods], kinds: tuple[tuple[torch.dtype, int], ...], constants: Any
) -> str:
    tables = [torch.empty((1,) * rank, dtype=dtype, device="cpu") for dtype, rank in kinds]
    return tracing.trace("cpu", **make(*tables, *constants)).program
