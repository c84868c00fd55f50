"""Launch `features.append_kv` on arguments that have been checked. Nothing waits for the GPU.

This runs for every layer of every token. So the kernel gets addresses and strides, which are
quicker to hand over than tensors, and one compiled kernel takes all dtypes, dims and strides.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from flash_ladder.abi import STRIDED_DTYPES, AppendScalars, AppendTensors, Spec, StridedTensor
from flash_ladder.compiling.sources import APPEND_KV
from flash_ladder.runtime import bad_tables, launch, overlap, tensors
from flash_ladder.runtime.kv_cache import Cache, NewTokens, Rotary
from flash_ladder.runtime.tensors import address

_DTYPES = {getattr(torch, name): code for code, name in enumerate(STRIDED_DTYPES)}
_ABSENT = tuple(StridedTensor(0, 0, 0, 0, 0, column_stride=1))


class Queries(NamedTuple):
    q: Tensor
    offsets: Tensor | None
    rotated: Tensor
    """Where the kernel is to write them. With no rotary embedding it is `q`, and is not written."""

    @staticmethod
    def of(q: Tensor, offsets: Tensor | None, rotary: Rotary | None) -> "Queries":
        return Queries(q, offsets, q if rotary is None else q.new_empty(q.shape))


class Results(NamedTuple):
    """Two contiguous int32 tensors, with an entry for each sequence, that the kernel fills."""

    lengths: Tensor
    rows: Tensor | None = None
    """Rows of the cache, or of its page table, that are safe to read."""


@functools.cache
def spec(arch: str) -> Spec:
    return Spec(APPEND_KV, arch, "bfloat16", 0, 0)  # it takes any dtypes and dims


def run(
    arch: str,
    cache: Cache,
    old_lengths: Tensor | None,
    new: NewTokens | None,
    rotary: Rotary | None,
    queries: Queries | None,
    results: Results,
) -> None:
    """Write any new tokens, the rotated queries and the results."""
    k, v, offsets, used, k_descale, v_descale = new or (None,) * 6
    cos, sin, first, interleaved, query_step = rotary or (None, None, None, False, 0)
    q, q_offsets, rotated = queries or (None,) * 3
    if new is not None:
        overlap.refuse_any({"k_cache": cache.k, "v_cache": cache.v}, {"q": q, "k": k, "v": v})
        torch.autograd.graph.increment_version((cache.k, cache.v))
    if rotary is None:
        q = q_offsets = rotated = None
    if not (batch := cache.batch):
        if rotated is not None:
            rotated.zero_()
        return

    # Whatever is converted here keeps a name until the launch, so that it is not freed.
    given = q_offsets, offsets, used, first, old_lengths, cache.rows, cache.page_table
    tables = [table if table is None else tensors.indices(table) for table in given]
    q_offsets, offsets, used, first, old_lengths, rows, page_table = tables
    k_descale, v_descale = _divisor(k, k_descale), _divisor(v, v_descale)

    cache_pages, page_size, heads_kv, dim = cache.k.shape
    cache_rows, pages = (cache_pages, 1) if page_table is None else page_table.shape
    positions, pairs = (0, 0) if cos is None else cos.shape
    strided = AppendTensors(
        q=_tokens(q),
        rotated_q=_tokens(rotated),
        k=_tokens(k),
        k_cache=_tokens(cache.k),
        k_descale=_descales(k_descale),
        v=_tokens(v),
        v_cache=_tokens(cache.v),
        v_descale=_descales(v_descale),
        rotary_cos=_angles(cos),
        rotary_sin=_angles(sin),
    )
    scalars = AppendScalars(
        batch=batch,
        heads_q=0 if q is None else q.shape[-2],
        heads_kv=heads_kv,
        dim=dim,
        dim_v=cache.v.shape[3],
        queries=_count(q),
        cu_seqlens_q=address(q_offsets),
        tokens=_count(k),
        cu_seqlens_k_new=address(offsets),
        seqused_k_new=address(used),
        positions=positions,
        pairs=pairs,
        interleaved=int(interleaved),
        rotary_seqlens=address(first),
        query_step=query_step,
        cache_seqlens=address(old_lengths),
        cache_batch_idx=address(rows),
        cache_rows=cache_rows,
        page_table=address(page_table),
        pages=pages,
        page_size=page_size,
        cache_pages=cache_pages,
        checked_rows=address(results.rows),
        error_log=bad_tables.log_address(),
    )
    launch.run(spec(arch), cache.k.get_device(), results.lengths, strided, scalars)


def _divisor(tokens: Tensor | None, descale: Tensor | None) -> Tensor | None:
    if tokens is None or descale is None or tokens.itemsize == 1:
        return None
    return descale if descale.dtype in _DTYPES else descale.float()


def _count(tokens: Tensor | None) -> int:
    if tokens is None:
        return 0
    shape = tokens.shape
    return shape[0] if len(shape) == 3 else shape[0] * shape[1]


# Each of these gives the fields of a `StridedTensor`, as a plain tuple, which is quicker to make.


def _tokens(tensor: Tensor | None) -> tuple:
    if tensor is None:
        return _ABSENT
    strides = tensor.stride() if tensor.ndim == 4 else (0, *tensor.stride())
    return tensor.data_ptr(), _DTYPES[tensor.dtype], *strides


def _descales(descale: Tensor | None) -> tuple:
    if descale is None:
        return _ABSENT
    sequence, head = (0, 0) if descale.numel() == 1 else descale.stride()
    return descale.data_ptr(), _DTYPES[descale.dtype], sequence, 0, head, 1


def _angles(table: Tensor | None) -> tuple:
    if table is None:
        return _ABSENT
    position, pair = table.stride()
    return table.data_ptr(), _DTYPES[table.dtype], 0, position, 0, pair
