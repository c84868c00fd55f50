"""sm80_fwd: fewer reads of shared memory for each MMA.

Every operand of a warp MMA passes through registers, and reading it takes about as long as the MMA.
So a warp takes 32 rows of Q where its parent's took 16, and each block of K and V that it reads
then feeds twice as many MMAs (`tiles.forward`). Q is the same in every step, so where registers
allow it is read only once.

The cost: O alone takes up to half of a thread's registers, so a step has fewer keys.

As a top stage it also takes the options, and the later tricks that suit any card: conditional
rescaling (`sm90_fwd_lazy`) and the longest tiles first (`sm90_fwd_lpt`).
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables
from flash_ladder.hardware import copy, fragments, mma
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import forward


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(Tiling.queries(problem.shape, cfg.tile_q))
    kernel(cfg, problem, scheduler).launch(
        grid=scheduler.count,
        block=forward.threads(cfg),
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, scheduler: LptScheduler[QueryTile]
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if tile.exists:
        attend(cfg, problem, tile)


@cute.jit
def attend(cfg: Config, problem: Forward, tile: QueryTile) -> None:
    keys = tile.block_range(cfg.tile_k)
    warp = cute.arch.warp_idx()
    row = tile.row + cfg.warp_rows * warp

    all_Q, all_K, all_V = forward.matrices(problem, tile)  # in global memory
    Q, K, V = forward.allocate(cfg, forward.swizzled)  # a tile of each, in shared memory
    O = fragments.zeros(cfg.width_v, cfg.warp_rows)  # in registers
    softmax = Softmax.start(problem.scores.at(sequence=tile.sequence, head=tile.head))
    loader = Loader(forward.threads(cfg))

    loader.start(all_Q, tile.row, Q)
    loader.start(all_K, keys.start(0), K)
    loader.finish()
    my_Q = rows_of(Q, cfg.warp_rows, warp)
    if cutlass.const_expr(cfg.resident_in_registers):
        my_Q = copy.load(my_Q)

    for step in cutlass.range(keys.count, unroll=1):
        loader.start(all_V, keys.start(step), V)
        S = mma.product(my_Q, K)
        loader.finish()  # V has arrived, and every warp has finished with K

        if step + 1 < keys.count:
            loader.start(all_K, keys.start(step + 1), K)
        softmax.step(S, tile.mask, row, keys.start(step), keys.is_partial(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)
        mma.gemm(O, P, transposed(V))
        loader.finish()  # K has arrived, and every warp has finished with V

    bad_tables.check_tile(problem, tile, row, softmax)
    epilogue.store(problem, tile, row, softmax, O)
