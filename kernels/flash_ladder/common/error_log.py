"""How a kernel tells the host of a bad entry in one of the caller's tables.

A kernel cannot raise, and a trap would ruin the CUDA context. So it writes NaN to the rows
concerned, and a note to this log. The log is pinned host memory, which a later call reads without
waiting for the GPU (`runtime.bad_tables`).
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.abi import REPORTED_TABLES
from flash_ladder.common.pointers import global_array


@dataclass(frozen=True)
class ErrorLog:
    address: Int64

    def report(self, table: str, place: Int32, entry: Int32) -> None:
        """Any thread may call this. The note is one store, so one of several survives whole."""
        note = (Int64(place) + 1 << 32) | (Int64(entry) & 0xFFFF_FFFF)
        global_array(Int64, self.address)[REPORTED_TABLES.index(table)] = note

    @cute.jit
    def report_if(self, is_bad: Boolean, table: str, place: Int32, entry: Int32) -> None:
        if is_bad:
            self.report(table, place, entry)


def is_below(index: Int32, size: Int32) -> Boolean:
    """Whether `0 <= index < size`."""
    return (index >= 0) & (index < size)
