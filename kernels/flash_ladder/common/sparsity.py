"""A block mask: for each resident tile, lists of the tiles that it sees in part and in full.

The lists are FlexAttention's. A tile in neither is never loaded, and one in the second is not
masked. The band's mask still applies to all of them, but skips none.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.sequences import Span


@dataclass(frozen=True)
class Listed:
    """In place of `Visits`: the tiles of one row's partial blocks, then of its full ones."""

    lists: "Lists"
    row: tuple[Int32, Int32, Int32]
    end: Int32
    """Where the first tile past the sequence's end starts. The band's mask hides all of it."""
    size: cutlass.Constexpr[int]

    @property
    def count(self) -> Int32:
        return cutlass.max(self._blocks * self._tiles_in_block, 1)

    @cute.jit
    def start(self, step: Int32 | int) -> Int32:
        """With nothing left to visit, this is a tile that is wholly masked."""
        entry, part = Int32(step) // self._tiles_in_block, Int32(step) % self._tiles_in_block
        lists, start = self.lists, self.end
        if entry < self._blocks:
            block = Int32(0)
            if entry < self._partials:
                block = lists.partial[*self.row, entry]
            else:
                block = lists.full[*self.row, entry - self._partials]
            start = (block * self._tiles_in_block + part) * self.size
        return cutlass.max(cutlass.min(start, self.end), 0)

    def is_partial(self, step: Int32 | int) -> Boolean:
        return step < self._partials * self._tiles_in_block

    @property
    def _partials(self) -> Int32:
        return _counted(self.lists.partial_counts[self.row], self.lists.partial)

    @property
    def _blocks(self) -> Int32:
        return self._partials + _counted(self.lists.full_counts[self.row], self.lists.full)

    @property
    def _tiles_in_block(self) -> int:
        assert self.lists.block[1] % self.size == 0
        return self.lists.block[1] // self.size


def _counted(count: Int32, entries: cute.Tensor) -> Int32:
    """Clamped, so that a wrong count cannot lead outside the list."""
    return cutlass.max(cutlass.min(count, entries.shape[3]), 0)


@dataclass(frozen=True)
class Lists:
    """Counts are `(batch, heads, rows of blocks)`, and lists have one more mode."""

    block: cutlass.Constexpr[tuple[int, int]]
    """Its size along the resident side, and along the streamed."""
    partial_counts: cute.Tensor
    partial: cute.Tensor
    full_counts: cute.Tensor
    full: cute.Tensor

    def visits(self, sequence: Int32, head: Int32, row: Int32, streamed: Span, size: int) -> Listed:
        block_row = cutlass.min(row // self.block[0], self.partial.shape[2] - 1)
        end = cute.ceil_div(streamed.length, size) * size
        return Listed(self, (sequence, head, block_row), end, size)


@dataclass(frozen=True)
class BlockMask:
    of_keys: Lists
    """For each block of queries."""
    of_queries: Lists
    lengths: tuple[Int32, Int32]
    """The numbers of queries and keys that it was made for."""

    @staticmethod
    def of(tensors: list[cute.Tensor], block: tuple[int, int]) -> "BlockMask":
        of_keys, of_queries = Lists(block, *tensors[:4]), Lists(block[::-1], *tensors[4:8])
        return BlockMask(of_keys, of_queries, tensors[8].shape[:2])
