"""Allocate a planned call's results and launch its kernels. Nothing here waits for the GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder import ladder, torch_internals
from flash_ladder.abi import (
    DESCALES,
    DROPOUT,
    E4M3,
    NULL,
    SCATTER,
    Address,
    BackwardScalars,
    Scalars,
    SideScalars,
    Spec,
    WithExtras,
)
from flash_ladder.compiling import loader
from flash_ladder.mods.program import BLOCK_MASK
from flash_ladder.runtime import bad_tables, learned, scatter, serving, splitting, tensors
from flash_ladder.runtime.options import NO_TABLES, TABLES, Tables
from flash_ladder.runtime.plan import Plan
from flash_ladder.runtime.replay import Recorder
from flash_ladder.runtime.serving import Serving
from flash_ladder.runtime.tensors import address
from flash_oracle.precision import Precision

_BLOCK = 16  # the backward's scratch pads each sequence to this many rows
_TMEM = (128, 512)
_BY_ADDRESS = [name for name in TABLES if name in Scalars._fields]

Results = tuple[Any, ...]
"""Out and LSE, and with `return_max_logit` a third tensor. `Any` lets a caller unpack either."""


def run(spec: Spec, device: int, *arguments: object) -> None:
    """Launch a kernel on that device, and on torch's current stream there."""
    with torch.cuda.device(device):
        loader.kernel(spec)(*arguments)


def _converted(table: Tensor) -> Tensor:
    return table.float().contiguous() if table.is_floating_point() else tensors.indices(table)


