"""The forward's epilogue: finish the softmax, and write O and LSE straight from registers."""

import cutlass
from cutlass import Int32, cute

from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Softmax
from flash_ladder.hardware import copy


def finish(problem: Forward, softmax: Softmax, O: cute.Tensor, head: Int32) -> cute.Tensor:
    """Add the head's sink if there is one, divide O by the row sums, and return LSE."""
    if problem.sink is not None:
        softmax.add_sink(O, problem.sink[head])
    return softmax.finish(O)


@cute.jit
def store_max(problem: Forward, tile: QueryTile, row: Int32, head: Int32, softmax: Softmax) -> None:
    """For `return_max_logit`: write the largest score of each of a warp's rows, before `finish`."""
    if cutlass.const_expr(problem.row_max is not None):
        largest = softmax.largest_scores()
        if row >= 0:
            copy.store_per_row(largest, tile.q.vector(problem.row_max, head), row)


def store(problem: Forward, tile: QueryTile, row: Int32, softmax: Softmax, O: cute.Tensor) -> None:
    """Finish the softmax, and write the warp's rows of O and LSE, which start at `row`."""
    store_max(problem, tile, row, tile.head, softmax)
    LSE = finish(problem, softmax, O, tile.head)
    copy.store_rows(O, tile.q.matrix(problem.O, tile.head), row)
    copy.store_per_row(LSE, tile.q.vector(problem.LSE, tile.head), row)
