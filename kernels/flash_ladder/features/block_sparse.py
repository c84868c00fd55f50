"""Block-sparse attention: a block mask lists the blocks that each work tile sees.

The lists are FlexAttention's, one of partial blocks and one of full blocks. A block in neither is
never loaded, and a full one skips the block mask's function. The causal or window mask still
applies to all of them, but skips none.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.scheduler import KeyTile, QueryTile
from flash_ladder.common.seqlens import SeqlenInfo


@dataclass(frozen=True)
class SparseBlockRange:
    """A block range under a block mask: the tiles of the partial blocks, then of the full ones."""

    lists: "Lists"
    row: tuple[Int32, Int32, Int32]
    """Which row of the lists this is: `(sequence, head, row of blocks)`."""
    end: Int32
    """Where the first tile past the sequence's end starts. `Mask` hides all of that tile."""
    size: cutlass.Constexpr[int]

    @property
    def count(self) -> Int32:
        return cutlass.max(self._blocks * self._tiles_in_block, 1)

    @cute.jit
    def start(self, step: Int32 | int) -> Int32:
        """The first row of the tile at `step`. Past the lists' end, it is a wholly masked tile."""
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

    @cute.jit
    def step_of(self, start: Int32) -> Int32:
        """The step whose tile starts at that row, or -1 if the lists have no such tile."""
        found = Int32(-1)
        for step in cutlass.range(self.count, unroll=1):
            found = step if self.start(step) == start else found
        return found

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
    """A list's count, clamped so that a wrong one cannot lead outside the list."""
    return cutlass.max(cutlass.min(count, entries.shape[3]), 0)


@dataclass(frozen=True)
class Lists:
    """The partial and full blocks that each row of blocks sees.

    Counts are `(batch, heads, rows of blocks)`, and lists have one more mode.
    """

    block: cutlass.Constexpr[tuple[int, int]]
    """A block's size along the resident side, and along the streamed side."""
    partial_counts: cute.Tensor
    partial: cute.Tensor
    full_counts: cute.Tensor
    full: cute.Tensor

    def block_range(
        self, sequence: Int32, head: Int32, row: Int32, streamed: SeqlenInfo, size: int
    ) -> SparseBlockRange:
        block_row = cutlass.min(row // self.block[0], self.partial.shape[2] - 1)
        end = cute.ceil_div(streamed.length, size) * size
        return SparseBlockRange(self, (sequence, head, block_row), end, size)


@dataclass(frozen=True)
class SparseQueryBlockRange:
    """A backward's block range under a block mask.

    Each head of the GQA group has its own list. The shorter ones are padded to the longest.
    """

    tile: KeyTile
    lists: Lists
    size: cutlass.Constexpr[int]

    @property
    def count(self) -> Int32:
        return self._longest() * self.tile.group.divisor

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        block, member = divmod(Int32(step), self.tile.group)
        return self._rows(member).start(block), self._head(member)

    def is_partial(self, step: Int32 | int) -> Boolean:
        block, member = divmod(Int32(step), self.tile.group)
        return self._rows(member).is_partial(block)

    @cute.jit
    def _longest(self) -> Int32:
        longest = Int32(0)
        for member in cutlass.range(self.tile.group.divisor, unroll=1):
            longest = cutlass.max(longest, self._rows(member).count)
        return longest

    def _head(self, member: Int32) -> Int32:
        return self.tile.head_kv * self.tile.group.divisor + member

    def _rows(self, member: Int32) -> SparseBlockRange:
        tile = self.tile
        return self.lists.block_range(
            tile.sequence, self._head(member), tile.key, tile.q, self.size
        )


@dataclass(frozen=True)
class BlockMask:
    """A block mask's lists, in both directions."""

    of_keys: Lists
    """The blocks of keys that each block of queries sees."""
    of_queries: Lists
    """The blocks of queries that see each block of keys."""
    lengths: tuple[Int32, Int32]
    """The numbers of queries and keys that it was made for."""

    def keys_of(self, tile: QueryTile, size: int) -> SparseBlockRange:
        return self.of_keys.block_range(tile.sequence, tile.head, tile.row, tile.k, size)

    def queries_of(self, tile: KeyTile, size: int) -> SparseQueryBlockRange:
        return SparseQueryBlockRange(tile, self.of_queries, size)

    @staticmethod
    def of(tensors: dict[str, cute.Tensor], block: tuple[int, int]) -> "BlockMask":
        """Build one from tensors that have FlexAttention's names."""

        def lists(side: str, block: tuple[int, int]) -> Lists:
            partial = tensors[f"{side}_num_blocks"], tensors[f"{side}_indices"]
            full = tensors[f"full_{side}_num_blocks"], tensors[f"full_{side}_indices"]
            return Lists(block, *partial, *full)

        return BlockMask(
            lists("kv", block), lists("q", block[::-1]), tensors["seq_lengths"].shape[:2]
        )
