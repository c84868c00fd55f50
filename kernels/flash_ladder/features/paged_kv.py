"""Paged KV: a sequence's keys lie in pages of the cache, which a page table lists.

A tile of keys may span several pages, so TMA cannot load it in one copy. `Gather` loads it in
blocks of 16 rows, each from a place of its own, and `PagedTile` looks those places up. PackGQA
loads its Q tiles with `Gather` too.
"""

from dataclasses import dataclass, replace
from typing import Protocol, cast

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import Divisor
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features import varlen
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.varlen import RaggedMaps, RaggedTensorMap, VarlenSeqlens
from flash_ladder.hardware import smem, tma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord, is_below
from flash_ladder.hardware.tma import MapMaker

PAGE_MAPS = RaggedMaps(WARP_ROWS, needed=True)  # a taller view would reach outside its page


class Gatherable(Protocol):
    """What `Gather` takes in place of a tile coordinate: it finds each block of 16 rows."""

    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean | None]:
        """That block's coordinate, and whether its page is missing (None if it is not paged)."""


@dataclass(frozen=True)
class Gather:
    """Takes the place of a `TensorMap`, and loads a tile with TMA copies of 16 rows each."""

    pieces: RaggedTensorMap
    """The map of one copy: 16 rows of one swizzle strip, which is contiguous in shared memory."""
    tile_shape: cutlass.Constexpr[tuple[int, int]]

    def allocate(self, tiles: int) -> cute.Tensor:
        return replace(self.pieces, tile_shape=self.tile_shape).allocate(tiles)

    def prefetch(self) -> None:
        self.pieces.prefetch()

    @cute.jit
    def load(self, tile: Gatherable, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        """One warp: start loading a tile, or fill it with NaN if one of its pages is missing.

        Finding a block is slow, and may read a page table. So each lane finds one, all at once.
        """
        row_block = cutlass.min(cute.arch.lane_idx(), self.tile_shape[0] // WARP_ROWS - 1)
        mine, is_missing = tile.locate(row_block)
        if cutlass.const_expr(is_missing is None):
            self._copy(mine, buffer, barrier)
        elif cute.arch.vote_ballot_sync(is_missing) != 0:
            _fill_with_nan(buffer, barrier)
        else:
            self._copy(mine, buffer, barrier)

    @cute.jit
    def _copy(self, mine: TileCoord, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        shape, mine = self.pieces.tile_shape, self.pieces.slide(mine)
        for row_block in cutlass.range(self.tile_shape[0] // WARP_ROWS, unroll=4):
            coord = tuple(cute.arch.shuffle_sync(number, row_block) for number in mine)
            for strip in cutlass.range_constexpr(self.tile_shape[1] // shape[1]):
                piece = cute.local_tile(buffer, shape, (row_block, strip))
                self.pieces.plain.load(coord, piece, barrier, column=strip * shape[1])


@dataclass(frozen=True)
class GatherMaker:
    """A `MapMaker` for tiles whose blocks of 16 rows each come from a place of their own."""

    maps: RaggedMaps

    def for_loads(
        self, tensor: cute.Tensor, tile_shape: tuple[int, int], swizzled: bool = True
    ) -> Gather:
        strip = smem.widest_strip(tensor.element_type, tile_shape[1])
        piece = WARP_ROWS, strip * 8 // tensor.element_type.width
        return Gather(
            cast(RaggedTensorMap, self.maps.for_loads(tensor, piece, swizzled)), tile_shape
        )


@cute.jit
def _fill_with_nan(buffer: cute.Tensor, barrier: cute.Pointer) -> None:
    """One warp, in place of TMA: write NaN to the tile, and count its bytes off the barrier."""
    size = cute.size(buffer) * buffer.element_type.width // 8
    first = cute.make_ptr(
        Int32, buffer.iterator.toint(), cutlass.AddressSpace.smem, assumed_align=4
    )
    words = cute.make_tensor(first, size // 4)
    for i in cutlass.range(cute.arch.lane_idx(), size // 4, 32, unroll=1):
        words[i] = Int32(-1)  # NaN in every float format
    tma.publish()
    with cute.arch.elect_one():
        cute.arch.fence_acq_rel_cta()  # `complete_tx` alone would not release the stores
        cute.arch.inline_ptx(
            f"mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [{{$r0}}], {size};",
            read_only_args=[barrier.toint()],
        )


@cute.jit
def end_of_block(key: Int32, first_seen: Int32, length: Int32) -> Int32:
    """The row at which to stop loading the block at `key`. If that leaves none, it needs no page.

    Servers free the pages that lie wholly behind the window, so blocks there are not loaded either.
    """
    return length if key + WARP_ROWS > first_seen else Int32(0)


@dataclass(frozen=True)
class PagedSeqlens(VarlenSeqlens):
    """The keys' sequences in a paged cache, with its page table."""

    table: cute.Tensor
    page_size: Divisor
    pool: Int32
    """How many pages the cache has."""
    log: ErrorLog

    @staticmethod
    def of(problem: Forward, keys: VarlenSeqlens) -> "PagedSeqlens":
        """Build these from `keys`, which took each page of the cache for a batch entry."""
        table = problem.page_table
        assert table is not None
        sequences = keys.batch, table.shape[1] * keys.extent, keys.offsets, keys.used
        return PagedSeqlens(
            *sequences, table, Divisor(keys.extent), problem.K.shape[3], problem.shape.log
        )

    def info(self, sequence: Int32) -> SeqlenInfo:
        return PagedSeqlenInfo(**vars(super().info(sequence)), cache=self)


@dataclass(frozen=True)
class PagedSeqlenInfo(SeqlenInfo):
    """The seqlen info of a paged sequence. Its `batch` is its row of the page table."""

    cache: PagedSeqlens


@dataclass(frozen=True)
class PagedTile:
    """A `Gatherable` tile of K or V, which starts at key `first` of a paged sequence."""

    keys: PagedSeqlenInfo
    first: Int32
    head: Int32
    first_seen: Int32
    """The first key that any query of the sequence sees."""

    @cute.jit
    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean]:
        keys, cache, key = self.keys, self.keys.cache, self.first + WARP_ROWS * row_block
        logical_page, key_in_page = divmod(key, cache.page_size)
        page, end = Int32(0), end_of_block(key, self.first_seen, keys.length)
        if key < end:
            page = cache.table[keys.batch, logical_page]
        is_missing = ~is_below(page, cache.pool)
        cache.log.report_if(is_missing, "page_table", keys.batch, page)
        return PAGE_MAPS.coord(
            SeqlenInfo(page, key_in_page - key, end, Int32(0)), key, self.head
        ), is_missing


def key_maps(cfg: Config) -> MapMaker:
    """The maker of K's and V's tensor maps: a gather for paged KV, and else `varlen.maps`."""
    return GatherMaker(PAGE_MAPS) if cfg.has("paged") else varlen.maps(cfg)
