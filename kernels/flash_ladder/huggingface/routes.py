"""Three ways to hand a layer's tensors to `attention`. None gathers them or waits for the GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Attention = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Route:
    """A call that takes q, k and v as they are: `(batch, seqlen, heads, dim)`."""

    options: dict[str, Any]
    may_see_nothing: bool = False
    """Whether some query may see no key."""

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        """Return `out`. As in eager attention, a query that sees no key gets the mean of V.

        Such queries are padding, but some models pool over them or mix them into the next tokens.
        """
        out, lse = self._call(attention, q, k, v, self.options | options)
        if not self.may_see_nothing or options.get("sink") is not None:  # it takes all their weight
            return out
        mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], dim=2)
        return out.where(lse.transpose(1, 2)[..., None] != -math.inf, mean.to(out.dtype))

    def _call(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Return `out`, and LSE as `(batch, heads, seqlen)`."""
        return attention(q, k, v, **options)


class Packed(Route):
    """A call on the batch's rows laid end to end, which `cu_seqlens_*` cut into sequences."""

    def _call(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        return _end_to_end(attention, q, k, v, options)


@dataclass(frozen=True, eq=False, kw_only=True)
class LeftPadded(Route):
    """A call in which each row has one run of keys, which need not start the row.

    With the rows end to end, a sequence's offset skips its padding. Offsets must start at 0, so an
    empty sequence comes first. For two rows of three queries:

        keys    . . x x x | . x x x x       cu_seqlens_k = 0 2 6 10
                                            seqused_k    = 0 3 4
                                            cu_seqlens_q = 0 0 3 6
    """

    first: Tensor
    count: Tensor
    """For each row, where its run starts and how long it is."""
    _tables: dict[tuple[str, int], dict[str, Tensor]] = field(default_factory=dict)

    def _call(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        (batch, queries, _, _), (_, keys, heads_kv, _) = q.shape, k.shape
        if queries >= keys or not _is_by_head(k):
            return _end_to_end(attention, q, k, v, options | self._offsets(1, queries, keys))
        if queries == 1 and _takes_pages(k, v, options):
            return attention(
                q, _as_pages(k), _as_pages(v), **options, **self._pages(heads_kv, keys)
            )

        # A cache keeps each head's keys together, so its rows cannot go end to end without a copy.
        # But its heads can, if each KV head of each row is taken as a sequence of its own.
        def by_head(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 2, (heads_kv, -1)).transpose(1, 2).flatten(0, 1)

        def by_row(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (batch, heads_kv)).transpose(1, 2).flatten(2, 3)

        sink = options.pop("sink", None)
        options |= self._offsets(heads_kv, queries, keys)
        out, lse = _end_to_end(attention, by_head(q), by_head(k), by_head(v), options)
        out, lse = by_row(out), by_row(lse.transpose(1, 2))
        if sink is not None:  # it would differ between sequences, so it joins the softmax here
            out = (out * torch.sigmoid(lse - sink)[..., None]).to(out.dtype)
        return out, lse.transpose(1, 2)

    def _offsets(self, copies: int, queries: int, keys: int) -> dict[str, Tensor]:
        """Return the tables for `copies` sequences to a row. The first layer makes them for all."""
        is_kept = not torch.compiler.is_compiling()  # a compiler shares them between layers itself
        if is_kept and ("offsets", copies) in self._tables:
            return self._tables["offsets", copies]
        first, count = (each.repeat_interleave(copies) for each in (self.first, self.count))
        row = torch.arange(first.shape[0] + 1, dtype=torch.int32, device=first.device)
        tables = {
            "cu_seqlens_q": pad(row * queries, (1, 0)),
            "cu_seqlens_k": pad(row * keys + pad(first, (0, 1)), (1, 0)),
            "seqused_k": pad(count, (1, 0)),
        }
        if is_kept:
            self._tables["offsets", copies] = tables
        return tables

    def _pages(self, heads: int, keys: int) -> dict[str, Tensor]:
        """Return the tables for `_as_pages`. The first layer makes them for all."""
        if ("pages", heads) not in self._tables:
            batch, device = len(self.first), self.first.device
            places = torch.arange(batch * heads * keys, dtype=torch.int32, device=device)
            table = places.as_strided((batch, keys), (heads * keys, 1)) + self.first.unsqueeze(1)
            self._tables["pages", heads] = {"page_table": table, "seqused_k": self.count}
        return self._tables["pages", heads]


def _takes_pages(k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Say whether a decoding step can go to a serving stage, which takes far less host time."""
    is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    has_whole_pieces = k.shape[3] % 8 == v.shape[3] % 8 == 0
    return is_eager_inference and has_whole_pieces and _is_by_head(v) and "dropout" not in options


def _is_by_head(cache: Tensor) -> bool:
    """Say whether it is stored as a contiguous `(batch, heads, keys, dim)`."""
    _, keys, heads, dim = cache.shape
    is_usual = cache.stride() == (heads * keys * dim, dim, keys * dim, 1)  # which needs no view
    return is_usual or cache.transpose(1, 2).is_contiguous()


def _as_pages(cache: Tensor) -> Tensor:
    """View a cache that is stored by head as pages of one key. Page `p` starts `p` keys into it."""
    batch, keys, heads, dim = cache.shape
    pages = ((batch - 1) * heads + 1) * keys
    return cache.as_strided((pages, 1, heads, dim), (dim, dim, keys * dim, 1))


def _end_to_end(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Attend with the rows end to end. That is a view of a tensor that a projection has made."""
    out, lse = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    return torch.unflatten(out, 0, q.shape[:2]), torch.unflatten(lse, 1, q.shape[:2]).transpose(
        0, 1
    )
