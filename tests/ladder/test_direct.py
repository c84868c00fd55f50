"""`compat.forward` and `compat.backward` write into the caller's tensors."""

import pytest
import torch

import flash_ladder
from flash_ladder import compat
from flash_ladder.runtime import launch
from flash_ladder.tools.workload import Workload

PACKED = {"cu_seqlens_q": [0, 9, 40], "cu_seqlens_k": [0, 30, 50]}


@pytest.fixture(params=["cuda", "cpu"])
def device(request):
    request.getfixturevalue("gpu" if request.param == "cuda" else "model_for_kernels")
    return request.param


def among_nans(like, margin):
    """A view with room after each row. A margin of 8 leaves it fit for the kernels."""
    room = like.new_full((*like.shape[:-1], like.shape[-1] + margin), torch.nan)
    return room[..., : like.shape[-1]], room[..., like.shape[-1] :]


@pytest.mark.parametrize("margin", [0, 8, 1])
@pytest.mark.parametrize(
    "changes",
    [{}, {"options": PACKED}, {"head_dim": 20}, {"seqlen_k": 0}, {"options": {"sink": [1.0] * 4}}],
    ids=str,
)
def test_equals_autograd_and_writes_nothing_else(device, margin, changes):
    x = Workload("", **{"seqlen_q": 40, "seqlen_k": 50, "dlse": True} | changes).inputs(device)
    options = x.options | {"deterministic": True}
    leaves = [t.requires_grad_() for t in (*x.qkv, options.get("sink")) if t is not None]
    right = flash_ladder.attention(*x.qkv, **options)
    right_grads = torch.autograd.grad(right, leaves, (x.dout, x.dlse))

    (out, dq, dk, dv), margins = zip(
        *(among_nans(t, margin) for t in (x.dout, *x.qkv)), strict=True
    )
    result = compat.forward(*x.qkv, out=out, **options)
    grads = compat.backward(x.dout, *x.qkv, *result, dlse=x.dlse, dq=dq, dk=dk, dv=dv, **options)

    assert all(a is b for a, b in zip((result[0], *grads), (out, dq, dk, dv), strict=False))
    torch.testing.assert_close(
        (*result, *grads[: len(leaves)]), (*right, *right_grads), rtol=0, atol=0
    )
    assert all(each.isnan().all() for each in margins)


def test_slices_of_a_fused_gradient_are_written_by_the_kernels_themselves(device, monkeypatch):
    x = Workload("", 2, 40, 40, 2, 2).inputs(device)
    dq, dk, dv = x.q.new_empty(2, 40, 3, 2, 64).unbind(2)
    written, real = set(), launch.Launcher.launch

    def noting(call, spec, *arguments):
        written.update(each.data_ptr() for each in arguments if torch.is_tensor(each))
        real(call, spec, *arguments)

    monkeypatch.setattr(launch.Launcher, "launch", noting)
    compat.backward(x.dout, *x.qkv, *compat.forward(*x.qkv), dq=dq, dk=dk, dv=dv)
    assert {each.data_ptr() for each in (dq, dk, dv)} <= written


def test_autograd_notices_that_a_tensor_it_saved_was_written(device):
    x = Workload("", 1, 8, 8).inputs(device)
    loss = (x.dout * x.q.clone().requires_grad_()).sum()
    compat.forward(*x.qkv, out=x.dout)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


X = Workload("", 2, 8, 8, 2, 2).inputs("cpu")
SPARE, LSE = torch.ones_like(X.q), torch.zeros(2, 2, 8)
POOL = SPARE.new_ones(SPARE.numel() + 8)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"dq": SPARE.float()},
            TypeError,
            "dq must be a tensor of torch.bfloat16, not torch.float32",
        ),
        ({"dk": SPARE[:1]}, ValueError, r"dk must have shape \(2, 8, 2, 64\)"),
        ({"dv": SPARE.to("meta")}, ValueError, "dv is on meta"),
        ({"dq": SPARE[:1].expand_as(SPARE)}, ValueError, "dq is broadcast"),
        ({"dk": X.k}, ValueError, "dk shares its memory with k"),
        ({"dk": SPARE, "dv": SPARE}, ValueError, "dv shares its memory with dk"),
        ({"dk": POOL[8:].view_as(SPARE), "k": POOL[:-8].view_as(SPARE)}, ValueError, "dk shares"),
        (
            {"dq": SPARE, "lse": SPARE.view(torch.float32)[1, 4:6, 1, :16].view(2, 2, 8)},
            ValueError,
            "with lse",
        ),
        ({"dq": SPARE, "sink": SPARE[1, 7, :, 5]}, ValueError, "dq shares its memory with sink"),
        ({"dv": POOL.as_strided(SPARE.shape, (512, 64, 32, 1))}, ValueError, "overlaps itself"),
        ({"lse": LSE.mT}, ValueError, "lse must have shape"),
        ({"dlse": 1.0}, TypeError, "dlse must be a tensor of torch.float32, not float"),
        ({"dout": X.dout.half()}, TypeError, "dout must be a tensor of"),
        ({"dq": SPARE, "window": 3}, TypeError, "window must be"),
        ({"dq": SPARE}, ValueError, "need CUDA tensors"),
    ],
)
def test_a_refused_backward_writes_nothing(changes, error, words):
    arguments = {"dout": X.dout, "q": X.q, "k": X.k, "v": X.v, "out": X.dout, "lse": LSE}
    with pytest.raises(error, match=words):
        compat.backward(**arguments | changes)
    assert (SPARE == 1).all()


def test_the_forward_does_not_work_in_place():
    with pytest.raises(ValueError, match="out shares its memory with q"):
        compat.forward(*X.qkv, out=X.q)