class Launcher:
    """A plan with its tensors, in the form that the kernels take."""

    def __init__(
        self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, tables: Tables, traced: bool = False
    ) -> None:
        self.plan, self.device, self.shapes = plan, q.get_device(), (q.shape, k.shape, v.shape)
        spec = plan.forward
        self.q, self.k = tensors.rows(q, spec.head_dim), tensors.rows(k, spec.head_dim)
        self.v = (
            v.transpose(1, 3) if "v_by_key" in spec.traits else tensors.rows(v, spec.head_dim_v)
        )
        if plan.needs_room:
            self.q, self.k, self.v = map(tensors.with_room, (self.q, self.k, self.v))
        self.sm_count, self._scratch = _card(self.device, traced)
        self.lasting = {self._scratch.data_ptr()}
        """The addresses that outlive an eager call: the counter's, and the error log's."""
        if plan.tmem_slabs:
            slabs = 1 + max(plan.tmem_slabs, self.sm_count)  # the first holds the counter
            self._scratch = q.new_empty((slabs, *_TMEM), dtype=torch.float32)
            self._scratch[0, 0].zero_()
        found: dict[str, Any] = {"sm_count": self.sm_count, "counter": self._scratch.data_ptr()}
        if tables is not NO_TABLES:
            converted: list[Any] = [t if t is None else _converted(t) for t in tables[:-2]]
            tables = Tables(*converted)._replace(seed=tables.seed, captured=tables.captured)
            found |= {name: address(getattr(tables, name)) for name in _BY_ADDRESS}
            found["error_log"] = bad_tables.log_address()
            self.lasting.add(found["error_log"])
        self.tables, self.scalars = tables, plan.scalars._replace(**found)
        self._checked: Tensor | None = None
        self.row_max: Tensor | None = None
        self.scattered: scatter.Scratch | None = None
        self.recorder: Recorder | None = None

    def launch(self, spec: Spec, *arguments: object) -> None:
        run(spec, self.device, *arguments)
        if self.recorder:
            self.recorder.launched(loader.kernel(spec), arguments)

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor for the kernels to write. A replay repeats nothing that torch does to it."""
        tensor = self.q.new_empty(shape, dtype=dtype)
        if self.recorder:
            self.recorder.allocated(tensor)
        return tensor

    def to_write(self, own: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Where a kernel is to put a result: the caller's own tensor, if that suits."""
        target = tensors.writable(own, shape[-1])
        return self.empty(shape, dtype) if target is None else target

    def check_seqlens(self, *results: Tensor, of_keys: bool, lse: Tensor | None = None) -> None:
        """Fill the unused rows of one or two results. Later kernels get the checked lengths."""
        result, twin = results[0], results[-1]
        if not (self.plan.batch and result.numel()):
            return
        if self._checked is None:
            self._checked = self.empty((4, self.plan.batch + 1), torch.int32)
        tables, first, step = self.tables, self._checked.data_ptr(), 4 * (self.plan.batch + 1)
        pages = 1 if tables.page_table is None else tables.page_table.shape[1]

        def side(extent: int, offsets: Tensor | None, used: Tensor | None, at: int) -> SideScalars:
            checked_offsets = NULL if offsets is None else Address(at)
            return SideScalars(
                extent, address(offsets), address(used), checked_offsets, Address(at + step)
            )

        q = side(self.q.shape[1], tables.cu_seqlens_q, tables.seqused_q, first)
        k = side(self.k.shape[1] * pages, tables.cu_seqlens_k, tables.seqused_k, first + 2 * step)
        self.scalars = self.scalars._replace(
            cu_seqlens_q=q.checked_offsets,
            cu_seqlens_k=k.checked_offsets,
            seqused_q=q.checked_used,
            seqused_k=k.checked_used,
        )
        bits = result.view(torch.int16), twin.view(torch.int16)
        self.launch(self.plan.check_seqlens, *bits, int(of_keys), address(lse), q, k, self.scalars)

    def last_argument(self, spec: Spec) -> Scalars | WithExtras:
        """A stage's scalars, and beside them its `Spec.extras` if it has any."""
        if self.tables is NO_TABLES and spec.dtype != E4M3 and self.row_max is None:
            return self.scalars
        captured = dict(zip(spec.captured, self.tables.captured, strict=True))
        extras = tuple(self._extra(spec, name, captured) for name in spec.extras)
        return WithExtras(self.scalars, extras) if extras else self.scalars

    def _extra(self, spec: Spec, name: str, captured: dict[str, Tensor]) -> Any:
        if name in DROPOUT:
            return self._dropout(name)
        if name == "row_max":
            return self.row_max
        if name in SCATTER:
            return getattr(self.scattered, name)
        if name == "key_indices" and (lists := self.tables.key_indices) is not None:
            return tensors.table(lists[None] if lists.ndim == 3 else lists)
        if name == spec.tiled_extra:
            return tensors.in_tiles(captured[name])
        if name in DESCALES:
            return self.descale(getattr(self.tables, name))
        if name == "seq_lengths":
            return captured[name]
        if name in BLOCK_MASK:
            given = tensors.table(captured[name], torch.int32)
            return given.expand(self.plan.batch, self.q.shape[2], *given.shape[2:])
        return tensors.table(captured[name] if name in captured else getattr(self.tables, name))

    def _dropout(self, name: str) -> Tensor | float:
        if name == "seed":  # of a rank's share, the first sequence's and head's (`sharding`)
            assert self.tables.seed is not None
            return tensors.table(self.tables.seed[(0,) * (self.tables.seed.ndim - 1)])
        rate = self.plan.options.dropout
        least_kept, kept_scale = round(rate * 2**16), 1 / (1 - rate)
        if least_kept == 2**16:  # no sample is that large, and the kernel has only 16 bits for it
            least_kept, kept_scale = 0, 0.0
        return least_kept if name == "least_kept" else kept_scale

    def descale(self, given: Tensor | None) -> Tensor:
        """A descale as a contiguous `(batch, heads_kv)` tensor, of ones if none is given."""
        each = self.plan.batch, self.k.shape[2]
        if given is None:
            return self.q.new_ones(each, dtype=torch.float32)
        if given.shape == each:
            return tensors.table(given)
        return given.new_empty(each).copy_(given.reshape(()))


class Scratch(NamedTuple):
    statistics: Tensor
    """`(batch, heads, 2, padded rows)`: LSE in base 2, and `sum_OdO - dLSE`."""
    accumulator: Tensor | None
    sharing: BackwardScalars
    shared: tuple[Tensor, ...]
    """The tensors whose addresses are in `sharing`."""


def forward(call: Launcher, into: Tensor | None = None) -> Results:
    """Launch the forward. `into` is the caller's own tensor for out."""
    plan, q, tables = call.plan, call.q, call.tables
    out = call.to_write(into, (*q.shape[:-1], plan.forward.head_dim_v), Precision.of(q).result)
    lse = call.empty(plan.result_shapes[1])
    if "return_max_logit" in plan.forward.traits:
        call.row_max = lse.new_full((len(q), *lse.shape[-2:]), -math.inf)
    if plan.has_queries and plan.has_keys:
        results = out, lse if tables.cu_seqlens_q is None else lse[None]
        if _needs_check(tables):
            call.check_seqlens(out, of_keys=False, lse=lse)
        if plan.serving:
            _serve(call, plan.serving, *results)
        else:
            qkv = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (q, call.k, call.v))
            call.launch(plan.forward, *qkv, *results, call.last_argument(plan.forward))
    else:
        out.zero_()
        lse[:] = -math.inf if tables.sink is None or not plan.batch else tables.sink[:, None]
        if plan.varlen:
            call.check_seqlens(out, of_keys=False, lse=lse)
    out = tensors.delivered(out, into, plan.result_shapes[0])
    return (out, lse) if call.row_max is None else (out, lse, call.row_max.view_as(lse))


