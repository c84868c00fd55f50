"""Models through the kernels: some stage takes each call, and errs no more than eager attention."""

import copy

import pytest
import torch

import flash_ladder
import flash_oracle
from twin_models import (
    DECODERS,
    OPEN_MODELS,
    PADDING,
    batch,
    counting,
    generated,
    on_tokens,
    tiny,
    trained_and_generated,
    twins,
)

pytestmark = pytest.mark.usefixtures("one_thread_and_one_seed")


@pytest.mark.parametrize("kind", DECODERS)
def test_some_stage_takes_every_call(kind, monkeypatch):
    stages = set()

    def attention(q, k, v, **options):
        stages.add(flash_ladder.explain(q, k, v, arch="sm_80", **options).forward)
        return flash_oracle.attention(q, k, v, **options)

    monkeypatch.setattr(flash_ladder.api, "attention", attention)
    ours, _ = twins(tiny(kind).bfloat16(), oracle=False)
    for rows in (PADDING["none"], ["xxxxxxxxx", "........x"]):  # a window of 4 reaches the padding
        generated(ours, batch(rows), cache_implementation="static")
    assert stages == {"sm80_fwd", "sm120_fwd"}  # left-padded decoding steps go as pages


def assert_no_worse_than_eager(run):
    """In bf16, through the kernels and through eager attention, each against eager in fp32."""
    exact = tiny("llama", hidden_size=256, head_dim=64, initializer_range=0.08).cuda()
    exact = exact.bfloat16().float().eval()
    ours, eager = twins(copy.deepcopy(exact).bfloat16(), oracle=False)
    wanted = run(exact)
    assert (run(ours) - wanted).norm() <= 2 * (run(eager) - wanted).norm()


@pytest.mark.parametrize("padding", PADDING)
def test_a_llama_through_the_kernels(gpu, padding):
    inputs = batch(["".join(c * 30 for c in row) for row in PADDING[padding]], "cuda")

    def gradient(model):
        loss = on_tokens(model, inputs).float().logsumexp(-1).mean()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    assert_no_worse_than_eager(lambda model: on_tokens(model, inputs))
    assert_no_worse_than_eager(gradient)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_llama_generates_through_the_kernels(gpu, padding, cache):
    inputs = batch(PADDING[padding], "cuda")
    options = {"cache_implementation": cache, "disable_compile": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens)]  # one text for all
    assert_no_worse_than_eager(lambda model: generated(model, inputs, **options))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_packed_llama_through_the_kernels(gpu, padding):
    ours, _ = twins(tiny("llama", hidden_size=256, head_dim=64).cuda().bfloat16(), oracle=False)
    inputs = batch(["".join(c * 30 for c in row) for row in PADDING[padding]], "cuda")
    inputs["position_ids"] = counting(200, 70).cuda()
    before = ours(**inputs).logits
    inputs["input_ids"][:, :200] = 1  # the second sequence must not notice
    after = ours(**inputs).logits
    assert torch.equal(before[:, 200:], after[:, 200:])
    assert not torch.equal(before[:, 180:200], after[:, 180:200])


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", OPEN_MODELS)
def test_those_models_through_the_kernels(gpu, kind, padding):
    """In bf16, the kernels and eager attention are each held against eager attention in fp32."""
    changes = OPEN_MODELS[kind] | {"initializer_range": 0.05}
    exact = tiny(kind, **changes).cuda().bfloat16().float().eval()
    inputs = batch(["".join(c * 6 for c in row) for row in PADDING[padding]], "cuda")
    models = *twins(copy.deepcopy(exact).bfloat16(), oracle=False), exact
    results = (trained_and_generated(each, inputs) for each in models)
    for ours, eager, wanted in zip(*results, strict=True):
        assert (ours - wanted).norm() <= 2 * (eager - wanted).norm()
