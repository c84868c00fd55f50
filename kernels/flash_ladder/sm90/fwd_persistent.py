"""sm90_fwd_persistent: one CTA stays on each SM, and takes one work tile after another.

Barriers are set up once, and the channels never drain: while the consumers finish one tile, the
producer is already loading the next. That matters most for short sequences, where starting and
finishing are much of a tile's time.

The cost: the hardware no longer deals out the work, so `PersistentScheduler` must. Each channel's
numbering runs on across work tiles: `t` counts Q tiles and `n` counts key tiles.

    barrier          who arrives                who waits        what becomes safe
    Q full           the producer, then TMA     the consumers    reading the tile and its work id
    K, V full        the producer, then TMA     the consumers    reading the tile
    Q, K, V empty    each consumer warp         the producer     overwriting the slot
    ping-pong        the warpgroup before       one warpgroup    issuing its GEMMs
"""

from dataclasses import replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import forward, roles
from flash_ladder.sm90.forward import Maps, Shared
from flash_ladder.sm90.persistent import PersistentScheduler


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(Tiling.queries(problem.shape, cfg.tile_q))
    ctas = cutlass.min(problem.shape.sm_count, scheduler.count)
    threads = roles.threads(forward.consumers(cfg))
    kernel(cfg, problem, Maps.of(problem, cfg), scheduler).launch(
        grid=ctas, block=threads, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    maps: Maps,
    scheduler: LptScheduler[QueryTile],
) -> None:
    shared = Shared.open(maps, cfg)
    persistent = PersistentScheduler.beside(shared.Q, problem.counter, scheduler)
    if roles.in_producer_group():
        roles.become_producer(forward.consumers(cfg))
        if cute.arch.warp_idx() == 0:
            produce(cfg, shared, scheduler, persistent)
    else:
        warp = roles.become_consumer(forward.consumers(cfg))
        consume(cfg, problem, shared, scheduler, persistent, warp)


@cute.jit
def produce(
    cfg: Config, shared: Shared, scheduler: LptScheduler[QueryTile], persistent: PersistentScheduler
) -> None:
    """The producer warp's loads. K runs one tile ahead of V, as it does in the consumers."""
    t, n = Int32(0), Int32(0)
    work_id = persistent.first()
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys = tile.block_range(cfg.tile_k)
        last = keys.count - 1
        shared.K.load(n, tile.keys(keys.start(0)))  # K's slot comes free before Q's
        persistent.post(t, work_id)
        shared.Q.fill(t, tile.queries)
        for step in cutlass.range(1, keys.count, unroll=1):
            shared.K.load(n + step, tile.keys(keys.start(step)))
            shared.V.load(n + step - 1, tile.keys(keys.start(step - 1)))
        shared.V.load(n + last, tile.keys(keys.start(last)))
        t, n = t + 1, n + keys.count
        work_id = persistent.next()

    persistent.post(t, work_id)  # an id past the end tells the consumers that no tiles are left
    shared.Q.wake(t)


@cute.jit
def consume(
    cfg: Config,
    problem: Forward,
    shared: Shared,
    scheduler: LptScheduler[QueryTile],
    persistent: PersistentScheduler,
    warp: Int32,
) -> None:
    K, V = shared.K, shared.V
    S, P, O = forward.registers(cfg)
    pingpong = roles.PingPongBarrier.start(warp, forward.consumers(cfg))

    t, n = Int32(0), Int32(0)
    work_id = persistent.read(t)
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys = tile.block_range(cfg.tile_k)
        row = tile.row + fragments.WARP_ROWS * warp
        O.fill(0.0)
        softmax = Softmax.start(replace(problem.scores, cfg=cfg.lazy()))
        Q = wgmma.my_rows(shared.Q.tiles(t)[0], warp)

        wgmma.gemm(S, Q, K.wait(n))
        wgmma.wait()
        K.release(n)
        softmax.step(S, tile.mask, row, keys.start(0))
        fragments.convert(S, P)

        for step in cutlass.range(1, keys.count, unroll=1):
            K_tile = K.wait(n + step)
            pingpong.wait()
            wgmma.gemm(S, Q, K_tile)
            softmax.rescale(O)
            wgmma.gemm(O, P, transposed(V.wait(n + step - 1)), accumulate=True)
            pingpong.arrive()

            wgmma.wait(pending=1)  # S is ready; P V is still running
            K.release(n + step)
            softmax.step(S, tile.mask, row, keys.start(step))

            forward.wait_for_PV(V, n + step - 1, cfg)
            V.release(n + step - 1)
            fragments.convert(S, P)

        shared.Q.release(t)
        t, n = t + 1, n + keys.count
        softmax.rescale(O)
        wgmma.gemm(O, P, transposed(V.wait(n - 1)), accumulate=True)
        wgmma.wait()
        V.release(n - 1)

        LSE = softmax.finish(O)
        forward.store(problem, shared.O, tile, warp, O, LSE)
        work_id = persistent.read(t)

    shared.O.close()
