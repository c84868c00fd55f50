"""The serving stages' calling convention: the forward's, with a few more numbers."""

from dataclasses import replace
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash_ladder.common import entry, placeholders
from flash_ladder.common.config import Config
from flash_ladder.common.entry import Call, Entry, Launch
from flash_ladder.common.problem import Forward
from flash_ladder.common.sequences import Ragged
from flash_ladder.sm120.problem import Parts, Serving, Table


class Cache(NamedTuple):
    """Those of 64 bits are addresses, or 0."""

    page_table: Int64
    k_descale: Int64
    v_descale: Int64
    pages: Int32
    """For each sequence."""
    page_shift: Int32
    capacity: Int32
    """The most keys that a sequence can have, or that all have together if they are packed."""
    splits: Int32
    least_steps: Int32
    teams: Int32


def serving(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        partial_out: cute.Tensor,
        partial_lse: cute.Tensor,
        cache: Cache,
        call: Call,
        stream: CUstream,
    ) -> None:
        partials = entry.matrices(partial_out), entry.reverse(partial_lse)
        forward = entry.forward_problem(cfg, q, k, v, out, lse, call)
        launch(cfg, _problem(forward, cache, call, *partials), stream)

    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    per_element = 2 if cfg.has("e4m3") else 1
    rows = [
        placeholders.rows(cfg.dtype, dim) for dim in (qk, qk // per_element, vo // per_element, vo)
    ]
    partials = placeholders.tensor(Float32, [None, None, None, vo]), placeholders.lse()
    cache = entry.zeros(Cache)
    return run, [*rows, placeholders.lse(), *partials, cache, *entry.call_and_stream(cfg)]


def _problem(forward: Forward, cache: Cache, call: Call, *partials: cute.Tensor) -> Serving:
    queries = Ragged(call.batch, forward.Q.shape[0], call.cu_seqlens_q, call.seqused_q)
    keys = Ragged(call.batch, cache.capacity, call.cu_seqlens_k, call.seqused_k)
    return Serving(
        replace(forward, shape=replace(forward.shape, queries=queries, keys=keys)),
        Table(cache.page_table, cache.pages),
        cache.page_shift,
        Table(cache.k_descale, forward.shape.heads_kv),
        Table(cache.v_descale, forward.shape.heads_kv),
        Parts(cache.splits, cache.least_steps, cache.teams),
        *partials,
    )
