"""Find and load the serving stages' tiles of K and V, from a cache with pages or without.

If no block of 16 keys straddles two pages, TMA fetches each block from wherever the page table
says, through a ragged tensor map that stops at the sequence's end (`paged_kv.Gather`). For other
page sizes, and on cards with no TMA, the trait `gather` has `cp.async` fetch each row.

Either way the table is read one step ahead, so that the producer does not wait for it.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.abi import NAN_ROW_OFFSET
from flash_ladder.common.config import Config
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.paged_kv import PAGE_MAPS, GatherMaker, end_of_block
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import Row, RowGather, my_row
from flash_ladder.hardware.scalars import TileCoord, is_below, select


@dataclass(frozen=True)
class Sources:
    """What loads K and V into a channel's slots."""

    K: Any
    V: Any
    """None with the trait `latent`."""

    @staticmethod
    def of(problem: Serving, cfg: Config) -> "Sources":
        def source(tensor: cute.Tensor) -> Any:
            shape = cfg.tile_k, -(-tensor.shape[1] // cfg.pad_to) * cfg.pad_to
            if cfg.has("gather"):
                return RowGather(tensor, shape)
            return GatherMaker(PAGE_MAPS).for_loads(tensor, shape)

        K, V = problem.forward.K, problem.forward.V
        return Sources(source(K), None if cfg.has("latent") else source(V))

    @property
    def in_use(self) -> list[Any]:
        return [self.K] if self.V is None else [self.K, self.V]


@dataclass(frozen=True)
class Key:
    """A key that one lane has looked up. It lies in the same place in K and in V."""

    problem: Serving
    tile: SplitTile
    index: Int32
    is_needed: Boolean
    entry: Int32
    """Its page, or with no pages its batch entry."""

    @property
    def row(self) -> Int32:
        in_page = divmod(self.index, self.problem.page_size)[1]
        return select(self.problem.page_table.address != 0, in_page, self.tile.k.start + self.index)

    @property
    def is_missing(self) -> Boolean:
        """Whether the page table names a page that the cache does not have."""
        return ~is_below(self.entry, self.problem.forward.K.shape[3])

    def report(self) -> None:
        log = self.problem.forward.shape.log
        log.report_if(self.is_missing, "page_table", self.tile.sequence, self.entry)


@dataclass(frozen=True)
class Blocks:
    """A `paged_kv.Gatherable` tile, in which each lane has already looked up one block."""

    coord: TileCoord
    is_missing: Boolean

    @staticmethod
    def of(key: Key) -> "Blocks":
        end = end_of_block(key.index, key.tile.mask.first_seen, key.tile.k.length)
        page = SeqlenInfo(key.entry, key.row - key.index, end, Int32(0))
        return Blocks(PAGE_MAPS.coord(page, key.index, key.tile.head_kv), key.is_missing)

    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean]:
        return self.coord, self.is_missing


@dataclass(frozen=True)
class KeyRows:
    """The `row_gather.Rows` of a tile, in which each lane has already looked up one key in 32."""

    keys: list[Key]

    def row(self, tensor: cute.Tensor, block: int) -> Row:
        """A row of NaN is read in place of a missing page's."""
        key = self.keys[block]
        offset, exists = Row.of(tensor, (key.row, key.tile.head_kv, key.entry), key.is_needed)
        nan_row = key.problem.forward.shape.log.address + NAN_ROW_OFFSET
        return Row(select(key.is_missing, nan_row - tensor.iterator.toint(), offset), exists)


@cute.jit
def produce(
    cfg: Config,
    problem: Serving,
    ring: TileRing,
    channel: Any,
    sets_pace: bool,
    prefetches_Q: bool = False,
) -> None:
    """A producer warp's loop, for a channel of K, of V, or of both.

    With `prefetches_Q`, it also has L2 fetch each work tile's Q, for a stage that loads that late.
    """
    t, n = Int32(0), Int32(0)
    while ring.wait(t):
        tile = ring.tile(t)
        entries = _look_up(cfg, problem, tile, Int32(0))
        if cutlass.const_expr(prefetches_Q):
            tile.prefetch_queries(problem, cfg.tile_q)
        for step in cutlass.range(tile.keys.count, unroll=1):
            found = _locate(cfg, problem, tile, step, entries)
            entries = _look_up(cfg, problem, tile, cutlass.min(step + 1, tile.keys.count - 1))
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


def _my_keys(cfg: Config, tile: SplitTile, step: Int32) -> list[tuple[Int32, Boolean]]:
    """The keys of that step which this lane looks up, each with whether it is to be loaded."""
    first = tile.keys.start(step)
    if cfg.has("gather"):
        mine = cutlass.min(my_row(), cfg.tile_k - 1)
        keys = (first + top + mine for top in range(0, cfg.tile_k, 32))
        return [(key, (key >= tile.mask.first_seen) & (key < tile.k.length)) for key in keys]
    key = first + cutlass.min(WARP_ROWS * cute.arch.lane_idx(), cfg.tile_k - WARP_ROWS)
    return [(key, key < end_of_block(key, tile.mask.first_seen, tile.k.length))]


def _look_up(cfg: Config, problem: Serving, tile: SplitTile, step: Int32) -> list[Int32]:
    """Start reading the `Key.entry` of those keys. Nothing here waits for the values."""
    return [_entry(problem, tile, *each) for each in _my_keys(cfg, tile, step)]


@cute.jit
def _entry(problem: Serving, tile: SplitTile, key: Int32, is_needed: Boolean) -> Int32:
    is_paged = problem.page_table.address != 0
    entry = Int32(0) if is_paged else tile.k.batch
    if is_paged & is_needed:
        entry = problem.page_table.read(Int32, tile.sequence, key // problem.page_size)
    return entry


def _locate(
    cfg: Config, problem: Serving, tile: SplitTile, step: Int32, entries: list[Int32]
) -> Blocks | KeyRows:
    """One warp: where that step's keys lie, given what `_look_up` found for it."""
    pairs = zip(_my_keys(cfg, tile, step), entries, strict=True)
    keys = [Key(problem, tile, *mine, entry) for mine, entry in pairs]
    for key in keys:
        key.report()
    return KeyRows(keys) if cfg.has("gather") else Blocks.of(*keys)


def rows_of_keys(problem: Serving, tile: SplitTile, index: Int32, is_needed: Boolean) -> KeyRows:
    """One warp: look up 32 keys that lie anywhere in the sequence, one in each lane."""
    key = Key(problem, tile, index, is_needed, _entry(problem, tile, index, is_needed))
    key.report()
    return KeyRows([key])
