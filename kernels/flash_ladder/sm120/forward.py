"""What the serving stages share: the launch, loading Q into registers, and the epilogue.

With PackGQA the rows of a tile come from several heads, which TMA cannot describe. So each thread
moves its own part of two rows, in *runs* of adjacent columns: 2 as in any fragment, or 4 with an
e4m3 cache.
"""

import math
from dataclasses import replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder import cards
from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables, split_kv
from flash_ladder.features.split_kv import Serving
from flash_ladder.hardware import copy, fragments
from flash_ladder.sm120.cache import Maps
from flash_ladder.sm120.work import CONSUMERS, Work

THREADS = 32 * (CONSUMERS + 1)


def launch(kernel: Any, cfg: Config, problem: Serving, stream: CUstream) -> None:
    """Launch a stage's kernel, and then the split-KV combine kernel.

    Where shared memory has room for two CTAs on an SM, registers are capped so that two fit too.
    """
    has_room = cards.shared_limit(cfg.spec.arch) >= 2 * 99 * 1024
    kernel(cfg, problem, Maps.of(problem, cfg)).launch(
        grid=Work.ctas(cfg, problem),
        block=THREADS,
        min_blocks_per_mp=2 if has_room and max(cfg.width, cfg.width_v) <= 128 else 1,
        preferred_smem_carveout=100,
        stream=stream,
    )
    split_kv.launch(problem, stream)


@cute.jit
def load_Q(cfg: Config, problem: Serving, work: Work, run: cutlass.Constexpr[int]) -> cute.Tensor:
    """Load a warp's 16 rows of Q into a fragment, with zeros wherever it lies outside Q."""
    Q = fragments.allocate(cfg.width, cfg.dtype)
    for r in cutlass.range_constexpr(2):
        token, head = work.token_and_head(r)
        source = copy.my_runs(work.q.matrix(problem.forward.Q, head)[token, None], run)
        values = cute.make_rmem_tensor(source.shape, cfg.dtype)
        values.fill(0.0)
        if token < work.q.length:
            cute.autovec_copy(source, values)
        for c in cutlass.range_constexpr(fragments.shape(Q)[1]):
            Q[r, c] = values[c] if cutlass.const_expr(c < cute.size(values)) else cfg.dtype(0)
    return Q


def start_on_e4m3(problem: Serving, work: Work, row_scales: cute.Tensor) -> Softmax:
    """Start the softmax for an e4m3 cache.

    The scale and K's descale are multiplied into `row_scales`, which the caller must apply to each
    S.
    """
    scores = problem.forward.scores
    descale = problem.k_descale.factor(work.sequence, work.head_kv)
    fragments.scale(row_scales, scores.scale * descale)
    return Softmax.start(replace(scores, scale=Float32(1.0)))


@cute.jit
def store(
    problem: Serving, work: Work, softmax: Softmax, O: cute.Tensor, run: cutlass.Constexpr[int]
) -> None:
    """Finish the softmax, and write a warp's rows of O and LSE, or its split's partial results."""
    bad_tables.check_key_length(problem.forward.shape, work.sequence, work.k, softmax)
    if cutlass.const_expr(problem.forward.sink is not None):
        _add_sinks(problem.forward.sink, work, softmax, O)
    LSE = softmax.finish(O)
    if cutlass.const_expr(softmax.cfg.has("e4m3")):
        fragments.scale(O, problem.v_descale.factor(work.sequence, work.head_kv))

    for r in cutlass.range_constexpr(2):
        token, head = work.token_and_head(r)
        if token < work.q.length:
            if problem.parts.count == 1:
                copy.store_runs(
                    O[r, None], work.q.matrix(problem.forward.O, head)[token, None], run
                )
                _write_once(LSE[r], work.q.vector(problem.forward.LSE, head), token)
            else:
                part = head * problem.parts.count + work.part
                copy.store_runs(
                    O[r, None], work.q.matrix(problem.partial_O, part)[token, None], run
                )
                _write_once(LSE[r], work.q.vector(problem.partial_LSE, part), token)


@cute.jit
def _add_sinks(sink: cute.Tensor, work: Work, softmax: Softmax, O: cute.Tensor) -> None:
    """Add to each row its own head's sink. Only the first part does, so that it counts once."""
    state = softmax.row_max, softmax.row_sum, softmax.row_scale
    for r in cutlass.range_constexpr(2):
        logit = Float32(-math.inf)
        if work.part == 0:
            logit = sink[work.token_and_head(r)[1]]
        alone = Softmax(softmax.cfg, softmax.scores, *(_row(each, r) for each in state))
        alone.add_sink(_row(O, r), logit)


def _row(tensor: cute.Tensor, r: int) -> cute.Tensor:
    """View row `r` of a vector or a matrix as a tensor that has that single row."""
    if cute.rank(tensor) == 1:
        return cute.make_tensor(tensor.iterator + r, 1)
    row = tensor[r, None]
    return cute.make_tensor(row.iterator, cute.prepend(row.layout, cute.make_layout(1)))


@cute.jit
def _write_once(value: Float32, vector: cute.Tensor, token: Int32) -> None:
    """Write a value that all four lanes of a quad hold, from the first of them."""
    if fragments.first_column() == 0:
        vector[token] = value
