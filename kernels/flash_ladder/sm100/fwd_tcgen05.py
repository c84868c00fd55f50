"""sm100_fwd_tcgen05: `tcgen05.mma`, with accumulators in TMEM.

On Hopper a warpgroup issues a GEMM together, and holds its result in registers. Here one thread
issues it, and S and O lie in TMEM, a memory of the tensor cores' own. An mbarrier says when the
GEMM is done.

The cost: softmax cannot work in TMEM. S comes out, P goes back through shared memory, and O comes
out and goes back just to be rescaled. Meanwhile the tensor cores wait. `sm100_fwd` mends all that.

    barrier          who arrives              who waits      what becomes safe
    Q, K, V full     warp 0, then TMA         warp 0         an MMA reading the tile
    S ready          the tensor cores         every warp     loading S; overwriting K's slot
    `sync_threads`   every warp               every warp     an MMA reading P and O, or writing S
    O ready          the tensor cores         every warp     loading O; overwriting P and V's slot
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import copy, fragments, smem, tma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm100 import forward, tensor_cores, tmem_map
from flash_ladder.sm100.forward import Maps
from flash_ladder.sm100.signals import BY_MMA, Signal


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.queries(problem.shape, cfg.tile_q))
    kernel(cfg, problem, Maps.of(problem, cfg), scheduler).launch(
        grid=scheduler.count, block=256, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    maps: Maps,
    scheduler: LinearScheduler[QueryTile],
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    keys = tile.block_range(cfg.tile_k)
    warp = cute.arch.warp_idx()
    row_block = tensor_cores.row_block_of(warp)
    row = tile.row + WARP_ROWS * row_block

    S_ready, O_ready = Signal.open(BY_MMA), Signal.open(BY_MMA)
    cores, tmem = tensor_cores.allocate(cfg, tmem_map.one_tile(cfg.width), problem.counter)
    S, O = tmem["S"], tmem["O"]
    Q, K, V = maps.open(cfg)
    P = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, S.shape))
    my_S, my_P, my_O = (rows_of(matrix, WARP_ROWS, row_block) for matrix in (S, P, O))
    softmax = Softmax.start(problem.scores)

    if warp == 0:
        Q.fill(0, tile.queries)
        K.fill(0, tile.keys(keys.start(0)))
        V.fill(0, tile.keys(keys.start(0)))

    for step in cutlass.range(keys.count, unroll=1):
        if warp == 0:
            if step + 1 < keys.count:
                K.fill(step + 1, tile.keys(keys.start(step + 1)))
                V.fill(step + 1, tile.keys(keys.start(step + 1)))
            cores.gemm(S, Q.wait(0), K.wait(step))
            cores.commit(S_ready.barrier)

        S_ready.wait(step)
        scores = cores.load(my_S)
        softmax.step(scores, tile.mask, row, keys.start(step))
        copy.store(fragments.rounded(scores, cfg.dtype), my_P, by=copy.stmatrix)
        tma.publish()  # an MMA reads shared memory as TMA does, through the async proxy
        if step > 0:
            forward.rescale(cores, my_O, softmax.row_scale)
        cute.arch.sync_threads()

        if warp == 0:
            cores.gemm(O, P, transposed(V.wait(step)), accumulate=step > 0)
            cores.commit(O_ready.barrier)
        O_ready.wait(step)

    epilogue.store(problem, tile, row, softmax, cores.load(my_O))
    cores.free()
