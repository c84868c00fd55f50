"""The entry points of the small kernels that run before and after a stage. See `entry`."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64, cute

from flash_ladder.abi import (
    AppendScalars,
    AppendTensors,
    GradientScalars,
    Scalars,
    SideScalars,
    StridedTensor,
    WithExtras,
)
from flash_ladder.common import convert_dq, preprocess
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Accumulator, Backward
from flash_ladder.compiling import entry, fake_tensors
from flash_ladder.compiling.entry import Entry, Launch, matrices, reverse
from flash_ladder.features import append_kv, check_seqlens
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.rotary import Rotary
from flash_ladder.features.strided import Strided
from flash_ladder.features.varlen import VarlenSeqlens


def for_preprocess(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        out: cute.Tensor,
        dout: cute.Tensor,
        lse: cute.Tensor,
        dlse: Int64,
        statistics: cute.Tensor,
        accumulator: cute.Tensor | None,
        semaphores: Int64,
        semaphore_count: Int32,
        scalars: Scalars,
        stream: CUstream,
    ) -> None:
        O, dO, LSE = matrices(out), matrices(dout), reverse(lse)
        dQ = (
            Accumulator(reverse(accumulator)) if cutlass.const_expr(cfg.has("accumulate")) else None
        )
        shape, dLSE = entry.shape_of(cfg, scalars, O, O), entry.tensor_at(Float32, dlse, LSE.layout)
        to_clear = dQ, entry.tensor_at(Int32, semaphores, cute.make_layout(semaphore_count))
        problem = shape, O, dO, LSE, dLSE, entry.as_statistics(statistics), *to_clear
        launch(cfg, preprocess.Problem(*problem), stream)

    rows = [fake_tensors.rows(cfg.dtype, cfg.spec.head_dim_v) for _ in range(2)]
    accumulator = fake_tensors.accumulator(cfg.spec.head_dim) if cfg.has("accumulate") else None
    per_row = fake_tensors.lse(), Int64(0), fake_tensors.statistics()
    to_clear = accumulator, Int64(0), Int32(0)
    return run, [*rows, *per_row, *to_clear, *fake_tensors.last_arguments(cfg.spec)]


def for_convert_dq(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(accumulator: cute.Tensor, dq: cute.Tensor, scalars: Scalars, stream: CUstream) -> None:
        dQ, source = matrices(dq), Accumulator(reverse(accumulator))
        shape = entry.shape_of(cfg, scalars, dQ, dQ)
        launch(cfg, convert_dq.Problem(shape, scalars.scale, source, dQ), stream)

    dim = cfg.spec.head_dim
    tensors = fake_tensors.accumulator(dim), fake_tensors.rows(cfg.dtype, dim)
    return run, [*tensors, *fake_tensors.last_arguments(cfg.spec)]


def for_table_gradient(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        dout: cute.Tensor,
        statistics: cute.Tensor,
        plan: GradientScalars,
        rest: WithExtras,
        stream: CUstream,
    ) -> None:
        Q, K, V, dO = map(matrices, (q, k, v, dout))
        call = entry.shape_and_scores(cfg, *entry.unpacked(cfg, rest), Q, K)
        unused: Any = dict.fromkeys(("dQ_sum", "dQ", "dK", "dV", "counter", "splits", "order"))
        problem = Backward(*call, Q, K, V, dO, entry.as_statistics(statistics), **unused)
        launch(cfg, problem, plan, stream)

    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    rows = [fake_tensors.rows(cfg.dtype, dim) for dim in (qk, qk, vo, vo)]
    last = fake_tensors.numbers(GradientScalars), *fake_tensors.last_arguments(cfg.spec)
    return run, [*rows, fake_tensors.statistics(), *last]


def for_check_seqlens(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        result: cute.Tensor,
        twin: cute.Tensor,
        of_keys: Int32,
        lse: Int64,
        q: SideScalars,
        k: SideScalars,
        scalars: Scalars,
        stream: CUstream,
    ) -> None:
        rows = matrices(result)
        extent, _, heads, entries = rows.shape
        strides = (1, Int64(extent), Int64(extent) * heads)
        layout = cute.make_layout((extent, heads, entries), stride=strides)
        LSE = entry.tensor_at(Float32, lse, layout)
        sides = _side("q", q, scalars.batch), _side("k", k, scalars.batch)
        rest = of_keys != 0, LSE, ErrorLog(scalars.error_log), scalars.sm_count
        launch(cfg, check_seqlens.Problem(*sides, rows, matrices(twin), *rest), stream)

    results = [fake_tensors.rows(Int16, cute.sym_int(divisibility=8)) for _ in range(2)]
    sides = [fake_tensors.numbers(SideScalars) for _ in "qk"]
    return run, [*results, Int32(0), Int64(0), *sides, *fake_tensors.last_arguments(cfg.spec)]


def _side(name: str, side: SideScalars, batch: Int32) -> check_seqlens.Side:
    given = VarlenSeqlens(batch, side.extent, side.offsets, side.used)
    checked = VarlenSeqlens(batch, side.extent, side.checked_offsets, side.checked_used)
    return check_seqlens.Side(name, given, checked)


def for_append_kv(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        lengths: cute.Tensor, tensors: AppendTensors, scalars: AppendScalars, stream: CUstream
    ) -> None:
        launch(cfg, append_problem(lengths, tensors, scalars), stream)

    numbers = len(StridedTensor._fields)
    tensors = AppendTensors(*(tuple(map(Int64, [0] * numbers)) for _ in AppendTensors._fields))
    lengths = fake_tensors.tensor(Int32, [None], aligned=4)
    return run, [lengths, tensors, fake_tensors.numbers(AppendScalars), fake_tensors.stream()]


def append_problem(
    lengths: cute.Tensor, tensors: AppendTensors, scalars: AppendScalars
) -> append_kv.Problem:
    def strided(numbers: tuple) -> Strided:
        given = StridedTensor(*numbers)
        return entry.by_name(Strided, given, dtype=Int32(given.dtype))

    def move(heads: Int32, dim: Int32, *three: tuple) -> append_kv.Move:
        source, target, descale = map(strided, three)
        return append_kv.Move(source, target, descale, heads, dim)

    def tokens(count: Int32, offsets: Int64) -> append_kv.Tokens:
        return append_kv.Tokens(scalars.batch, count, offsets, scalars.seqused_k_new)

    no_descale = (Int64(0),) * len(StridedTensor._fields)
    cos, sin = strided(tensors.rotary_cos), strided(tensors.rotary_sin)
    return entry.by_name(
        append_kv.Problem,
        scalars,
        Q=move(scalars.heads_q, scalars.dim, tensors.q, tensors.rotated_q, no_descale),
        K=move(scalars.heads_kv, scalars.dim, tensors.k, tensors.k_cache, tensors.k_descale),
        V=move(scalars.heads_kv, scalars.dim_v, tensors.v, tensors.v_cache, tensors.v_descale),
        queries=tokens(scalars.queries, scalars.cu_seqlens_q),
        new=tokens(scalars.tokens, scalars.cu_seqlens_k_new),
        rotary=entry.by_name(Rotary, scalars, cos=cos, sin=sin),
        lengths=lengths,
        log=ErrorLog(scalars.error_log),
    )
