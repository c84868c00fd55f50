"""The public functions: `attention`, and `explain`, which says what it would run."""

import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_ladder import cards, dispatch, ladder, torch_internals
from flash_ladder.abi import DESCALES
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import as_mods, ops, plan, shapes
from flash_ladder.runtime.arguments import described
from flash_ladder.runtime.launch import Results, with_max_logit
from flash_ladder.runtime.options import PLAIN, TABLES, flatten, mods_of, parse
from flash_oracle.key_lists import check_lists
from flash_oracle.layout import layout_of
from flash_oracle.options import Options as OracleOptions

StageChoice = str | tuple[str | None, str | None] | None

_READY = PLAIN - {"dropout"} | {
    "page_table",
    "sink",
    "max_seqlen_q",
    "max_seqlen_k",
    *ladder.VARLEN,
}
"""The options that need not be `prepared`."""


def attention(
    q: Tensor, k: Tensor, v: Tensor, stage: StageChoice = None, **options: Any
) -> Results:
    """Return `(out, lse)`, computed by a kernel. Both are differentiable.

    Tensors are `(batch, seqlen, heads, dim)`, and LSE is `(batch, heads, seqlen_q)` in fp32. The
    options are `flash_oracle.attention`'s, and a few for the kernels alone. `stage` names a forward
    stage, or a `(forward, backward)` pair. None picks the fastest that the card and options allow.
    `return_max_logit=True` adds a third result, `(heads,)`.
    """
    if torch.is_autocast_enabled():
        q, k, v = autocast(q, k, v)
    if not options.keys() <= _READY:
        options = prepared(q, k, v, options)
    if torch_internals.in_forward_ad():
        shapes.check_kinds(q, k, v)
        _refuse_tangents(q, k, v, options.get("sink"), *mods_of(options, q.device).tensors)
    if not ops.is_watched(q, k, v):
        return with_max_logit(ops.eager(q, k, v, stage, options))
    shapes.check_kinds(q, k, v)
    return with_max_logit(ops.watched(q, k, v, *flatten(*parse(stage, options, q.device))))


@dataclass(frozen=True)
class Choice:
    """The stages whose kernels a call would run, and why."""

    forward: str
    backward: str | None
    """None for a paged or e4m3 cache, which has no gradient."""
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        then = f"then {self.backward}" if self.backward else "with no backward"
        return "\n  ".join([f"{self.forward}, {then}", *self.reasons])


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stage: StageChoice = None,
    *,
    arch: str | None = None,
    **options: Any,
) -> Choice:
    """Say what `attention` and its backward would run on these arguments. Nothing is launched.

    `arch`, such as "sm_86", asks about another card than q's. The tensors may then be anywhere.
    """
    q, k, v = autocast(q, k, v)
    options = as_mods.lower(q, k, v, with_tensor_descales(q, options) | {"seed": None})
    tables, parsed = parse(stage, options, q.device)
    card = cards.capability_of(arch) if arch else plan.capability_of(q.device)
    planned = plan.make(q, k, v, tables, parsed, plan.has_gradient(k, tables), capability=card)
    forward = ladder.STAGES[planned.forward.kernel]
    reasons = dispatch.reasons(forward, planned.needs, card, named=parsed.forward)
    if planned.backward is None:
        return Choice(forward.name, None, tuple(reasons))
    backward = ladder.STAGES[planned.backward.kernel]
    reasons += dispatch.reasons(backward, planned.needs, card, parsed.backward or parsed.forward)
    return Choice(forward.name, backward.name, tuple(reasons))


def _refuse_tangents(*inputs: Any) -> None:
    """Refuse forward-mode tangents, which a launch would silently drop."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
        raise UnsupportedError("the kernels have no forward-mode gradient: use backward mode")


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast, attention runs in the lower precision, as SDPA does."""
    shapes.check_kinds(q, k, v)
    if not torch.is_autocast_enabled():
        return q, k, v
    dtype = torch.get_autocast_dtype("cuda")
    q, k, v = (t.to(dtype) if t.dtype in _AUTOCAST_FROM else t for t in (q, k, v))
    return q, k, v


_AUTOCAST_FROM = (torch.float32, torch.float16, torch.bfloat16)


def prepared(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """See to the options that need the tensors at hand before they can be parsed."""
    shapes.check_kinds(q, k, v)
    options = with_tensor_seed(q, with_tensor_descales(q, options))
    if options.get("check_tables"):
        _check_tables(q, k, {name: options[name] for name in options.keys() & {*TABLES} - {"seed"}})
    return as_mods.lower(q, k, v, options)


def with_tensor_descales(q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        name: q.new_full((), options[name], dtype=torch.float32)
        for name in DESCALES
        if isinstance(options.get(name), (float, numbers.Real))
    }


def with_tensor_seed(q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Give dropout its seed on q's device. One that is drawn there is a CUDA graph's to redraw."""
    seed, others = options.get("seed"), {n: value for n, value in options.items() if n != "seed"}
    if not options.get("dropout"):
        return others
    if seed is None:
        seed = torch.randint(2**63 - 1, (1,), device=q.device)
    elif isinstance(seed, (int, numbers.Integral)):
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed must fit in 64 bits, but is {seed}")
        signed = int(seed) - 2**64 if int(seed) >= 2**63 else int(seed)
        seed = torch.full((1,), signed, dtype=torch.int64, device=q.device)
    elif not (isinstance(seed, Tensor) and seed.dtype == torch.int64 and seed.numel() == 1):
        raise TypeError(f"seed must be an int, or a tensor of one int64, not {described(seed)}")
    return others | {"seed": seed.to(q.device).view(1)}


def _check_tables(q: Tensor, k: Tensor, tables: dict[str, Any]) -> None:
    """Read the offsets, lengths and page numbers, which waits for the GPU, and name a wrong one."""
    parse(None, tables)  # which sees that they are tensors
    parsed = OracleOptions.parse(tables)
    layouts = layout_of("q", q, parsed), layout_of("k", k, parsed)
    if parsed.key_indices is not None:
        check_lists(parsed.key_indices, (*q.shape[:-2], k.shape[-2]), *layouts)
