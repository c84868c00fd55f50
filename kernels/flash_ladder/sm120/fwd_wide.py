"""sm120_fwd_wide: wide heads on warp MMA, with the head dim split over four warps.

WGMMA has 64 rows, however few heads there are. Warp MMA has 16, which is all that latent decoding
needs once tensor parallelism has left a card 8 or 16 heads. Hopper gains nothing by that, as such
a call waits for memory anyway. The other cards, from Ampere on, use this stage for every wide head.

A *team* of four warps shares 16 rows. Each warp holds a quarter of Q's columns, and so gets only a
part of each score. The team adds those parts through shared memory. Then each warp does the same
softmax, and sums a quarter of O's columns. A second team takes 16 more rows, if the tile has them.

The cost: the softmax runs four times, and 32 rows do little work on each byte of a long prompt.

    barrier           who arrives                  who waits       what becomes safe
    posted, loaded    see `features.split_tile`
    full              the producer and the copy    the consumers   reading a tile of K and V
    empty             each consumer warp           the producer    overwriting the slot
    team              each warp of the team        all four        reading the others' parts of S
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import kv_cache, split_kv
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import TileRing
from flash_ladder.features.stream_k import Batch, StreamKScheduler
from flash_ladder.hardware import copy, dependent_launch, fragments, mma, smem
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS, columns_from
from flash_ladder.hardware.row_gather import PolledChannel
from flash_ladder.hardware.smem import STRIP, transposed

TEAM, TEAMS = 4, 2
CONSUMERS = TEAM * TEAMS
PRODUCER, SCHEDULER = CONSUMERS, CONSUMERS + 1
WARPS = CONSUMERS + 2


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    early = dependent_launch.exists_on(cfg.spec.arch)
    kernel(cfg, problem, Sources.of(problem, cfg)).launch(
        grid=problem.grid.ctas, block=32 * WARPS, min_blocks_per_mp=1, stream=stream, use_pdl=early
    )
    split_kv.launch(cfg, problem, stream)


@dataclass(frozen=True)
class Parts:
    """Each warp's part of S. There are two slots, so that one barrier in each step is enough."""

    buffer: cute.Tensor

    @staticmethod
    def allocate(cfg: Config) -> "Parts":
        layout = cute.make_layout((4, 32, cfg.tile_k // 8, CONSUMERS, 2))
        return Parts(smem.allocate(Float32, layout))

    def add_up(self, S: cute.Tensor, n: Int32) -> None:
        """Replace this warp's part with the sum. All add in one order, and so get the same bits."""
        team, warps = (
            cute.arch.warp_idx() >> 2,
            self.buffer[None, cute.arch.lane_idx(), None, None, n & 1],
        )
        total = cute.make_tensor(S.iterator, warps.shape[:2])
        cute.autovec_copy(total, warps[None, None, cute.arch.warp_idx()])
        meet()
        part = cute.make_rmem_tensor_like(total)
        cute.autovec_copy(warps[None, None, TEAM * team], total)
        for member in range(1, TEAM):
            cute.autovec_copy(warps[None, None, TEAM * team + member], part)
            total.store(total.load() + part.load())


def meet() -> None:
    cute.arch.barrier(barrier_id=1 + (cute.arch.warp_idx() >> 2), number_of_threads=32 * TEAM)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    ring = TileRing.open(problem, cfg.tile_k, polls=cfg.has("gather"))
    batch, parts = Batch.open(problem.batch, WARPS), Parts.allocate(cfg)
    kind = PolledChannel if cutlass.const_expr(cfg.has("gather")) else Channel
    (channel,) = kind.open_all((sources.in_use, cfg.slots), consumer_warps=CONSUMERS)
    dependent_launch.wait(cfg.spec.arch)
    scheduler = StreamKScheduler.plan(cfg, problem, batch)
    dependent_launch.let_next_start(cfg.spec.arch)
    if cute.arch.warp_idx() == SCHEDULER:
        scheduler.post_all(ring)
    elif cute.arch.warp_idx() == PRODUCER:
        kv_cache.produce(cfg, problem, ring, channel, sets_pace=True)
    else:
        t, n = Int32(0), Int32(0)
        while ring.wait(t):
            tile = ring.tile(t)
            if tile.row + WARP_ROWS * (cute.arch.warp_idx() >> 2) < tile.rows:
                attend(cfg, ring, channel, parts, t, n)
            else:
                for step in cutlass.range(tile.keys.count, unroll=1):
                    channel.wait(n + step)  # a release before this would count towards the last lap
                    channel.release(n + step)
            t, n = t + 1, n + tile.keys.count


def my_strips(width: int) -> tuple[Int32, int]:
    """The first strip of this warp's quarter of that many columns, and how many a quarter has."""
    count = -(-width // (TEAM * STRIP))
    return count * (cute.arch.warp_idx() & TEAM - 1), count


@cute.jit
def attend(cfg: Config, ring: TileRing, channel: Channel, parts: Parts, t: Int32, n: Int32) -> None:
    problem, tile = ring.problem, ring.tile(t)
    row = tile.row + WARP_ROWS * (cute.arch.warp_idx() >> 2)
    (first_k, strips_k), (first_v, strips_v) = my_strips(cfg.width), my_strips(cfg.width_v)
    Q = copy.load_lines(tile.query_lines(problem, row), STRIP * strips_k, STRIP * first_k)
    O = fragments.zeros(STRIP * strips_v)
    softmax = Softmax.start(tile.scores(problem))
    meet()  # the team may have sat out an odd number of steps, and so use the same slot again

    for step in cutlass.range(tile.keys.count, unroll=1):
        tiles = channel.wait_all(n + step)
        K, V = tiles[0], tiles[-1]  # with the trait `latent`, these are one tile
        S = fragments.zeros(cfg.tile_k)
        for i in cutlass.range_constexpr(strips_k):
            if TEAM * STRIP * strips_k == cfg.width or STRIP * (first_k + i) < cfg.width:
                mma.gemm(S, columns_from(Q, STRIP * i, STRIP), smem.strips(K, first_k + i))
        parts.add_up(S, n + step)

        softmax.step(S, tile.mask, row, tile.keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)
        for i in cutlass.range_constexpr(strips_v):
            if TEAM * STRIP * strips_v == cfg.width_v or STRIP * (first_v + i) < cfg.width_v:
                mine = transposed(smem.strips(V, first_v + i))
                mma.gemm(columns_from(O, STRIP * i, STRIP), P, mine)
        channel.release(n + step, after_loads=True)

    tile = ring.tile(t)
    rows = split_kv.partials(problem, tile, row, softmax, O)
    split_kv.store_columns(problem, tile, row, rows, STRIP * first_v)
