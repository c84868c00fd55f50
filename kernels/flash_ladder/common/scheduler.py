"""Tile schedulers: cut a problem into work tiles, and decide the order in which CTAs take them.

A *work tile* is what a CTA does in one go: a resident tile, and the block range that streams past
it. It is a `QueryTile` in a forward and a `KeyTile` in a backward. A `Tiling` lists them all, and a
scheduler maps each `work_id` to one: `LinearScheduler` in plain order, `LptScheduler` longest
first.

A `work_id` is one number, not a 3-D index, because CUDA caps a grid's other two sides at 65,535.
"""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar, cast

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.mask import BlockRange, Mask
from flash_ladder.common.problem import Shape
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord, select

# A GPU has no integer divider. These turn a division into a multiplication, prepared on the host.
Divisor: TypeAlias = cute.FastDivmodDivisor


@dataclass(frozen=True)
class QueryTile:
    """A work tile: `size` queries of one head, against all the keys that they see."""

    size: cutlass.Constexpr[int]
    row: Int32
    head: Int32
    head_kv: Int32
    sequence: Int32
    q: SeqlenInfo
    k: SeqlenInfo
    mask: Mask
    block_mask: Any

    @property
    def exists(self) -> Boolean:
        """False for a spare tile. A varlen launch has some, as the host cannot see the lengths."""
        return self.row < self.q.length

    @property
    def rows(self) -> Int32:
        """How many rows the whole sequence has."""
        return self.q.length

    @property
    def queries(self) -> TileCoord:
        """The tile coordinate of this tile of Q."""
        return self.q.coord(self.row, self.head)

    def keys(self, key: Int32) -> TileCoord:
        """The tile coordinate of the block of K or V that starts at `key`."""
        return self.k.coord(key, self.head_kv)

    def row_block(self, index: Int32 | int) -> tuple[Int32, Int32]:
        """The first query and the head of the tile's index-th block of 16 rows."""
        return self.row + WARP_ROWS * index, self.head

    def block_range(self, tile_k: int) -> BlockRange:
        """The blocks of `tile_k` keys that these queries see."""
        if self.block_mask is not None:
            return self.block_mask.keys_of(self, tile_k)
        return self.mask.block_range(self.row, self.size, tile_k)


@dataclass(frozen=True)
class QueryBlockRange:
    """A backward's block range: the Q tiles that see a key tile, for each head of its GQA group.

    So one CTA sums dK and dV over the whole group, and they need no atomics. The rows go from first
    to last: under a causal mask that keeps the CTAs from all adding to the same rows of dQ.
    """

    rows: BlockRange
    head_kv: Int32
    group: Divisor

    @property
    def count(self) -> Int32:
        return self.rows.count * self.group.divisor

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        """The first query and the head of the Q tile that the loop takes at `step`."""
        block, member = divmod(Int32(step), self.group)
        row = self.rows.start(self.rows.count - 1 - block)
        return row, self.head_kv * self.group.divisor + member

    def is_partial(self, step: Int32 | int) -> bool:
        return False


@dataclass(frozen=True)
class KeyTile:
    """A work tile: `size` keys of one KV head, against all the queries that see them."""

    size: cutlass.Constexpr[int]
    key: Int32
    head_kv: Int32
    group: Divisor
    sequence: Int32
    q: SeqlenInfo
    k: SeqlenInfo
    mask: Mask
    block_mask: Any
    split: Any = field(default=None, kw_only=True)
    """A `features.split_q.Split`, if other work tiles share these keys and their queries."""

    @property
    def exists(self) -> Boolean:
        return self.has_keys if self.split is None else self.has_keys & self.split.exists

    @property
    def has_keys(self) -> Boolean:
        return self.key < self.k.length

    @property
    def keys(self) -> TileCoord:
        """The tile coordinate of this tile of K or V."""
        return self.k.coord(self.key, self.head_kv)

    @property
    def transposed_mask(self) -> Mask:
        return self.mask.transposed(self.q.length)

    def block_range(self, tile_q: int) -> QueryBlockRange:
        """The blocks of `tile_q` queries that this work tile's loop runs over."""
        whole = self.queries(tile_q)
        return whole if self.split is None else self.split.share_of(whole)

    def queries(self, tile_q: int) -> QueryBlockRange:
        """All the blocks of `tile_q` queries that see these keys."""
        if self.block_mask is not None:
            return self.block_mask.queries_of(self, tile_q)
        rows = self.transposed_mask.block_range(self.key, self.size, tile_q)
        return QueryBlockRange(rows, self.head_kv, self.group)


Tile = TypeVar("Tile", QueryTile, KeyTile)