def with_max_logit(results: Results) -> Results:
    """Turn the largest score of each row, if the results have that, into that of each head."""
    if len(results) == 2:
        return results
    out, lse, row_max = results
    rows = [mode for mode in range(lse.ndim) if mode != lse.ndim - 2]
    nothing = lse.new_full(lse.shape[-2:-1], -math.inf)
    return out, lse, row_max.detach().amax(rows) if lse.numel() else nothing


def _needs_check(tables: Tables) -> bool:
    """Whether to launch `check_seqlens`. A forward checks `seqused_k` itself, to spare decoding."""
    return not (tables.cu_seqlens_q is tables.cu_seqlens_k is tables.seqused_q is None)


def _serve(call: Launcher, shapes: Serving, out: Tensor, lse: Tensor) -> None:
    q, tables, spec = call.q, call.tables, call.plan.forward
    layout = serving.layout(shapes, spec, call.sm_count)
    scratch = call.empty((layout.scratch_floats,))
    given = tables.k_descale, tables.v_descale
    k_descale, v_descale = (each if each is None else call.descale(each) for each in given)
    cache = layout.scalars._replace(
        page_table=address(tables.page_table),
        k_descale=address(k_descale),
        v_descale=address(v_descale),
        cuts=address(scratch),
        partials=address(scratch, layout.partials_offset),
    )
    qkv = (t.view(torch.uint8 if q.itemsize == 1 else q.dtype) for t in (q, call.k, call.v))
    call.launch(spec, *qkv, out, lse, cache, call.last_argument(spec))


