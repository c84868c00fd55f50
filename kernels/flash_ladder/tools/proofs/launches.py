"""A stage's kernel on one small problem, as a launch for `baking`.

The arguments are those that `runtime.launch` would pass, with buffers in place of tensors.
"""

import importlib
from typing import Any

import torch
from cutlass import cute

from flash_ladder import cards, ladder
from flash_ladder.abi import NAN_ROW_BYTES, NAN_ROW_OFFSET, BackwardScalars
from flash_ladder.compiling import compiler, fake_tensors
from flash_ladder.features import split_kv
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.runtime import serving
from flash_ladder.runtime.plan import Plan
from flash_ladder.sm100.tmem_map import COLUMNS, LANES
from flash_ladder.tools.proofs.baking import Buffer, Launch
from flash_ladder.tools.workload import Workload

_SM_COUNT = 132
_SERVING_CTAS = 2  # enough to split a tile


def of_stage(stage: ladder.Stage, workload: Workload, arch: str | None = None) -> Launch:
    arch = arch or stage.arch
    plan = workload.plan(stage, cards.capability_of(arch))
    arguments = _arguments(workload, plan)
    tables = _tables(stage, workload, plan)
    sm_count = stage.ctas if stage.hardware.uses_tmem else _SM_COUNT  # so one takes every tile
    run, _ = compiler.entry_point(compiler.configure(plan.specs[-1]))

    def call(tensors: dict[str, cute.Tensor], stream: Any) -> None:
        def in_dsl(scalars: Any) -> Any:
            """Each of them that is named after a buffer gets its address."""
            places = {n: tensors[n].iterator.toint() for n in scalars._fields if n in tensors}
            return fake_tensors.numbers(type(scalars), scalars._replace(**places))

        numbers = [in_dsl(plan.scalars._replace(sm_count=sm_count))]
        if stage.serves:
            numbers.insert(0, in_dsl(_layout(plan).scalars))
        if plan.backward:
            numbers.insert(0, in_dsl(BackwardScalars()))
        passed: dict[str, Any] = {name: tensors.get(name) for name in arguments}
        if workload.e4m3:
            passed |= {name: _in_16_bits(passed[name], passed["Q"]) for name in "KV"}
        run(*passed.values(), *numbers, stream)

    others = [split_kv] if stage.serves else []
    if stage.is_split:
        others.append(importlib.import_module(ladder.STAGES[str(stage.parent)].module))
    buffers = {name: buffer for name, buffer in arguments.items() if buffer} | tables
    return Launch(arch, buffers, call, importlib.import_module(stage.module), others)


def _arguments(workload: Workload, plan: Plan) -> dict[str, Buffer | None]:
    inputs = workload.inputs("meta")
    q, k, v, out = (Buffer(t.dtype, (1, *t.shape)[-4:]) for t in (*inputs.qkv, inputs.dout))
    entries, rows, heads, dim = q.shape
    buffers: dict[str, Buffer | None] = {"Q": q, "K": k, "V": v}

    if plan.backward:
        packed = "cu_seqlens_q" in workload.options
        blocks = rows // WARP_ROWS + plan.batch if packed else -(-rows // WARP_ROWS)
        statistics = Buffer(torch.float32, (entries, heads, 2, WARP_ROWS * blocks))
        accumulator = Buffer(torch.float32, (entries, heads, blocks, WARP_ROWS * dim))
        dQ = {
            "dQ_sum": accumulator if plan.accumulates else None,
            "dQ": None if plan.converts else q,
        }
        return buffers | {"dO": out, "statistics": statistics, **dQ, "dK": k, "dV": v}

    return buffers | {"O": out, "LSE": Buffer(torch.float32, (entries, heads, rows))}


def _layout(plan: Plan) -> serving.Layout:
    assert plan.serving is not None
    cfg = compiler.configure(plan.forward)
    return serving.for_tiles(plan.serving, plan.forward, cfg.tile_q, cfg.tile_k, _SERVING_CTAS)


def _tables(stage: ladder.Stage, workload: Workload, plan: Plan) -> dict[str, Buffer]:
    """Integers steer the kernel, so they get their values. Floats stay unknowns."""
    options = workload.inputs("cpu").options
    tables = {
        name: Buffer(t.dtype, (t.numel(),), None if t.is_floating_point() else t.flatten().tolist())
        for name, t in options.items()
        if isinstance(t, torch.Tensor)
    }
    if stage.serves:
        layout = _layout(plan)
        cuts = layout.partials_offset // 4
        tables["error_log"] = Buffer(torch.int32, ((NAN_ROW_OFFSET + NAN_ROW_BYTES) // 4,))
        tables["counter"] = Buffer(torch.int32, (1,))
        tables["cuts"] = Buffer(torch.int32, (cuts,))
        tables["partials"] = Buffer(torch.float32, (max(layout.scratch_floats - cuts, 1),))
    if plan.tmem_slabs:
        slabs = 1 + max(plan.tmem_slabs, stage.ctas)
        tables["counter"] = Buffer(torch.float32, (slabs, LANES, COLUMNS))
    return tables


def _in_16_bits(cache: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
    *sizes, dim = cache.shape
    strides = (cute.assume(stride // 2, divby=8) for stride in cache.stride[:-1])
    layout = cute.make_layout((*sizes, dim // 2), stride=(*strides, 1))
    return cute.make_tensor(cute.recast_ptr(cache.iterator, dtype=like.element_type), layout)
