"""Report bad entries in the caller's tables: lengths, pages, block masks, and what mods read.

A kernel cannot raise, and a trap would ruin the CUDA context. So it writes NaN to the rows
concerned, and a note to the `ErrorLog`. The log is pinned host memory, which a later call reads
without waiting for the GPU (`runtime.bad_tables`).

`check_tile` runs at the end of a forward's work tile. Each of its tests is one branch that a right
call never takes. The other tables are checked where they are read: offsets in `check_seqlens`, and
pages in `paged_kv`.
"""

from dataclasses import dataclass
from typing import Any, cast

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash_ladder.abi import REJECTED, REPORTED_TABLES
from flash_ladder.common.problem import Forward, Shape
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import fragments
from flash_ladder.hardware.scalars import global_array


@dataclass(frozen=True)
class ErrorLog:
    """The address of the log, which has a slot for each of `abi.REPORTED_TABLES`."""

    address: Int64

    def report(self, table: str, place: Int32, entry: Int32) -> None:
        """Note that `table[place]` holds the bad value `entry`. Any thread may call this.

        The note is a single store, so if several threads report, one note survives whole.
        """
        note = (Int64(place) + 1 << 32) | (Int64(entry) & 0xFFFF_FFFF)
        global_array(Int64, self.address)[REPORTED_TABLES.index(table)] = note

    @cute.jit
    def report_if(self, is_bad: Boolean, table: str, place: Int32, entry: Int32) -> None:
        if is_bad:
            self.report(table, place, entry)


def check_tile(problem: Forward, tile: Any, row: Int32, softmax: Softmax) -> None:
    """Give NaN to a warp's rows if a bad table entry concerns them, and report that entry.

    The tile is a `QueryTile` or a `SplitTile`, and the rows start at `row`.
    Call this before `Softmax.finish`.
    """
    shape, mods = problem.shape, softmax.scores.mods
    if mods is not None and mods.tables:
        _report_bad_reads(shape, mods, tile, row, softmax)
    if shape.keys.is_varlen:
        _check_key_length(shape, tile.sequence, tile.k, softmax)
        if shape.block_mask is not None:  # the host has checked the lengths that it knows
            _check_block_mask(shape, shape.block_mask.lengths, tile, softmax)


@cute.jit
def _check_key_length(shape: Shape, sequence: Int32, k: SeqlenInfo, softmax: Softmax) -> None:
    """Catch a `seqused_k` that is out of range, and so was read as 0. This saves a launch."""
    if k.length == 0:
        used = cast(Any, shape.keys).used_as_given(sequence)
        if used != 0:
            softmax.row_sum.fill(Float32.nan)
            if used != REJECTED:
                shape.log.report("seqused_k", sequence, used)


@cute.jit
def _check_block_mask(
    shape: Shape, made_for: tuple[Int32, Int32], tile: QueryTile, softmax: Softmax
) -> None:
    """Catch a varlen sequence that is longer than the block mask was made for."""
    most_q, most_k = made_for
    if (tile.q.length > most_q) | (tile.k.length > most_k):
        softmax.row_sum.fill(Float32.nan)
        length = tile.q.length if tile.q.length > most_q else tile.k.length
        shape.log.report("block_mask", tile.sequence, length)


@cute.jit
def _report_bad_reads(
    shape: Shape, mods: Any, tile: QueryTile, row: Int32, softmax: Softmax
) -> None:
    """Report a mod's read outside its tensor. That gives NaN, so only NaN rows are searched."""
    for r in cutlass.range_constexpr(cute.size(softmax.row_sum)):
        query = row + fragments.row(r)
        if cute.math.isnan(softmax.row_sum[r]) & (query >= 0) & (query < tile.rows):
            first, last = cutlass.max(tile.mask.first(query), 0), tile.mask.last(query)
            for key in cutlass.range(first, last + 1, unroll=1):
                mods.report_bad_reads(query, key, shape.log)
