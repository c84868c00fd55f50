"""Append to a cache and attend to it, as one operator. Nothing here waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from flash_ladder import api
from flash_ladder.api import prepared
from flash_ladder.compat import absorbed
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import append_launch, bad_tables, launch, ops, plan
from flash_ladder.runtime.append_launch import Queries, Results
from flash_ladder.runtime.kv_cache import NO_ROTARY, ROTARY_SCHEMA, Cache, NewTokens, Rotary
from flash_ladder.runtime.options import SCHEMA, Options, Tables, flatten, parse, unflatten


def attend(
    q: Tensor,
    cache: Cache,
    new: NewTokens | None,
    rotary: Rotary | None,
    options: dict[str, Any],
    qv: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Append, then attend. The options are `attention`'s, with the old lengths as `seqused_k`."""
    is_watched = ops.is_watched(q, cache.k, cache.v)
    # A tracer cannot see where tensors lie, so only inside the operator can `qv` avoid a copy.
    if new is None and cache.rows is None and (qv is None or not is_watched):
        return api.attention(*absorbed.joined(q, cache.k, cache.v, qv), **options)
    q, qv = cache.autocast(q), qv if qv is None else cache.autocast(qv)
    tables, parsed = parse(None, prepared(q, cache.k, cache.v, options), q.device)
    if not is_watched:
        return _append_and_attend((q, qv), cache, new, rotary, tables, parsed, traced=False)
    tokens = (None, None, None) if new is None else (new.k, new.v, new.offsets)
    rest = *(NO_ROTARY if rotary is None else rotary), *flatten(tables, parsed)
    return _operator(q, cache.k, cache.v, qv, *tokens, cache.rows, *rest)


def _append_and_attend(
    q_and_qv: tuple[Tensor, Tensor | None],
    cache: Cache,
    new: NewTokens | None,
    rotary: Rotary | None,
    tables: Tables,
    options: Options,
    traced: bool,
) -> tuple[Tensor, Tensor]:
    """Attention is planned first, so that a call which is refused has written nothing."""
    bad_tables.raise_bad_tables()
    (q, qv), k, v, old_lengths = q_and_qv, cache.k, cache.v, tables.seqused_k
    queries = Queries.of(q, tables.cu_seqlens_q, rotary)
    lengths = k.new_empty(cache.batch, dtype=torch.int32)
    rows, page_table = None, cache.page_table
    if cache.rows is not None:
        # A cache with no pages is read as if each of its rows were one page.
        rows = page_table = k.new_empty((cache.batch, 1), dtype=torch.int32)
        if cache.page_table is not None:
            page_table = cache.page_table.new_empty((cache.batch, cache.page_table.shape[1]))
    tables = tables._replace(seqused_k=lengths, page_table=page_table)

    try:
        planned = plan.get(*absorbed.like_joined(q, k, v, qv), tables, options, backward=False)
    except UnsupportedError:
        if rows is None or cache.page_table is not None:
            raise
        # No stage takes this call with pages, but one may take a copy of the rows.
        tables = tables._replace(page_table=None)
        like_k, like_v = (each[:1].expand(cache.batch, *each.shape[1:]) for each in (k, v))
        like = absorbed.like_joined(q, like_k, like_v, qv)
        planned = plan.get(*like, tables, options, backward=False)

    if new is not None:
        new = NewTokens(new.k, new.v, new.offsets, None, tables.k_descale, tables.v_descale)
    arch, results = planned.forward.arch, Results(lengths, rows)
    append_launch.run(arch, cache, old_lengths, new, rotary, queries, results)
    if rows is not None and cache.page_table is not None:
        torch.index_select(cache.page_table, 0, rows[:, 0], out=page_table)
    elif rows is not None and tables.page_table is None:
        k, v = (each.index_select(0, rows[:, 0]) for each in (k, v))
    qkv = absorbed.joined(queries.rotated, k, v, qv)
    return launch.forward(launch.Launcher(planned, *qkv, tables, traced))


@torch.library.custom_op(
    "flash_ladder::append_and_attend",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? qv, Tensor? k, Tensor? v, "
    f"Tensor? cu_seqlens_k_new, Tensor? cache_batch_idx, {ROTARY_SCHEMA}, {SCHEMA}) "
    "-> (Tensor, Tensor)",
)
def _operator(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    qv, k, v, offsets, rows, *others = rest
    embedding, (tables, options) = others[: len(NO_ROTARY)], unflatten(others[len(NO_ROTARY) :])
    cache = Cache(k_cache, v_cache, tables.page_table, rows)
    new = None if k is None else NewTokens(k, v, offsets)
    rotary = None if embedding[0] is None else Rotary(*embedding)
    return _append_and_attend((q, qv), cache, new, rotary, tables, options, traced=True)


_operator.register_fake(ops.fake_forward)
