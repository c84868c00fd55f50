"""sm80_bwd_split: dQ in a kernel of its own, so nothing is added atomically.

Atomic adds land in any order, and fp32 sums depend on their order. Here `sm80_bwd` computes dK and
dV alone, and a second kernel, shaped like a forward, keeps a tile of queries and sums its dQ in
registers. Every run then gives the same bits. `sm80_bwd` hands `deterministic=True` to this stage.

The cost: both kernels need S and dP, so there are seven GEMMs in place of five.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import LptScheduler, QueryTile, Tiling
from flash_ladder.hardware import copy, fragments, mma, smem
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import bwd, forward, tiles


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    bwd.launch(cfg, problem, stream)  # it leaves dQ out when there is no accumulator
    own = tiles.dQ_alone(cfg.spec)
    scheduler = LptScheduler.of(Tiling.queries(problem.shape, own.tile_q))
    kernel(own, problem, scheduler).launch(
        grid=scheduler.count, block=forward.threads(own), stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, scheduler: LptScheduler[QueryTile]
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if tile.exists:
        sum_dQ(cfg, problem, tile)


@cute.jit
def sum_dQ(cfg: Config, problem: Backward, tile: QueryTile) -> None:
    """Loop over the keys that one tile of queries sees, and store its dQ."""
    keys, warp = tile.block_range(cfg.tile_k), cute.arch.warp_idx()
    row = tile.row + cfg.warp_rows * warp

    all_Q, all_K, all_V = forward.matrices(problem, tile)
    Q, K, V = forward.allocate(cfg, forward.swizzled)
    dO = smem.allocate(cfg.dtype, forward.swizzled(cfg, (cfg.tile_q, cfg.width_v)))
    dQ = fragments.zeros(cfg.width, cfg.warp_rows)
    loader = Loader(forward.threads(cfg))

    loader.start(all_Q, tile.row, Q)
    loader.start(tile.q.matrix(problem.dO, tile.head), tile.row, dO)
    loader.start(all_V, keys.start(0), V)
    like_S = fragments.allocate(cfg.tile_k, rows=cfg.warp_rows)
    LSE, sum_OdO = gradients.statistics_by_row(problem, tile.q, tile.head, row, like_S)
    loader.finish()

    for step in cutlass.range(keys.count, unroll=1):
        loader.start(all_K, keys.start(step), K)
        dP = mma.product(rows_of(dO, cfg.warp_rows, warp), V)
        loader.finish()  # K has arrived, and every warp has finished with V

        if step + 1 < keys.count:
            loader.start(all_V, keys.start(step + 1), V)
        S = mma.product(rows_of(Q, cfg.warp_rows, warp), K)
        scores = gradients.scores_by_query(problem, tile, keys, step, row)
        P = gradients.probabilities(scores, S, LSE)
        tile.mask.apply(P, row, keys.start(step), hidden=0.0)
        dS = gradients.softmax_backward(scores, scores.times_slope(P, S), dP, sum_OdO)
        mma.gemm(dQ, dS, transposed(K))
        loader.finish()  # V has arrived, and every warp has finished with K

    fragments.scale(dQ, problem.scores.scale)
    copy.store_rows(dQ, tile.q.matrix(problem.dQ, tile.head), row)
