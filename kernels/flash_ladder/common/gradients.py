"""The backward's work between its GEMMs, on fragments of S or of its transpose alike.

    P  = exp(S - LSE)                      recomputed: the forward stored only LSE
    dS = P * (dP - sum_OdO)                the gradient of the softmax

dS is left without the scale. That is applied once, to dQ and dK, at the end.

With dropout, a dropped weight adds nothing to dV and its dP is 0. It still has a dS, since it took
part in the softmax.
"""

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.mask import BlockRange
from flash_ladder.common.problem import Backward, Statistics
from flash_ladder.common.scheduler import KeyTile, QueryTile
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.common.softmax import Scores, exp2
from flash_ladder.hardware import copy, fragments
from flash_ladder.hardware.scalars import select


def scores_by_key(
    problem: Backward, tile: KeyTile, step: Int32, key: Int32, skip: Int32 | int = 0
) -> Scores:
    """`problem.scores`, told where a warp's S^T lies at that step.

    The fragment's first key is `key`, and its first query is `skip` rows into the step's Q tile.
    """
    if not problem.scores.needs_place:
        return problem.scores
    q_blocks = tile.block_range(problem.scores.cfg.tile_q)
    row, head = q_blocks.at(step)
    place = {"sequence": tile.sequence, "head": head, "query": row + skip, "key": key}
    return problem.scores.at(**place, transposed=True, partial=q_blocks.is_partial(step))


def scores_by_query(
    problem: Backward, tile: QueryTile, keys: BlockRange, step: Int32, row: Int32
) -> Scores:
    """`problem.scores`, told where a warp's S lies at that step: from `row` on."""
    if not problem.scores.needs_place:
        return problem.scores
    place = {"sequence": tile.sequence, "head": tile.head, "query": row, "key": keys.start(step)}
    return problem.scores.at(**place, partial=keys.is_partial(step))


def probabilities(scores: Scores, S: cute.Tensor, LSE: cute.Tensor) -> cute.Tensor:
    """Recompute P, before the causal or window mask. LSE is in base 2, and has S's shape.

    S is left as `Scores.times_slope` needs it: untouched if there are mods, and otherwise holding
    the softcap's tanh if there is a softcap.
    """
    if scores.mods is not None:
        S = fragments.rounded(S, Float32)  # a copy
    to_log2 = scores.prepare(S)
    height, width = fragments.tile_shape(S)
    P = fragments.allocate(width, rows=height)
    for i in range(cute.size(S)):
        P[i] = exp2(cute.math.fma(S[i], to_log2, -LSE[i]))
    return P


def softmax_backward(
    scores: Scores,
    P: cute.Tensor,
    dP: cute.Tensor,
    sum_OdO: cute.Tensor,
    to_drop: cute.Tensor | None = None,
) -> cute.Tensor:
    """Overwrite dP with dS, and return that rounded to 16 bits for the GEMMs that take it.

    `to_drop` is the P for dV. Dropping its weights here lets one random number serve twice.
    """
    if scores.dropout is None:
        for i in range(cute.size(dP)):
            dP[i] = P[i] * (dP[i] - sum_OdO[i])
        return fragments.rounded(dP, scores.cfg.dtype)
    for i, is_kept in scores.dropout.keeps(dP):
        dP[i] = P[i] * (
            select(is_kept, dP[i], Float32(0.0)) * scores.dropout.kept_scale - sum_OdO[i]
        )
        if to_drop is not None:
            to_drop[i] = select(is_kept, to_drop[i], Float32(0.0))
    return fragments.rounded(dP, scores.cfg.dtype)


def dropped(scores: Scores, P: cute.Tensor) -> cute.Tensor:
    """P for dV: without the weights that dropout drops, and rounded to 16 bits."""
    if scores.dropout is not None:
        P = fragments.rounded(P, Float32)  # a copy
        scores.drop(P)
    return fragments.rounded(P, scores.cfg.dtype)


def store_dK(
    problem: Backward, tile: KeyTile, dK: cute.Tensor, key: Int32, column: Int32 | int = 0
) -> None:
    """Scale and write a warp's fragment of dK, which starts at `(key, column)`."""
    fragments.scale(dK, problem.scores.scale)
    _store(problem, 0, tile, dK, key, column)


def store_dV(
    problem: Backward, tile: KeyTile, dV: cute.Tensor, key: Int32, column: Int32 | int = 0
) -> None:
    """Write a warp's fragment of dV, which starts at `(key, column)`."""
    if problem.scores.dropout is not None:
        fragments.scale(dV, problem.scores.dropout.kept_scale)
    _store(problem, 1, tile, dV, key, column)


@cute.jit
def _store(
    problem: Backward, which: int, tile: KeyTile, part: cute.Tensor, key: Int32, column: Int32 | int
) -> None:
    """Of the work tiles that share these keys, only the last writes, and it writes their sum."""
    is_last = True
    if cutlass.const_expr(tile.split is not None):
        tile.split.pass_on(problem.splits, which, part, tile, key, column)
        is_last = tile.split.is_last
    if is_last:
        matrix = tile.k.matrix((problem.dK, problem.dV)[which], tile.head_kv)
        copy.store_rows(part, matrix, key, column)


def statistics_by_row(
    problem: Backward, q: SeqlenInfo, head: Int32, row: Int32, like: cute.Tensor
) -> list[cute.Tensor]:
    """Load LSE and sum_OdO from global memory, for a warp's S whose rows are queries."""
    both = problem.statistics.matrix(q, head)
    return [
        copy.load_per_row(both[which, None], row, like)
        for which in (Statistics.LSE, Statistics.SUM_ODO)
    ]


def LSE(statistics: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
    """Load LSE from a tile of the statistics in shared memory, broadcast to the shape of S^T."""
    return copy.load_per_column(statistics[None, Statistics.LSE], like)


def sum_OdO(statistics: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
    """Load sum_OdO from a tile of the statistics in shared memory, broadcast like S^T."""
    return copy.load_per_column(statistics[None, Statistics.SUM_ODO], like)
