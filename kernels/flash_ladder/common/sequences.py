"""Where each sequence's rows lie: in a batch entry of its own, or packed end to end."""

from dataclasses import dataclass, replace

from cutlass import Int32, Int64, cute

from flash_ladder.common.error_log import is_below
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.pointers import global_array, quotient

Corner = tuple[Int32, Int32, Int32]
"""Where a tile of a tensor starts: `(row, head, batch)`."""


@dataclass(frozen=True)
class Span:
    """The rows of one sequence that are in use. Packed tensors have a batch of one."""

    batch: Int32
    start: Int32
    length: Int32
    scratch_start: Int32
    """Its first row in the backward's scratch, where each sequence starts on a multiple of 16."""

    def corner(self, row: Int32, head: Int32) -> Corner:
        return self.start + row, head, self.batch

    @property
    def in_scratch(self) -> "Span":
        """Its rows there, padding included."""
        padded = cute.ceil_div(self.length, WARP_ROWS) * WARP_ROWS
        return replace(self, start=self.scratch_start, length=padded)

    def matrix(self, tensor: cute.Tensor, head: Int32) -> cute.Tensor:
        """One head of this sequence in Q, K, V or the like: `(length, dim)`."""
        whole = cute.domain_offset((self.start, 0), tensor[None, None, head, self.batch])
        return cute.make_tensor(
            whole.iterator, cute.make_layout((self.length, whole.shape[1]), stride=whole.stride)
        )

    def vector(self, tensor: cute.Tensor, head: Int32) -> cute.Tensor:
        """The same in LSE: `(length,)`."""
        first = tensor[None, head, self.batch].iterator + self.start
        return cute.make_tensor(first, cute.make_layout(self.length))


@dataclass(frozen=True)
class Dense:
    """Each sequence fills its batch entry."""

    batch: Int32
    extent: Int32

    def span(self, sequence: Int32) -> Span:
        return Span(sequence, Int32(0), self.extent, Int32(0))

    def tiles(self, size: int) -> tuple[Int32, Int32]:
        """Tiles are numbered by `(group, place)`. How many groups, and how many places in each."""
        return self.batch, cute.ceil_div(self.extent, size)

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        """That tile's sequence, and its number within the sequence."""
        return group, place


@dataclass(frozen=True)
class Ragged:
    """Sequences have their own lengths, which are read from global memory."""

    batch: Int32
    extent: Int32
    """Rows in each of the tensor's batch entries."""
    offsets: Int64
    """The address of a checked `cu_seqlens`, or 0 if each sequence has its own batch entry."""
    used: Int64
    """The address of `seqused`, or 0 if each is used whole."""

    @cute.jit
    def span(self, sequence: Int32) -> Span:
        batch, start, length, scratch_start = Int32(sequence), Int32(0), self.extent, Int32(0)
        if self.offsets != 0:
            batch, start = Int32(0), self._offset(sequence)
            length = self._offset(sequence + 1) - start
            scratch_start = (quotient(start, WARP_ROWS) + sequence) * WARP_ROWS
        if self.used != 0:
            used = global_array(Int32, self.used)[sequence]
            length = used if is_below(used, length + 1) else Int32(0)  # see `poison`
        return Span(batch, start, length, scratch_start)

    @cute.jit
    def used_as_given(self, sequence: Int32) -> Int32:
        """The sequence's entry in `seqused`, even if it is out of range, or 0 with no table."""
        used = Int32(0)
        if self.used != 0:
            used = global_array(Int32, self.used)[sequence]
        return used

    @cute.jit
    def tiles(self, size: int) -> tuple[Int32, Int32]:
        """One group. The host cannot see the lengths, so it allows each sequence a spare place."""
        rows = self.extent if self.offsets != 0 else self.batch * self.extent
        return Int32(1), rows // size + self.batch

    def locate(self, group: Int32, place: Int32, size: int) -> tuple[Int32, Int32]:
        sequence = self.search(place, size, spare=1)
        return sequence, place - self._first_place(sequence, size, spare=1)

    @cute.jit
    def search(self, place: Int32, size: int, spare: int) -> Int32:
        """The last sequence whose first place is not after `place`, by bisection."""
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


Sequences = Dense | Ragged
