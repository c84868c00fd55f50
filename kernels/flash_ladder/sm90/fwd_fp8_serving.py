"""sm90_fwd_fp8_serving: the loop of `sm90_fwd_fp8`, on the work tiles of `sm90_fwd_serving`.

Two of the producer warpgroup's four warps transpose V, and one is the scheduler. That leaves one
to load K and V, and none for Q. So each consumer warp fetches its own rows of Q, from L2, where
the producer has brought them. Meanwhile the tiles of K and V keep coming.

    barrier             who arrives                    who waits          what becomes safe
    posted, loaded      see `features.split_tile`
    KV full             the producer and the copy      all that read it   reading K and V
    KV empty            each warp that reads it        the producer       overwriting the slot
    transposed full     each transposing warp          the consumers      reading the transposed V
    transposed empty    each consumer warp             those warps        overwriting the slot
    ping-pong           the warpgroup before           one warpgroup      issuing its GEMMs
    warpgroup           its four warps                 the same           writing Q, or reading it
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import fp8, kv_cache, split_kv
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.features.stream_k import Batch, StreamKScheduler
from flash_ladder.features.tall_blocks import TallBlocks
from flash_ladder.features.transpose_v import KeysAndValues
from flash_ladder.hardware import dependent_launch, fragments, row_gather, smem, tma, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import GatherChannel
from flash_ladder.sm90 import forward, fwd_fp8, roles


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    tiles: TileRing
    batch: Batch
    Q: cute.Tensor
    KV: KeysAndValues

    @staticmethod
    def open(cfg: Config, problem: Serving, sources: Sources) -> "Shared":
        tiles = TileRing.open(problem, cfg.tile_k)
        batch = Batch.open(problem.batch, roles.threads(forward.consumers(cfg)) // 32)
        Q = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (cfg.tile_q, cfg.width)))
        kind = GatherChannel if cfg.has("gather") else Channel
        return Shared(tiles, batch, Q, KeysAndValues.open(cfg, sources.K, sources.V, kind))


@dataclass(frozen=True)
class PingPongIfFull:
    """Warpgroups take turns only on a work tile that has rows for them all."""

    barrier: roles.PingPongBarrier
    is_full: Boolean

    @cute.jit
    def wait(self) -> None:
        barrier = self.barrier
        if self.is_full:
            barrier.wait()

    @cute.jit
    def arrive(self) -> None:
        barrier = self.barrier
        if self.is_full:
            barrier.arrive()


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    threads = roles.threads(forward.consumers(cfg))
    kernel(cfg, problem, sources_of(cfg, problem)).launch(
        grid=problem.grid.ctas, block=threads, min_blocks_per_mp=1, stream=stream, use_pdl=True
    )
    split_kv.launch(cfg, problem, stream)


def sources_of(cfg: Config, problem: Serving) -> Sources:
    usual = Sources.of(problem, cfg)
    if cfg.has("gather"):
        return usual
    K, V = problem.forward.K, problem.forward.V
    return Sources(TallBlocks.of(problem, K, usual.K), TallBlocks.of(problem, V, usual.V))


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    shared, consumers = Shared.open(cfg, problem, sources), forward.consumers(cfg)
    dependent_launch.wait(cfg.spec.arch)
    scheduler = StreamKScheduler.plan(cfg, problem, shared.batch)
    dependent_launch.let_next_start(cfg.spec.arch)
    if roles.in_producer_group():
        roles.become_producer(consumers, busy=True)
        if cute.arch.warp_idx() == 0:
            scheduler.post_all(shared.tiles)
        elif cute.arch.warp_idx() == 1:
            loaded = shared.KV.loaded
            kv_cache.produce(cfg, problem, shared.tiles, loaded, sets_pace=True, prefetches_Q=True)
        else:
            transpose_values(shared)
    else:
        consume(cfg, problem, shared, roles.become_consumer(consumers, busy=True))


@cute.jit
def transpose_values(shared: Shared) -> None:
    """`t` counts work tiles and `n` counts key tiles, here and in `consume`."""
    t, n = Int32(0), Int32(0)
    while shared.tiles.wait(t):
        count = shared.tiles.tile(t).keys.count
        shared.KV.transpose_tiles(n, count)
        t, n = t + 1, n + count


@cute.jit
def consume(cfg: Config, problem: Serving, shared: Shared, warp: Int32) -> None:
    barrier = roles.PingPongBarrier.start(warp, forward.consumers(cfg))
    t, n = Int32(0), Int32(0)
    while shared.tiles.wait(t):
        tile = shared.tiles.tile(t)
        if tile.row + wgmma.ROWS * (warp >> 2) < tile.rows:
            pingpong = PingPongIfFull(barrier, tile.row + cfg.tile_q - wgmma.ROWS < tile.rows)
            attend(cfg, problem, shared, pingpong, warp, t, n)
        else:
            sit_out(shared.KV, n, tile.keys.count)
        t, n = t + 1, n + tile.keys.count


@cute.jit
def sit_out(KV: KeysAndValues, first: Int32, count: Int32) -> None:
    """Release each tile as it lands. Releasing it sooner would count towards the lap before."""
    for n in cutlass.range(first, first + count, unroll=1):
        KV.loaded.wait(n)
        KV.loaded.release(n)
        KV.transposed.wait(n)
        KV.transposed.release(n)


def attend(
    cfg: Config,
    problem: Serving,
    shared: Shared,
    pingpong: PingPongIfFull,
    warp: Int32,
    t: Int32,
    n: Int32,
) -> None:
    tile = shared.tiles.tile(t)
    row = tile.row + WARP_ROWS * warp
    descales = fwd_fp8.descale(problem.forward, tile, 0) * fwd_fp8.descale(problem.forward, tile, 1)
    load_queries(problem, tile, shared.Q, warp)
    softmax = fwd_fp8.start_softmax(tile.scores(problem), descales, shared.Q, warp)
    O = fwd_fp8.attend(shared.KV, n, tile.keys, shared.Q, warp, softmax, tile.mask, row, pingpong)

    tile = shared.tiles.tile(t)  # reading it again takes less than keeping it in registers
    fragments.scale(O, fwd_fp8.descale(problem.forward, tile, 2))
    fp8.in_order(O)
    rows = split_kv.partials(problem, tile, row, softmax, O)
    split_kv.store(cfg, problem, tile, row, rows, run=4)


def load_queries(problem: Serving, tile: SplitTile, Q: cute.Tensor, warp: Int32) -> None:
    """A warpgroup: replace its rows of Q with those of this work tile."""
    fwd_fp8.sync_warpgroup(warp)
    for r, line in enumerate(tile.query_lines(problem, tile.row + WARP_ROWS * warp)):
        row_gather.load_line(line, 0, Q, WARP_ROWS * warp + fragments.row(r))
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    tma.publish()
    fwd_fp8.sync_warpgroup(warp)
