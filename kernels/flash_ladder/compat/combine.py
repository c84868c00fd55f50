"""FlashAttention-3's `flash_attn_combine`, in torch."""

import math

import torch
from torch import Tensor

from flash_ladder.runtime.arguments import check_tensor

_RESULTS = torch.float32, torch.bfloat16, torch.float16


@torch.no_grad()
def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge the fp32 results of attention over disjoint sets of keys.

    `out_partial` is `(splits, batch, seqlen, heads, dim)`. LSE is `(splits, batch, seqlen, heads)`,
    with the heads last, here and in the result. A row whose LSE is -inf counts for nothing.
    """
    device, names = getattr(out_partial, "device", None), ("splits", "batch", "seqlen", "heads")
    check_tensor("out_partial", out_partial, (*names, "dim"), _RESULTS[:1], device)
    shape = out_partial.shape
    check_tensor("lse_partial", lse_partial, shape[:-1], _RESULTS[:1], device, "out_partial")
    dtype = out_dtype or torch.float32
    if dtype not in _RESULTS:
        raise TypeError(f"out_dtype must be float32, bfloat16 or float16, not {dtype}")
    if out is not None:
        check_tensor("out", out, shape[1:], (dtype,), device, "out_partial")

    lse, is_empty = lse_partial.logsumexp(0), (lse_partial == -math.inf)[..., None]
    weights = lse_partial.softmax(0)[..., None]
    merged = (weights * out_partial).masked_fill_(is_empty, 0).sum(0)
    return merged.to(dtype) if out is None else out.copy_(merged), lse
