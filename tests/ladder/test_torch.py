"""`attention` among the rest of PyTorch: autograd, the compiler, autocast, checkpointing.

Each test runs twice: on the kernels, and on the CPU with the tiled model put where they launch.
The second needs no GPU and checks everything above the launch.
"""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flash_ladder
import flash_oracle
from flash_ladder.runtime import ops
from flash_ladder.runtime.options import parse
from flash_ladder.tools.workload import Workload

PACKED = {"cu_seqlens_q": [0, 9, 40], "cu_seqlens_k": [0, 30, 50]}
SINK = {"sink": [0.0, 1.0, 2.0, 3.0]}


@pytest.fixture(params=["cuda", "cpu"])
def device(request):
    request.getfixturevalue("gpu" if request.param == "cuda" else "model_for_kernels")
    yield request.param
    torch.compiler.reset()


def make(device, seqlen=40, batch=2, dims=(64, 64), **options):
    inputs = Workload(
        "", batch, seqlen, seqlen + 10, 4, 2, *dims, options=options, dlse=True
    ).inputs(device)
    for leaf in leaves(inputs):
        leaf.requires_grad_()
    return inputs


def leaves(inputs):
    return [*inputs.qkv, *([inputs.options["sink"]] if "sink" in inputs.options else [])]


def differentiate(attend, inputs):
    result = attend(*inputs.qkv, **inputs.options, deterministic=True)
    return *result, *torch.autograd.grad(result, leaves(inputs), (inputs.dout, inputs.dlse))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (7, 3), "scale": 0.2}, SINK, PACKED]
)
def test_gradients_flow_through_out_and_lse(device, options):
    x = make(device, **options)
    out, lse, *grads = differentiate(flash_ladder.attention, x)
    report = flash_oracle.compare(
        (out, lse), *x.qkv, dout=x.dout, dlse=x.dlse, grads=grads, **x.options
    )
    assert report.passed, report


def test_a_loss_on_lse_alone_leaves_v_alone(device):
    x = make(device)
    dq, dk, dv = torch.autograd.grad(flash_ladder.attention(*x.qkv)[1].sum(), x.qkv)
    assert dq.any()
    assert dk.any()
    assert not dv.any()


@pytest.mark.parametrize("options", [{"causal": True}, SINK, PACKED])
def test_opcheck(device, options):
    x = make(device, **options)
    tables, parsed = parse(None, x.options | {"deterministic": True})
    tables = *tables[:-1], []
    torch.library.opcheck(ops.forward_op, (*x.qkv, *tables, *parsed))
    with torch.no_grad():
        tensors = [x.dout, x.dlse, *flash_ladder.attention(*x.qkv, **x.options), *x.qkv, *tables]
        tensors = [tensor.detach() if torch.is_tensor(tensor) else tensor for tensor in tensors]
    torch.library.opcheck(ops.backward_op, (*tensors, *parsed))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (7, None), "scale": 0.2}, PACKED])
def test_compiles_whole_and_once_for_all_lengths(device, options):
    def attend(q, k, v, **options):
        q = q.transpose(0, 1).contiguous().transpose(0, 1)
        return flash_ladder.attention(q, k, v, **options)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    for i, (seqlen, batch) in enumerate([(41, 3), (77, 5), (200, 6)]):
        x = make(device, seqlen, batch, **options)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_same(differentiate(compiled, x), differentiate(attend, x))


def test_traced_mods_compile_whole_and_follow_their_tensors(device):
    slopes = flash_ladder.mods.alibi_slopes(4, device)
    score_mod = flash_ladder.mods.alibi(slopes)
    traced = flash_ladder.mods.trace(device, score_mod)
    backend = "inductor" if device == "cuda" else "aot_eager"
    attend = functools.partial(flash_ladder.attention, mods=traced)
    compiled, x = torch.compile(attend, fullgraph=True, backend=backend), make(device)
    for _ in range(2):
        slopes *= 3
        out, lse, *grads = differentiate(compiled, x)
        report = flash_oracle.compare(
            (out, lse), *x.qkv, dout=x.dout, dlse=x.dlse, grads=grads, score_mod=score_mod
        )
        assert report.passed, report


def test_a_mod_that_is_not_traced_yet_breaks_the_graph_and_says_what_to_do(device):
    score_mod = flash_ladder.mods.alibi(flash_ladder.mods.alibi_slopes(4, device))
    attend, x = functools.partial(flash_ladder.attention, score_mod=score_mod), make(device)
    with pytest.raises(Exception, match=r"pass mods=flash_ladder\.mods\.trace"):
        torch.compile(attend, fullgraph=True, backend="aot_eager")(*x.qkv)
    torch.compiler.reset()
    assert_same(
        differentiate(torch.compile(attend, backend="aot_eager"), x), differentiate(attend, x)
    )


