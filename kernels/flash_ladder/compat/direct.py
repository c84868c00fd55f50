"""The forward and the backward as plain functions, for those who manage their own buffers.

Autograd, autocast and `torch.compile` know nothing of these. The options are `attention`'s.
Only `attention` gives a gradient to a bias, or to a tensor that a mod reads.
"""

from typing import Any

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.api import StageChoice, prepared
from flash_ladder.runtime import launch, overlap, plan
from flash_ladder.runtime.arguments import check_tensor
from flash_ladder.runtime.bad_tables import raise_bad_tables
from flash_ladder.runtime.options import TABLES, Options, Tables, parse
from flash_oracle.precision import Precision


@torch_internals.disable_dynamo
@torch.no_grad()
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stage: StageChoice = None,
    *,
    out: Tensor | None = None,
    **options: Any,
) -> launch.Results:
    """Return what `attention` does, writing into `out` if it is given."""
    tables, parsed = _parse(q, k, v, stage, options)
    shape = plan.result_shapes(q, k, v, tables)[0]
    _check_results({"out": (out, shape)}, Precision.of(q).result, {"q": q, "k": k, "v": v}, tables)
    planned = plan.get(q, k, v, tables, parsed, backward=False)
    _will_write(out)
    return launch.with_max_logit(launch.forward(launch.Launcher(planned, q, k, v, tables), out))


@torch_internals.disable_dynamo
@torch.no_grad()
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    stage: StageChoice = None,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return `(dq, dk, dv, dsink)`, overwriting those of the first three that are given.

    `out` and `lse` may be those of more keys than these, as in ring attention.
    """
    tables, parsed = _parse(q, k, v, stage, options)
    out_shape, lse_shape = plan.result_shapes(q, k, v, tables)
    for name, tensor in (("out", out), ("dout", dout)):
        check_tensor(name, tensor, out_shape, (Precision.of(q).result,), q.device)
    for name, tensor in (("lse", lse), ("dlse", lse if dlse is None else dlse)):
        check_tensor(name, tensor, lse_shape, (torch.float32,), q.device)
    results = {"dq": (dq, q.shape), "dk": (dk, k.shape), "dv": (dv, v.shape)}
    inputs = {"q": q, "k": k, "v": v, "out": out, "dout": dout, "lse": lse, "dlse": dlse}
    _check_results(results, q.dtype, inputs, tables)
    planned = plan.get(q, k, v, tables, parsed, backward=True)
    _will_write(dq, dk, dv)
    call = launch.Launcher(planned, q, k, v, tables)
    dq, dk, dv, dsink = launch.backward(call, out, lse, dout, dlse, (dq, dk, dv))
    return dq, dk, dv, None if dsink is None else dsink.to(tables.sink)


def _parse(
    q: Tensor, k: Tensor, v: Tensor, stage: StageChoice, options: dict[str, Any]
) -> tuple[Tables, Options]:
    raise_bad_tables()
    if options.get("dropout") and options.get("seed") is None:
        raise ValueError("dropout needs a seed here, the same for the forward and the backward")
    return parse(stage, prepared(q, k, v, options), q.device)


def _check_results(
    results: dict[str, Any], dtype: torch.dtype, inputs: dict[str, Any], tables: Tables
) -> None:
    """Check the caller's result tensors. None may share a byte with an input or another result."""
    others: list[Any] = [*inputs.items(), *zip(TABLES, tables, strict=False)]
    others += [("a tensor of the mods", tensor) for tensor in tables.captured]
    for name, (tensor, shape) in results.items():
        if tensor is not None:
            check_tensor(name, tensor, shape, (dtype,), inputs["q"].device)
            overlap.refuse(name, tensor, others)
            others.append((name, tensor))


def _will_write(*given: Tensor | None) -> None:
    """Mark these tensors as changed, so that autograd notices if it has saved one of them."""
    torch.autograd.graph.increment_version([each for each in given if each is not None])
