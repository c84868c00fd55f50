"""Varlen: sequences of different lengths, and ragged tensor maps that stop TMA at their ends.

`VarlenSeqlens` reads each sequence's start and length from `cu_seqlens` and `seqused`.

A plain tensor map stops only at the end of the tensor. But what follows a sequence may be NaN, and
a mask does not help: 0 times NaN is NaN. So a *ragged* tensor map describes only a short *view*, at
least a tile tall, and two more coordinates slide that view through memory. They are set so that the
view ends where the sequence does:

    memory     . . . . s s s s s s s s s s N N N N       s: the sequence
    view                         [ . . . . ]
    tile                             [ s s 0 0 ]         what sticks out loads as zeros

The view may then start before the tensor, though no tile reaches in there. The map's own address
cannot be moved back to allow for that, because a load faults unless it is valid. But the two
coordinates spell a whole 64-bit offset, which wraps round as a negative one should.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import cutlass
from cutlass import Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Shape
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord, global_array, is_below, quotient
from flash_ladder.hardware.tma import TensorMap

# What a whole warp loaded is the same in every lane. Told so, ptxas keeps it in one register.
uniform = cute.arch.make_warp_uniform

_SHIFTS, _BITS = (4, 34), 30  # the coordinates are bits 4 to 33, and 34 to 63, of an offset


@dataclass(frozen=True)
class VarlenSeqlens:
    """Sequences that each have their own length, which is read from global memory."""

    batch: Int32
    extent: Int32
    """Rows in each of the tensor's batch entries."""
    offsets: Int64
    """The address of a checked `cu_seqlens`, or 0 if each sequence has its own batch entry."""
    used: Int64
    """The address of `seqused`, or 0 if every sequence uses all of its rows."""

    is_varlen: ClassVar[bool] = True

    @cute.jit
    def info(self, sequence: Int32) -> SeqlenInfo:
        batch, start, length, scratch_start = Int32(sequence), Int32(0), self.extent, Int32(0)
        if self.offsets != 0:
            batch, start = Int32(0), self._offset(sequence)
            length = self._offset(sequence + 1) - start
            scratch_start = (quotient(start, WARP_ROWS) + sequence) * WARP_ROWS
        if self.used != 0:
            used = global_array(Int32, self.used)[sequence]
            length = used if is_below(used, length + 1) else Int32(0)  # see `bad_tables`
        return SeqlenInfo(batch, start, length, scratch_start)

    @cute.jit
    def used_as_given(self, sequence: Int32) -> Int32:
        """The sequence's entry in `seqused`, even if it is out of range, or 0 with no table."""
        used = Int32(0)
        if self.used != 0:
            used = global_array(Int32, self.used)[sequence]
        return used

    @cute.jit
    def tiles(self, size: int) -> tuple[Int32, Int32]:
        """One group of tiles. The host cannot see the lengths, so each sequence gets a spare."""
        rows = self.extent if self.offsets != 0 else self.batch * self.extent
        return Int32(1), rows // size + self.batch

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        sequence = self.search(place, size, spare=1)
        return sequence, place - self._first_place(sequence, size, spare=1)

    @cute.jit
    def search(self, place: Int32, size: int, spare: int) -> Int32:
        """Find the last sequence whose first tile is not after `place`, by binary search."""
        low, high = Int32(0), self.batch
        while high - low > 1:
            middle = (low + high) >> 1
            before = self._first_place(middle, size, spare) <= place
            low, high = middle if before else low, high if before else middle
        return low

    @cute.jit
    def _first_place(self, sequence: Int32, size: int, spare: int) -> Int32:
        start = sequence * self.extent
        if self.offsets != 0:
            start = self._offset(sequence)
        return quotient(start, size) + spare * sequence

    def _offset(self, sequence: Int32) -> Int32:
        return global_array(Int32, self.offsets)[sequence]


