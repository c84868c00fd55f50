"""`flash_ladder.quantize`: check a call, and launch `features.quantize`. Nothing waits."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from flash_ladder import cards
from flash_ladder.abi import NULL, Address, Spec
from flash_ladder.compiling.sources import QUANTIZE
from flash_ladder.errors import UnsupportedError
from flash_ladder.features.quantize_abi import WIDEST, OperandScalars, QuantizeScalars, slots
from flash_ladder.runtime import bad_tables, launch, ops, plan, shapes, tensors
from flash_ladder.runtime.arguments import described
from flash_ladder.runtime.tensors import address
from flash_oracle.quantizing import QuantizedInputs, check_flags

_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


def quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    smooth_k: bool = False,
    rotate: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> QuantizedInputs:
    """Quantize fp16 or bf16 Q, K and V to e4m3 in one kernel, as `flash_oracle.fp8.quantize` does.

    The result `x` is for `attention(x.q, x.k, x.v, **x.options)`. `smooth_k` takes each head's mean
    off K, which leaves out as it is but shifts LSE: see `x.restore_lse`. `rotate` spreads the
    outliers of Q and K by a Hadamard matrix. There is no gradient.
    """
    check_flags(smooth_k=smooth_k, rotate=rotate)
    tables = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    tables |= {"seqused_q": seqused_q, "seqused_k": seqused_k}
    _check(q, k, v, tables)
    run = _operator if ops.is_watched(q, k, v) else _launch
    *values, descales, k_mean = run(q, k, v, smooth_k, rotate, *tables.values())
    return QuantizedInputs.of(values, list(descales.unbind()), k_mean if smooth_k else None, tables)


def spec(arch: str, dtype: torch.dtype, dim: int, dim_v: int) -> Spec:
    return Spec(QUANTIZE, arch, _DTYPES[dtype], dim, dim_v)


def _check(q: Tensor, k: Tensor, v: Tensor, tables: dict[str, Any]) -> None:
    shapes.check_kinds(q, k, v)
    given = {name: table for name, table in tables.items() if table is not None}
    for name, table in given.items():
        if not isinstance(table, Tensor):
            raise TypeError(f"{name} must be a tensor of int32 or int64, not {described(table)}")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}, but quantize takes fp16 or bf16")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} requires a gradient, and quantize has none: call it under torch.no_grad()"
            )
    shapes.check(_meta(q), _meta(k), _meta(v), {name: _meta(t) for name, t in given.items()})
    for name, dim in (("q", q.shape[-1]), ("v", v.shape[-1])):
        if dim % 16 or not 0 < dim <= WIDEST:
            raise UnsupportedError(
                f"{name} has head dim {dim}, but quantize takes multiples of 16 up to {WIDEST}"
            )
    if q.shape[-2] == 0:
        raise ValueError(f"q {tuple(q.shape)} has no heads")


def _meta(tensor: Tensor) -> shapes.Meta:
    return shapes.Meta(tensor.shape, tensor.dtype, tensor.device)


def _results(
    q: Tensor, k: Tensor, v: Tensor, smooth_k: bool, rotate: bool, cu_seqlens_q: Any, *_: Any
) -> tuple[Tensor, ...]:
    """Room for Q, K and V, their descales, and K's mean. An unwanted mean has no columns."""
    groups = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1, k.shape[-2]
    values = (x.new_empty(x.shape, dtype=torch.float8_e4m3fn) for x in (q, k, v))
    descales = q.new_empty((3, *groups), dtype=torch.float32)
    return *values, descales, descales.new_empty((*groups, k.shape[-1] if smooth_k else 0))


def _launch(
    q: Tensor, k: Tensor, v: Tensor, smooth_k: bool, rotate: bool, *tables: Tensor | None
) -> tuple[Tensor, ...]:
    bad_tables.raise_bad_tables()
    arch = _arch_of(q.device)
    *values, descales, k_mean = results = _results(q, k, v, smooth_k, rotate, *tables)
    _, batch, heads_kv = descales.shape
    if batch == 0:  # so any rows of a packed tensor are unused
        for each in values:
            each.zero_()
        return results

    # Whatever is made here keeps a name until the launch, so that it is not freed.
    offsets_q, offsets_k, used_q, used_k = (t if t is None else tensors.indices(t) for t in tables)
    sides = (offsets_q, used_q), (offsets_k, used_k), (offsets_k, used_k)
    sources = tuple(map(tensors.rows, (q, k, v)))
    targets = tuple(x[None] if x.ndim == 3 else x for x in values)
    slot_counts = [
        slots(x.shape[1], x.shape[3], None if offsets is None else batch)
        for x, (offsets, _) in zip(sources, sides, strict=True)
    ]
    chunks = [len(x) * x.shape[2] * n for x, n in zip(sources, slot_counts, strict=True)]

    groups = batch * heads_kv
    counters = q.new_zeros(3 * groups + 1, dtype=torch.int32)
    partials = descales.new_empty(chunks[1] * k_mean.shape[-1] + sum(chunks))
    *semaphores, tickets = _parts(counters, [groups, groups, groups, 1])
    k_sums, *peaks = _parts(partials, [chunks[1] * k_mean.shape[-1], *chunks])
    descale = _parts(descales, [groups] * 3)

    each_operand = tuple(
        OperandScalars(
            slot_counts[i], address(offsets), address(used), descale[i], semaphores[i], peaks[i]
        )
        for i, (offsets, used) in enumerate(sides)
    )
    scalars = QuantizeScalars(
        batch=batch,
        sm_count=_sm_count(q.get_device()),
        rotate=int(rotate),
        k_mean=address(k_mean) if smooth_k else NULL,
        k_sums=k_sums if smooth_k else NULL,
        tickets=tickets,
        error_log=NULL if all(t is None for t in tables) else bad_tables.log_address(),
    )
    kernel = spec(arch, q.dtype, q.shape[-1], v.shape[-1])
    launch.run(kernel, q.get_device(), sources, targets, each_operand, scalars)
    return results


def _parts(tensor: Tensor, sizes: list[int]) -> list[Address]:
    """Where each part of a contiguous tensor starts, if it is cut into these sizes."""
    first, starts = tensor.data_ptr(), itertools.accumulate(sizes[:-1], initial=0)
    return [Address(first + tensor.itemsize * start) for start in starts]


def _arch_of(device: torch.device) -> str:
    capability = plan.capability_of(device)
    if capability is None:
        raise ValueError(
            f"q is on {device}, and the kernel needs CUDA tensors: "
            "flash_oracle.fp8.quantize runs anywhere"
        )
    arch = cards.arch_of(capability)
    if capability < (8, 9):
        raise UnsupportedError(f"quantize needs an Ada GPU or newer, not an {arch} card")
    return arch


@functools.cache
def _sm_count(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


_operator = torch.library.custom_op(
    "flash_ladder::quantize",
    _launch,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, bool smooth_k, bool rotate, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seqused_q, Tensor? seqused_k) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_operator.register_fake(_results)
