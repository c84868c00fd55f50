"""A KV cache, the tokens to append to it, and their rotary embedding, each checked on the host.

Only shapes are checked here. The values that say where a token goes are checked by the kernel that
writes it, `features.append_kv`.
"""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder.runtime.arguments import FLOATS, check_integers, check_tensor, described

_WRITTEN_FROM = {torch.float8_e4m3fn: (torch.float16, torch.bfloat16, torch.float8_e4m3fn)}


class NewTokens(NamedTuple):
    k: Tensor
    v: Tensor
    offsets: Tensor | None
    """Where each sequence starts, if `k` and `v` are packed."""
    used: Tensor | None = None
    """How many of each sequence's tokens are not padding."""
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    """An e4m3 cache's. Tokens that are e4m3 already are not divided by them."""


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    page_table: Tensor | None
    rows: Tensor | None
    """The row of `page_table`, or else of `k`, that holds each sequence, if it is not its own."""

    @staticmethod
    def of(k: Tensor, v: Tensor, page_table: Tensor | None, rows: Tensor | None) -> "Cache":
        for name, tensor in (("k_cache", k), ("v_cache", v)):
            if not isinstance(tensor, Tensor) or tensor.ndim != 4:
                raise ValueError(
                    f"{name} must be (batch, seqlen, heads, dim) or (pages, page_size, heads, dim)"
                    f", not {described(tensor)}"
                )
        if k.shape[0] != v.shape[0]:
            raise ValueError(f"k_cache has {len(k)} rows, but v_cache has {len(v)}")
        if page_table is not None:
            check_integers("page_table", page_table, ("batch", "pages_per_sequence"), k.device)
        if rows is not None:
            check_integers("cache_batch_idx", rows, ("batch",), k.device)
            if rows.shape[0] > 0 == (k if page_table is None else page_table).shape[0]:
                raise ValueError("cache_batch_idx picks rows of a cache that has none")
        return Cache(k, v, page_table, rows)

    @property
    def batch(self) -> int:
        if self.rows is not None:
            return self.rows.shape[0]
        return (self.k if self.page_table is None else self.page_table).shape[0]

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can have."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def new_tokens(self, k: Any, v: Any, offsets: Tensor | None) -> NewTokens | None:
        """Check the caller's new K and V against the cache."""
        if k is None and v is None:
            return None
        if k is None or v is None:
            raise ValueError("k and v are appended together: give both or neither")
        if offsets is not None:
            check_integers("cu_seqlens_k_new", offsets, (self.batch + 1,), self.k.device)
        k, v = self.autocast(k), self.autocast(v)
        tokens = ("tokens",) if offsets is not None else (self.batch, "seqlen_new")
        for name, new, old in (("k", k, self.k), ("v", v, self.v)):
            *_, heads, dim = old.shape
            dtypes = _WRITTEN_FROM.get(old.dtype, (old.dtype,))
            check_tensor(name, new, (*tokens, heads, dim), dtypes, old.device, "the cache")
        if k.shape[-3] != v.shape[-3]:
            raise ValueError(f"k {tuple(k.shape)} and v {tuple(v.shape)} must have equal lengths")
        return NewTokens(k, v, offsets)

    def lengths(self, given: Any, new: NewTokens | None) -> Tensor | None:
        """Each sequence's length before the new tokens. None is a full cache."""
        if given is None:
            if new is not None:
                raise ValueError("appending k and v needs cache_seqlens, to say where they go")
            return None
        if not isinstance(given, Tensor) and isinstance(given, Integral):
            given = int(given)
            is_known = new is not None and new.offsets is None and new.used is None
            added = new.k.shape[1] if new is not None and is_known else 0
            if not 0 <= given <= self.capacity - added:
                raise ValueError(
                    f"cache_seqlens is {given} and {added} tokens are new, "
                    f"but a sequence holds 0 to {self.capacity}"
                )
            return torch.full((self.batch,), given, dtype=torch.int32, device=self.k.device)
        check_integers("cache_seqlens", given, (self.batch,), self.k.device)
        return given

    def autocast(self, tensor: Any) -> Any:
        """Cast a tensor under autocast, where rotary embeddings leave Q and K in fp32."""
        if not (torch.is_autocast_enabled() and getattr(tensor, "dtype", None) == torch.float32):
            return tensor
        return tensor.to(self.k.dtype if self.k.itemsize == 2 else torch.get_autocast_dtype("cuda"))


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    """Both are `(positions, pairs)`. Columns past twice that many pairs are left as they are."""
    first: Tensor | None
    """The position of each sequence's first new token, if that is not its length in the cache."""
    interleaved: bool
    """Whether a pair is two neighbouring columns. Else it is one from each half."""
    query_step: int = 1
    """With 0, all of a sequence's queries take the position of its first new token."""

    @staticmethod
    def of(cache: Cache, cos: Any, sin: Any, first: Any, interleaved: bool) -> "Rotary | None":
        if cos is None and sin is None:
            return None
        device, dim = cache.k.device, cache.k.shape[-1]
        check_tensor("rotary_cos", cos, ("positions", "pairs"), FLOATS, device, "the cache")
        check_tensor("rotary_sin", sin, cos.shape, FLOATS, device, "the cache")
        if cos.shape[0] == 0 or 2 * cos.shape[1] > dim:
            raise ValueError(
                f"rotary_cos must have a row for each position and at most {dim // 2} columns, "
                f"but its shape is {tuple(cos.shape)}"
            )
        if first is not None:
            check_integers("rotary_seqlens", first, (cache.batch,), device)
        return Rotary(cos, sin, first, bool(interleaved))


NO_ROTARY = (None, None, None, False, 0)
ROTARY_SCHEMA = (
    "Tensor? rotary_cos, Tensor? rotary_sin, Tensor? rotary_seqlens, bool interleaved, int step"
)
"""A `Rotary` as an operator's parameters. `NO_ROTARY` fills them if there is none."""
