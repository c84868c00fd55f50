"""Find and load the serving stages' tiles of K and V, from a cache with pages or without.

If no block of 16 keys straddles two pages, TMA fetches each block from wherever the page table
says, through a ragged tensor map that stops at the sequence's end (`paged_kv.Gather`). For other
page sizes, and on cards with no TMA, the trait `gather` has `cp.async` fetch each row.

Either way the table is read before the producer waits for a slot, so that the two waits overlap.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.abi import NAN_ROW_OFFSET
from flash_ladder.common.config import Config
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.paged_kv import PAGE_MAPS, GatherMaker, end_of_block
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import Row, RowGather
from flash_ladder.hardware.scalars import TileCoord, is_below, select


@dataclass(frozen=True)
class Sources:
    """What loads K and V into a channel's slots."""

    K: Any
    V: Any

    @staticmethod
    def of(problem: Serving, cfg: Config) -> "Sources":
        def source(tensor: cute.Tensor) -> Any:
            shape = cfg.tile_k, -(-tensor.shape[1] // cfg.pad_to) * cfg.pad_to
            if cfg.has("gather"):
                return RowGather(tensor, shape)
            return GatherMaker(PAGE_MAPS).for_loads(tensor, shape)

        return Sources(source(problem.forward.K), source(problem.forward.V))


@dataclass(frozen=True)
class Place:
    """Where a key lies, which is the same in K and V."""

    entry: Int32
    """Its page, or with no pages its batch entry."""
    row: Int32
    is_needed: Boolean
    is_missing: Boolean
    """Whether the page table names a page that the cache does not have."""


@dataclass(frozen=True)
class Blocks:
    """A `paged_kv.Gatherable` tile, in which each lane has already looked up one block."""

    coord: TileCoord
    is_missing: Boolean

    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean]:
        return self.coord, self.is_missing


@dataclass(frozen=True)
class KeyRows:
    """The `row_gather.Rows` of a tile, in which each lane has already looked up one key in 32."""

    places: list[Place]
    head: Int32
    nan_row: Int64
    """The address of a row of NaN, which is read in place of a missing page's."""

    def row(self, tensor: cute.Tensor, block: int) -> Row:
        place = self.places[block]
        offset, exists = Row.of(tensor, (place.row, self.head, place.entry), place.is_needed)
        return Row(select(place.is_missing, self.nan_row - tensor.iterator.toint(), offset), exists)


@cute.jit
def produce(cfg: Config, problem: Serving, ring: TileRing, channel: Any, sets_pace: bool) -> None:
    """A producer warp's loop, for a channel of K, of V, or of both."""
    t, n = Int32(0), Int32(0)
    while ring.wait(t):
        tile = ring.tile(t)
        for step in cutlass.range(tile.keys.count, unroll=1):
            found = locate(cfg, problem, tile, tile.keys.start(step))
            channel.load(n + step, *[found] * len(channel.sources))
            if sets_pace & (step == 0) & (problem.page_table.address != 0):
                _prefetch_table(problem, tile)
        if cutlass.const_expr(sets_pace):
            ring.want_next()
        t, n = t + 1, n + tile.keys.count
    if cutlass.const_expr(cfg.has("gather")):
        channel.close()


@cute.jit
def _prefetch_table(problem: Serving, tile: SplitTile) -> None:
    """Bring the rest of the tile's page numbers into L2, lest each step wait on memory for them."""
    first, last = (tile.keys.start(step) // problem.page_size for step in (tile.keys.count - 1, 0))
    for back in cutlass.range(8 * cute.arch.lane_idx(), last - first, 8 * 32, unroll=1):
        address = problem.page_table.at(tile.sequence, last - 1 - back)
        cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])


def locate(cfg: Config, problem: Serving, tile: SplitTile, first: Int32) -> Blocks | KeyRows:
    """One warp: look up the tile of keys that starts at `first`."""
    lane, first_seen, length = cute.arch.lane_idx(), tile.mask.low, tile.k.length
    if cfg.has("gather"):
        keys = (first + cutlass.min(top + lane, cfg.tile_k - 1) for top in range(0, cfg.tile_k, 32))
        places = [_place(problem, tile, key, (key >= first_seen) & (key < length)) for key in keys]
        return KeyRows(places, tile.head_kv, problem.forward.shape.log.address + NAN_ROW_OFFSET)
    key = first + cutlass.min(WARP_ROWS * lane, cfg.tile_k - WARP_ROWS)
    end = end_of_block(key, first_seen, length)
    place = _place(problem, tile, key, key < end)
    page = SeqlenInfo(place.entry, place.row - key, end, Int32(0))
    return Blocks(PAGE_MAPS.coord(page, key, tile.head_kv), place.is_missing)


@cute.jit
def _place(problem: Serving, tile: SplitTile, key: Int32, is_needed: Boolean) -> Place:
    entry, row = tile.k.batch, tile.k.start + key
    if problem.page_table.address != 0:
        entry, (logical_page, row) = Int32(0), divmod(key, problem.page_size)
        if is_needed:
            entry = problem.page_table.read(Int32, tile.sequence, logical_page)
    is_missing = ~is_below(entry, problem.forward.K.shape[3])
    problem.forward.shape.log.report_if(is_missing, "page_table", tile.sequence, entry)
    return Place(entry, row, is_needed, is_missing)
