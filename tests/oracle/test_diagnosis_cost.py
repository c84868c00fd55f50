"""A diagnosis costs little more than a pass. The cost is counted in bytes, and not timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flash_oracle import compare, tiled
from flash_oracle.conformance import Case


class Allocations(TorchDispatchMode):
    """Adds up the sizes of all the new tensors that torch's operators return."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.total += result.nbytes
        return result


def cost(*args, **kwargs):
    with Allocations() as allocations:
        report = compare(*args, **kwargs)
    return report, allocations.total


def in_a_vast_pool():
    call = Case(1, 500, batch=4, heads=32, group=4, layout="paged", inputs="peaked").build()
    k, v = (torch.empty(20_000, *t.shape[1:], dtype=t.dtype) for t in (call.k, call.v))
    k[: len(call.k)], v[: len(call.v)] = call.k, call.v
    return call.q, k, v, call.options


def many_packed():
    lengths = (30, 60, 90) * 50
    call = Case(lengths, lengths, layout="packed", causal=True).build()
    return call.q, call.k, call.v, call.options


@pytest.mark.parametrize("workload", [in_a_vast_pool, many_packed])
def test_a_wrong_forward(workload):
    q, k, v, options = workload()
    out = tiled.attention(q, k, v, **options)[0]
    report, passing = cost(out, q, k, v, **options)
    assert report.passed
    unscaled = tiled.attention(q, k, v, **options, scale=1.0)[0]
    for wrong, causes in ((unscaled, ("scale not applied",)), (out * torch.nan, ())):
        report, failing = cost(wrong, q, k, v, **options)
        assert (report.diagnosis.causes, failing <= 3 * passing) == (causes, True), (
            failing / passing
        )


def test_a_wrong_dk_in_one_long_head():
    call = Case(600, 600, causal=True, loss="out").build()
    inputs = call.q, call.k, call.v
    out, lse = tiled.attention(*inputs, causal=True)
    right = tiled.attention_backward(call.dout, *inputs, out, lse, causal=True)
    dk = tiled.attention_backward(call.dout, *inputs, 0 * out, lse, causal=True).dk
    given = {"dout": call.dout, "causal": True}
    _, passing = cost(out, *inputs, grads=right, **given)
    report, failing = cost(out, *inputs, grads=(right.dq, dk, right.dv), **given)
    assert report.diagnosis.causes == ("sum_OdO left out of dS",)
    assert failing <= 3 * passing


def test_a_wrong_dsink_needs_no_second_backward():
    call = Case(40, 60, heads=2, sink=3.0, loss="both").build()
    inputs = call.q, call.k, call.v
    saved = tiled.attention(*inputs, **call.options)
    grads = {"dsink": tiled.attention_backward(call.dout, *inputs, *saved, **call.options).dsink}
    report = compare(saved, *inputs, dout=call.dout, dlse=call.dlse, grads=grads, **call.options)
    assert report.diagnosis.causes == ("dLSE ignored",)
