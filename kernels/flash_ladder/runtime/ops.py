"""The kernels as PyTorch operators, and their gradient.

There are two ways in. Tracers and tensor subclasses need the operators that `torch.library`
registers. An ordinary eager call goes round the dispatcher, which would double its host time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import launch, learned, plan, shapes, shortcuts, transforms
from flash_ladder.runtime.bad_tables import raise_bad_tables
from flash_ladder.runtime.launch import Results
from flash_ladder.runtime.options import (
    NO_TABLES,
    SCHEMA,
    TABLES,
    Options,
    Tables,
    parse,
    unflatten,
)
from flash_oracle.precision import Precision

_TABLES = len(NO_TABLES)
_CAPTURED = 2 + _TABLES  # the place of that list among the forward's arguments
_ARGUMENTS = 3 + _TABLES + len(Options._fields)


def is_watched(q: Any, k: Any, v: Any) -> bool:
    """Whether something besides autograd needs to see this call as an operator."""
    return (
        torch.compiler.is_dynamo_compiling()
        or not (type(q) is type(k) is type(v) is Tensor)
        or torch_internals.is_intercepted()
    )


def watched(*arguments: Any) -> Results:
    """The forward operator, in the form that `torch.func` can differentiate if that is watching."""
    if any(hasattr(each, "device_mesh") for each in arguments[:3]):
        from flash_ladder.runtime import sharding

        arguments = tuple(sharding.as_dtensors(arguments))
    if torch_internals.in_functorch_transform():  # which finds no gradient for a list's tensors
        results = _Transformed.apply(*arguments, *arguments[_CAPTURED])
    else:
        results = forward_op(*arguments)
    return results if unflatten(arguments[3:])[1].return_max_logit else results[:2]


def eager(q: Tensor, k: Tensor, v: Tensor, stage: Any, given: dict[str, Any]) -> Results:
    raise_bad_tables()
    sink = given.get("sink")
    wanted = (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or getattr(sink, "requires_grad", False)
    )
    backward = wanted and torch.is_grad_enabled()
    _, inputs, shortcut = found = shortcuts.find_forward(q, k, v, stage, given, backward)
    if shortcut is not None:
        if not backward:
            return shortcut.replay(*inputs)
        tables = NO_TABLES if len(inputs) == 3 else NO_TABLES._replace(**_tables_among(given))
        return _apply_eager(q, k, v, sink, (shortcut.replay, inputs, tables, shortcut.options))

    shapes.check_kinds(q, k, v)
    tables, options = parse(stage, given, q.device)
    captured = tables.captured if torch.is_grad_enabled() else ()
    if any(requires := [each.requires_grad for each in captured]):
        backward, options = True, learned.marked(options, requires)
    # Planning the backward too means that one which no stage takes is refused now, not later.
    # But a cache often comes from tensors that require a gradient, which nobody then asks for.
    planned = plan.get(q, k, v, tables, options, backward and plan.has_gradient(k, tables))

    def run() -> Results:
        return shortcuts.record(found, launch.Launcher(planned, q, k, v, tables), launch.forward)

    if not backward:
        return run()
    return _apply_eager(q, k, v, sink, (run, (), tables, options), *captured)


def _tables_among(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in TABLES if name in given}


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
) -> tuple[Tensor, ...]:
    tables, options = unflatten(rest)
    call = launch.Launcher(plan.get(q, k, v, tables, options, True), q, k, v, tables, traced)
    dtables = lse.new_zeros(sum(learned.sizes(tables.captured, options.learned)))
    dq, dk, dv, dsink = launch.backward(call, out, lse, dout, dlse, dtables=dtables)
    dsink = q.new_empty(0) if dsink is None else dsink.to(tables.sink)
    return dq, dk, dv, dsink, dtables


def _eager_backward(dout: Tensor, dlse: Tensor | None, saved: Results, options: Options) -> Results:
    """dQ, dK and dV, for a call that has no other gradient."""
    _, inputs, shortcut = found = shortcuts.find_backward((dout, dlse, *saved), options)
    if shortcut is not None:
        return shortcut.replay(*inputs)
    out, lse, q, k, v, *rest = _grouped(saved)
    tables, _ = unflatten((*rest, *options))
    call = launch.Launcher(plan.get(q, k, v, tables, options, True), q, k, v, tables)
    return shortcuts.record(found, call, lambda _: launch.backward(call, out, lse, dout, dlse)[:3])


@torch.library.custom_op(
    "flash_ladder::forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def forward_op(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    """Out, LSE, and each row's largest score, which is empty unless it was asked for."""
    raise_bad_tables()
    tables, options = unflatten(rest)
    planned = plan.get(q, k, v, tables, options, backward=False)
    out, lse, *row_max = launch.forward(launch.Launcher(planned, q, k, v, tables, traced=True))
    return out, lse, row_max[0] if row_max else lse.new_empty(0)