def backward(
    call: Launcher,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    into: Sequence[Tensor | None] = (None, None, None),
    dtables: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dQ, dK, dV and the sink's gradient.

    `into` has the caller's own tensors for the three. The gradients of the mods' tables are added
    to `dtables`, as `learned` lays them out.
    """
    plan, q, k, v, tables = call.plan, call.q, call.k, call.v, call.tables
    assert plan.backward is not None
    dout = tensors.rows(dout, plan.backward.head_dim_v)
    dout = tensors.with_room(dout) if plan.needs_room else dout
    has_work = plan.has_queries and plan.has_keys

    def to_write(*indices: int) -> list[Tensor]:
        pairs = ((into[index], (q, k, v)[index]) for index in indices)
        gradients = [call.to_write(own, like.shape, like.dtype) for own, like in pairs]
        if not has_work:
            for gradient in gradients:
                gradient.zero_()
        if plan.varlen:
            call.check_seqlens(*gradients, of_keys=indices != (0,))
        return gradients

    dk, dv = to_write(1, 2)
    dq = None if plan.converts and has_work else to_write(0)[0]
    dsink = None if tables.sink is None else torch.zeros_like(tables.sink)
    if plan.has_queries:
        statistics, accumulator, sharing, shared = preprocess(call, out, lse, dout, dlse)
        if tables.sink is not None:
            dsink = _sink_gradient(tables.sink, statistics)
    if has_work:
        if tables.key_indices is not None:
            call.scattered = scatter.Scratch.of(q, k, v, tables.key_indices.shape[-1])
        last = sharing, call.last_argument(plan.backward)
        call.launch(plan.backward, q, k, v, dout, statistics, accumulator, dq, dk, dv, *last)
        if call.scattered is not None:
            call.scattered.deliver(dk, dv)
            if plan.varlen:  # again, since that overwrote the NaN of any bad sequence
                call.check_seqlens(dk, dv, of_keys=True)
        if dtables is not None:
            _add_table_gradients(call, dout, statistics, dtables)
    if dq is None:
        assert accumulator is not None
        del statistics, shared  # before dQ is allocated, which is the peak
        dq = convert_dq(call, accumulator, to_write(0)[0])
    dq, dk, dv = map(tensors.delivered, (dq, dk, dv), into, call.shapes)
    return dq, dk, dv, dsink


def preprocess(
    call: Launcher, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> Scratch:
    plan, (entries, rows, heads, dim) = call.plan, call.q.shape
    blocks = _blocks(rows, plan.batch, call.tables.cu_seqlens_q)
    statistics = call.empty((entries, heads, 2, blocks * _BLOCK))
    if plan.needs_room:
        statistics = tensors.with_room(statistics)
    if plan.varlen and call.tables.sink is not None:
        statistics.zero_()  # the sink's gradient sums over the gaps between sequences too
    accumulator = call.empty((entries, heads, blocks, _BLOCK * dim)) if plan.accumulates else None
    lse = lse.contiguous().view(-1).view(entries, heads, rows)
    dlse = None if dlse is None else dlse.float().contiguous()
    out, dout = (tensors.rows(each, plan.preprocess.head_dim_v) for each in (out, dout))
    sharing, shared = _sharing(call, entries * heads * blocks)
    semaphores = (address(shared[0]), shared[0].numel()) if shared else (NULL, 0)
    to_clear = accumulator if plan.converts else None, *semaphores
    call.launch(plan.preprocess, out, dout, lse, address(dlse), statistics, *to_clear, call.scalars)
    return Scratch(statistics, accumulator, sharing, shared)


def _blocks(rows: int, batch: int, offsets: Tensor | None) -> int:
    """How many blocks of scratch a head needs in each batch entry. Sequences start on a block."""
    return -(-rows // _BLOCK) if offsets is None else rows // _BLOCK + batch


def _sharing(call: Launcher, query_blocks: int) -> tuple[BackwardScalars, tuple[Tensor, ...]]:
    """Choose how the CTAs share the work, and allocate their semaphores and running sums."""
    plan, k, v = call.plan, call.k, call.v
    assert plan.backward is not None
    if not (plan.has_keys and ladder.STAGES[plan.backward.kernel].splits_queries):
        return BackwardScalars(), ()
    sharing = splitting.choose(plan.sizes, plan.backward, call.sm_count)
    for_queries = 2 * query_blocks * ("in_order" in plan.backward.traits)
    if sharing.splits == 1 and not for_queries:
        return sharing, ()

    entries, rows, heads, _ = k.shape
    blocks = _blocks(rows, plan.batch, call.tables.cu_seqlens_k) * (sharing.splits > 1)
    key_blocks = entries * heads * blocks
    semaphores = call.empty((1 + for_queries + 4 * key_blocks,), torch.int32)
    dK, dV = (call.empty((key_blocks, _BLOCK, t.shape[-1])) for t in (k, v))
    sharing = sharing._replace(
        key_blocks=blocks,
        dK_sum=address(dK),
        dV_sum=address(dV),
        tickets=address(semaphores),
        query_semaphores=address(semaphores, 4),
        key_semaphores=address(semaphores, 4 * (1 + for_queries)),
    )
    return sharing, (semaphores, dK, dV)


def _add_table_gradients(call: Launcher, dout: Tensor, statistics: Tensor, dtables: Tensor) -> None:
    plan, front = call.plan, (call.plan.batch, call.q.shape[2])
    parts = dtables.split(learned.sizes(call.tables.captured, plan.options.learned))
    for spec in plan.table_gradients:
        gradient, ordered = address(parts[learned.table_of(spec)]), plan.options.deterministic
        shares = learned.scalars(spec, plan.sizes, front, call.sm_count, gradient, ordered)
        call.launch(
            spec, call.q, call.k, call.v, dout, statistics, shares, call.last_argument(spec)
        )


def convert_dq(call: Launcher, accumulator: Tensor, dq: Tensor) -> Tensor:
    call.launch(call.plan.convert_dq, accumulator, dq, call.scalars)
    return dq


def _sink_gradient(sink: Tensor, statistics: Tensor) -> Tensor:
    """dS of a key whose value is zero, summed over the queries: `-P * (sum_OdO - dLSE)`."""
    lse, sum_odo = statistics.unbind(2)
    P = (sink[:, None] * math.log2(math.e) - lse).clamp(max=0).exp2()
    return -(P * sum_odo).sum((0, 2))


def _card(device: int, traced: bool) -> tuple[int, Tensor]:
    """The card's number of SMs, and a counter at zero for the persistent kernels.

    Kernels leave the counter at zero, and a stream runs them one at a time, so each stream keeps
    one. A graph may be replayed on any stream, and owns what is allocated while it is traced or
    captured, so there each call gets its own.
    """
    if traced or torch_internals.is_capturing():
        return _fresh(device, stream=None)
    return _kept(device, torch_internals.current_stream(device))


def _fresh(device: int, stream: int | None) -> tuple[int, Tensor]:
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    return sm_count, torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", device))


_kept = functools.cache(_fresh)
