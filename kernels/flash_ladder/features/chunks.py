"""Cut Q, K or V into chunks, each some rows of one head, and number them for `quantize`.

A *group* is the chunks that share a descale: those of one sequence and one KV head. Their numbers
are consecutive. From the slowest to the fastest, a number gives

    entry      of a padded tensor. A packed one has a single entry.
    KV head
    slot       which rows
    member     which of the query heads that share the KV head

The host does not know where packed sequences start. So sequence `s`, from row `r` on, starts at
slot `r // chunk_rows + s`, which leaves each sequence enough slots, and at least one. That holds
for any offsets that never fall, and `Offsets.settle` makes such offsets of any table. So a bad
table still puts each row in exactly one chunk, and each chunk in exactly one group.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash_ladder.abi import REJECTED
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.check_seqlens import Offsets
from flash_ladder.hardware.scalars import divide, global_array, is_below, quotient, select


@dataclass(frozen=True)
class Group:
    index: Int32
    """Its place in a tensor of `(batch, heads_kv)`."""
    first: Int32
    """The number of its first chunk."""
    chunks: Int32
    length: Int32
    """The sequence's rows that are in use, or 0 if it is not sound."""
    is_sound: Boolean
    """Whether the tables that describe the sequence can be trusted."""


@dataclass(frozen=True)
class Chunk:
    number: Int32
    group: Group
    entry: Int32
    row: Int32
    head: Int32
    used: Int32
    """How many rows from `row` on are the sequence's own, to be read."""
    room: Int32
    """How many lie before the next sequence, and are to be written."""

    def matrix(self, tensor: cute.Tensor) -> cute.Tensor:
        """The `(rows, dim)` that it is part of."""
        return tensor[self.entry, None, self.head, None]


@dataclass(frozen=True)
class Chunks:
    """All of one tensor's chunks. A table's address is 0 if there is none."""

    side: Constexpr[str]
    """Whose tables these are: "q" or "k"."""
    chunk_rows: Constexpr[int]
    batch: Int32
    entries: Int32
    rows: Int32
    heads_kv: Int32
    members: Int32
    slots: Int32
    cu_seqlens: Int64
    seqused: Int64

    @property
    def largest_group(self) -> Int32:
        """As far as can be told without the tables."""
        return self.slots * self.members

    @property
    def count(self) -> Int32:
        return self.entries * self.heads_kv * self.largest_group

    @cute.jit
    def locate(self, number: Int32, log: ErrorLog) -> Chunk:
        """A whole warp: find that chunk, and report any bad entry of its sequence."""
        line, place = divide(number, self.largest_group)
        (entry, head_kv), (slot, member) = divide(line, self.heads_kv), divide(place, self.members)

        sequence, start, end, is_sound = entry, Int32(0), self.rows, Boolean(True)
        first_slot, end_slot, room = Int32(0), self.slots, self.rows
        if self.cu_seqlens != 0:
            offsets, sequence = self.offsets, self.owner(slot)
            start, start_is_trusted = offsets.settle(sequence)
            end, end_is_trusted = offsets.settle(sequence + 1)
            room, is_sound = end - start, start_is_trusted & end_is_trusted
            if sequence == self.batch - 1:  # it clears the rows after the last offset too
                end = self.rows
            first_slot = quotient(start, self.chunk_rows) + sequence
            end_slot = quotient(end, self.chunk_rows) + sequence + 1
            if ~is_sound:
                offsets.report_if_bad(sequence, f"cu_seqlens_{self.side}", log)

        length = room
        if self.seqused != 0:
            length = global_array(Int32, self.seqused)[sequence]
            if is_sound & ~is_below(length, room + 1):
                log.report_if(length != REJECTED, f"seqused_{self.side}", sequence, length)
                is_sound = Boolean(False)
        length = Int32(select(is_sound, length, Int32(0)))

        first = line * self.largest_group + first_slot * self.members
        chunks = (end_slot - first_slot) * self.members
        group = Group(sequence * self.heads_kv + head_kv, first, chunks, length, is_sound)
        row, head = start + (slot - first_slot) * self.chunk_rows, head_kv * self.members + member
        return Chunk(number, group, entry, row, head, used=start + length - row, room=end - row)

    @property
    def offsets(self) -> Offsets:
        return Offsets(self.cu_seqlens, self.batch, self.rows)

    @cute.jit
    def owner(self, slot: Int32) -> Int32:
        """A whole warp: the last packed sequence that starts at or before this slot.

        A sequence settles on the least offset from its own on, or else on the tensor's end. So it
        qualifies if any one of those, taken for its start, would make it.
        """
        last = cutlass.max(self.latest(slot, self.batch - 1, self.rows), 0)
        for index in cutlass.range(cute.arch.lane_idx(), self.batch + 1, 32, unroll=1):
            if self.offsets.is_in_range(index):
                last = cutlass.max(last, self.latest(slot, index, self.offsets[index]))
        return cute.arch.warp_reduction(last, cutlass.max)

    def latest(self, slot: Int32, index: Int32, start: Int32) -> Int32:
        """The last sequence up to `index` that would have begun by this slot, from row `start`."""
        fitting = slot - quotient(start, self.chunk_rows)
        return cutlass.min(cutlass.min(index, self.batch - 1), fitting)
