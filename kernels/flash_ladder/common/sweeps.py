"""The backward of wide heads, as one sweep for each gradient.

At dim 512, dK and dV for 64 keys would fill all of an SM's registers. So each gradient has a kernel
of its own, and all three have a forward's shape. A tile stays resident, and blocks stream past it:

    gradient   resident   streamed   each step
    dV         K          Q, dO      dV += P^T dO     from S^T
    dK         K, V       Q, dO      dK += dS^T Q     from S^T and dP^T
    dQ         Q, dO      K, V       dQ += dS K       from S and dP

That is eight GEMMs in place of five. Nothing is added atomically, so every run gives the same bits.
A sweep says where its operands lie, and what is done between its GEMMs. The stages own the loop.
"""

import enum
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Shape, Statistics
from flash_ladder.common.scheduler import KeyTile, QueryTile, Tiling
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.common.softmax import Scores
from flash_ladder.hardware import copy, fragments


class Gradient(enum.Enum):
    """Which gradient a sweep sums. A backward's config has `tile_k` resident rows in each."""

    dK, dQ, dV = range(3)

    @property
    def needs_dP(self) -> bool:
        return self is not Gradient.dV

    @property
    def kept(self) -> int:
        """Which of the two streamed tensors the sum reads."""
        return 1 if self is Gradient.dV else 0

    def width(self, cfg: Config) -> int:
        return (cfg.width, cfg.width_v)[self.kept]

    def streamed(self, problem: Backward) -> tuple[cute.Tensor, cute.Tensor]:
        return (problem.K, problem.V) if self is Gradient.dQ else (problem.Q, problem.dO)

    def tiling(self, cfg: Config, shape: Shape) -> Tiling:
        return (Tiling.queries if self is Gradient.dQ else Tiling.keys)(shape, cfg.tile_k)

    def sweep(self, problem: Backward, tile: Any) -> "QuerySweep | KeySweep":
        return QuerySweep(problem, tile) if self is Gradient.dQ else KeySweep(problem, tile, self)


def weights(
    scores: Scores, P: cute.Tensor, S: cute.Tensor, dP: cute.Tensor | None, sum_OdO: cute.Tensor
) -> cute.Tensor:
    """The left operand of a step's last GEMM, in 16 bits: dS, or P if the sweep has no dP."""
    if dP is None:
        return gradients.dropped(scores, P)
    return gradients.softmax_backward(scores, scores.times_slope(P, S), dP, sum_OdO)


@dataclass(frozen=True)
class QuerySweep:
    """dQ. A warp's fragments start at the query `row`, and `skip` keys into the step's block."""

    problem: Backward
    tile: QueryTile
    statistics: Any = None
    """LSE and sum_OdO, once `for_rows` has read them."""

    @property
    def first(self) -> Int32:
        """The first resident row."""
        return self.tile.row

    @property
    def steps(self) -> Int32:
        return self._keys.count

    @property
    def _keys(self) -> Any:
        return self.tile.block_range(self.problem.scores.cfg.tile_q)

    def resident(self) -> list[cute.Tensor]:
        """The matrices in global memory that the resident rows come from."""
        return [self.tile.q.matrix(t, self.tile.head) for t in (self.problem.Q, self.problem.dO)]

    def block(self, step: Int32) -> tuple[SeqlenInfo, Int32, Int32]:
        """The sequence, the first row and the head of that step's streamed block."""
        return self.tile.k, self._keys.start(step), self.tile.head_kv

    def for_rows(self, row: Int32, like: cute.Tensor) -> "QuerySweep":
        """A copy that has read what every step needs, for a fragment like that one."""
        both = gradients.statistics_by_row(self.problem, self.tile.q, self.tile.head, row, like)
        return replace(self, statistics=both)

    def prepare(self, step: Int32, skip: Int32 | int, like: cute.Tensor) -> Any:
        """Start reading what that step's `weights` needs, before its GEMMs."""
        return self.statistics

    def weights(
        self, step: Int32, row: Int32, skip: Int32 | int, S: cute.Tensor, dP: Any, prepared: Any
    ) -> cute.Tensor:
        (LSE, sum_OdO), key = prepared, self._keys.start(step) + skip
        scores = gradients.scores_by_query(self.problem, self.tile, self._keys, step, row)
        P = gradients.probabilities(scores.at(key=key), S, LSE)
        self.tile.mask.apply(P, row, key, hidden=0.0)
        return weights(scores.at(key=key), P, S, dP, sum_OdO)

    def store(self, total: cute.Tensor, row: Int32, column: Int32 | int) -> None:
        fragments.scale(total, self.problem.scores.scale)
        copy.store_rows(total, self.tile.q.matrix(self.problem.dQ, self.tile.head), row, column)


@dataclass(frozen=True)
class KeySweep:
    """dK or dV, with the methods of `QuerySweep`. Here rows are keys, and columns are queries."""

    problem: Backward
    tile: KeyTile
    gradient: cutlass.Constexpr[Gradient]

    @property
    def first(self) -> Int32:
        return self.tile.key

    @property
    def steps(self) -> Int32:
        return self.tile.block_range(self.problem.scores.cfg.tile_q).count

    def resident(self) -> list[cute.Tensor]:
        return [self.tile.k.matrix(t, self.tile.head_kv) for t in (self.problem.K, self.problem.V)]

    def block(self, step: Int32) -> tuple[SeqlenInfo, Int32, Int32]:
        return self.tile.q, *self.tile.block_range(self.problem.scores.cfg.tile_q).at(step)

    def for_rows(self, row: Int32, like: cute.Tensor) -> "KeySweep":
        return self

    def prepare(self, step: Int32, skip: Int32 | int, like: cute.Tensor) -> Any:
        q, query, head = self.block(step)
        both = self.problem.statistics.matrix(q, head)
        return [
            _per_column(both[which, None], query + skip, like)
            for which in (Statistics.LSE, Statistics.SUM_ODO)
        ]

    def weights(
        self, step: Int32, row: Int32, skip: Int32 | int, S: cute.Tensor, dP: Any, prepared: Any
    ) -> cute.Tensor:
        LSE, sum_OdO = prepared
        scores = gradients.scores_by_key(self.problem, self.tile, step, row, skip)
        P = gradients.probabilities(scores, S, LSE)
        self.tile.transposed_mask.apply(P, row, self.block(step)[1] + skip, hidden=0.0)
        return weights(scores, P, S, dP, sum_OdO)

    def store(self, total: cute.Tensor, row: Int32, column: Int32 | int) -> None:
        store = gradients.store_dV if self.gradient is Gradient.dV else gradients.store_dK
        store(self.problem, self.tile, total, row, column)


@cute.jit
def _per_column(vector: cute.Tensor, first: Int32, like: cute.Tensor) -> cute.Tensor:
    """One number for each column, or 0 past the vector's end, which is a multiple of 16."""
    rows, columns = fragments.shape(like)
    values = cute.make_rmem_tensor((2, 2, columns // 4), Float32)
    values.fill(0.0)
    for block in cutlass.range_constexpr(columns // 4):
        if first + 16 * block < cute.size(vector):
            mine = (vector.iterator + first + 16 * block + fragments.first_column()).align(8)
            pairs = cute.make_tensor(mine, cute.make_layout((2, 2), stride=(1, 8)))
            cute.autovec_copy(pairs, values[None, None, block])
    return cute.make_tensor(values.iterator, cute.make_layout((rows, columns), stride=(0, 1)))
