"""sm80_fwd_pipelined: `cp.async` loads one tile while the tensor cores use another.

`cp.async` copies to shared memory in the background. K and V are needed at different times, so
each can load while the other is in use, and one buffer for each is enough:

    tensor cores    | S = Q K^T |   softmax, O += P V   | S = Q K^T |
    cp.async        |     V     |      the next K       |     V     |

The cost: a copy has only half a step in which to land. Other CTAs on the SM cover the rest.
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
        grid=scheduler.count, block=forward.threads(cfg), min_blocks_per_mp=1, stream=stream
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

    loader.start(all_Q, tile.row, Q)
    loader.start(all_K, keys.start(0), K)
    loader.finish()
    my_Q = rows_of(Q, cfg.warp_rows, warp)

    for step in cutlass.range(keys.count, unroll=1):
        loader.start(all_V, keys.start(step), V)
        S = mma.product(my_Q, K, by=copy.ldmatrix)
        loader.finish()  # V has arrived, and every warp has finished with K

        if step + 1 < keys.count:
            loader.start(all_K, keys.start(step + 1), K)
        softmax.step(S, tile.mask, row, keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)
        mma.gemm(O, P, transposed(V), by=copy.ldmatrix)
        loader.finish()  # K has arrived, and every warp has finished with V

    epilogue.store(problem, tile, row, softmax, O)
