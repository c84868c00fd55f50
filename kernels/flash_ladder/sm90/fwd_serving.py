"""sm90_fwd_serving: one launch for a real batch, with its keys shared out evenly on the device.

A server's batch mixes prompts, draft tokens and decodes, of lengths that only the GPU knows. The
consumers' loop is that of `sm90_fwd`. What changes is where its work tiles come from:

- a scheduler warp cuts the batch into even shares, so a long sequence is split and a short one is
  not (`features.stream_k`, `features.split_kv`);
- the heads of a GQA group share a tile, row by row (`features.split_tile`);
- Q, K and V have a producer warp each, since each must look up where its rows lie
  (`features.kv_cache`).

A decode fills only a few of WGMMA's 64 rows. That does no harm, as reading its keys takes longer
than the GEMMs on all 64. If a tile has no rows for the second warpgroup, that one sits it out.

The cost: a second kernel to merge the splits, and O goes out from registers, without TMA.

    barrier          who arrives                  who waits        what becomes safe
    posted, loaded   see `features.split_tile`
    Q, K, V full     its producer and the copy    the consumers    reading the tile
    Q, K, V empty    each consumer warp           its producer     overwriting the slot
    ping-pong        the other warpgroup          one warpgroup    issuing its GEMMs
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import kv_cache, split_kv
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import QueryRows, TileRing
from flash_ladder.features.stream_k import Batch, StreamKScheduler
from flash_ladder.hardware import dependent_launch, fragments, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import GatherChannel, RowGather
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import forward, roles

CONSUMERS = 2
THREADS = roles.threads(CONSUMERS)


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    tiles: TileRing
    batch: Batch
    Q: GatherChannel
    K: Channel
    V: Channel

    @staticmethod
    def open(cfg: Config, problem: Serving, sources: Sources) -> "Shared":
        tiles, warps = TileRing.open(problem, cfg.tile_k), 4 * CONSUMERS
        batch = Batch.open(problem.batch, THREADS // 32)
        queries = [RowGather(problem.forward.Q, (cfg.tile_q, cfg.width))], cfg.resident_slots
        streams = ([sources.K], cfg.slots), ([sources.V], cfg.slots)
        kind = GatherChannel if cfg.has("gather") else Channel
        (Q,) = GatherChannel.open_all(queries, consumer_warps=warps)
        return Shared(tiles, batch, Q, *kind.open_all(*streams, consumer_warps=warps))


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    kernel(cfg, problem, Sources.of(problem, cfg)).launch(
        grid=problem.grid.ctas, block=THREADS, min_blocks_per_mp=1, stream=stream, use_pdl=True
    )
    split_kv.launch(cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    shared = Shared.open(cfg, problem, sources)
    dependent_launch.wait(cfg.spec.arch)
    scheduler = StreamKScheduler.plan(cfg, problem, shared.batch)
    dependent_launch.let_next_start(cfg.spec.arch)
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, busy=True)
        if cute.arch.warp_idx() == 0:
            scheduler.post_all(shared.tiles)
        elif cute.arch.warp_idx() == 1:
            load_queries(shared)
        elif cute.arch.warp_idx() == 2:
            kv_cache.produce(cfg, problem, shared.tiles, shared.K, sets_pace=True)
        else:
            kv_cache.produce(cfg, problem, shared.tiles, shared.V, sets_pace=False)
    else:
        consume(cfg, problem, shared, roles.become_consumer(CONSUMERS, busy=True))


@cute.jit
def load_queries(shared: Shared) -> None:
    t = Int32(0)
    while shared.tiles.wait(t):
        shared.Q.load(t, QueryRows(shared.tiles.tile(t)))
        t += 1
    shared.Q.close()


@cute.jit
def consume(cfg: Config, problem: Serving, shared: Shared, warp: Int32) -> None:
    """`t` counts work tiles and `n` counts key tiles."""
    pingpong = roles.PingPongBarrier.start(warp, CONSUMERS)
    t, n = Int32(0), Int32(0)
    while shared.tiles.wait(t):
        tile = shared.tiles.tile(t)
        if tile.row + wgmma.ROWS * (warp >> 2) < tile.rows:
            attend(cfg, problem, shared, pingpong, warp, t, n)
        else:
            sit_out(shared, t, n, tile.keys.count)
        t, n = t + 1, n + tile.keys.count


@cute.jit
def sit_out(shared: Shared, t: Int32, n: Int32, steps: Int32) -> None:
    """Release each tile as it lands. Releasing it sooner would count towards the lap before."""
    shared.Q.wait(t)
    shared.Q.release(t)
    for step in cutlass.range(steps, unroll=1):
        shared.K.wait(n + step)
        shared.K.release(n + step)
        shared.V.wait(n + step)
        shared.V.release(n + step)


@cute.jit
def attend(
    cfg: Config,
    problem: Serving,
    shared: Shared,
    pingpong: roles.PingPongBarrier,
    warp: Int32,
    t: Int32,
    n: Int32,
) -> None:
    K, V, dim, dim_v = shared.K, shared.V, cfg.spec.head_dim, cfg.spec.head_dim_v
    S, P, O = forward.registers(cfg)
    tile = shared.tiles.tile(t)
    keys, row = tile.keys, tile.row + WARP_ROWS * warp
    has_partner = tile.row + wgmma.ROWS < tile.rows
    softmax = Softmax.start(tile.scores(problem))
    Q = wgmma.my_rows(shared.Q.wait(t), warp, cfg.resident_in_registers)
    if cutlass.const_expr(cfg.resident_in_registers):
        shared.Q.release(t)

    wgmma.gemm(S, Q, K.wait(n), k=dim)
    O.fill(0.0)
    wgmma.wait()
    K.release(n)
    softmax.step(S, tile.mask, row, keys.start(0))
    fragments.convert(S, P)

    for step in cutlass.range(1, keys.count, unroll=1):
        K_tile = K.wait(n + step)
        if has_partner:
            pingpong.wait()
        wgmma.gemm(S, Q, K_tile, k=dim)
        softmax.rescale(O)
        wgmma.gemm(O, P, transposed(V.wait(n + step - 1)), accumulate=True, n=dim_v)
        if has_partner:
            pingpong.arrive()

        wgmma.wait(pending=1)  # S is ready; P V is still running
        K.release(n + step)
        softmax.step(S, tile.mask, row, keys.start(step))

        forward.wait_for_PV(V, n + step - 1, cfg)
        V.release(n + step - 1)
        fragments.convert(S, P)

    if cutlass.const_expr(not cfg.resident_in_registers):
        shared.Q.release(t)
    softmax.rescale(O)
    wgmma.gemm(O, P, transposed(V.wait(n + keys.count - 1)), accumulate=True, n=dim_v)
    wgmma.wait()
    V.release(n + keys.count - 1)

    tile = shared.tiles.tile(t)  # reading it again takes less than keeping it in registers
    split_kv.store(
        cfg, problem, tile, row, split_kv.partials(problem, tile, row, softmax, O), run=2
    )
