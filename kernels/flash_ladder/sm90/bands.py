"""Tiles of Q whose bands of 16 rows come from different heads. `gather` loads them.

A warp never looks beyond its own band of Q, so the warps of a tile can belong to different heads.
Giving a tile all the heads of a group reads their K and V once, and leaves fewer warps idle when
a sequence is short. With three heads in the group:

    warp       0   1   2   3   4   5   6   7     0   1  ...
    head       0   1   2   0   1   2   0   1     2   0
    queries    0   0   0  16  16  16  32  32    32  48
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Int32

from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.mask import Visits
from flash_ladder.common.pointers import quotient
from flash_ladder.common.problem import Shape
from flash_ladder.common.resident import Divisor, QueryTile
from flash_ladder.common.scheduler import Tiling
from flash_ladder.common.sequences import Corner
from flash_ladder.common.sparsity import Listed
from flash_ladder.sm90.clipping import Clipped
from flash_ladder.sm90.pages import PagedSpan, PagedTile


@dataclass(frozen=True)
class GroupTile(QueryTile):
    """`row` counts the rows of `together` heads, band by band, and `head` is the first of those."""

    together: Divisor

    @property
    def exists(self) -> Boolean:
        return self.band(0)[0] < self.q.length

    @property
    def queries(self) -> Any:
        return self

    def locate(self, band: Int32) -> tuple[Corner, None]:
        return self.q.corner(*self.band(band)), None

    def keys(self, key: Int32) -> Any:
        if isinstance(self.k, PagedSpan):
            return PagedTile(self.k, key, self.head_kv, first_seen=self.mask.first(0))
        return super().keys(key)

    def band(self, index: Int32 | int) -> tuple[Int32, Int32]:
        down, member = divmod((self.row >> 4) + index, self.together)
        return WARP_ROWS * down, self.head + member

    def visits(self, tile_k: int) -> Visits | Listed:
        if self.block_mask is not None:
            return super().visits(tile_k)
        first, last = (self.band(i)[0] for i in (0, self.size // WARP_ROWS - 1))
        return self.mask.visits(first, last + WARP_ROWS - first, tile_k)


@dataclass(frozen=True)
class GroupRows(Clipped):
    """The queries' sequences, cut into tiles as if each had `together` times as many bands."""

    together: Int32

    def tiles(self, size: int) -> tuple[Int32, Int32]:
        tokens = super().tiles(1)[1] - self.batch
        return Int32(1), self._places_before(tokens, self.batch, size)

    def _first_place(self, sequence: Int32, size: int, spare: int) -> Int32:
        return self._places_before(super()._first_place(sequence, 1, 0), sequence, size)

    def _places_before(self, token: Int32, sequence: Int32, size: int) -> Int32:
        """Each sequence may end in a band that is partly empty, and in such a tile."""
        bands = (quotient(token, WARP_ROWS) + sequence) * self.together
        return quotient(bands, size // WARP_ROWS) + sequence


@dataclass(frozen=True)
class GroupTiling(Tiling[QueryTile]):
    together: Divisor

    @staticmethod
    def of(shape: Shape, size: int) -> "GroupTiling":
        """A block mask may differ from head to head, so under one each keeps its own tiles."""
        group = shape.heads // shape.heads_kv
        together = group if shape.block_mask is None else Int32(1)
        queries = GroupRows(**vars(shape.queries), together=together)
        plain = Tiling.queries(replace(shape, queries=queries, heads=shape.heads // together), size)
        return GroupTiling(**vars(plain), together=Divisor(together))

    def tile(self, line: Int32, place: Int32) -> QueryTile:
        tile = super().tile(line, place)
        first_head = {"head": tile.head * self.together.divisor}
        return GroupTile(**vars(tile) | first_head, together=self.together)
