"""FlashAttention-2's functions."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
from flash_ladder import UnsupportedError
from flash_ladder.compat import fa2

SHARED = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)


def randn(*shape):
    return torch.randn(*shape, 2, 64, dtype=torch.float16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def alibi(slopes, diagonals):
    slopes = slopes.expand(len(diagonals), -1)
    return lambda score, b, h, i, j: score - slopes[b, h] * (i + diagonals[b] - j).abs()


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (fa2.flash_attn_func, f"q k v {SHARED}"),
        (
            fa2.flash_attn_varlen_func,
            f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {SHARED} block_table=None",
        ),
        (
            fa2.flash_attn_with_kvcache,
            "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
            "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None "
            "causal=False window_size=(-1, -1) softcap=0.0 rotary_interleaved=True "
            "alibi_slopes=None num_splits=0 return_softmax_lse=False",
        ),
    ],
)
def test_parameters_are_those_of_flash_attention_2(function, signature):
    ours = inspect.signature(function).parameters.values()
    assert " ".join(str(each.replace(annotation=each.empty)) for each in ours) == signature


def test_the_conformance_suite_through_the_adapter(device):
    functions = fa2.flash_attn_func, fa2.flash_attn_varlen_func, fa2.flash_attn_with_kvcache
    adapted = flash_oracle.adapters.flash_attention_2(*functions)
    report = flash_oracle.check(adapted, device=device, level="quick")
    assert report.passed, report


def test_fused_tensors_take_the_same_arguments(device):
    qkv, offsets, rest = randn(1, 9, 3), ints(0, 9), (0.0, 0.3, True)
    q, k, v = qkv.unbind(2)
    right = fa2.flash_attn_func(q, k, v, softmax_scale=0.3, causal=True)
    assert flash_oracle.compare(right, q, k, v, scale=0.3, causal=True).passed
    found = (
        fa2.flash_attn_qkvpacked_func(qkv, *rest),
        fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *rest),
        fa2.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9, *rest)[None],
        fa2.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], offsets, offsets, 9, 9, *rest),
    )
    for out in found:
        assert_close(out.view_as(right), right)


def test_results_with_return_attn_probs(device):
    q, k = torch.zeros_like(randn(1, 3)), randn(1, 2)
    _, lse, probabilities = fa2.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert_close(lse[0, 0], torch.tensor([math.inf, 0, math.log(2)]))
    assert probabilities.numel() == 0


@pytest.mark.parametrize("each", [(2,), (3, 2)])
def test_alibi_counts_from_each_sequences_diagonal(device, each):
    slopes, offsets = torch.rand(each), (ints(0, 2, 9, 12), ints(0, 20, 23, 26))
    qkv = [randn(tokens).requires_grad_() for tokens in (12, 26, 26)]
    out = fa2.flash_attn_varlen_func(*qkv, *offsets, 7, 20, alibi_slopes=slopes)
    dout = torch.randn_like(out)
    grads = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, qkv, dout), strict=True))
    options = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True))
    options["score_mod"] = alibi(slopes, ints(18, -4, 0))
    report = flash_oracle.compare(out, *qkv, dout=dout, grads=grads, **options)
    assert report.passed, report


def test_alibi_and_left_padding_in_a_cache(device):
    q, k, v = randn(3, 2, 2)
    caches, slopes, lengths, first = randn(2, 2, 16), torch.rand(2), ints(9, 4), ints(3, 0)
    tables = {"cache_seqlens": lengths, "cache_leftpad": first, "alibi_slopes": slopes}
    result = fa2.flash_attn_with_kvcache(q, *caches, k, v, **tables, return_softmax_lse=True)
    mods = {"score_mod": alibi(slopes, lengths), "mask_mod": lambda b, h, i, j: j >= first[b]}
    report = flash_oracle.compare(result, q, *caches, seqused_k=lengths + 2, **mods)
    assert report.passed, report


def test_pages_with_alibi_and_inputs_that_require_grad(device):
    q, (k, v), table = randn(5).requires_grad_(), randn(2, 3, 16), ints(2, 0, 1, 1).view(2, 2)
    slopes, offsets = torch.rand(2), (ints(0, 1, 5), ints(0, 20, 29))
    out = fa2.flash_attn_varlen_func(
        q, k, v, *offsets, 4, 20, alibi_slopes=slopes, block_table=table
    )
    options = {"cu_seqlens_q": offsets[0], "seqused_k": ints(20, 9), "page_table": table}
    report = flash_oracle.compare(out, q, k, v, score_mod=alibi(slopes, ints(19, 5)), **options)
    assert report.passed, report
    with pytest.raises(UnsupportedError, match="does not take page_table"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"dropout_p": -1.0}, ValueError, "at least 0 and less than 1"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes must have shape \(2\)"),
        ({"alibi_slopes": [1.0, 1.0]}, TypeError, "alibi_slopes must be a tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        fa2.flash_attn_func(*randn(3, 1, 4), **arguments)
