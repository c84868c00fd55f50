"""Load a tile *band* by band: 16 rows at a time, each from a place of its own."""

from dataclasses import dataclass, replace
from typing import Protocol, cast

import cutlass
from cutlass import Int32, cute

from flash_ladder.common import shared_memory
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.sequences import Corner
from flash_ladder.sm90.clipping import Frame, FramedMap


class Banded(Protocol):
    """In place of a tile's corner."""

    def corner_of(self, band: Int32) -> Corner: ...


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
        shape, bands = self.pieces.tile_shape, self.tile_shape[0] // WARP_ROWS
        mine = self.pieces.slide(tile.corner_of(cutlass.min(cute.arch.lane_idx(), bands - 1)))
        for band in cutlass.range(bands, unroll=4):
            corner = tuple(cute.arch.shuffle_sync(number, band) for number in mine)
            for strip in cutlass.range_constexpr(self.tile_shape[1] // shape[1]):
                piece = cute.local_tile(buffer, shape, (band, strip))
                self.pieces.plain.load(corner, piece, barrier, column=strip * shape[1])
