"""sm90_fwd_wgmma: WGMMA multiplies the tiles where they lie in shared memory.

Threads no longer feed the tensor cores. Four warps ask for a whole GEMM together, and its operands
are read once for them all, with no `ldmatrix`. WGMMA is asynchronous, as TMA is, so the loop is now
made of requests and waits.

The cost: the first warp still loads, and its wait for a free slot holds the warpgroups in step. So
they tend to want the tensor cores together, and to leave them idle together.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import forward
from flash_ladder.sm90.forward import Maps, Shared


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.queries(problem.shape, cfg.tile_q))
    threads = wgmma.THREADS * forward.consumers(cfg)
    kernel(cfg, problem, Maps.of(problem, cfg), scheduler).launch(
        grid=scheduler.count, block=threads, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    maps: Maps,
    scheduler: LinearScheduler[QueryTile],
) -> None:
    shared = Shared.open(maps, cfg)
    tile = scheduler.tile(cute.arch.block_idx()[0])
    warp = cute.arch.warp_idx()
    K, V = shared.K, shared.V
    keys = tile.block_range(cfg.tile_k)
    row = tile.row + fragments.WARP_ROWS * warp
    S, P, O = forward.registers(cfg)
    O.fill(0.0)
    softmax = Softmax.start(problem.scores)

    if warp == 0:
        shared.Q.load(0, tile.queries)
        K.load(0, tile.keys(keys.start(0)))
        V.load(0, tile.keys(keys.start(0)))
    Q = wgmma.my_rows(shared.Q.wait(0), warp)

    for step in cutlass.range(keys.count, unroll=1):
        if (warp == 0) & (step + 1 < keys.count):
            K.load(step + 1, tile.keys(keys.start(step + 1)))
            V.load(step + 1, tile.keys(keys.start(step + 1)))

        wgmma.gemm(S, Q, K.wait(step))
        wgmma.wait()
        K.release(step)

        softmax.step(S, tile.mask, row, keys.start(step))
        softmax.rescale(O)
        fragments.convert(S, P)

        wgmma.gemm(O, P, transposed(V.wait(step)), accumulate=True)
        wgmma.wait()
        V.release(step)

    LSE = softmax.finish(O)
    forward.store(problem, shared.O, tile, warp, O, LSE)
    shared.O.close()
