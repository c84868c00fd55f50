"""Make TMA stop at the end of a sequence, and not only at the end of the tensor.

What follows a sequence may be NaN, and a mask does not help: 0 times NaN is NaN. So the tensor map
describes only a frame, at least a tile tall, and two more coordinates slide that frame through
memory. They are set so that the frame ends where the sequence does:

    memory     . . . . s s s s s s s s s s N N N N       s: the sequence
    frame                        [ . . . . ]
    tile                             [ s s 0 0 ]         what sticks out loads as zeros

The frame may then start before the tensor, though no tile reaches in there. The map's own address
cannot be moved back to allow for that, because a load faults unless it is valid. But the two
coordinates spell a whole 64-bit offset, which wraps round as a negative one should.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Shape
from flash_ladder.common.sequences import Corner, Ragged, Span
from flash_ladder.sm90.tma import TensorMap

# What a whole warp loaded is the same in every lane. Told so, ptxas keeps it in one register.
uniform = cute.arch.make_warp_uniform

_SHIFTS, _BITS = (4, 34), 30  # the coordinates are bits 4 to 33, and 34 to 63, of an offset


@dataclass(frozen=True)
class FramedMap(TensorMap):
    """Takes the corners that a `Frame` gives."""

    strides: tuple[Int64, ...]
    """In bytes: to the tensor's next row, next head and next batch entry."""

    def slide(self, corner: Any) -> Corner:
        """That corner as TMA takes it."""
        row, frame_corner = corner
        offset = sum(Int64(i) * step for i, step in zip(frame_corner, self.strides, strict=True))
        low, high = (Int32(offset >> shift) & (2**_BITS - 1) for shift in _SHIFTS)
        return row, low, high

    @property
    def plain(self) -> TensorMap:
        """Takes the corners that `slide` gives."""
        return TensorMap(self.atom, self.coordinates, self.tile_shape, self.swizzled)

    def _partition(
        self, buffer: cute.Tensor, corner: Any, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        return super()._partition(buffer, self.slide(corner), column)


@dataclass(frozen=True)
class Frame:
    rows: cutlass.Constexpr[int]
    """At least those of a tile."""
    needed: cutlass.Constexpr[bool]
    """False if every sequence ends with its tensor. Then nothing here changes anything."""

    def for_loads(
        self, tensor: cute.Tensor, tile_shape: tuple[int, int], swizzled: bool = True
    ) -> TensorMap:
        return self._framed(TensorMap.for_loads(self._over(tensor), tile_shape, swizzled), tensor)

    def for_stores(self, tensor: cute.Tensor, tile_shape: tuple[int, int]) -> TensorMap:
        return self._framed(TensorMap.for_stores(self._over(tensor), tile_shape), tensor)

    def corner(self, span: Span, row: Int32, head: Int32) -> Any:
        """The tile's first row within the frame, and the frame's own corner in the tensor."""
        if not self.needed:
            return span.corner(row, head)
        above = self.rows - cutlass.max(cutlass.min(span.length - row, self.rows), 0)
        return above, (span.start + row - above, head, span.batch)

    def _over(self, tensor: cute.Tensor) -> cute.Tensor:
        if not self.needed:
            return tensor
        # These sizes are run-time numbers, lest the DSL merge neighbouring modes.
        shape = Int32(self.rows), tensor.shape[1], Int32(2**_BITS), Int32(2**_BITS)
        slides = ((8 << shift) // tensor.element_type.width for shift in _SHIFTS)
        stride = *tensor.stride[:2], *(cute.assume(Int64(each), divby=4) for each in slides)
        return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride))

    def _framed(self, made: TensorMap, tensor: cute.Tensor) -> TensorMap:
        if not self.needed:
            return made
        size = tensor.element_type.width // 8
        strides = tuple(Int64(tensor.stride[mode]) * size for mode in (0, 2, 3))
        return FramedMap(**vars(made), strides=strides)


@dataclass(frozen=True)
class ClippedSpan(Span):
    """A sequence whose corners are those of a framed tensor map."""

    frame: cutlass.Constexpr[Frame]

    def corner(self, row: Int32, head: Int32) -> Corner:
        return self.frame.corner(self, row, head)


@dataclass(frozen=True)
class Clipped(Ragged):
    frame: cutlass.Constexpr[Frame]

    def span(self, sequence: Int32) -> Span:
        fields = {name: uniform(value) for name, value in vars(super().span(sequence)).items()}
        return ClippedSpan(**fields, frame=self.frame)

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        sequence, index = super().locate(group, place, size)
        return uniform(sequence), uniform(index)


def frame(cfg: Config) -> Frame:
    """One frame serves any tile that is no taller."""
    return Frame(128, cfg.has("ragged"))


def clipped(cfg: Config, shape: Shape) -> Shape:
    """So that its tiles' corners suit the tensor maps of `frame(cfg)`."""
    if not cfg.has("ragged"):
        return shape
    queries, keys = (
        Clipped(**vars(side), frame=frame(cfg)) for side in (shape.queries, shape.keys)
    )
    return replace(shape, queries=queries, keys=keys)
