"""The end of a forward's tile: give NaN to the rows that a bad table concerns, and report it.

Each test here is one branch that a right call never takes. The other tables are checked where they
are read: offsets in `check_seqlens`, and pages as they are gathered.
"""

from typing import cast

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.abi import REJECTED
from flash_ladder.common import fragments
from flash_ladder.common.mods import Mods
from flash_ladder.common.problem import Forward, Shape
from flash_ladder.common.resident import QueryTile
from flash_ladder.common.sequences import Ragged, Span
from flash_ladder.common.softmax import Softmax


def check_tile(problem: Forward, tile: QueryTile, row: Int32, softmax: Softmax) -> None:
    """One warp, whose rows start at `row`, before `Softmax.finish`."""
    shape, mods = problem.shape, softmax.scores.mods
    if mods is not None and mods.tables:
        _report_bad_reads(shape, mods, tile, row, softmax)
    if isinstance(shape.keys, Ragged):
        check_key_length(shape, tile.sequence, tile.k, softmax)
        if shape.block_mask is not None:  # the host has checked the lengths that it knows
            _check_block_mask(shape, shape.block_mask.lengths, tile, softmax)


@cute.jit
def check_key_length(shape: Shape, sequence: Int32, k: Span, softmax: Softmax) -> None:
    """A `seqused_k` that is out of range has been read as 0. Checking it here saves a launch."""
    if k.length == 0:
        used = cast(Ragged, shape.keys).used_as_given(sequence)
        if used != 0:
            softmax.row_sum.fill(Float32.nan)
            if used != REJECTED:
                shape.log.report("seqused_k", sequence, used)


@cute.jit
def _check_block_mask(
    shape: Shape, made_for: tuple[Int32, Int32], tile: QueryTile, softmax: Softmax
) -> None:
    most_q, most_k = made_for
    if (tile.q.length > most_q) | (tile.k.length > most_k):
        softmax.row_sum.fill(Float32.nan)
        length = tile.q.length if tile.q.length > most_q else tile.k.length
        shape.log.report("block_mask", tile.sequence, length)


@cute.jit
def _report_bad_reads(
    shape: Shape, mods: Mods, tile: QueryTile, row: Int32, softmax: Softmax
) -> None:
    """A mod that reads outside its tensor gives NaN. So only a row with NaN is searched for why."""
    for r in cutlass.range_constexpr(cute.size(softmax.row_sum)):
        query = row + fragments.row(r)
        if cute.math.isnan(softmax.row_sum[r]) & (query >= 0) & (query < tile.q.length):
            first, last = cutlass.max(tile.mask.first(query), 0), tile.mask.last(query)
            for key in cutlass.range(first, last + 1, unroll=1):
                mods.report_bad_reads(query, key, shape.log)