def test_a_mods_tensor_that_changes_before_the_backward_is_noticed(device):
    slopes, x = flash_ladder.mods.alibi_slopes(4, device), make(device)
    out, _ = flash_ladder.attention(*x.qkv, score_mod=flash_ladder.mods.alibi(slopes))
    slopes *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dims", [(1, 1), (20, 20), (64, 61), (83, 128)])
@pytest.mark.parametrize("options", [{"causal": True}, PACKED])
def test_any_head_dim_is_padded(device, dims, options):
    x = make(device, dims=dims, **options)
    out, lse, *grads = differentiate(flash_ladder.attention, x)
    report = flash_oracle.compare(
        (out, lse), *x.qkv, dout=x.dout, dlse=x.dlse, grads=grads, **x.options
    )
    assert report.passed, report
    assert all(result.is_contiguous() for result in (out, *grads))


@pytest.mark.parametrize("options", [{}, PACKED])
def test_out_can_be_changed_in_place(device, options):
    x = make(device, **options)
    assert flash_ladder.attention(*x.qkv, **x.options)[0].mul_(2).requires_grad


@pytest.mark.parametrize("how", ["plain", "selective"])
def test_checkpointing(device, how):
    def saving_attention():
        return create_selective_checkpoint_contexts([torch.ops.flash_ladder.forward.default])

    def checkpointed(*qkv, **options):
        more = {"context_fn": saving_attention} if how == "selective" else {}
        return checkpoint(flash_ladder.attention, *qkv, use_reentrant=False, **more, **options)

    x = make(device, causal=True)
    assert_same(differentiate(checkpointed, x), differentiate(flash_ladder.attention, x))


def test_inference_mode(device):
    x = make(device)
    with torch.inference_mode():
        out, _ = flash_ladder.attention(x.q.clone(), x.k, x.v)
    assert not out.requires_grad
    assert_same(out, flash_ladder.attention(*x.qkv)[0])


def test_a_second_derivative_is_refused(device):
    x = make(device)
    (dq,) = torch.autograd.grad(flash_ladder.attention(*x.qkv)[0].sum(), x.q, create_graph=True)
    with pytest.raises(RuntimeError, match="flash_ladder"):
        dq.sum().backward()


def test_a_forward_mode_gradient_is_refused(device):
    q, k, v = (tensor.detach() for tensor in make(device).qkv)
    with (
        forward_ad.dual_level(),
        pytest.raises(flash_ladder.UnsupportedError, match="forward-mode"),
    ):
        flash_ladder.attention(q, forward_ad.make_dual(k, k), v)


def test_a_token_count_that_depends_on_data_compiles_whole(device):
    def attend(q, k, v, kept):
        rows = kept.flatten().nonzero()[:, 0]
        offsets = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
        packed = (each[:, :40].flatten(0, 1)[rows] for each in (q, k, v))
        tables = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        return flash_ladder.attention(*packed, **tables, causal=True, deterministic=True)[0]

    def with_gradients(function):
        out = function(*x.qkv, kept)
        return out, *torch.autograd.grad(out.sum(), x.qkv)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled, x = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend), make(device)
    kept = torch.arange(40, device=device) < torch.tensor([[33], [7]], device=device)
    assert_same(with_gradients(compiled), with_gradients(attend))


@pytest.mark.parametrize("options", [{"causal": True}, SINK, PACKED])
def test_func_grad_and_vmap_are_autograd_in_a_loop(device, options):
    x = make(device, **options)
    samples = torch.stack([x.q, -2 * x.q, x.q / 3], dim=1).detach()

    def attend(q, k, v, sink=None):
        return flash_ladder.attention(q, k, v, **x.options | {"sink": sink}, deterministic=True)

    def loss(*tensors):
        out, lse = attend(*tensors)
        return (out * x.dout).sum() + (lse * x.dlse).sum()

    def by_autograd(q):
        tensors = [q.clone().requires_grad_(), *leaves(x)[1:]]
        return *attend(*tensors), *torch.autograd.grad(loss(*tensors), tensors)

    def by_func(q):
        grad = torch.func.grad(loss, argnums=tuple(range(len(leaves(x)))))
        return *attend(q, *leaves(x)[1:]), *grad(q, *leaves(x)[1:])

    looped = [by_autograd(q) for q in samples.unbind(1)]
    assert_same(by_func(samples[:, 0]), looped[0])
    assert_same(
        torch.func.vmap(by_func, 1)(samples), [torch.stack(t) for t in zip(*looped, strict=True)]
    )


def test_autocast(gpu):
    x = make("cuda")
    wide = [tensor.detach().float().requires_grad_() for tensor in (x.q, x.k)]  # as after RoPE
    with torch.autocast("cuda", torch.bfloat16):
        out, lse = flash_ladder.attention(*wide, x.v)
        out.sum().backward()
    assert_same((out, lse), flash_ladder.attention(*x.qkv))
    assert all(tensor.grad.dtype == torch.float32 and tensor.grad.any() for tensor in wide)
