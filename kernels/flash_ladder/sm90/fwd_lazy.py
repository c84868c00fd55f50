"""sm90_fwd_lazy: O is rescaled only when a row's maximum has grown by much.

The maximum is there only to keep the exponentials in range, and any number near it would do. So it
is left alone until a score passes it by a factor of 256. After the first few tiles that is rare,
and a step then skips the multiplication of O, and the shuffles that find a row's maximum. This is
FlashAttention-4's *conditional rescaling*, and `common.softmax` has its branches.

The cost: a vote of the warp in every step. P may now be as large as 256.

    barrier          who arrives                who waits        what becomes safe
    Q, K, V full     the producer, then TMA     the consumers    reading the tile
    K, V empty       each consumer warp         the producer     overwriting the slot
    ping-pong        the warpgroup before       one warpgroup    issuing its GEMMs
"""

from dataclasses import replace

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
    """The producer warp's loads. K runs one tile ahead of V, as it does in the consumers."""
    keys = tile.block_range(cfg.tile_k)
    last = keys.count - 1
    shared.Q.load(0, tile.queries)
    shared.K.load(0, tile.keys(keys.start(0)))
    for step in cutlass.range(1, keys.count, unroll=1):
        shared.K.load(step, tile.keys(keys.start(step)))
        shared.V.load(step - 1, tile.keys(keys.start(step - 1)))
    shared.V.load(last, tile.keys(keys.start(last)))


@cute.jit
def consume(cfg: Config, problem: Forward, shared: Shared, tile: QueryTile, warp: Int32) -> None:
    K, V = shared.K, shared.V
    keys = tile.block_range(cfg.tile_k)
    row = tile.row + fragments.WARP_ROWS * warp
    S, P, O = forward.registers(cfg)
    O.fill(0.0)
    softmax = Softmax.start(replace(problem.scores, cfg=cfg.lazy()))
    pingpong = roles.PingPongBarrier.start(warp, forward.consumers(cfg))
    Q = wgmma.my_rows(shared.Q.wait(0), warp)

    wgmma.gemm(S, Q, K.wait(0))
    wgmma.wait()
    K.release(0)
    softmax.step(S, tile.mask, row, keys.start(0))
    fragments.convert(S, P)

    for step in cutlass.range(1, keys.count, unroll=1):
        K_tile = K.wait(step)
        pingpong.wait()
        wgmma.gemm(S, Q, K_tile)
        softmax.rescale(O)
        wgmma.gemm(O, P, transposed(V.wait(step - 1)), accumulate=True)
        pingpong.arrive()

        wgmma.wait(pending=1)  # S is ready; P V is still running
        K.release(step)
        softmax.step(S, tile.mask, row, keys.start(step))

        forward.wait_for_PV(V, step - 1, cfg)
        V.release(step - 1)
        fragments.convert(S, P)

    softmax.rescale(O)
    wgmma.gemm(O, P, transposed(V.wait(keys.count - 1)), accumulate=True)
    wgmma.wait()

    LSE = softmax.finish(O)
    forward.store(problem, shared.O, tile, warp, O, LSE)
    shared.O.close()