@dataclass(frozen=True)
class Tiling(Generic[Tile]):
    """All the work tiles of a problem, as a table of `lines` by `per_line` places.

    A line is one head of one batch entry, so its tiles read the same K and V. With varlen, a line
    is one head of all the sequences.
    """

    size: cutlass.Constexpr[int]
    of_keys: cutlass.Constexpr[bool]
    from_end: cutlass.Constexpr[bool]
    shape: Shape
    lines: Int32
    per_line: Divisor
    heads: Divisor
    group: Divisor

    @staticmethod
    def queries(shape: Shape, size: int, from_end: bool = False) -> "Tiling[QueryTile]":
        """Cut the queries into tiles of `size` rows.

        With `from_end`, the tile that is partly empty is the first, and starts before row 0. Under
        a causal mask that is the cheapest one to waste.
        """
        return Tiling._make(shape, size, of_keys=False, from_end=from_end)

    @staticmethod
    def keys(shape: Shape, size: int) -> "Tiling[KeyTile]":
        """Cut the keys into tiles of `size` rows."""
        return Tiling._make(shape, size, of_keys=True, from_end=False)

    @staticmethod
    def _make(shape: Shape, size: int, of_keys: bool, from_end: bool) -> "Tiling":
        side, heads = (shape.keys, shape.heads_kv) if of_keys else (shape.queries, shape.heads)
        groups, per_line = side.tiles(size)
        divisors = map(Divisor, (per_line, heads, shape.heads // shape.heads_kv))
        return Tiling(size, of_keys, from_end, shape, groups * heads, *divisors)

    @property
    def count(self) -> Int32:
        return self.lines * self.per_line.divisor

    @property
    def has_spares(self) -> bool:
        """Whether some places may have no tile."""
        return self.shape.queries.is_varlen

    @property
    def are_alike(self) -> Boolean:
        """Whether all the tiles are sure to be about as long, so that sorting gains nothing."""
        shape = self.shape
        if shape.queries.is_varlen or shape.block_mask is not None:
            return Boolean(False)
        queries, keys = (side.info(Int32(0)).length for side in (shape.queries, shape.keys))
        mask, rows = shape.window.over(queries, keys), queries
        if self.of_keys:
            mask, rows = mask.transposed(queries), keys
        ends = Int32(0), rows - 1
        first, last = (mask.last(row) - cutlass.max(mask.first(row), 0) for row in ends)
        most = cutlass.max(first, last)
        return most - cutlass.min(first, last) <= most >> 2

    def tile(self, line: Int32, place: Int32) -> Tile:
        """The work tile at that place of that line."""
        shape = self.shape
        group, head = divmod(line, self.heads)
        side = shape.keys if self.of_keys else shape.queries
        sequence, index = side.locate(group, place, self.size)
        q, k = shape.queries.info(sequence), shape.keys.info(sequence)
        start, mask = index * self.size, shape.window.over(q.length, k.length)
        seen = sequence, q, k, mask, shape.block_mask
        if self.of_keys:
            return cast(Tile, KeyTile(self.size, start, head, self.group, *seen))
        if self.from_end:
            end = cute.ceil_div(q.length, 64) * 64  # so that no warpgroup straddles row 0
            start -= cute.ceil_div(q.length, self.size) * self.size - end
        return cast(Tile, QueryTile(self.size, start, head, head // self.group, *seen))


@dataclass(frozen=True)
class LinearScheduler(Generic[Tile]):
    """The plain tile scheduler: head by head, and each head from its first tile to its last."""

    tiling: Tiling[Tile]

    @property
    def count(self) -> Int32:
        return self.tiling.count

    def tile(self, work_id: Int32) -> Tile:
        return self.tiling.tile(*divmod(work_id, self.tiling.per_line))


@dataclass(frozen=True)
class LptScheduler(Generic[Tile]):
    """The LPT tile scheduler: longest processing time first, in an order that suits L2.

    Under a causal mask, late queries and early keys make the longest tiles, so they go first.

    Two aims pull apart here. L2 wants the running CTAs to share K and V, which means finishing one
    head before starting the next. An even finish wants every long tile started before any short
    one. But only the end of the order decides the finish. So heads go one by one, except the last
    few waves' worth, which are sorted together:

        head      0  0  0  0    1  1  1  1    2  3  2  3  2  3  2  3
        length    4  3  2  1    4  3  2  1    4  4  3  3  2  2  1  1

    If a head has only a few tiles, they then run at different times, and each reads K and V from
    memory. So tiles that are alike are not sorted at all.
    """

    tiling: Tiling[Tile]
    tail_lines: Divisor
    """How many of the last lines are sorted together."""

    TAIL_WAVES = 3

    @classmethod
    def of(cls, tiling: Tiling[Tile]) -> "LptScheduler[Tile]":
        tail_tiles = select(tiling.are_alike, Int32(1), cls.TAIL_WAVES * tiling.shape.sm_count)
        tail_lines = cute.ceil_div(tail_tiles, tiling.per_line.divisor)
        return cls(tiling, Divisor(cutlass.min(tail_lines, tiling.lines)))

    @property
    def count(self) -> Int32:
        return self.tiling.count

    def tile(self, work_id: Int32) -> Tile:
        line, rank = self._place(work_id)
        place = rank if self.tiling.of_keys else self.tiling.per_line.divisor - 1 - rank
        return self.tiling.tile(line, place)

    def is_spare(self, work_id: Int32) -> Boolean:
        """Whether that work id has no tile, which can happen with varlen and with splits."""
        if not self.tiling.has_spares:
            return Boolean(False)
        return (work_id < self.count) & ~self.tile(cutlass.min(work_id, self.count - 1)).exists

    @cute.jit
    def _place(self, work_id: Int32) -> tuple[Int32, Int32]:
        """The line of that work tile, and its rank in the line, where 0 is the longest."""
        per_line, front_lines = self.tiling.per_line, self.tiling.lines - self.tail_lines.divisor
        line, rank = divmod(work_id, per_line)
        if line >= front_lines:
            rank, line = divmod(work_id - front_lines * per_line.divisor, self.tail_lines)
            line += front_lines
        return line, rank
