"""The producer warp of the serving stages: it loads the KV cache, in blocks of 16 keys.

No block straddles two pages, so TMA can fetch each from wherever the page table says. A cache with
no pages is read in the same way. In both, a ragged tensor map stops at the sequence's end
(`features.varlen`).
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.paged_kv import PAGE_MAPS, Gather, GatherMaker, end_of_block
from flash_ladder.features.split_kv import Serving
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord, is_below
from flash_ladder.hardware.smem import rows_of
from flash_ladder.sm120.work import CONSUMERS, Work

BLOCK = WARP_ROWS


@dataclass(frozen=True)
class Maps:
    K: Gather
    V: Gather

    @staticmethod
    def of(problem: Serving, cfg: Config) -> "Maps":
        def tiles(tensor: cute.Tensor) -> Gather:
            width = -(-tensor.shape[1] // cfg.pad_to) * cfg.pad_to
            return GatherMaker(PAGE_MAPS).for_loads(tensor, (cfg.tile_k, width))

        return Maps(tiles(problem.forward.K), tiles(problem.forward.V))

    def open(self, cfg: Config, work: Work) -> Channel:
        """Open the channel. A slot holds a tile each of K and V, which one team of warps reads."""
        # A team that shared a slot would miss some of its laps, and mistake one for another.
        assert cfg.slots % CONSUMERS == 0
        stream = [self.K, self.V], cfg.slots
        return Channel.open_all(stream, consumer_warps=CONSUMERS // work.teams)[0]


@dataclass(frozen=True)
class Located:
    """A `Gatherable` tile of K or V, in which each lane has already looked up one block."""

    coord: TileCoord
    is_missing: Boolean

    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean]:
        return self.coord, self.is_missing


@cute.jit
def locate(problem: Serving, work: Work, key: Int32) -> Located:
    """Look up the block of 16 keys that starts at `key`. It lies in the same place in K and V."""
    entry, start = work.k.batch, work.k.start
    end = end_of_block(key, work.mask.low, work.k.length)
    if problem.page_table.address != 0:
        logical_page = key >> problem.page_shift
        entry, start = Int32(0), -(logical_page << problem.page_shift)
        if key < end:
            entry = problem.page_table.read(Int32, work.sequence, logical_page)
    is_missing = ~is_below(entry, problem.forward.K.shape[3])
    problem.forward.shape.log.report_if(is_missing, "page_table", work.sequence, entry)
    return Located(
        PAGE_MAPS.coord(SeqlenInfo(entry, start, end, Int32(0)), key, work.head_kv), is_missing
    )


@cute.jit
def produce(problem: Serving, work: Work, channel: Channel) -> None:
    """The producer warp's loop. It reads the page table before it waits for a slot."""
    mine = cutlass.min(BLOCK * cute.arch.lane_idx(), work.keys.size - BLOCK)
    for step in cutlass.range(work.keys.count, unroll=1):
        tile = locate(problem, work, work.keys.start(step) + mine)
        channel.load(step, tile, tile)


def wait(channel: Channel, step: Int32) -> list[list[cute.Tensor]]:
    """Wait for that step's tiles, and return the 16-key blocks of K and those of V."""
    return [
        [rows_of(tile, BLOCK, b) for b in range(cute.size(tile, mode=[0]) // BLOCK)]
        for tile in channel.wait_all(step)
    ]
