"""sm80_fwd_swizzle: swizzled shared memory and `ldmatrix`, so no bank conflicts.

The loop is its parent's. Only the way through shared memory changes. The swizzle (see
`hardware.smem`) spreads each block of 8 rows over all 32 banks. `ldmatrix` reads four such blocks
in one instruction, hands each lane the elements that the MMA wants from it, and transposes V on the
way.

The cost: an XOR in each address. Nothing computes while a tile loads, as before.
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
    Q, K, V = forward.allocate(cfg, forward.swizzled)  # a tile of each, in shared memory
    O = fragments.zeros(cfg.width_v, cfg.warp_rows)  # in registers
    softmax = Softmax.start(problem.scores)
    loader = Loader(forward.threads(cfg))

    loader.copy(all_Q, tile.row, Q)
    my_Q = rows_of(Q, cfg.warp_rows, warp)

    for step in cutlass.range(keys.count, unroll=1):
        loader.copy(all_K, keys.start(step), K)
        loader.copy(all_V, keys.start(step), V)
        cute.arch.sync_threads()  # every thread's part of the tiles has arrived

        S = mma.product(my_Q, K, by=copy.ldmatrix)
        softmax.step(S, tile.mask, row, keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)
        mma.gemm(O, P, transposed(V), by=copy.ldmatrix)
        cute.arch.sync_threads()  # every warp has finished with them

    epilogue.store(problem, tile, row, softmax, O)
