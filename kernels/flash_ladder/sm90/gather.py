"""Load a tile *band* by band: 16 rows at a time, each from a place of its own."""

from dataclasses import dataclass, replace
from typing import Protocol, cast

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common import shared_memory
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.sequences import Corner
from flash_ladder.sm90 import tma
from flash_ladder.sm90.clipping import Frame, FramedMap


class Banded(Protocol):
    """In place of a tile's corner."""

    def locate(self, band: Int32) -> tuple[Corner, Boolean | None]:
        """Where a band starts, and if it lies in a page, whether that page is missing."""


@dataclass(frozen=True)
class Gather:
    """In place of a `TensorMap`: loads a tile band by band."""

    pieces: FramedMap
    """Each is one band of one strip of the swizzle, and so contiguous in shared memory."""
    tile_shape: cutlass.Constexpr[tuple[int, int]]

    @staticmethod
    def for_loads(frame: Frame, tensor: cute.Tensor, tile_shape: tuple[int, int]) -> "Gather":
        strip = shared_memory.widest_strip(tensor.element_type, tile_shape[1])
        piece = WARP_ROWS, strip * 8 // tensor.element_type.width
        return Gather(cast(FramedMap, frame.for_loads(tensor, piece)), tile_shape)

    def allocate(self, tiles: int) -> cute.Tensor:
        return replace(self.pieces, tile_shape=self.tile_shape).allocate(tiles)

    def prefetch(self) -> None:
        self.pieces.prefetch()

    @cute.jit
    def load(self, tile: Banded, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        """Finding a band takes long, and may read a page table. So each lane finds one, at once."""
        band = cutlass.min(cute.arch.lane_idx(), self.tile_shape[0] // WARP_ROWS - 1)
        mine, is_missing = tile.locate(band)
        if cutlass.const_expr(is_missing is None):
            self._copy(mine, buffer, barrier)
        elif cute.arch.vote_ballot_sync(is_missing) != 0:
            _fill_with_nan(buffer, barrier)
        else:
            self._copy(mine, buffer, barrier)

    @cute.jit
    def _copy(self, mine: Corner, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        shape, mine = self.pieces.tile_shape, self.pieces.slide(mine)
        for band in cutlass.range(self.tile_shape[0] // WARP_ROWS, unroll=4):
            corner = tuple(cute.arch.shuffle_sync(number, band) for number in mine)
            for strip in cutlass.range_constexpr(self.tile_shape[1] // shape[1]):
                piece = cute.local_tile(buffer, shape, (band, strip))
                self.pieces.plain.load(corner, piece, barrier, column=strip * shape[1])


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
