"""sm90_fwd_specialized: a producer warp, consumer warpgroups, and `setmaxnreg`.

This is *warp specialization*. Loading moves to a warp of its own, which runs ahead as far as the
free slots allow. The consumers only compute, and nothing but the slots ties one to another.

The cost: registers are dealt to whole warpgroups, so the producer brings three idle warps.
`setmaxnreg` hands most of that warpgroup's registers to the consumers. By itself this step gains
nothing, and it loses where its parent is small enough for two CTAs on each SM. It makes the next
steps possible.

    barrier          who arrives                who waits        what becomes safe
    Q, K, V full     the producer, then TMA     the consumers    reading the tile
    K, V empty       each consumer warp         the producer     overwriting the slot
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import forward, roles
from flash_ladder.sm90.forward import Maps, Shared


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.queries(problem.shape, cfg.tile_q))
    threads = roles.threads(forward.consumers(cfg))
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
    if roles.in_producer_group():
        roles.become_producer(forward.consumers(cfg))
        if cute.arch.warp_idx() == 0:
            produce(cfg, shared, tile)
    else:
        warp = roles.become_consumer(forward.consumers(cfg))
        consume(cfg, problem, shared, tile, warp)


@cute.jit
def produce(cfg: Config, shared: Shared, tile: QueryTile) -> None:
    keys = tile.block_range(cfg.tile_k)
    shared.Q.load(0, tile.queries)
    for step in cutlass.range(keys.count, unroll=1):
        shared.K.load(step, tile.keys(keys.start(step)))
        shared.V.load(step, tile.keys(keys.start(step)))


@cute.jit
def consume(cfg: Config, problem: Forward, shared: Shared, tile: QueryTile, warp: Int32) -> None:
    K, V = shared.K, shared.V
    keys = tile.block_range(cfg.tile_k)
    row = tile.row + fragments.WARP_ROWS * warp
    S, P, O = forward.registers(cfg)
    O.fill(0.0)
    softmax = Softmax.start(problem.scores)
    Q = wgmma.my_rows(shared.Q.wait(0), warp)

    for step in cutlass.range(keys.count, unroll=1):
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
