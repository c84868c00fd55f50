"""K and V on their way from the cache to the consumers, in blocks of 16 keys.

No block straddles two pages, so TMA can fetch each from wherever the page table says. A cache with
no pages is read in the same way. Either kind stops at the sequence's end (`sm90.clipping`).
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.sequences import Corner, Span
from flash_ladder.common.shared_memory import rows_of
from flash_ladder.sm90.channel import Channel
from flash_ladder.sm90.gather import Gather
from flash_ladder.sm90.pages import FRAME
from flash_ladder.sm120.problem import Serving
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
            return Gather.for_loads(FRAME, tensor, (cfg.tile_k, width))

        return Maps(tiles(problem.forward.K), tiles(problem.forward.V))

    def open(self, cfg: Config, work: Work) -> Channel:
        """A slot holds a tile of K and one of V. One team empties it."""
        # A team that shared a slot would miss some of its laps, and mistake one for another.
        assert cfg.slots % CONSUMERS == 0
        stream = [self.K, self.V], cfg.slots
        return Channel.open_all(stream, consumer_warps=CONSUMERS // work.teams)[0]


@dataclass(frozen=True)
class CachedTile:
    problem: Serving
    work: Work
    first: Int32

    @cute.jit
    def corner_of(self, band: Int32) -> Corner:
        problem, k, key = self.problem, self.work.k, self.first + BLOCK * band
        entry, start = k.batch, k.start
        if problem.page_table.address != 0:
            nth = key >> problem.page_shift
            entry, start = Int32(0), -(nth << problem.page_shift)
            if key < k.length:  # else all of the block is clipped, and the entry may be anything
                entry = problem.page_table.read(Int32, self.work.sequence, nth)
        return FRAME.corner(Span(entry, start, k.length, Int32(0)), key, self.work.head_kv)


@cute.jit
def produce(problem: Serving, work: Work, channel: Channel) -> None:
    """The producer warp's whole life."""
    for step in cutlass.range(work.keys.count, unroll=1):
        tile = CachedTile(problem, work, work.keys.start(step))
        channel.load(step, tile, tile)


def wait(channel: Channel, step: Int32) -> list[list[cute.Tensor]]:
    """That step's blocks of K, and of V."""
    return [
        [rows_of(tile, BLOCK, b) for b in range(cute.size(tile, mode=[0]) // BLOCK)]
        for tile in channel.wait_all(step)
    ]


def release(channel: Channel, step: Int32) -> None:
    cute.arch.sync_warp()  # one lane arrives for all, and so must come after their reads
    channel.release(step)
