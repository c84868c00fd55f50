"""The forward's epilogue: finish the softmax, and write O and LSE straight from registers."""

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


def store(problem: Forward, tile: QueryTile, row: Int32, softmax: Softmax, O: cute.Tensor) -> None:
    """Finish the softmax, and write the warp's rows of O and LSE, which start at `row`."""
    LSE = finish(problem, softmax, O, tile.head)
    copy.store_rows(O, tile.q.matrix(problem.O, tile.head), row)
    copy.store_per_row(LSE, tile.q.vector(problem.LSE, tile.head), row)
