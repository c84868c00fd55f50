"""The epilogue of the top SM100 forwards, in which each block of rows has its own head."""

from dataclasses import replace

from cutlass import Int32, cute

from flash_ladder.common import epilogue
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables


@cute.jit
def store(
    problem: Forward, tile: QueryTile, row_block: Int32, softmax: Softmax, O: cute.Tensor
) -> None:
    """Finish one of the tile's blocks of 16 rows, and write its O and LSE if it exists."""
    row, head = tile.row_block(row_block)
    bad_tables.check_tile(problem, tile, row, softmax)
    if row >= 0:  # the first tile may start before the sequence does
        epilogue.store(problem, replace(tile, head=head), row, softmax, O)
