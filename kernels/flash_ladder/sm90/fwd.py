"""sm90_fwd: the same loop for every option, on tiles that suit each shape.

Its parent has one shape of tile for each head dim. Here `tiles.forward` also looks at the options
and the lengths, and keeps Q in registers where they allow.

The loop is the same for every option. It asks the work tile where its rows lie (`varlen`,
`pack_gqa`, `paged_kv`) and for its block range (`features.block_sparse`). Softmax applies the
softcap, the mods (`features.score_mod`) and dropout. A bias may come in tiles (`features.bias`).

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

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables, bias, pack_gqa, paged_kv, varlen
from flash_ladder.features.bias import ForwardBias
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import forward, roles
from flash_ladder.sm90.forward import Maps, Shared
from flash_ladder.sm90.persistent import PersistentScheduler


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(pack_gqa.tiling(cfg, problem))
    ctas = cutlass.min(problem.shape.sm_count * cfg.ctas_per_sm, scheduler.count)
    threads = roles.threads(forward.consumers(cfg))
    maps = Maps.of(problem, cfg, pack_gqa.query_maps(cfg), paged_kv.key_maps(cfg), varlen.maps(cfg))
    maps = replace(maps, bias=bias.tensor_map(problem.bias, WARP_ROWS, cfg.tile_k))
    kernel(cfg, problem, maps, scheduler).launch(
        grid=ctas,
        block=threads,
        min_blocks_per_mp=cfg.ctas_per_sm,
        stream=stream,
        preferred_smem_carveout=100,
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, maps: Maps, scheduler: LptScheduler[QueryTile]
) -> None:
    shared = Shared.open(maps, cfg, bias.open_tiles(maps.bias, cfg.tile_q // WARP_ROWS))
    persistent = PersistentScheduler.beside(shared.Q, problem.counter, scheduler)
    if roles.in_producer_group():
        roles.become_producer(forward.consumers(cfg), roles.is_busy(cfg), cfg.ctas_per_sm)
        if cute.arch.warp_idx() == 0:
            produce(cfg, shared, scheduler, persistent)
    else:
        warp = roles.become_consumer(forward.consumers(cfg), roles.is_busy(cfg), cfg.ctas_per_sm)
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
    K, V, dim, dim_v = shared.K, shared.V, cfg.spec.head_dim, cfg.spec.head_dim_v
    S, P, O = forward.registers(cfg)
    pingpong = roles.PingPongBarrier.start(warp, forward.consumers(cfg))

    t, n = Int32(0), Int32(0)
    work_id = persistent.read(t)
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys = tile.block_range(cfg.tile_k)
        row, head = tile.row_block(warp)
        bias = ForwardBias(shared.bias, tile, keys, warp, problem.scores.scale)
        bias.load(0)
        softmax = Softmax.start(problem.scores.at(sequence=tile.sequence, head=head))
        Q = wgmma.my_rows(shared.Q.tiles(t)[0], warp, cfg.resident_in_registers)

        wgmma.gemm(S, Q, K.wait(n), k=dim)
        O.fill(0.0)
        wgmma.wait()
        K.release(n)
        bias.add(S, n, 0)
        softmax.step(S, tile.mask, row, keys.start(0), keys.is_partial(0))
        fragments.convert(S, P)

        for step in cutlass.range(1, keys.count, unroll=1):
            K_tile = K.wait(n + step)
            pingpong.wait()
            wgmma.gemm(S, Q, K_tile, k=dim)
            softmax.rescale(O)
            wgmma.gemm(O, P, transposed(V.wait(n + step - 1)), accumulate=True, n=dim_v)
            pingpong.arrive()

            wgmma.wait(pending=1)  # S is ready; P V is still running
            K.release(n + step)
            bias.add(S, n, step)
            softmax.step(S, tile.mask, row, keys.start(step), keys.is_partial(step))

            forward.wait_for_PV(V, n + step - 1, cfg)
            V.release(n + step - 1)
            fragments.convert(S, P)

        shared.Q.release(t, after_loads=cfg.resident_in_registers)
        t, n = t + 1, n + keys.count
        bad_tables.check_tile(problem, tile, row, softmax)
        softmax.rescale(O)
        wgmma.gemm(O, P, transposed(V.wait(n - 1)), accumulate=True, n=dim_v)
        wgmma.wait()
        V.release(n - 1)

        epilogue.store_max(problem, tile, row, head, softmax)
        LSE = epilogue.finish(problem, softmax, O, head)
        forward.store(problem, shared.O, tile, warp, O, LSE)
        work_id = persistent.read(t)

    shared.O.close()
