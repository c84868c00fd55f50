"""sm80_bwd_transposed: S is computed transposed, so that P and dS stay in registers.

Computing `S^T = K Q^T` gives each warp its own keys against all the queries. P^T and dS^T are then
exactly the left operands that dV and dK need, in the registers where they were made.

The cost: now it is dQ that needs dS the other way round, so dS still makes one trip through shared
memory. LSE and sum_OdO belong to the columns, and every warp needs them all, so they go there too.
By itself this gains little. It makes the next two steps possible.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Statistics
from flash_ladder.common.scheduler import KeyTile, LinearScheduler, Tiling
from flash_ladder.hardware import copy, fragments, mma, smem
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import backward


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    assert cfg.tile_q == cfg.tile_k, "each warp takes 16 keys, and then 16 queries"
    scheduler = LinearScheduler(Tiling.keys(problem.shape, cfg.tile_k))
    threads = 32 * backward.warps(cfg)
    kernel(cfg, problem, scheduler).launch(grid=scheduler.count, block=threads, stream=stream)


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, scheduler: LinearScheduler[KeyTile]
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    q_blocks = tile.block_range(cfg.tile_q)
    warp = cute.arch.warp_idx()

    K, V, Q, dO = (backward.allocate(cfg, cfg.tile_k, cfg.width) for _ in range(4))
    all_dS = backward.allocate(cfg, cfg.tile_k, cfg.tile_q)
    statistics = smem.allocate(Float32, smem.row_major((2, cfg.tile_q)))
    dK, dV = fragments.zeros(cfg.width), fragments.zeros(cfg.width_v)
    loader = Loader(32 * backward.warps(cfg))

    loader.start(tile.k.matrix(problem.K, tile.head_kv), tile.key, K)
    loader.start(tile.k.matrix(problem.V, tile.head_kv), tile.key, V)

    for step in cutlass.range(q_blocks.count, unroll=1):
        first_row, head = q_blocks.at(step)
        loader.start(tile.q.matrix(problem.Q, head), first_row, Q)
        loader.start(tile.q.matrix(problem.dO, head), first_row, dO)
        loader.start(problem.statistics.matrix(tile.q, head), 0, statistics, column=first_row)
        loader.finish()  # they have arrived, and every warp has finished with the last dS

        # Each warp takes 16 keys.
        S = mma.product(rows_of(K, WARP_ROWS, warp), Q)
        LSE = copy.load_per_column(statistics[Statistics.LSE, None], S)
        P = gradients.probabilities(problem.scores, S, LSE)
        tile.transposed_mask.apply(P, tile.key + WARP_ROWS * warp, first_row, hidden=0.0)
        dP = mma.product(rows_of(V, WARP_ROWS, warp), dO)
        sum_OdO = copy.load_per_column(statistics[Statistics.SUM_ODO, None], S)
        dS = gradients.softmax_backward(problem.scores, P, dP, sum_OdO)
        copy.store(dS, rows_of(all_dS, WARP_ROWS, warp), copy.plain)
        mma.gemm(dV, fragments.rounded(P, cfg.dtype), transposed(dO))
        mma.gemm(dK, dS, transposed(Q))
        cute.arch.sync_threads()  # all of dS is there, and every warp has finished with Q and dO

        # Each warp takes 16 queries.
        row, my_dS = first_row + WARP_ROWS * warp, rows_of(transposed(all_dS), WARP_ROWS, warp)
        for part in cutlass.range(cfg.width // 64, unroll=1):  # registers hold 64 columns at once
            dQ = mma.product(my_dS, rows_of(transposed(K), 64, part))
            problem.dQ_sum.add(dQ, tile.q, row, head, 64 * part)

    backward.store(problem, tile, tile.key + WARP_ROWS * warp, dK, dV)
