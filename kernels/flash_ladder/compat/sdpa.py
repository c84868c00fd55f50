"""PyTorch's `scaled_dot_product_attention`, over `flash_ladder.attention`."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from flash_ladder import api
from flash_ladder.compat import translation
from flash_ladder.runtime import as_mods


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Tensors are `(..., heads, seqlen, dim)`, and `is_causal` aligns at the top left.

    `attn_mask` is True where a query sees a key, or is added to the scores, or is one of
    `torch.nn.attention.bias`'s two causal masks. A query that sees no key gives zeros.
    """
    query, key, value = api.autocast(query, key, value)
    batch, heads, heads_kv = _front(query, key, value, enable_gqa)
    q = _folded(query, batch, heads).transpose(1, 2)
    k, v = (_folded(each, batch, heads_kv).transpose(1, 2) for each in (key, value))

    options: dict[str, Any] = {"scale": scale, "causal": is_causal, "align": "top_left"}
    options |= translation.dropout(0 if dropout_p == 1 else dropout_p)
    if attn_mask is not None:
        if is_causal:
            raise ValueError("give attn_mask or is_causal=True, not both")
        options = _with_mask(attn_mask, batch, q, k, v, options)
    out = api.attention(q, k, v, **options)[0].transpose(1, 2)
    out = 0 * out if dropout_p == 1 else out
    rank = max(query.ndim, key.ndim, value.ndim)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _front(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int, int]:
    """The batch shape that the three broadcast to, and the numbers of query and of KV heads."""
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2:
        raise ValueError(f"query, key and value must be (..., seqlen, dim), not {shapes}")
    heads, of_k, of_v = (shape[-3] if len(shape) > 2 else 1 for shape in shapes)
    heads_kv = of_v if of_k == 1 else of_k
    if of_v not in (1, heads_kv):
        raise ValueError(f"key has {of_k} heads but value has {of_v}: they must be equal")
    if heads != 1 and heads_kv not in (1, heads) and not enable_gqa:
        raise ValueError(f"query has {heads} heads but key has {heads_kv}: pass enable_gqa=True")
    batch = query.shape[:-3]
    if not batch == key.shape[:-3] == value.shape[:-3]:
        batch = torch.broadcast_shapes(*(shape[:-3] for shape in shapes))
    return tuple(batch), heads_kv if heads == 1 else heads, heads_kv


def _folded(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """The tensor with one batch mode, and that many heads."""
    last = heads, *tensor.shape[-2:]
    whole = tensor if tensor.shape == (*batch, *last) else tensor.expand(*batch, *last)
    return whole if len(batch) == 1 else whole.reshape(math.prod(batch), *last)


def _with_mask(
    mask: Any, batch: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    bias = sys.modules.get("torch.nn.attention.bias")  # which is slow to import
    if bias is not None and isinstance(mask, bias.CausalBias):
        made_for, lengths = (mask.seq_len_q, mask.seq_len_kv), (q.shape[1], k.shape[1])
        if made_for != lengths:
            raise ValueError(f"attn_mask was made for lengths {made_for}, not {lengths}")
        is_lower_right = mask.variant == bias.CausalVariant.LOWER_RIGHT
        return options | {"causal": True, "align": "bottom_right" if is_lower_right else "top_left"}

    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"attn_mask must be a tensor of bools or floats, not {kind}")
    if mask.is_floating_point() and torch.is_autocast_enabled():
        mask = mask.to(q.dtype)
    if len(batch) > 1 and mask.ndim > 3:
        mask = _folded(mask, batch, mask.shape[-3])
    return as_mods.with_pairs("attn_mask", mask, q, k, v, options)