backward_op = torch.library.custom_op(
    "flash_ladder::backward",
    _backward,
    mutates_args=(),
    schema="(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The results' shapes for a tracer. Sizes may depend on data, so the real call checks them."""
    out_shape, lse_shape = plan.unchecked_result_shapes(q, v)
    out = q.new_empty(out_shape, dtype=Precision.of(q).result)
    return out, q.new_empty(lse_shape, dtype=torch.float32)


@forward_op.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    out, lse = fake_forward(q, k, v)
    return out, lse, lse.new_empty(lse.shape if unflatten(rest)[1].return_max_logit else 0)


@backward_op.register_fake
def _fake_backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    q, k, v, sink = rest[:4]
    dsink = q.new_empty(0) if sink is None else sink.new_empty(sink.shape)
    tables, options = unflatten(rest[3:])
    dtables = lse.new_empty(sum(learned.sizes(tables.captured, options.learned)))
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsink, dtables


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.save_for_backward(*output[:2], *inputs[:_CAPTURED], *inputs[_CAPTURED])
    ctx.options = Options(*inputs[_CAPTURED + 1 : _ARGUMENTS])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # most losses never touch LSE


def _gradients(ctx: Any, upstream: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, Any]:
    """The gradients of q, k, v and the sink; and a list for the captured tensors, as `wanted`."""
    (dout, dlse, *_), options = upstream, ctx.options
    if any(wanted):
        options = learned.marked(options, wanted)
    saved = ctx.saved_tensors
    out, _, q, k, _, *tables = saved
    sink = tables[0] if tables else None
    dout = torch.zeros_like(out) if dout is None else dout
    # With grad enabled here, someone wants a second derivative. The operator refuses that.
    as_operator = is_watched(dout, q, k) or torch.is_grad_enabled()
    if not (as_operator or options.learned) and sink is None:
        return (*_eager_backward(dout, dlse, saved, options), None), [None] * len(wanted)
    saved = _grouped(saved)
    run: Callable[..., Any] = (
        backward_op if as_operator else functools.partial(_backward, traced=False)
    )
    if as_operator and torch_internals.in_functorch_transform():
        run = _TransformedBackward.apply
    dq, dk, dv, dsink, dtables = run(dout, dlse, *saved, *options)
    dcaptured = learned.split(dtables, saved[-1], options.learned) if any(wanted) else None
    return (dq, dk, dv, None if sink is None else dsink), dcaptured or [None] * len(wanted)


def _grouped(saved: Results) -> Results:
    """Out, LSE, q, k, v and every table, of which the last is a list."""
    saved += (None,) * (4 + _TABLES - len(saved))
    return *saved[: 4 + _TABLES], list(saved[4 + _TABLES :])


def _op_gradients(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    first, dcaptured = _gradients(ctx, upstream, ctx.needs_input_grad[_CAPTURED])
    return *first, *[None] * (_TABLES - 2), dcaptured, *[None] * len(Options._fields)


forward_op.register_autograd(_op_gradients, setup_context=_save)
forward_op.register_vmap(transforms.vmap_rule(forward_op, batched=3))
backward_op.register_vmap(transforms.vmap_rule(backward_op, batched=7))


class _Transformed(torch.autograd.Function):
    """The forward for `torch.func`, which cannot use the gradient registered with an operator."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*arguments: Any) -> Results:
        return forward_op(*arguments[:_ARGUMENTS])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        first, dcaptured = _gradients(ctx, grads, ctx.needs_input_grad[_ARGUMENTS:])
        return *first, *[None] * (_ARGUMENTS - len(first)), *dcaptured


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
        rest: tuple[Callable[..., Results], Sequence[Tensor], Tables, Options],
        *captured: Tensor,
    ) -> Results:
        run, inputs, tables, ctx.options = rest
        output = run(*inputs)
        rest_saved = () if tables is NO_TABLES else (*tables[:-1], *tables.captured)
        ctx.save_for_backward(*output[:2], q, k, v, *rest_saved)  # even a None takes time to save
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        first, dcaptured = _gradients(ctx, grads, ctx.needs_input_grad[5:])
        return *first, None, *dcaptured


_apply_eager = torch_internals.bare_apply(_Eager)
