"""PackGQA: one tile of Q holds all the heads of a GQA group, in blocks of 16 rows.

A warp never looks beyond its own 16 rows of Q, so the warps of a tile can belong to different
heads. Giving a tile all the heads of a group reads their K and V once, and leaves fewer warps idle
when a sequence is short. `paged_kv.Gather` loads such a tile. With three heads in the group:

    warp       0   1   2   3   4   5   6   7     0   1  ...
    head       0   1   2   0   1   2   0   1     2   0
    queries    0   0   0  16  16  16  32  32    32  48
"""

from dataclasses import dataclass, replace
from typing import Any, cast

from cutlass import Boolean, Int32

from flash_ladder.common.config import Config
from flash_ladder.common.mask import BlockRange
from flash_ladder.common.problem import Forward, Shape
from flash_ladder.common.scheduler import Divisor, QueryTile, Tiling
from flash_ladder.features import paged_kv, varlen
from flash_ladder.features.paged_kv import PagedSeqlenInfo, PagedTile
from flash_ladder.features.varlen import RaggedSeqlens, VarlenSeqlens
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord, quotient
from flash_ladder.hardware.tma import MapMaker, TensorMap


@dataclass(frozen=True)
class PackGqaTile(QueryTile):
    """A work tile whose blocks of 16 rows rotate through `packed_heads` heads.

    `row` counts the packed rows of all those heads, and `head` is the first of them.
    """

    packed_heads: Divisor

    @property
    def exists(self) -> Boolean:
        return self.row_block(0)[0] < self.q.length

    @property
    def queries(self) -> Any:
        """The tile itself, in place of a coordinate: `paged_kv.Gather` asks it for each block."""
        return self

    def locate(self, row_block: Int32) -> tuple[TileCoord, None]:
        return self.q.coord(*self.row_block(row_block)), None

    def keys(self, key: Int32) -> Any:
        if isinstance(self.k, PagedSeqlenInfo):
            return PagedTile(self.k, key, self.head_kv, first_seen=self.mask.first_seen)
        return super().keys(key)

    def row_block(self, index: Int32 | int) -> tuple[Int32, Int32]:
        down, member = divmod((self.row >> 4) + index, self.packed_heads)
        return WARP_ROWS * down, self.head + member

    def block_range(self, tile_k: int) -> BlockRange:
        if self.block_mask is not None:
            return super().block_range(tile_k)
        first, last = (self.row_block(i)[0] for i in (0, self.size // WARP_ROWS - 1))
        return self.mask.block_range(first, last + WARP_ROWS - first, tile_k)


@dataclass(frozen=True)
class PackGqaSeqlens(RaggedSeqlens):
    """The queries' sequences, tiled as if each had `packed_heads` times as many 16-row blocks."""

    packed_heads: Int32

    def tiles(self, size: int) -> tuple[Int32, Int32]:
        tokens = super().tiles(1)[1] - self.batch
        return Int32(1), self._places_before(tokens, self.batch, size)

    def _first_place(self, sequence: Int32, size: int, spare: int) -> Int32:
        return self._places_before(super()._first_place(sequence, 1, 0), sequence, size)

    def _places_before(self, token: Int32, sequence: Int32, size: int) -> Int32:
        """A bound on the tiles before a sequence. Each may end in a part-empty block and tile."""
        row_blocks = (quotient(token, WARP_ROWS) + sequence) * self.packed_heads
        return quotient(row_blocks, size // WARP_ROWS) + sequence


@dataclass(frozen=True)
class PackGqaTiling(Tiling[QueryTile]):
    packed_heads: Divisor

    @staticmethod
    def of(shape: Shape, size: int) -> "PackGqaTiling":
        """Pack each GQA group, except under a block mask, which may differ from head to head."""
        group = shape.heads // shape.heads_kv
        packed_heads = group if shape.block_mask is None else Int32(1)
        queries = PackGqaSeqlens(**vars(shape.queries), packed_heads=packed_heads)
        plain = Tiling.queries(
            replace(shape, queries=queries, heads=shape.heads // packed_heads), size
        )
        return PackGqaTiling(**vars(plain), packed_heads=Divisor(packed_heads))

    def tile(self, line: Int32, place: Int32) -> QueryTile:
        tile = super().tile(line, place)
        first_head = {"head": tile.head * self.packed_heads.divisor}
        return PackGqaTile(**vars(tile) | first_head, packed_heads=self.packed_heads)


def tiling(cfg: Config, problem: Forward) -> Tiling[QueryTile]:
    """The work tiles of a top Hopper forward: with PackGQA if it is varlen, and else plain.

    Their coordinates suit the tensor maps of `query_maps` and `paged_kv.key_maps`.
    """
    if not cfg.has("varlen"):
        return Tiling.queries(problem.shape, cfg.tile_q, from_end=problem.shape.block_mask is None)
    shape = varlen.for_ragged_maps(cfg, problem.shape)
    if problem.page_table is not None:
        shape = replace(
            shape, keys=paged_kv.PagedSeqlens.of(problem, cast(VarlenSeqlens, shape.keys))
        )
    return PackGqaTiling.of(shape, cfg.tile_q)


def query_maps(cfg: Config) -> MapMaker:
    """The maker of the tensor map that loads the Q tiles of `tiling`."""
    return paged_kv.GatherMaker(varlen.maps(cfg)) if cfg.has("varlen") else TensorMap
