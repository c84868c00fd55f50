"""The stages' entry points, which turn the arguments that `abi` declares into a problem.

This is where a spec's traits choose the objects, from `features`, that a stage's loop will ask.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from flash_ladder.abi import (
    DESCALES,
    DROPOUT,
    E4M3,
    SCATTER,
    BackwardScalars,
    CacheScalars,
    Scalars,
    WithExtras,
)
from flash_ladder.common.config import Config
from flash_ladder.common.mask import Window
from flash_ladder.common.problem import Accumulator, Backward, Forward, Shape, Statistics
from flash_ladder.common.scheduler import Divisor
from flash_ladder.common.seqlens import FixedSeqlens, Seqlens
from flash_ladder.common.softmax import Scores
from flash_ladder.compiling import fake_tensors
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.block_sparse import BlockMask
from flash_ladder.features.dropout import Dropout
from flash_ladder.features.key_lists import Scatter
from flash_ladder.features.ordered_dq import Order
from flash_ladder.features.score_mod import Mods
from flash_ladder.features.serving import Grid, Scratch, Serving, Table
from flash_ladder.features.split_q import Splits
from flash_ladder.features.varlen import VarlenSeqlens
from flash_ladder.hardware.fragments import WARP_ROWS

Launch = Callable[..., None]
Entry = tuple[Launch, list[Any]]
"""A function to compile, and fake arguments that give the types of the real ones."""

Extras = dict[str, cute.Tensor]


def forward(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        rest: Scalars | WithExtras,
        stream: CUstream,
    ) -> None:
        launch(cfg, forward_problem(cfg, q, k, v, out, lse, rest), stream)

    return run, [*_fake_rows(cfg), fake_tensors.lse(), *fake_tensors.last_arguments(cfg.spec)]


def _fake_rows(cfg: Config) -> list[cute.Tensor]:
    """A forward's q, k, v and out."""
    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    if cfg.spec.dtype == E4M3:  # as bytes, which any version of torch can hand over
        q, k, v = (fake_tensors.rows(Uint8, dim) for dim in (qk, qk, vo))
        v = fake_tensors.tensor(Uint8, [None, vo, None, None]) if cfg.has("v_by_key") else v
        return [q, k, v, fake_tensors.rows(BFloat16, vo)]
    per_element = 2 if cfg.has("e4m3") else 1
    dims = qk, qk // per_element, vo // per_element, vo
    return [fake_tensors.rows(cfg.dtype, dim) for dim in dims]


def forward_problem(cfg: Config, *arguments: Any) -> Forward:
    """Build a `Forward` from the arguments of `forward`'s `run`, less the stream."""
    *rows, lse, rest = arguments
    Q, K, V, O = map(matrices, rows)
    if cfg.has("v_by_key"):
        V = _permuted(rows[2], [3, 1, 2, 0])
    if cfg.spec.dtype == E4M3:
        Q, K, V = (cute.recast_tensor(each, cfg.dtype) for each in (Q, K, V))
    scalars, extras = unpacked(cfg, rest)
    sink = tensor_at(Float32, scalars.sink, cute.make_layout(Q.shape[2]))
    return Forward(
        *shape_and_scores(cfg, scalars, extras, Q, K),
        *(Q, K, V, O, reverse(lse)),
        sink=sink if cfg.has("sink") else None,
        counter=scalars.counter,
        page_table=extras.get("page_table"),
        descales=tuple(extras[name] for name in DESCALES if name in extras) or None,
        row_max=reverse(extras["row_max"]) if "row_max" in extras else None,
        bias=_bias(cfg, extras, Q),
        key_indices=matrices(extras["key_indices"]) if cfg.has("key_indices") else None,
    )


