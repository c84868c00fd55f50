"""sm80_fwd_tiled: online softmax on warp MMA, with plain loads. Start here.

Attention is `softmax(Q K^T) V`, and the matrix in the middle is far too large to store. So a CTA
takes one tile of queries and walks along the keys. For each tile of keys it computes the scores,
turns them into probabilities against the largest score seen so far, and adds their part of the
output. S and P never leave the registers. Each warp owns its own rows, so warps share nothing but
the tiles. `flash_oracle.tiled` is the same loop in torch.

The cost: nothing computes while a tile loads, and reading a tile from shared memory is slow,
because the eight rows that an MMA wants at once all lie in the same banks.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import copy, fragments, mma
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import forward


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.queries(problem.shape, cfg.tile_q))
    kernel(cfg, problem, scheduler).launch(
        grid=scheduler.count, block=forward.threads(cfg), stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, scheduler: LinearScheduler[QueryTile]
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    keys = tile.block_range(cfg.tile_k)
    warp = cute.arch.warp_idx()
    row = tile.row + cfg.warp_rows * warp

    all_Q, all_K, all_V = forward.matrices(problem, tile)  # in global memory
    Q, K, V = forward.allocate(cfg, forward.row_major)  # a tile of each, in shared memory
    O = fragments.zeros(cfg.width_v, cfg.warp_rows)  # in registers
    softmax = Softmax.start(problem.scores)
    loader = Loader(forward.threads(cfg))

    loader.copy(all_Q, tile.row, Q)
    my_Q = rows_of(Q, cfg.warp_rows, warp)

    for step in cutlass.range(keys.count, unroll=1):
        loader.copy(all_K, keys.start(step), K)
        loader.copy(all_V, keys.start(step), V)
        cute.arch.sync_threads()  # every thread's part of the tiles has arrived

        S = mma.product(my_Q, K, by=copy.plain)
        softmax.step(S, tile.mask, row, keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)
        mma.gemm(O, P, transposed(V), by=copy.plain)
        cute.arch.sync_threads()  # every warp has finished with them

    epilogue.store(problem, tile, row, softmax, O)
