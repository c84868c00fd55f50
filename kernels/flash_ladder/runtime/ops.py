"""The kernels as PyTorch operators, and their gradient.

There are two ways in. Tracers and tensor subclasses need the operators that `torch.library`
registers. An ordinary eager call goes round the dispatcher, which would double its host time.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import launch, plan, shapes, shortcuts, transforms
from flash_ladder.runtime.bad_tables import raise_bad_tables
from flash_ladder.runtime.options import NO_TABLES, SCHEMA, Options, Tables, parse, unflatten
from flash_oracle.precision import Precision

_TABLES = len(NO_TABLES)


def is_watched(q: Any, k: Any, v: Any) -> bool:
    """Whether something besides autograd needs to see this call as an operator."""
    return (
        torch.compiler.is_dynamo_compiling()
        or not (type(q) is type(k) is type(v) is Tensor)
        or torch_internals.is_intercepted()
    )


def watched(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The forward operator, in the form that `torch.func` can differentiate if that is watching."""
    if any(hasattr(each, "device_mesh") for each in arguments[:3]):
        from flash_ladder.runtime import sharding

        arguments = tuple(sharding.as_dtensors(arguments))
    is_transformed = torch_internals.in_functorch_transform()
    return _Transformed.apply(*arguments) if is_transformed else forward_op(*arguments)


def eager(
    q: Tensor, k: Tensor, v: Tensor, stage: Any, given: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    raise_bad_tables()
    sink = given.get("sink")
    wanted = (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or getattr(sink, "requires_grad", False)
    )
    backward = wanted and torch.is_grad_enabled()
    key, shortcut = shortcuts.find(q, k, v, stage, given, backward)
    if shortcut is not None:
        if backward:
            return _apply_eager(q, k, v, None, (shortcut, NO_TABLES, shortcut.options))
        return shortcut(q, k, v, given)

    shapes.check_kinds(q, k, v)
    tables, options = parse(stage, given, q.device)
    # Planning the backward too means that one which no stage takes is refused now, not later.
    # But a cache often comes from tensors that require a gradient, which nobody then asks for.
    planned = plan.get(q, k, v, tables, options, backward and plan.has_gradient(k, tables))

    def run(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        call = launch.Launcher(planned, q, k, v, tables)
        results = launch.forward(call)
        shortcuts.remember(key, call, options, given, (q, k, v), results)
        return results

    return _apply_eager(q, k, v, sink, (run, tables, options)) if backward else run(q, k, v)


def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *rest: Any,
    traced: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tables, options = unflatten(rest)
    call = launch.Launcher(plan.get(q, k, v, tables, options, True), q, k, v, tables, traced)
    dq, dk, dv, dsink = launch.backward(call, out, lse, dout, dlse)
    dsink = q.new_empty(0) if dsink is None else dsink.to(tables.sink)
    return dq, dk, dv, dsink


@torch.library.custom_op(
    "flash_ladder::forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
)
def forward_op(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    raise_bad_tables()
    tables, options = unflatten(rest)
    planned = plan.get(q, k, v, tables, options, backward=False)
    return launch.forward(launch.Launcher(planned, q, k, v, tables, traced=True))


backward_op = torch.library.custom_op(
    "flash_ladder::backward",
    _backward,
    mutates_args=(),
    schema="(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The results' shapes for a tracer. Sizes may depend on data, so the real call checks them."""
    out_shape, lse_shape = plan.unchecked_result_shapes(q, v)
    out = q.new_empty(out_shape, dtype=Precision.of(q).result)
    return out, q.new_empty(lse_shape, dtype=torch.float32)


forward_op.register_fake(fake_forward)


@backward_op.register_fake
def _fake_backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    q, k, v, sink = rest[:4]
    dsink = q.new_empty(0) if sink is None else sink.new_empty(sink.shape)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsink


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[: 2 + _TABLES], *inputs[2 + _TABLES])
    ctx.options = inputs[3 + _TABLES :]
    ctx.set_materialize_grads(False)  # most losses never touch LSE


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the sink."""
    saved = ctx.saved_tensors
    saved += (None,) * (4 + _TABLES - len(saved))
    saved = *saved[: 4 + _TABLES], list(saved[4 + _TABLES :])  # the last table is a list
    out, _, q, k, _, sink = saved[:6]
    dout = torch.zeros_like(out) if dout is None else dout
    # With grad enabled here, someone wants a second derivative. The operator refuses that.
    as_operator = is_watched(dout, q, k) or torch.is_grad_enabled()
    run: Callable[..., Any] = (
        backward_op if as_operator else functools.partial(_backward, traced=False)
    )
    if as_operator and torch_internals.in_functorch_transform():
        run = _TransformedBackward.apply
    dq, dk, dv, dsink = run(dout, dlse, *saved, *ctx.options)
    return dq, dk, dv, None if sink is None else dsink


def _op_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    captured = [None] * len(ctx.needs_input_grad[2 + _TABLES])
    rest = *[None] * (_TABLES - 2), captured, *[None] * len(Options._fields)
    return *_gradients(ctx, dout, dlse), *rest


forward_op.register_autograd(_op_gradients, setup_context=_save)
forward_op.register_vmap(transforms.vmap_rule(forward_op, batched=3))
backward_op.register_vmap(transforms.vmap_rule(backward_op, batched=7))


class _Transformed(torch.autograd.Function):
    """The forward for `torch.func`, which cannot use the gradient registered with an operator."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return forward_op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *grads), *[None] * (_TABLES - 1 + len(Options._fields))


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return backward_op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> NoReturn:
        raise UnsupportedError("flash_ladder's kernels have no second derivative")


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sink: Tensor | None,
        rest: tuple[Callable[..., tuple[Tensor, Tensor]], Tables, Options],
    ) -> tuple[Tensor, Tensor]:
        run, tables, ctx.options = rest
        output = run(q, k, v)
        rest_saved = () if tables is NO_TABLES else (*tables[:-1], *tables.captured)
        ctx.save_for_backward(*output, q, k, v, *rest_saved)  # even a None takes time to save
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *grads), None


_apply_eager = torch_internals.bare_apply(_Eager)
