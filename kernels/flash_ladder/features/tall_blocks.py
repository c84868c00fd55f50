"""Load a serving stage's tile in two copies rather than eight, where its pages allow.

`paged_kv.Gather` takes any page of 16 keys, and so issues a copy for each 16. That is several
hundred instructions a step, which an e4m3 kernel cannot spare: the producer shares a warp scheduler
with consumers that are short of issue slots already.
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from flash_ladder.features.kv_cache import Blocks
from flash_ladder.features.paged_kv import Gather
from flash_ladder.features.serving import Serving
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.tma import TensorMap

_TALL = 64


@dataclass(frozen=True)
class TallBlocks:
    """Takes the place of a `Gather`, and leaves to it any tile that is not all there."""

    gather: Gather
    tall: TensorMap
    """The plain map of one copy: 64 rows of one swizzle strip."""
    pages_allow: Boolean

    @staticmethod
    def of(problem: Serving, tensor: cute.Tensor, gather: Gather) -> "TallBlocks":
        tall = TensorMap.for_loads(tensor, (_TALL, gather.pieces.tile_shape[1]))
        pages_allow = (problem.page_table.address == 0) | (problem.page_size.divisor % _TALL == 0)
        return TallBlocks(gather, tall, pages_allow)

    def allocate(self, tiles: int) -> cute.Tensor:
        return self.gather.allocate(tiles)

    def prefetch(self) -> None:
        self.gather.prefetch()
        self.tall.prefetch()

    @cute.jit
    def load(self, blocks: Blocks, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        """One warp, in which each lane has looked up one block of 16 keys."""
        rows_cut_off, gather = blocks.coord[0], self.gather
        if self.pages_allow & cute.arch.vote_all_sync((rows_cut_off == 0) & ~blocks.is_missing):
            self._copy(blocks.coord[1], buffer, barrier)
        else:
            gather.load(blocks, buffer, barrier)

    def _copy(self, mine: tuple[Int32, ...], buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        (rows, columns), shape = self.gather.tile_shape, self.tall.tile_shape
        for top in range(0, rows, _TALL):
            row, head, entry = (cute.arch.shuffle_sync(each, top // WARP_ROWS) for each in mine)
            for strip, column in enumerate(range(0, columns, shape[1])):
                piece = cute.local_tile(buffer, shape, (top // _TALL, strip))
                self.tall.load((row, head, entry), piece, barrier, column)
