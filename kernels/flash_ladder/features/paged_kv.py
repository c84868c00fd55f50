"""Sequences whose keys lie in pages. Their tiles are gathered band by band (`gather`)."""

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

PAGE_MAPS = RaggedMaps(WARP_ROWS, needed=True)  # a taller frame would slide off its page

# Load a tile *band* by band: 16 rows at a time, each from a place of its own.


class Gatherable(Protocol):
    """In place of a tile's corner."""

    def locate(self, row_block: Int32) -> tuple[TileCoord, Boolean | None]:
        """Where a band starts, and if it lies in a page, whether that page is missing."""


@dataclass(frozen=True)
class Gather:
    """In place of a `TensorMap`: loads a tile band by band."""

    pieces: RaggedTensorMap
    """Each is one band of one strip of the swizzle, and so contiguous in shared memory."""
    tile_shape: cutlass.Constexpr[tuple[int, int]]

    def allocate(self, tiles: int) -> cute.Tensor:
        return replace(self.pieces, tile_shape=self.tile_shape).allocate(tiles)

    def prefetch(self) -> None:
        self.pieces.prefetch()

    @cute.jit
    def load(self, tile: Gatherable, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        """Finding a band takes long, and may read a page table. So each lane finds one, at once."""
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
    """One warp plays TMA's part: it writes the tile, and counts its bytes off the barrier."""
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
    """Where to clip the band that starts at `key`. If that leaves nothing, it needs no page.

    Servers free the pages that lie wholly behind the window, so those are clipped away too.
    """
    return length if key + WARP_ROWS > first_seen else Int32(0)


@dataclass(frozen=True)
class PagedSeqlens(VarlenSeqlens):
    table: cute.Tensor
    page_size: Divisor
    pool: Int32
    """How many pages the cache has."""
    log: ErrorLog

    @staticmethod
    def of(problem: Forward, keys: VarlenSeqlens) -> "PagedSeqlens":
        """`keys` took each page for a batch entry."""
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
    """Its `batch` is its row of the page table."""

    cache: PagedSeqlens


@dataclass(frozen=True)
class PagedTile:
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
    """For K and V in a kernel that is compiled either for pages or for none."""
    return GatherMaker(PAGE_MAPS) if cfg.has("paged") else varlen.maps(cfg)
