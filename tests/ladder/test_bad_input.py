"""Bad input raises before any launch, and names the argument and what would work."""

import math

import pytest
import torch

import flash_ladder
from flash_ladder import UnsupportedError

E4M3 = torch.float8_e4m3fn


def tensor(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape or (2, 8, 4, 64), dtype=dtype, device=device)


def all_three(*shape, **kind):
    return {name: tensor(*shape, **kind) for name in "qkv"}


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def paged(page_size=16, **changes):
    pages = tensor(4, page_size, 4, 64)
    return {"k": pages, "v": pages, "page_table": ints(2, 2)} | changes


def in_e4m3(**changes):
    return {"k": tensor(dtype=E4M3), "v": tensor(dtype=E4M3)} | changes


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, ValueError, "q is on cpu.*CUDA"),
        ({"k": tensor(device="meta")}, ValueError, "k is on meta but q is on cpu"),
        ({"v": [1.0]}, TypeError, "v must be a dense torch.Tensor, not list"),
        (all_three(dtype=torch.float32), UnsupportedError, "float32.*float16 or bfloat16"),
        ({"k": tensor(dtype=torch.float16)}, TypeError, "k is torch.float16 but q is"),
        ({"q": tensor(8, 4, 64)}, ValueError, r"q must be \(batch, seqlen, heads, dim\)"),
        ({"q": tensor(64)}, ValueError, r"q must be \(batch, seqlen, heads, dim\)"),
        ({"q": tensor(2, 8, 6, 64)}, ValueError, "6 heads must be a multiple of k's 4"),
        ({"q": tensor(3, 8, 4, 64)}, ValueError, "q has batch 3 but k has 2"),
        ({"v": tensor(2, 9, 4, 64)}, ValueError, "k .* and v .* must agree"),
        ({"k": tensor(2, 8, 4, 128)}, ValueError, "head dim 64 but k has 128"),
        (all_three(2, 8, 0, 64), ValueError, "multiple of k's 0"),
        (all_three(2, 8, 4, 640), UnsupportedError, "head dim 640.*576"),
        (all_three(1, 2**29, 1, 64, device="meta"), ValueError, "must have under"),
        ({"window": (-1, 0)}, ValueError, "negative side: write None"),
        ({"window": 128}, TypeError, r"window must be \(left, right\)"),
        ({"window": (1.5, 0)}, TypeError, r"window must be \(left, right\)"),
        ({"align": "left"}, ValueError, "'bottom_right' or 'top_left'"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": 1e300}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a float"),
        ({"casual": True}, TypeError, "did you mean 'causal'"),
        ({"stage": "sm90_fdw"}, ValueError, "did you mean sm90_fwd"),
        ({"stage": 3}, TypeError, "stage must be a name"),
        (
            {"stage": "sm90_fwd_wgmma", "window": (4, 0)},
            UnsupportedError,
            r"window. Use sm100_fwd, sm90_fwd\b",
        ),
        (
            {"stage": "sm90_fwd_overlap", **all_three(1, 8, 1, 256)},
            UnsupportedError,
            r"Use sm90_fwd\b",
        ),
        ({"stage": "sm90_bwd"}, ValueError, r"try stage=\('sm90_fwd', 'sm90_bwd'\)"),
        ({"stage": ("sm90_fwd", "sm80_fwd")}, ValueError, r"\(forward, backward\)"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"sink": torch.zeros(3)}, ValueError, "sink must hold a float for each of 4 heads"),
        ({"sink": [0.0] * 4}, TypeError, "sink must be a tensor"),
        ({"sink": tensor(4, device="meta")}, ValueError, "sink is on meta"),
        ({"seqused_k": torch.ones(2)}, TypeError, "seqused_k must be a vector of int32"),
        ({"seqused_q": torch.tensor([1])}, ValueError, "seqused_q has 1 entries for 2"),
        ({"cu_seqlens_q": torch.tensor([0, 8])}, ValueError, "with cu_seqlens_q"),
        ({"cu_seqlens_q": torch.tensor([0, 8]), "q": tensor(8, 4, 64)}, ValueError, "batch 1 but"),
        (paged(page_size=24, stage="sm90_fwd"), UnsupportedError, "size is not a multiple of 16"),
        (paged(page_table=ints(2)), TypeError, r"page_table must be \(batch, pages_per"),
        (paged(page_table=ints(3, 2)), ValueError, "q has batch 2 but page_table has 3"),
        (paged(seqused_k=ints(5)), ValueError, "seqused_k has 5 entries for 2"),
        (paged(cu_seqlens_k=ints(3)), ValueError, "both packed and paged"),
        (
            paged(stage="sm80_fwd"),
            UnsupportedError,
            "take page_table. Use sm100_fwd, sm90_fwd, sm90_fwd_serving",
        ),
        (
            paged(page_table=ints(2, 2) + 9, check_tables=True),
            ValueError,
            r"\[0, 0\] = 9.* 4 pages",
        ),
        (paged(seqused_k=ints(2) + 33, check_tables=True), ValueError, r"seqused_k\[0\] = 33"),
        ({"k": tensor(dtype=E4M3)}, UnsupportedError, "quantize both or neither"),
        (
            all_three(2, 8, 4, 72, dtype=E4M3),
            UnsupportedError,
            "^sm90_fwd_fp8_serving .* head dim 72",
        ),
        (all_three(dtype=E4M3) | {"stage": "sm90_fwd"}, UnsupportedError, "Use sm90_fwd_fp8"),
        ({"q": tensor(dtype=E4M3)}, TypeError, "k is torch.bfloat16 but q is"),
        ({"q_descale": 2.0}, UnsupportedError, "does not take q_descale"),
        (in_e4m3(stage="sm100_fwd"), UnsupportedError, "float8_e4m3fn.*Use sm120_fwd_fp8"),
        (in_e4m3(k_descale=torch.ones(4)), ValueError, r"k_descale must be one float.*\(2, 4\)"),
        (in_e4m3(v_descale="1"), TypeError, "v_descale must be a tensor"),
        (in_e4m3(quantize_q=True), UnsupportedError, "quantize_q. Use sm120_fwd_mxfp8"),
        ({"k_descale": 2.0}, UnsupportedError, "does not take k_descale"),
        ({"num_splits": 0}, ValueError, "num_splits must be from 1 to 128"),
        ({"num_splits": 2.5}, TypeError, "num_splits must be an int"),
        (all_three(2, 8, 4, 20) | {"stage": "sm120_fwd"}, UnsupportedError, "20.*multiples of 8"),
    ],
)
def test_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        flash_ladder.attention(**all_three() | arguments)
