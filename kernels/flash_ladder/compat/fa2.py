"""FlashAttention-2's functions, over `flash_ladder.attention`.

The parameters, their order and defaults, and the results are those of the `flash_attn` package.
With `return_attn_probs` a result is `(out, lse, S_dmask)`, whose last part is empty without
dropout. A query that sees no key has an LSE of +inf, as it has there.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ladder import api
from flash_ladder.compat import translation
from flash_ladder.compat.decoding import Step
from flash_ladder.compat.signed_weights import signed_weights
from flash_ladder.runtime import as_mods
from flash_ladder.runtime.arguments import check_integers, unbound
from flash_ladder.runtime.as_mods import Given
from flash_ladder.runtime.kv_cache import Cache, Rotary

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `(batch, seqlen, heads, dim)` tensors."""
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        **translation.dropout(dropout_p),
        deterministic=deterministic or None,
    )
    return _attend(q, k, v, options, alibi_slopes, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed `(tokens, heads, dim)` tensors. With `block_table`, K and V are pages."""
    keys = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        check_integers("cu_seqlens_k", cu_seqlens_k, ("batch + 1",), q.device, "q")
        keys = {"page_table": block_table, "seqused_k": cu_seqlens_k.diff()}
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        **keys,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        **translation.dropout(dropout_p),
        deterministic=deterministic or None,
    )
    return _attend(q, k, v, options, alibi_slopes, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *rest: Any, **named: Any) -> Any:
    """`flash_attn_func`, with Q, K and V in one `(batch, seqlen, 3, heads, dim)` tensor."""
    return flash_attn_func(*unbound("qkv", qkv, ("batch", "seqlen"), 3), *rest, **named)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **named: Any) -> Any:
    """`flash_attn_func`, with K and V in one `(batch, seqlen, 2, heads, dim)` tensor."""
    return flash_attn_func(q, *unbound("kv", kv, ("batch", "seqlen"), 2), *rest, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *rest: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func`, with Q, K and V in one `(tokens, 3, heads, dim)` tensor."""
    q, k, v = unbound("qkv", qkv, ("tokens",), 3)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *rest, **named)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **named: Any) -> Any:
    """`flash_attn_varlen_func`, with K and V in one `(tokens, 2, heads, dim)` tensor."""
    return flash_attn_varlen_func(q, *unbound("kv", kv, ("tokens",), 2), *rest, **named)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches after `cache_seqlens` tokens, then attend to all of them.

    There is no gradient. With `return_softmax_lse` the result is `(out, lse)`.
    """
    cache = Cache.of(k_cache, v_cache, block_table, cache_batch_idx)
    new = cache.new_tokens(k, v, None)
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        seqused_k=cache.lengths(cache_seqlens, new),
        page_table=block_table,
        num_splits=translation.splits(num_splits),
    )
    step = Step(q, cache, new, options).with_masks(cache_leftpad).with_alibi(alibi_slopes)
    out, lse = step.attend(Rotary.of(cache, rotary_cos, rotary_sin, None, rotary_interleaved))
    return (out, _their_lse(lse)) if return_softmax_lse else out


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Given, slopes: Tensor | None, with_lse: bool
) -> Any:
    shows_dropout = with_lse and "dropout" in options
    if shows_dropout or slopes is not None:
        q, k, v = api.autocast(q, k, v)
        options = api.with_tensor_seed(q, options)
    given = options
    if slopes is not None:
        diagonal = as_mods.diagonals(q, k, v, options)
        given = translation.with_alibi(slopes, diagonal, q, k, options)
    out, lse = api.attention(q, k, v, **given)
    if not with_lse:
        return out
    S_dmask = signed_weights(q, k, options, slopes) if shows_dropout else out.new_empty(0)
    return out, _their_lse(lse), S_dmask


def _their_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)
