"""sm90_bwd_split: one kernel for dK and dV, and another for dQ, so nothing is added atomically.

Each gradient is summed by the one CTA that stores it, in a fixed order, so every run gives the
same bits. It also suits dim 256, where a fused kernel has registers for only 64 keys, and so adds
to dQ twice as often for each GEMM. `sm90_bwd` hands such calls to this stage.

The cost: both kernels need S and dP, so there are seven GEMMs in place of five.

At dim 256 one thread cannot hold both dK and dV, so here the two warpgroups split the work by
gradient, not by key. P passes from the first to the second, which staggers them as in ping-pong:

    warpgroup 0    | S = K Q^T |      P      | dV += P^T dO |
    warpgroup 1                | dP = V dO^T |      dS      | dK += dS^T Q |

    barrier          who arrives                who waits        what becomes safe
    each tile full   the producer, then TMA     the consumers    reading the tile
    each tile empty  each consumer warp         the producer     overwriting the slot
    P full           warpgroup 0                warpgroup 1      reading P
    P empty          warpgroup 1                warpgroup 0      overwriting P
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.recompute import afresh
from flash_ladder.common.scheduler import KeyTile, LptScheduler, QueryTile, Tiling
from flash_ladder.features import split_q, varlen
from flash_ladder.hardware import copy, fragments, smem, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import backward, roles
from flash_ladder.sm90.backward import CONSUMERS, Maps


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    threads, shape = roles.threads(CONSUMERS), varlen.for_ragged_maps(cfg, problem.shape)
    by_keys = LptScheduler.of(split_q.tiling(cfg, problem, Tiling.keys(shape, cfg.tile_k)))
    dK_dV_kernel(cfg, problem, Maps.of(problem, cfg, varlen.maps(cfg)), by_keys).launch(
        grid=by_keys.count, block=threads, min_blocks_per_mp=1, stream=stream
    )
    mirrored = replace(cfg, tile_q=CONSUMERS * wgmma.ROWS, tile_k=cfg.tile_q)
    by_queries = LptScheduler.of(Tiling.queries(shape, mirrored.tile_q))
    dQ_kernel(mirrored, problem, Maps.of(problem, mirrored, varlen.maps(cfg)), by_queries).launch(
        grid=by_queries.count, block=threads, min_blocks_per_mp=1, stream=stream
    )


@dataclass(frozen=True)
class Handover:
    """Passes P through shared memory, from each thread of warpgroup 0 to its twin in warpgroup 1.

    P is already multiplied by the derivative of any softcap or `score_mod`.
    """

    buffer: cute.Tensor

    FULL, EMPTY = 1, 2  # named barriers

    @staticmethod
    def open(cfg: Config) -> "Handover":
        layout = cute.make_layout((4, wgmma.THREADS, cfg.tile_q // 8))
        return Handover(smem.allocate(Float32, layout))

    def give(self, P: cute.Tensor) -> None:
        """Warpgroup 0: wait until the buffer is empty, and write P to it."""
        cute.arch.barrier(barrier_id=self.EMPTY, number_of_threads=2 * wgmma.THREADS)
        cute.autovec_copy(cute.make_tensor(P.iterator, self._mine.shape), self._mine)
        cute.arch.barrier_arrive(barrier_id=self.FULL, number_of_threads=2 * wgmma.THREADS)

    def ask(self) -> None:
        """Warpgroup 1: say that the buffer is empty."""
        cute.arch.barrier_arrive(barrier_id=self.EMPTY, number_of_threads=2 * wgmma.THREADS)

    def take(self, P: cute.Tensor) -> None:
        """Warpgroup 1: wait until the buffer is full, and read P from it."""
        cute.arch.barrier(barrier_id=self.FULL, number_of_threads=2 * wgmma.THREADS)
        cute.autovec_copy(self._mine, cute.make_tensor(P.iterator, self._mine.shape))

    @property
    def _mine(self) -> cute.Tensor:
        return self.buffer[None, cute.arch.thread_idx()[0] & (wgmma.THREADS - 1), None]


@cute.kernel
def dK_dV_kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: LptScheduler[KeyTile]
) -> None:
    tile = scheduler.tile(problem.splits.work_id())
    roles.leave_if(~tile.exists)
    handover = Handover.open(cfg)
    keys, queries = maps.open(cfg)
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            q_blocks = tile.block_range(cfg.tile_q)
            keys.load(0, tile.keys, tile.keys)
            for step in cutlass.range(q_blocks.count, unroll=1):
                queries.load(step, *backward.query_coords(problem, tile, *q_blocks.at(step)))
    else:
        warp = roles.become_consumer(CONSUMERS, roles.is_busy(cfg))
        key = tile.key + fragments.WARP_ROWS * (warp & 3)
        K, V = keys.wait_all(0)
        if warp < 4:
            sum_dV(cfg, problem, tile, key, K, queries, handover)
        else:
            sum_dK(cfg, problem, tile, key, V, queries, handover)


@cute.jit
def sum_dV(
    cfg: Config,
    problem: Backward,
    tile: KeyTile,
    key: Int32,
    K: cute.Tensor,
    queries: Channel,
    handover: Handover,
) -> None:
    q_blocks = tile.block_range(cfg.tile_q)
    S, dV = fragments.allocate(cfg.tile_q), fragments.zeros(cfg.width_v)
    K = wgmma.my_rows(K, cute.arch.warp_idx() & 3, cfg.resident_in_registers)
    for step in cutlass.range(q_blocks.count, unroll=1):
        Q, dO, statistics = queries.wait_all(step)
        wgmma.gemm(S, K, Q)
        LSE = gradients.LSE(statistics, S)
        wgmma.wait()
        scores = gradients.scores_by_key(problem, tile, step, key)
        P = gradients.probabilities(scores, S, LSE)
        tile.transposed_mask.apply(P, key, q_blocks.at(step)[0], hidden=0.0)
        wgmma.gemm(dV, gradients.dropped(scores, P), transposed(dO), accumulate=True)
        handover.give(scores.times_slope(P, S))
        wgmma.wait()
        queries.release(step, after_loads=True)  # the statistics were read by plain loads
    gradients.store_dV(problem, tile, dV, key)


@cute.jit
def sum_dK(
    cfg: Config,
    problem: Backward,
    tile: KeyTile,
    key: Int32,
    V: cute.Tensor,
    queries: Channel,
    handover: Handover,
) -> None:
    P, dP, dK = (
        fragments.allocate(cfg.tile_q),
        fragments.allocate(cfg.tile_q),
        fragments.zeros(cfg.width),
    )
    V = wgmma.my_rows(V, cute.arch.warp_idx() & 3, cfg.resident_in_registers)
    for step in cutlass.range(tile.block_range(cfg.tile_q).count, unroll=1):
        handover.ask()
        Q, dO, statistics = queries.wait_all(step)
        wgmma.gemm(dP, V, dO)
        handover.take(P)
        wgmma.wait()
        sum_OdO = gradients.sum_OdO(statistics, dP)
        scores = gradients.scores_by_key(problem, tile, step, key)
        dS = gradients.softmax_backward(scores, P, dP, sum_OdO)
        wgmma.gemm(dK, dS, transposed(Q), accumulate=True)
        wgmma.wait()
        queries.release(step, after_loads=True)  # the statistics were read by plain loads
    gradients.store_dK(problem, tile, dK, key)


@cute.kernel
def dQ_kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Backward,
    maps: Maps,
    scheduler: LptScheduler[QueryTile],
) -> None:
    """Compute dQ alone. As in a forward, a CTA keeps a tile of queries and streams keys."""
    roles.leave_if(scheduler.is_spare(cute.arch.block_idx()[0]))
    # At dim 256 there is room for three streamed tiles. V is the one that is released early.
    V_slots = 1 if cutlass.const_expr(cfg.width + cfg.width_v > 448) else cfg.slots
    streams = ([maps.Q, maps.dO], 1), ([maps.K], cfg.slots), ([maps.V], V_slots)
    queries, K, V = Channel.open_all(*streams, consumer_warps=backward.WARPS)
    work_id = cute.arch.block_idx()[0]
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            tile = scheduler.tile(work_id)
            keys = tile.block_range(cfg.tile_k)
            queries.load(0, tile.queries, tile.queries)
            for step in cutlass.range(keys.count, unroll=1):
                K.load(step, tile.keys(keys.start(step)))
                V.load(step, tile.keys(keys.start(step)))
    else:
        warp = roles.become_consumer(CONSUMERS, roles.is_busy(cfg))
        sum_dQ(cfg, problem, scheduler.tile(work_id), queries, K, V, warp)


@cute.jit
def sum_dQ(
    cfg: Config,
    problem: Backward,
    tile: QueryTile,
    queries: Channel,
    K: Channel,
    V: Channel,
    warp: Int32,
) -> None:
    keys, row = tile.block_range(cfg.tile_k), tile.row + fragments.WARP_ROWS * warp
    S, dP, dQ = (
        fragments.allocate(cfg.tile_k),
        fragments.allocate(cfg.tile_k),
        fragments.zeros(cfg.width),
    )
    LSE, sum_OdO = gradients.statistics_by_row(problem, tile.q, tile.head, row, S)
    Q, dO = (wgmma.my_rows(whole, warp) for whole in queries.wait_all(0))
    for step in cutlass.range(keys.count, unroll=1):
        K_tile = K.wait(step)
        wgmma.gemm(S, Q, K_tile)
        wgmma.gemm(dP, dO, V.wait(step))
        wgmma.wait(pending=1)
        scores = gradients.scores_by_query(problem, tile, keys, step, row)
        P = gradients.probabilities(scores, S, LSE)
        tile.mask.apply(P, row, keys.start(step), hidden=0.0)
        P = scores.times_slope(P, S)
        wgmma.wait()
        V.release(step)
        dS = gradients.softmax_backward(scores, P, dP, sum_OdO)
        wgmma.gemm(dQ, dS, transposed(K_tile), accumulate=True)
        wgmma.wait()
        K.release(step)
    fragments.scale(dQ, problem.scores.scale)
    copy.store_rows(dQ, tile.q.matrix(problem.dQ, tile.head), afresh(cfg, row))
