"""Seqlen info: where each sequence's rows lie, in a batch entry of its own or packed (varlen)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

from cutlass import Int32, cute

from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord


@dataclass(frozen=True)
class SeqlenInfo:
    """Where one sequence starts, and how many rows it has. Packed tensors have a batch of one."""

    batch: Int32
    start: Int32
    length: Int32
    scratch_start: Int32
    """Its first row in the backward's scratch, where each sequence starts on a multiple of 16."""

    def coord(self, row: Int32, head: Int32) -> TileCoord:
        """The tile coordinate of the tile that starts at that row of this sequence."""
        return self.start + row, head, self.batch

    @property
    def in_scratch(self) -> "SeqlenInfo":
        """This sequence's rows in the backward's scratch tensors, padding included."""
        padded = cute.ceil_div(self.length, WARP_ROWS) * WARP_ROWS
        return replace(self, start=self.scratch_start, length=padded)

    def matrix(self, tensor: cute.Tensor, head: Int32) -> cute.Tensor:
        """One head of this sequence in Q, K, V or the like: `(length, dim)`."""
        whole = cute.domain_offset((self.start, 0), tensor[None, None, head, self.batch])
        return cute.make_tensor(
            whole.iterator, cute.make_layout((self.length, whole.shape[1]), stride=whole.stride)
        )

    def vector(self, tensor: cute.Tensor, head: Int32) -> cute.Tensor:
        """One head of this sequence in LSE: `(length,)`."""
        first = tensor[None, head, self.batch].iterator + self.start
        return cute.make_tensor(first, cute.make_layout(self.length))


class Seqlens(Protocol):
    """All the sequences of the queries, or of the keys: `FixedSeqlens`, or `features.varlen`'s."""

    is_varlen: ClassVar[bool]

    def info(self, sequence: Int32) -> SeqlenInfo: ...

    def tiles(self, size: int) -> tuple[Int32, Int32]:
        """How many groups of `size`-row tiles there are, and how many places in each group."""

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        """The sequence of the tile at `(group, place)`, and the tile's number within it."""


@dataclass(frozen=True)
class FixedSeqlens:
    """Sequences of one length, each of which fills its batch entry. Each is a group of tiles."""

    batch: Int32
    extent: Int32

    is_varlen: ClassVar[bool] = False

    def info(self, sequence: Int32) -> SeqlenInfo:
        return SeqlenInfo(sequence, Int32(0), self.extent, Int32(0))

    def tiles(self, size: int) -> tuple[Int32, Int32]:
        return self.batch, cute.ceil_div(self.extent, size)

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        return group, place
