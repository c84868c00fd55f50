"""`bias` and `chunk`, which reach the kernels as mods, against the oracle."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import flash_ladder
import flash_oracle
from flash_ladder import UnsupportedError, mods
from flash_ladder.compiling import cache
from flash_ladder.runtime import as_mods, plan
from flash_ladder.runtime.options import parse


def randn(*rows, heads=2):
    return torch.randn(*rows, heads, 64, dtype=torch.float16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def check(q, k, v, **options):
    leaves = [each.requires_grad_() for each in (q, k, v)]
    result = flash_ladder.attention(*leaves, **options)
    dout = torch.randn_like(result[0])
    grads = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(result[0], leaves, dout), strict=True))
    report = flash_oracle.compare(result, q, k, v, dout=dout, grads=grads, **options)
    assert report.passed, report


@pytest.mark.parametrize("shape", [(), (150,), (70, 1), (4, 70, 150), (2, 1, 1, 150)])
def test_a_bias_broadcasts(device, shape):
    check(randn(2, 70, heads=4), *randn(2, 2, 150), bias=torch.randn(shape), softcap=5.0)


@pytest.mark.parametrize("lengths", [(70, 150), (150, 70)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (9, 50)}, {"align": "top_left"}]
)
def test_chunks(device, lengths, options):
    check(randn(2, lengths[0]), *randn(2, 2, lengths[1]), chunk=32, **options)


def test_chunks_follow_each_sequences_lengths(device):
    tables = {"cu_seqlens_q": ints(0, 3, 3, 50), "seqused_k": ints(60, 5, 40)}
    check(randn(50), *randn(2, 3, 60), chunk=32, **tables)


def test_they_come_before_the_callers_own_mods(device):
    gains, keep = torch.rand(2), torch.rand(150) > 0.3
    own = {
        "score_mod": lambda score, b, h, i, j: gains[h] * score.tanh(),
        "mask_mod": lambda b, h, i, j: keep[j],
        "block_mask": create_block_mask(lambda b, h, i, j: j >= i, 1, 1, 70, 150, device),
    }
    bias = torch.randn(70, 150).where(torch.rand(70, 150) > 0.2, -torch.inf)
    check(randn(1, 70), *randn(2, 1, 150), bias=bias, chunk=64, **own)


def test_the_conformance_suites_cases(device):
    families = "chunk", "score_bias", "learned", "dropout", "max_logit"
    report = flash_oracle.check(flash_ladder.attention, device=device, families=families)
    assert {result.status for result in report.results} == {"passed"}, report


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(device, dynamic):
    attend = flash_ladder.attention
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    traced = mods.trace(device, mods.alibi(torch.ones(2)))
    for keys, chunk in ((40, 32), (50, 16)):
        qkv = randn(2, 9), *randn(2, 2, keys)
        options = {"bias": torch.randn(9, keys), "chunk": chunk, "mods": traced}
        assert torch.equal(compiled(*qkv, **options)[0], attend(*qkv, **options)[0])


def test_a_repeated_bias_is_not_copied():
    q, row = randn(2, 70), torch.randn(70, 2)[:, 0]
    (table,) = as_mods.lower(q, q, q, {"bias": row.expand(2, 2, 70, 70)})["mods"].tensors
    assert table.untyped_storage().nbytes() == 4 * 70


@pytest.mark.parametrize("card", [(8, 0), (9, 0)])
def test_both_together_compile(dsl, card):
    q = randn(2, 70)
    options = parse(None, as_mods.lower(q, q, q, {"bias": torch.randn(70, 70), "chunk": 48}))
    assert cache.get(plan.make(q, q, q, *options, backward=False, capability=card).forward)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bias": torch.ones(3, 4, 4)}, ValueError, r"broadcast to .* = \(1, 2, 4, 4\)"),
        ({"bias": torch.ones(4, 4).bool()}, TypeError, "tensor of floats"),
        ({"bias": torch.ones(4, 4, device="meta")}, ValueError, "bias is on meta"),
        ({"chunk": -1}, ValueError, "must be positive"),
        ({"chunk": 2.0}, TypeError, "chunk must be an int"),
        ({"chunk": 2, "num_splits": 4}, UnsupportedError, "chunk with num_splits"),
        ({"chunk": 2, "seqused_k": ints(1, 2)}, ValueError, "seqused_k has 2 entries"),
        ({"key_indices": ints(1)}, ValueError, "key_indices has shape"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        flash_ladder.attention(*randn(3, 1, 4), **options)