@dataclass(frozen=True)
class RaggedTensorMap(TensorMap):
    """A tensor map that stops at a sequence's end. It takes coordinates from `RaggedMaps.coord`."""

    strides: tuple[Int64, ...]
    """In bytes: to the tensor's next row, next head and next batch entry."""

    def slide(self, coord: Any) -> TileCoord:
        """Turn such a coordinate into TMA's: the row, and the two halves of the view's offset."""
        row, view_coord = coord
        offset = sum(Int64(i) * step for i, step in zip(view_coord, self.strides, strict=True))
        low, high = (Int32(offset >> shift) & (2**_BITS - 1) for shift in _SHIFTS)
        return row, low, high

    @property
    def plain(self) -> TensorMap:
        """The same descriptor as a plain `TensorMap`, which takes the coordinates from `slide`."""
        return TensorMap(self.atom, self.coordinates, self.tile_shape, self.swizzled)

    def _partition(
        self, buffer: cute.Tensor, coord: Any, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        return super()._partition(buffer, self.slide(coord), column)


@dataclass(frozen=True)
class RaggedMaps:
    """Makes ragged tensor maps, and the tile coordinates that they take."""

    rows: cutlass.Constexpr[int]
    """The height of the view, which is at least that of a tile."""
    needed: cutlass.Constexpr[bool]
    """False if every sequence ends with its tensor. Maps and coordinates are then plain."""

    def for_loads(
        self,
        tensor: cute.Tensor,
        tile_shape: tuple[int, int],
        swizzled: bool = True,
        multicast: bool = False,
    ) -> TensorMap:
        made = TensorMap.for_loads(self._view(tensor), tile_shape, swizzled, multicast)
        return self._ragged(made, tensor)

    def for_stores(self, tensor: cute.Tensor, tile_shape: tuple[int, int]) -> TensorMap:
        return self._ragged(TensorMap.for_stores(self._view(tensor), tile_shape), tensor)

    def coord(self, info: SeqlenInfo, row: Int32, head: Int32) -> Any:
        """The tile's first row within the view, and the view's own coordinate in the tensor."""
        if not self.needed:
            return info.coord(row, head)
        above = self.rows - cutlass.max(cutlass.min(info.length - row, self.rows), 0)
        return above, (info.start + row - above, head, info.batch)

    def _view(self, tensor: cute.Tensor) -> cute.Tensor:
        """The tensor as TMA sees it: the view's rows and columns, and two modes that slide it."""
        if not self.needed:
            return tensor
        # These sizes are run-time numbers, lest the DSL merge neighbouring modes.
        shape = Int32(self.rows), tensor.shape[1], Int32(2**_BITS), Int32(2**_BITS)
        slides = ((8 << shift) // tensor.element_type.width for shift in _SHIFTS)
        stride = *tensor.stride[:2], *(cute.assume(Int64(each), divby=4) for each in slides)
        return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride))

    def _ragged(self, made: TensorMap, tensor: cute.Tensor) -> TensorMap:
        if not self.needed:
            return made
        size = tensor.element_type.width // 8
        strides = tuple(Int64(tensor.stride[mode]) * size for mode in (0, 2, 3))
        return RaggedTensorMap(**vars(made), strides=strides)


@dataclass(frozen=True)
class RaggedSeqlenInfo(SeqlenInfo):
    """Seqlen info whose tile coordinates suit a ragged tensor map."""

    maps: cutlass.Constexpr[RaggedMaps]

    def coord(self, row: Int32, head: Int32) -> TileCoord:
        return self.maps.coord(self, row, head)


@dataclass(frozen=True)
class RaggedSeqlens(VarlenSeqlens):
    """Varlen sequences that give a `RaggedSeqlenInfo`, whose numbers are warp-uniform."""

    maps: cutlass.Constexpr[RaggedMaps]

    def info(self, sequence: Int32) -> SeqlenInfo:
        fields = {name: uniform(value) for name, value in vars(super().info(sequence)).items()}
        return RaggedSeqlenInfo(**fields, maps=self.maps)

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        sequence, index = super().locate(group, place, size)
        return uniform(sequence), uniform(index)


def maps(cfg: Config) -> RaggedMaps:
    """The maker of a kernel's tensor maps, for tiles of up to 128 rows: ragged if it is varlen."""
    return RaggedMaps(128, cfg.has("varlen"))


def for_ragged_maps(cfg: Config, shape: Shape) -> Shape:
    """The same shape, with tile coordinates that suit the tensor maps of `maps(cfg)`."""
    if not cfg.has("varlen"):
        return shape
    queries, keys = (
        RaggedSeqlens(**vars(side), maps=maps(cfg)) for side in (shape.queries, shape.keys)
    )
    return replace(shape, queries=queries, keys=keys)
