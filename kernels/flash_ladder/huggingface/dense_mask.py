"""Turn a dense boolean mask into what the kernels take: sequences, and a band round the diagonal.

. . . . . .     Drop the queries that see nothing and the keys that nobody sees: padding.
. x . . . .     Each query must now see one run of keys. A query that shares no key with the
. x x . . .     one before it starts a sequence. Last, find the narrowest band that holds all
. . . x . .     the runs, and check that it gives exactly those runs back. So a mask is
. . . x x .     either reproduced or refused.
. . . . x x     This one is sequences of 2 and 3 tokens, with window=(1, 0).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError

_CHUNK = 2**24  # elements of the mask to read at once: torch widens them to count them


@dataclass(frozen=True)
class Route:
    """A call to `attention` that does what the mask does."""

    options: dict[str, Any] = field(default_factory=dict)
    packing: tuple[tuple[Tensor, ...], tuple[Tensor, ...]] | None = None
    """The `(batch, position)` of the queries and of the keys to pack. None leaves them in place."""

    def attend(
        self, attention: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        """`out`, with zeros for the queries that see nothing."""
        if self.packing is None:
            return attention(q, k, v, **self.options, **options)[0]
        queries, keys = self.packing
        out, _ = attention(q[queries], k[keys], v[keys], **self.options, **options)
        return out.new_zeros(*q.shape[:-1], v.shape[-1]).index_put(queries, out)


class _Runs(NamedTuple):
    """For each query in use, its first and last key, counted among all the keys in use."""

    first: Tensor
    last: Tensor


def route(mask: Tensor) -> Route:
    """`mask` is `(batch, queries, keys)`, and True where a query sees a key. Waits for the GPU."""
    queries, keys = mask.any(2), mask.any(1)
    runs = _runs(mask, queries, keys)
    starts_sequence = runs.first > torch.cat([runs.last.new_tensor([-1]), runs.last])[:-1]
    (starts,) = starts_sequence.nonzero(as_tuple=True)
    cu_seqlens_q = torch.cat([starts, queries.sum()[None]]).int()
    cu_seqlens_k = torch.cat([runs.first[starts], keys.sum()[None]]).int()
    band = _band(runs, starts_sequence.cumsum(0) - 1, cu_seqlens_q, cu_seqlens_k)

    padded_on_the_right = (keys[:, :-1] >= keys[:, 1:]).all()
    if len(starts) == len(mask) and queries.all() and padded_on_the_right:
        return Route(band if keys.all() else band | {"seqused_k": cu_seqlens_k.diff()})
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return Route(band | offsets, (queries.nonzero(as_tuple=True), keys.nonzero(as_tuple=True)))


def _runs(mask: Tensor, queries: Tensor, keys: Tensor) -> _Runs:
    rank = keys.flatten().cumsum(0).view(keys.shape) - 1
    chunks = mask.view(torch.uint8).split(max(_CHUNK // max(keys.numel(), 1), 1), dim=1)
    found = [(rows.argmax(2), rows.flip(2).argmax(2), rows.sum(2)) for rows in chunks]
    from_start, from_end, count = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    first, last = rank.gather(1, from_start), rank.flip(1).gather(1, from_end)
    if broken := (queries & (last - first + 1 != count)).nonzero()[:1].tolist():
        batch, query = broken[0]
        raise UnsupportedError(
            f"the attention mask is not a band: query {query} of batch row {batch} "
            "skips keys that other queries see"
        )
    return _Runs(first[queries], last[queries])


def _band(runs: _Runs, sequence: Tensor, offsets_q: Tensor, offsets_k: Tensor) -> dict[str, Any]:
    first_key, last_key = offsets_k[sequence], offsets_k[sequence + 1] - 1
    query = torch.arange(len(sequence), device=sequence.device)
    diagonals = {
        "bottom_right": last_key - (offsets_q[sequence + 1] - 1 - query),
        "top_left": first_key + (query - offsets_q[sequence]),
    }
    for align, diagonal in diagonals.items():
        first, last, left, right = first_key, last_key, None, None
        if (runs.first != first_key).any():
            left = max(int((diagonal - runs.first).max()), 0)
            first = torch.maximum(first_key, diagonal - left)
        if (runs.last != last_key).any():
            right = max(int((runs.last - diagonal).max()), 0)
            last = torch.minimum(last_key, diagonal + right)
        if (first == runs.first).all() and (last == runs.last).all():
            return {"window": (left, right), "align": align}
    raise UnsupportedError(
        "the attention mask is not a band: no causal mask or window gives it, "
        "even after dropping padding and splitting it into sequences"
    )
