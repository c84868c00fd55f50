"""The kernels' calling conventions: from the host's arguments to a problem.

Each `run` below has the signature that `runtime.launch` calls.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int16, Int32, Int64, Uint8, cute

from flash_ladder.common import append_kv, check_seqlens, convert_dq, placeholders, preprocess
from flash_ladder.common.config import Config
from flash_ladder.common.error_log import ErrorLog
from flash_ladder.common.mask import Window
from flash_ladder.common.mods import Mods
from flash_ladder.common.problem import Backward, Forward, Shape
from flash_ladder.common.scores import Scores
from flash_ladder.common.scratch import Accumulator, Statistics
from flash_ladder.common.sequences import Dense, Ragged, Sequences
from flash_ladder.common.sparsity import BlockMask
from flash_ladder.runtime.spec import E4M3

Launch = Callable[..., None]
Entry = tuple[Launch, list[Any]]
"""A function to compile, and arguments that stand for all those it will be called with."""


class Call(NamedTuple):
    """The numbers that go with every launch. Those of 64 bits are addresses, or 0."""

    scale: Float32
    softcap: Float32
    left: Int32
    right: Int32
    bottom_right: Int32
    batch: Int32
    sm_count: Int32
    counter: Int64
    error_log: Int64
    sink: Int64
    cu_seqlens_q: Int64
    cu_seqlens_k: Int64
    seqused_q: Int64
    seqused_k: Int64


class Extended(NamedTuple):
    """Takes the place of a `Call` if the kernel has `Spec.extras`."""

    call: Call
    extras: tuple


def forward(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        call: Call | Extended,
        stream: CUstream,
    ) -> None:
        launch(cfg, forward_problem(cfg, q, k, v, out, lse, call), stream)

    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    rows = [placeholders.rows(cfg.dtype, dim) for dim in (qk, qk, vo, vo)]
    if cfg.spec.dtype == E4M3:  # as bytes, which any version of torch can hand over
        q, k, v = (placeholders.rows(Uint8, dim) for dim in (qk, qk, vo))
        v = placeholders.tensor(Uint8, [None, vo, None, None]) if cfg.has("v_by_key") else v
        rows = [q, k, v, placeholders.rows(BFloat16, vo)]
    return run, [*rows, placeholders.lse(), *call_and_stream(cfg)]


def forward_problem(cfg: Config, *arguments: Any) -> Forward:
    """From q, k, v, out, lse and the call."""
    *rows, lse, given = arguments
    Q, K, V, O = map(matrices, rows)
    if cfg.has("v_by_key"):
        V = _permuted(rows[2], [3, 1, 2, 0])
    if cfg.spec.dtype == E4M3:
        Q, K, V = (cute.recast_tensor(each, cfg.dtype) for each in (Q, K, V))
    call, extras = _unpacked(given)
    e4m3 = (tuple(islice(extras, 3)), next(extras)) if cfg.spec.dtype == E4M3 else ()
    page_table = next(extras) if cfg.has("paged") else None
    sink = _at(call.sink, cute.make_layout(Q.shape[2])) if cfg.has("sink") else None
    seen = _shape_and_scores(cfg, call, extras, Q, K)
    return Forward(*seen, Q, K, V, O, reverse(lse), sink, call.counter, page_table, *e4m3)


def backward(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        dout: cute.Tensor,
        statistics: cute.Tensor,
        dq: cute.Tensor,
        dk: cute.Tensor,
        dv: cute.Tensor,
        call: Call | Extended,
        stream: CUstream,
    ) -> None:
        Q, K, V, dO, dK, dV = map(matrices, (q, k, v, dout, dk, dv))
        dQ = Accumulator(reverse(dq)) if cutlass.const_expr(cfg.has("accumulate")) else matrices(dq)
        numbers, extras = _unpacked(call)
        seen = _shape_and_scores(cfg, numbers, extras, Q, K)
        problem = Backward(*seen, Q, K, V, dO, _statistics(statistics), dQ, dK, dV, numbers.counter)
        launch(cfg, problem, stream)

    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    inputs, grads = (
        [placeholders.rows(cfg.dtype, d) for d in dims] for dims in ((qk, qk, vo, vo), (qk, vo))
    )
    dq = placeholders.accumulator(qk) if cfg.has("accumulate") else placeholders.rows(cfg.dtype, qk)
    return run, [*inputs, placeholders.statistics(), dq, *grads, *call_and_stream(cfg)]


def bwd_preprocess(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        out: cute.Tensor,
        dout: cute.Tensor,
        lse: cute.Tensor,
        dlse: Int64,
        statistics: cute.Tensor,
        accumulator: cute.Tensor | None,
        call: Call,
        stream: CUstream,
    ) -> None:
        O, dO, LSE = matrices(out), matrices(dout), reverse(lse)
        dQ = (
            Accumulator(reverse(accumulator)) if cutlass.const_expr(cfg.has("accumulate")) else None
        )
        shape, dLSE = _shape(cfg, call, O, O), _at(dlse, LSE.layout)
        launch(
            cfg, preprocess.Problem(shape, O, dO, LSE, dLSE, _statistics(statistics), dQ), stream
        )

    rows = [placeholders.rows(cfg.dtype, cfg.spec.head_dim_v) for _ in range(2)]
    accumulator = placeholders.accumulator(cfg.spec.head_dim) if cfg.has("accumulate") else None
    return run, [
        *rows,
        placeholders.lse(),
        Int64(0),
        placeholders.statistics(),
        accumulator,
        *call_and_stream(cfg),
    ]


def bwd_convert_dq(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(accumulator: cute.Tensor, dq: cute.Tensor, call: Call, stream: CUstream) -> None:
        dQ, source = matrices(dq), Accumulator(reverse(accumulator))
        launch(cfg, convert_dq.Problem(_shape(cfg, call, dQ, dQ), call.scale, source, dQ), stream)

    dim = cfg.spec.head_dim
    return run, [
        placeholders.accumulator(dim),
        placeholders.rows(cfg.dtype, dim),
        *call_and_stream(cfg),
    ]


class Seqlens(NamedTuple):
    """One side's numbers for `check_seqlens`. Those of 64 bits are addresses, or 0."""

    extent: Int32
    offsets: Int64
    used: Int64
    checked_offsets: Int64
    checked_used: Int64