def backward(launch: Launch, cfg: Config) -> Entry:
    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        dout: cute.Tensor,
        statistics: cute.Tensor,
        accumulator: cute.Tensor | None,
        dq: cute.Tensor | None,
        dk: cute.Tensor,
        dv: cute.Tensor,
        sharing: BackwardScalars,
        rest: Scalars | WithExtras,
        stream: CUstream,
    ) -> None:
        Q, K, V, dO, dK, dV = map(matrices, (q, k, v, dout, dk, dv))
        sums_dQ = cfg.has("accumulate")
        dQ_sum: Any = Accumulator(reverse(accumulator)) if cutlass.const_expr(sums_dQ) else None
        dQ = None if cutlass.const_expr(dq is None) else matrices(dq)
        scalars, extras = unpacked(cfg, rest)
        problem = Backward(
            *shape_and_scores(cfg, scalars, extras, Q, K),
            *(Q, K, V, dO),
            statistics=as_statistics(statistics),
            dQ_sum=dQ_sum,
            dQ=dQ,
            dK=dK,
            dV=dV,
            counter=scalars.counter,
            splits=_splits(sharing, K, V),
            order=_order(sharing, dQ_sum) if cutlass.const_expr(cfg.has("in_order")) else None,
            bias=_bias(cfg, extras, Q),
            lists=_scatter(extras) if cutlass.const_expr(cfg.has("scatter")) else None,
        )
        launch(cfg, problem, stream)

    qk, vo = cfg.spec.head_dim, cfg.spec.head_dim_v
    inputs, grads = (
        [fake_tensors.rows(cfg.dtype, d) for d in dims] for dims in ((qk, qk, vo, vo), (qk, vo))
    )
    accumulator = fake_tensors.accumulator(qk) if cfg.has("accumulate") else None
    dq = fake_tensors.rows(cfg.dtype, qk) if cfg.spec.writes_dq else None
    last = fake_tensors.numbers(BackwardScalars), *fake_tensors.last_arguments(cfg.spec)
    return run, [*inputs, fake_tensors.statistics(), accumulator, dq, *grads, *last]


def _splits(sharing: BackwardScalars, K: cute.Tensor, V: cute.Tensor) -> Splits:
    blocks = sharing.key_blocks, *K.shape[2:]
    dK, dV = (
        Accumulator(_scratch(Float32, address, WARP_ROWS * like.shape[1], blocks))
        for address, like in ((sharing.dK_sum, K), (sharing.dV_sum, V))
    )
    semaphores = _scratch(Int32, sharing.key_semaphores, 4, blocks)
    return Splits(sharing.splits, sharing.least_steps, sharing.tickets, (dK, dV), semaphores)


def _scatter(extras: Extras) -> Scatter:
    weights, *sums = (extras[name] for name in SCATTER)
    return Scatter(matrices(extras["key_indices"]), weights, *map(matrices, sums))


def _order(sharing: BackwardScalars, dQ_sum: Accumulator) -> Order:
    semaphores = _scratch(Int32, sharing.query_semaphores, 2, dQ_sum.tensor.shape[1:])
    return Order(semaphores, sharing.section_lines)


def _scratch(dtype: Any, address: Int64, size: int, modes: tuple[Int32, ...]) -> cute.Tensor:
    """A contiguous `(size, blocks, heads, batch)` tensor, whose offsets may need 64 bits."""
    blocks, heads, _ = map(Int64, modes)
    strides = 1, size, size * blocks, size * blocks * heads
    return tensor_at(dtype, address, cute.make_layout((size, *modes), stride=strides))


def serving(launch: Launch, cfg: Config) -> Entry:
    """The forward's arguments, and the cache's own numbers."""

    @cute.jit
    def run(
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        cache: CacheScalars,
        rest: Scalars | WithExtras,
        stream: CUstream,
    ) -> None:
        problem = forward_problem(cfg, q, k, v, out, lse, rest)
        launch(cfg, serving_problem(problem, cache, unpacked(cfg, rest)[0]), stream)

    last = fake_tensors.numbers(CacheScalars), *fake_tensors.last_arguments(cfg.spec)
    return run, [*_fake_rows(cfg), fake_tensors.lse(), *last]


