"""`flash_ladder.append_kv`, for servers that call `attention` themselves."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from flash_ladder import cards
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import append_launch, ops, plan
from flash_ladder.runtime.append_launch import Queries, Results
from flash_ladder.runtime.arguments import FLOATS, check_integers, check_tensor
from flash_ladder.runtime.bad_tables import raise_bad_tables
from flash_ladder.runtime.kv_cache import NO_ROTARY, ROTARY_SCHEMA, Cache, NewTokens, Rotary
from flash_ladder.runtime.shapes import MOST_ROWS

_CACHE_DTYPES = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cache_seqlens: Tensor | int,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_k_new: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    rotary_interleaved: bool = True,
) -> tuple[Tensor | None, Tensor]:
    """Write `k` and `v` into the caches after `cache_seqlens` tokens, in one launch.

    Returns `(q, seqused_k)` for `attention`: the rotated queries, which have `k`'s tokens, and each
    sequence's new length. Tokens past a sequence's `seqused_k_new`, or past the last offset, are
    padding. An e4m3 cache gets 16-bit tokens divided by their descales. There is no gradient.
    """
    cache = Cache.of(k_cache, v_cache, page_table, None)
    _check_cache(cache)
    new = cache.new_tokens(k, v, cu_seqlens_k_new)
    if new is None:
        raise TypeError("k and v must be tensors, not None")
    if seqused_k_new is not None:
        check_integers("seqused_k_new", seqused_k_new, (cache.batch,), k_cache.device)
    descales = _descale("k_descale", k_descale, cache), _descale("v_descale", v_descale, cache)
    new = NewTokens(new.k, new.v, new.offsets, seqused_k_new, *descales)
    rotary = Rotary.of(cache, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved)
    if q is not None:
        q = cache.autocast(q)
        *tokens, _, dim = new.k.shape
        check_tensor("q", q, (*tokens, "heads", dim), FLOATS, k_cache.device, "the cache")

    to_rotate, lengths = None if rotary is None else q, cache.lengths(cache_seqlens, new)
    if ops.is_watched(new.k, k_cache, v_cache):
        with torch.no_grad():
            given = k_cache, v_cache, page_table, lengths, to_rotate, *new, *(rotary or NO_ROTARY)
            rotated, lengths = _operator(*given)
    else:
        rotated, lengths = _append(cache, lengths, to_rotate, new, rotary)
    return q if to_rotate is None else rotated, lengths


def _check_cache(cache: Cache) -> None:
    """What planning checks, when attention is part of the call."""
    k, (pages, page_size, heads, _) = cache.k, cache.k.shape
    if k.dtype not in _CACHE_DTYPES:
        raise TypeError(f"k_cache must be of {' or '.join(map(str, _CACHE_DTYPES))}, not {k.dtype}")
    shape = pages, page_size, heads, "dim_v"
    check_tensor("v_cache", cache.v, shape, (k.dtype,), k.device, "k_cache")
    if cache.capacity >= MOST_ROWS:
        raise ValueError(
            f"a sequence has room for {cache.capacity} keys, and must have under {MOST_ROWS}"
        )


def _descale(name: str, given: Any, cache: Cache) -> Tensor | None:
    if given is None:
        return None
    if cache.k.itemsize != 1:
        raise ValueError(f"{name} is for an e4m3 cache, but this one is {cache.k.dtype}")
    if not isinstance(given, Tensor) and isinstance(given, (float, Real)):
        return cache.k.new_full((), float(given), dtype=torch.float32)
    is_one = isinstance(given, Tensor) and given.numel() == 1
    shape = given.shape if is_one else (cache.batch, cache.k.shape[2])
    check_tensor(name, given, shape, (*FLOATS, torch.float64), cache.k.device, "the cache")
    return given


def _append(
    cache: Cache, old: Tensor | None, q: Tensor | None, new: NewTokens, rotary: Rotary | None
) -> tuple[Tensor | None, Tensor]:
    raise_bad_tables()
    capability = plan.capability_of(cache.k.device)
    if capability is None:
        raise ValueError(f"the cache is on {cache.k.device}, and the kernels need CUDA tensors")
    arch = cards.arch_of(capability)
    if capability < (8, 0):
        raise UnsupportedError(f"append_kv needs an Ampere GPU or newer, not an {arch} card")
    queries = None if q is None else Queries.of(q, new.offsets, rotary)
    lengths = cache.k.new_empty(cache.batch, dtype=torch.int32)
    append_launch.run(arch, cache, old, new, rotary, queries, Results(lengths))
    return None if queries is None else queries.rotated, lengths


@torch.library.custom_op(
    "flash_ladder::append_kv",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? page_table, Tensor cache_seqlens, "
    "Tensor? q, Tensor k, Tensor v, Tensor? cu_seqlens_k_new, Tensor? seqused_k_new, "
    f"Tensor? k_descale, Tensor? v_descale, {ROTARY_SCHEMA}) -> (Tensor, Tensor)",
)
def _operator(
    k_cache: Tensor, v_cache: Tensor, page_table: Any, old: Tensor, q: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    new, rotary = NewTokens(*rest[: -len(NO_ROTARY)]), Rotary(*rest[-len(NO_ROTARY) :])
    cache = Cache(k_cache, v_cache, page_table, None)
    rotated, lengths = _append(cache, old, q, new, None if rotary.cos is None else rotary)
    return k_cache.new_empty(0) if rotated is None else rotated, lengths


@_operator.register_fake
def _fake(
    k_cache: Tensor, v_cache: Tensor, page_table: Any, old: Tensor, q: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    rotated = k_cache.new_empty(0) if q is None else q.new_empty(q.shape)
    return rotated, old.new_empty(old.shape, dtype=torch.int32)
