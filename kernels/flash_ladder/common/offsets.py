"""Decide which entries of a `cu_seqlens` can be trusted, when some may be wrong.

An entry outside the tensor is wrong, and says nothing about the others. But of two entries that
are in the wrong order, either may be the wrong one, so neither is trusted. With 500 rows:

    cu_seqlens    0   100   9999   300   250   400   500
    trusted       y    y     no     no    no    y     y

A sequence is sound if both of its ends are trusted. No other sequence then claims any of its rows.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.common.error_log import ErrorLog, is_below
from flash_ladder.common.pointers import global_array


@dataclass(frozen=True)
class Offsets:
    """All lanes of a warp call the methods that scan the table, and all get the same answer."""

    address: Int64
    batch: Int32
    rows: Int32
    """How many the packed tensor has."""

    def __getitem__(self, index: Int32) -> Int32:
        return global_array(Int32, self.address)[index]

    def is_in_range(self, index: Int32) -> Boolean:
        return is_below(self[index], self.rows + 1) & ((index > 0) | (self[index] == 0))

    @cute.jit
    def settle(self, index: Int32) -> tuple[Int32, Boolean]:
        """A value for that entry, and whether it is the entry's own, trusted one.

        These values never fall from one entry to the next, whatever the table holds.
        """
        most_before, least_from = Int32(0), self.rows if index > 0 else Int32(0)
        for other in cutlass.range(cute.arch.lane_idx(), self.batch + 1, 32):
            if self.is_in_range(other):
                if other < index:
                    most_before = cutlass.max(most_before, self[other])
                else:
                    least_from = cutlass.min(least_from, self[other])
        most_before = cute.arch.warp_reduction(most_before, cutlass.max)
        least_from = cute.arch.warp_reduction(least_from, cutlass.min)
        is_in_order = (most_before <= self[index]) & (self[index] == least_from)
        return least_from, self.is_in_range(index) & is_in_order

    @cute.jit
    def report_if_bad(self, sequence: Int32, table: str, log: ErrorLog) -> None:
        """Report an end of that sequence which is out of range, or an end before its start."""
        if ~self.is_in_range(sequence):
            log.report(table, sequence, self[sequence])
        elif ~self.is_in_range(sequence + 1) | (self[sequence + 1] < self[sequence]):
            log.report(table, sequence + 1, self[sequence + 1])

    @cute.jit
    def owner(self, row: Int32) -> Int32:
        """The sound sequence that has this row, if there is one. Else any sequence."""
        last = Int32(0)
        for sequence in cutlass.range(cute.arch.lane_idx(), self.batch, 32):
            if self.is_in_range(sequence) & (self[sequence] <= row):
                last = sequence
        return cute.arch.warp_reduction(last, cutlass.max)
