"""`compat.scaled_dot_product_attention`, against torch's own in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import flash_oracle
from flash_ladder.compat import scaled_dot_product_attention as ours


def inputs(front, front_kv):
    shapes = (*front, 5, 64), (*front_kv, 7, 64), (*front_kv, 7, 32)
    return [torch.randn(shape, dtype=torch.float16, requires_grad=True) for shape in shapes]


def agree(qkv, mask=None, their_mask=None, **options):
    """Holds out and the three gradients to a few roundings of fp16."""
    wide = [each.detach().double().requires_grad_() for each in qkv]
    their_mask = mask if their_mask is None else their_mask
    if their_mask is not None and their_mask.is_floating_point():
        their_mask = their_mask.double()
    out, right = ours(*qkv, mask, **options), theirs(*wide, their_mask, **options)
    dout = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, qkv, dout)
    wanted = right, *torch.autograd.grad(right, wide, dout.double())
    assert_close(found, wanted, rtol=4e-3, atol=4e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("front", "front_kv"),
    [((), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((2, 1), (1, 3)), ((2, 2, 3), (2, 3)), ((2, 3), ())],
)
def test_any_number_of_batch_modes_broadcast(device, front, front_kv):
    agree(inputs(front, front_kv), is_causal=True, scale=0.1)


def test_grouped_heads(device):
    agree(inputs((2, 4), (2, 2)), enable_gqa=True)


@pytest.mark.parametrize("shape", [(5, 7), (2, 1, 1, 7), (3, 5, 1), (2, 3, 5, 7)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks(device, shape, is_boolean):
    bias = torch.randn(shape[::-1]).half().permute(*reversed(range(len(shape))))
    agree(inputs((2, 3), (2, 3)), bias > 0 if is_boolean else bias)


def test_a_mask_with_several_batch_modes(device):
    agree(inputs((2, 2, 3), (2, 2, 3)), torch.randn(2, 1, 1, 5, 7) > 0)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_torchs_causal_masks(device, make, diagonal):
    agree(inputs((1, 2), (1, 2)), make(5, 7), torch.ones(5, 7).tril(diagonal).bool())


def test_under_torch_compile(device):
    q, k, v = inputs((2, 3), (2, 3))
    mask = torch.randn(2, 1, 5, 7) > 0
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, mask), ours(q, k, v, mask))


def test_the_conformance_suite_through_the_adapter(gpu):
    report = flash_oracle.check(flash_oracle.adapters.sdpa(ours), device="cuda", level="quick")
    assert report.passed, report


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"enable_gqa": False}, ValueError, "pass enable_gqa=True"),
        ({"dropout_p": 1.1}, ValueError, "dropout_p must be"),
        ({"attn_mask": torch.ones(5, 7), "is_causal": True}, ValueError, "not both"),
        ({"attn_mask": torch.ones(7, 5)}, ValueError, r"attn_mask has shape \(7, 5\)"),
        ({"attn_mask": torch.ones(5, 7).int()}, TypeError, "bools or floats"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        ours(*inputs((1, 4), (1, 2)), **{"enable_gqa": True} | arguments)