def serving_problem(problem: Forward, cache: CacheScalars, scalars: Scalars) -> Serving:
    batch, shape = scalars.batch, problem.shape
    queries = VarlenSeqlens(batch, problem.Q.shape[0], scalars.cu_seqlens_q, scalars.seqused_q)
    keys = VarlenSeqlens(batch, cache.capacity, scalars.cu_seqlens_k, scalars.seqused_k)
    return Serving(
        replace(problem, shape=replace(shape, queries=queries, keys=keys)),
        batch=batch,
        group=Divisor(shape.heads // shape.heads_kv),
        page_table=Table(cache.page_table, cache.pages),
        page_size=Divisor(cache.page_size),
        k_descale=Table(cache.k_descale, shape.heads_kv),
        v_descale=Table(cache.v_descale, shape.heads_kv),
        grid=by_name(Grid, cache),
        scratch=by_name(Scratch, cache),
    )


def by_name(kind: Any, scalars: Any, **others: Any) -> Any:
    """A dataclass whose fields, but for the `others`, are the scalars of the same names."""
    names = (field.name for field in fields(kind) if field.name not in others)
    return kind(**{name: getattr(scalars, name) for name in names}, **others)


def unpacked(cfg: Config, rest: Scalars | WithExtras) -> tuple[Scalars, Extras]:
    if isinstance(rest, WithExtras):
        return rest.scalars, dict(zip(cfg.spec.extras, rest.extras, strict=True))
    return rest, {}


def shape_and_scores(
    cfg: Config, scalars: Scalars, extras: Extras, Q: cute.Tensor, K: cute.Tensor
) -> tuple[Shape, Scores]:
    shape, program = shape_of(cfg, scalars, Q, K), cfg.spec.program
    tables = tuple(extras[f"table {i}"] for i in range(len(program.tables)))
    if program.blocks:
        shape = replace(shape, block_mask=BlockMask.of(extras, program.blocks))
    if cfg.has("bias_tiles"):
        program = replace(
            program, results={n: p for n, p in program.results.items() if n != "score"}
        )
    mods = Mods(program, tables) if cfg.spec.runs_mods else None
    dropout = Dropout(*(extras[name] for name in DROPOUT)) if cfg.has("dropout") else None
    return shape, by_name(Scores, scalars, cfg=cfg, mods=mods, dropout=dropout)


def _bias(cfg: Config, extras: Extras, Q: cute.Tensor) -> cute.Tensor | None:
    """The bias that TMA loads, repeated for each sequence and head that shares it."""
    program, name = cfg.spec.program, cfg.spec.tiled_extra
    if name is None or program.bias is None:
        return None
    table, index = extras[name], program.index_of(program.bias)
    repeat = cute.assume(Int64(0), divby=8)  # a run-time number, lest the DSL drop the mode
    by_sequence, by_head = (repeat if index[i] == "0" else table.stride[i] for i in (0, 1))
    shape, stride = (*table.shape[2:], *Q.shape[2:]), (*table.stride[2:], by_head, by_sequence)
    return cute.make_tensor(table.iterator, cute.make_layout(shape, stride=stride))


def shape_of(cfg: Config, scalars: Scalars, Q: cute.Tensor, K: cute.Tensor) -> Shape:
    def seqlens(tensor: cute.Tensor, offsets: Int64, used: Int64) -> Seqlens:
        if cfg.has("varlen"):
            return VarlenSeqlens(scalars.batch, tensor.shape[0], offsets, used)
        return FixedSeqlens(scalars.batch, tensor.shape[0])

    queries = seqlens(Q, scalars.cu_seqlens_q, scalars.seqused_q)
    keys = queries if K is Q else seqlens(K, scalars.cu_seqlens_k, scalars.seqused_k)
    window = by_name(Window, scalars, chunk=cfg.spec.program.chunk)
    log = ErrorLog(scalars.error_log)
    return Shape(queries, keys, Q.shape[2], K.shape[2], window, scalars.sm_count, log)


# Views that put torch's modes in the kernels' order.


def matrices(tensor: cute.Tensor) -> cute.Tensor:
    """From `(batch, seqlen, heads, dim)` to `(seqlen, dim, heads, batch)`."""
    return _permuted(tensor, [1, 3, 2, 0])


def reverse(tensor: cute.Tensor) -> cute.Tensor:
    return _permuted(tensor, list(reversed(range(cute.rank(tensor)))))


def as_statistics(tensor: cute.Tensor) -> Statistics:
    return Statistics(_permuted(tensor, [2, 3, 1, 0]))


def tensor_at(dtype: Any, address: Int64, layout: cute.Layout) -> cute.Tensor:
    """View an address in global memory as a tensor of 32-bit numbers."""
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=4)
    return cute.make_tensor(pointer, layout)


def _permuted(tensor: cute.Tensor, modes: list[int]) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=modes))
