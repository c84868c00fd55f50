"""What the SM120 stages share: the launch, the warps' roles, loading Q, and the epilogue.

With PackGQA the rows of a tile come from several heads, which TMA cannot describe. So each thread
moves its own part of two rows, in *runs* of adjacent columns: 2 as in any fragment, or 4 with an
e4m3 cache.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder import cards
from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import fp8, kv_cache, split_kv
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import TileRing
from flash_ladder.features.stream_k import Batch, StreamKScheduler
from flash_ladder.hardware import copy, dependent_launch, fragments
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.row_gather import PolledChannel
from flash_ladder.sm120.work import CONSUMERS, Work

PRODUCER, SCHEDULER = CONSUMERS, CONSUMERS + 1
WARPS = CONSUMERS + 2


def launch(kernel: Any, cfg: Config, problem: Serving, stream: CUstream) -> None:
    """Launch a stage's kernel, and then the split-KV combine kernel.

    Where shared memory has room for two CTAs on an SM, registers are capped so that two fit too.
    """
    has_room = cards.shared_limit(cfg.spec.arch) >= 2 * 99 * 1024
    is_light = max(cfg.width, cfg.width_v) <= 128 and not cfg.spec.mods
    kernel(cfg, problem, Sources.of(problem, cfg)).launch(
        grid=problem.grid.ctas,
        block=32 * WARPS,
        min_blocks_per_mp=2 if has_room and is_light else 1,
        preferred_smem_carveout=100,
        stream=stream,
    )
    split_kv.launch(cfg, problem, stream)


@cute.jit
def take_roles(
    cfg: Config, problem: Serving, sources: Sources, attend: Callable[[Work], None]
) -> None:
    """Every thread: plan the batch, and then schedule, load, or `attend` to each work tile."""
    ring = TileRing.open(problem, cfg.tile_k, polls=cfg.has("gather"))
    batch = Batch.open(problem.batch, WARPS)
    kind = PolledChannel if cutlass.const_expr(cfg.has("gather")) else Channel
    (channel,) = kind.open_all(([sources.K, sources.V], cfg.slots), consumer_warps=CONSUMERS)
    scheduler = StreamKScheduler.plan(cfg, problem, batch)
    dependent_launch.let_next_start(cfg.spec.arch)
    if cute.arch.warp_idx() == SCHEDULER:
        scheduler.post_all(ring)
    elif cute.arch.warp_idx() == PRODUCER:
        kv_cache.produce(cfg, problem, ring, channel, sets_pace=True)
    else:
        t, n = Int32(0), Int32(0)
        while ring.wait(t):
            attend(Work.of(cfg, ring, channel, t, n))
            t, n = t + 1, n + ring.tile(t).keys.count


@cute.jit
def load_Q(work: Work, run: cutlass.Constexpr[int]) -> cute.Tensor:
    """Load a warp's 16 rows of Q into a fragment, with zeros wherever it lies outside Q."""
    cfg, tile = work.cfg, work.tile
    Q = fragments.allocate(cfg.width, cfg.dtype)
    for r in cutlass.range_constexpr(2):
        token, head = tile.token_and_head(work.row + fragments.row(r))
        source = copy.my_runs(tile.q.matrix(work.problem.forward.Q, head)[token, None], run)
        values = cute.make_rmem_tensor(source.shape, cfg.dtype)
        values.fill(0.0)
        if token < tile.q.length:
            cute.autovec_copy(source, values)
        for c in cutlass.range_constexpr(fragments.shape(Q)[1]):
            Q[r, c] = values[c] if cutlass.const_expr(c < cute.size(values)) else cfg.dtype(0)
    return Q


def start_on_e4m3(work: Work, row_scales: cute.Tensor) -> Softmax:
    """Start the softmax for an e4m3 cache.

    The scale and K's descale are multiplied into `row_scales`, which the caller must apply to each
    S.
    """
    tile, scores = work.tile, work.tile.scores(work.problem)
    descale = work.problem.k_descale.factor(tile.sequence, tile.head_kv)
    fragments.scale(row_scales, scores.scale * descale)
    return Softmax.start(replace(scores, scale=Float32(1.0)))


@cute.jit
def store(work: Work, softmax: Softmax, O: cute.Tensor, run: cutlass.Constexpr[int]) -> None:
    """Merge the teams' results, and write them."""
    problem, tile = work.problem, work.tile
    if cutlass.const_expr(work.cfg.has("e4m3")):
        fragments.scale(O, problem.v_descale.factor(tile.sequence, tile.head_kv))
    rows = split_kv.partials(problem, tile, work.row, softmax, O)
    work.merge_teams(rows)
    if work.team == 0:
        if cutlass.const_expr(work.cfg.has("e4m3")):
            fp8.in_order(O)
        split_kv.store(work.cfg, problem, work.tile, work.row, rows, run)