def clear_unused_rows(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        result: cute.Tensor,
        of_keys: Int32,
        lse: Int64,
        q: Seqlens,
        k: Seqlens,
        call: Call,
        stream: CUstream,
    ) -> None:
        rows = matrices(result)
        extent, _, heads, entries = rows.shape
        strides = (1, Int64(extent), Int64(extent) * heads)
        LSE = _at(lse, cute.make_layout((extent, heads, entries), stride=strides))
        sides = _side("q", q, call.batch), _side("k", k, call.batch)
        rest = rows, of_keys != 0, LSE, ErrorLog(call.error_log), call.sm_count
        launch(cfg, check_seqlens.Problem(*sides, *rest), stream)

    result = placeholders.rows(Int16, cute.sym_int(divisibility=8))
    return run, [result, Int32(0), Int64(0), zeros(Seqlens), zeros(Seqlens), *call_and_stream(cfg)]


def _side(name: str, numbers: Seqlens, batch: Int32) -> check_seqlens.Side:
    given = Ragged(batch, numbers.extent, numbers.offsets, numbers.used)
    checked = Ragged(batch, numbers.extent, numbers.checked_offsets, numbers.checked_used)
    return check_seqlens.Side(name, given, checked)


class Appending(NamedTuple):
    """The numbers of an `append_kv.Problem`."""

    batch: Int32
    tokens: Int32
    cu_seqlens_k_new: Int64
    cache_seqlens: Int64
    cache_batch_idx: Int64
    cache_rows: Int32
    page_table: Int64
    pages: Int32


def append_to_cache(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        caches: tuple,
        new: tuple,
        numbers: Appending,
        results: cute.Tensor,
        error_log: Int64,
        stream: CUstream,
    ) -> None:
        tensors = tuple(map(matrices, caches)), tuple(map(matrices, new))
        launch(cfg, append_kv.Problem(*tensors, *numbers, results, ErrorLog(error_log)), stream)

    bits = Uint8 if cfg.spec.dtype == E4M3 else Int16
    caches, new = (tuple(placeholders.strided(bits, rank=4) for _ in "kv") for _ in range(2))
    results = placeholders.tensor(Int32, [2, None], aligned=4)
    return run, [caches, new, zeros(Appending), results, Int64(0), placeholders.stream()]


def zeros(numbers: Any) -> Any:
    """An instance of a named tuple of DSL numbers, to compile with."""
    return numbers(*(kind(0) for kind in numbers.__annotations__.values()))


def call_and_stream(cfg: Config) -> list[Any]:
    call = zeros(Call)
    extras = tuple(map(placeholders.table, cfg.spec.extras))
    return [Extended(call, extras) if extras else call, placeholders.stream()]


def _unpacked(given: Call | Extended) -> tuple[Call, Iterator[cute.Tensor]]:
    return (given.call, iter(given.extras)) if isinstance(given, Extended) else (given, iter(()))


def _shape_and_scores(
    cfg: Config, call: Call, extras: Iterator[cute.Tensor], Q: cute.Tensor, K: cute.Tensor
) -> tuple[Shape, Scores]:
    shape, program = _shape(cfg, call, Q, K), cfg.spec.program
    mods = Mods(program, tuple(islice(extras, len(program.tables)))) if cfg.spec.mods else None
    if program.blocks:
        shape = replace(shape, block_mask=BlockMask.of(list(extras), program.blocks))
    return shape, Scores(cfg, call.scale, call.softcap, mods)


def _shape(cfg: Config, call: Call, Q: cute.Tensor, K: cute.Tensor) -> Shape:
    def sequences(tensor: cute.Tensor, offsets: Int64, used: Int64) -> Sequences:
        if cfg.has("ragged"):
            return Ragged(call.batch, tensor.shape[0], offsets, used)
        return Dense(call.batch, tensor.shape[0])

    queries = sequences(Q, call.cu_seqlens_q, call.seqused_q)
    keys = queries if K is Q else sequences(K, call.cu_seqlens_k, call.seqused_k)
    window = Window(call.left, call.right, call.bottom_right)
    return Shape(
        queries, keys, Q.shape[2], K.shape[2], window, call.sm_count, ErrorLog(call.error_log)
    )


# Views that put torch's modes in the kernels' order.


def _permuted(tensor: cute.Tensor, modes: list[int]) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=modes))


def matrices(tensor: cute.Tensor) -> cute.Tensor:
    return _permuted(tensor, [1, 3, 2, 0])


def reverse(tensor: cute.Tensor) -> cute.Tensor:
    return _permuted(tensor, list(reversed(range(cute.rank(tensor)))))


def _statistics(tensor: cute.Tensor) -> Statistics:
    return Statistics(_permuted(tensor, [2, 3, 1, 0]))


def _at(address: Int64, layout: cute.Layout) -> cute.Tensor:
    pointer = cute.make_ptr(Float32, address, cutlass.AddressSpace.gmem, assumed_align=4)
    return cute.make_tensor(pointer, layout)
