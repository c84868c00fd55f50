"""sm90_fwd_tma: TMA moves the tiles, and mbarriers say when they have landed.

With `cp.async`, every thread works out addresses and checks bounds. With TMA one thread asks for a
whole tile, and a copy engine does all that, and the swizzle too. Tiles pass through a `Channel` of
two slots, so each has a whole step in which to land, and no warp waits for the whole CTA. O leaves
by TMA as well. The GEMMs are still warp MMAs.

The cost: the first warp asks for the next K and V between its own GEMMs, and must wait there for
the slowest warp to free a slot. The MMAs are still the limit, so this pays only with the next step.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import fragments, mma, wgmma
from flash_ladder.hardware.smem import rows_of, transposed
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
    Q = rows_of(shared.Q.wait(0), fragments.WARP_ROWS, warp)

    for step in cutlass.range(keys.count, unroll=1):
        if (warp == 0) & (step + 1 < keys.count):
            K.load(step + 1, tile.keys(keys.start(step + 1)))
            V.load(step + 1, tile.keys(keys.start(step + 1)))

        S.fill(0.0)
        mma.gemm(S, Q, K.wait(step))
        K.release(step, after_loads=True)

        softmax.step(S, tile.mask, row, keys.start(step))
        softmax.rescale(O)
        fragments.convert(S, P)

        mma.gemm(O, P, transposed(V.wait(step)))
        V.release(step, after_loads=True)

    LSE = softmax.finish(O)
    forward.store(problem, shared.O, tile, warp, O, LSE)
    shared.O.close()
