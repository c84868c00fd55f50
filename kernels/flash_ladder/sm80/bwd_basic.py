"""sm80_bwd_basic: recompute P from LSE, then dS from sum_OdO; dQ by fp32 atomics.

The forward threw P away, but kept LSE, and `P = exp(S - LSE)` gives any tile of it back. A CTA
keeps one tile of keys and walks along the queries, with five GEMMs for each tile of them:

    S = Q K^T      dP = dO V^T      dV += P^T dO      dK += dS^T Q      dQ += dS K

dK and dV belong to the CTA's keys, so they stay in registers to the end. dQ belongs to the
queries, and every CTA has a part of it, so those parts are added up in global memory.

The cost: a warp holds rows of P and dS, but dV and dK need their columns, so both make a trip
through shared memory. Nothing computes while a tile loads.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile, LinearScheduler, Tiling
from flash_ladder.hardware import copy, fragments, mma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import backward


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    assert cfg.tile_q == cfg.tile_k, "each warp takes 16 queries, and then 16 keys"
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
    all_P, all_dS = (backward.allocate(cfg, cfg.tile_q, cfg.tile_k) for _ in range(2))
    dK, dV = fragments.zeros(cfg.width), fragments.zeros(cfg.width_v)
    loader = Loader(32 * backward.warps(cfg))

    loader.start(tile.k.matrix(problem.K, tile.head_kv), tile.key, K)
    loader.start(tile.k.matrix(problem.V, tile.head_kv), tile.key, V)

    for step in cutlass.range(q_blocks.count, unroll=1):
        first_row, head = q_blocks.at(step)
        loader.start(tile.q.matrix(problem.Q, head), first_row, Q)
        loader.start(tile.q.matrix(problem.dO, head), first_row, dO)
        loader.finish()

        # Each warp takes 16 queries.
        row = first_row + WARP_ROWS * warp
        S = mma.product(rows_of(Q, WARP_ROWS, warp), K)
        LSE, sum_OdO = gradients.statistics_by_row(problem, tile.q, head, row, S)
        P = gradients.probabilities(problem.scores, S, LSE)
        tile.mask.apply(P, row, tile.key, hidden=0.0)
        dP = mma.product(rows_of(dO, WARP_ROWS, warp), V)
        dS = gradients.softmax_backward(problem.scores, P, dP, sum_OdO)
        copy.store(fragments.rounded(P, cfg.dtype), rows_of(all_P, WARP_ROWS, warp), copy.plain)
        copy.store(dS, rows_of(all_dS, WARP_ROWS, warp), copy.plain)

        for part in cutlass.range(cfg.width // 64, unroll=1):  # registers hold 64 columns at once
            dQ = mma.product(dS, rows_of(transposed(K), 64, part))
            problem.dQ_sum.add(dQ, tile.q, row, head, 64 * part)
        cute.arch.sync_threads()  # all of P and dS has been written

        # Each warp takes 16 keys.
        mma.gemm(dV, rows_of(transposed(all_P), WARP_ROWS, warp), transposed(dO))
        mma.gemm(dK, rows_of(transposed(all_dS), WARP_ROWS, warp), transposed(Q))
        cute.arch.sync_threads()  # every warp has finished with Q and dO

    backward.store(problem, tile, tile.key + WARP_ROWS * warp, dK, dV)
