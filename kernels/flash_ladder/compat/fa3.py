"""FlashAttention-3's functions, over `flash_ladder.attention`.

The parameters, their order and defaults, and the results are those of `flash_attn_interface`.
`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernels, and have no effect here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from flash_ladder import api
from flash_ladder.compat import absorbed, translation
from flash_ladder.compat.decoding import Step
from flash_ladder.runtime.arguments import described, unbound
from flash_ladder.runtime.kv_cache import Cache, Rotary

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _not_flash_attention_2(dropout_place: int) -> Callable[[_Function], _Function]:
    """Refuse a call that passes FlashAttention-2's `dropout_p`, which has that place there."""

    def decorate(function: Any) -> Any:
        ours = list(inspect.signature(function).parameters)[dropout_place]

        @functools.wraps(function)
        def checked(*arguments: Any, **named: Any) -> Any:
            given, after = (*arguments[dropout_place:], None, False)[:2]
            is_number = isinstance(given, (int, float))
            # Any other number may well be a scale, unless a scale follows it.
            is_dropout = ours != "softmax_scale" or given == 0 or not isinstance(after, int)
            if "dropout_p" in named or (is_number and (is_dropout or "softmax_scale" in named)):
                raise TypeError(
                    f"{function.__name__} has FlashAttention-3's parameters, with no dropout_p: "
                    f"where FlashAttention-2 takes that, it takes {ours}. Import "
                    "FlashAttention-2's functions from flash_ladder.compat.fa2"
                )
            return function(*arguments, **named)

        return checked

    return decorate


@_not_flash_attention_2(dropout_place=3)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`out` for `(batch, seqlen, heads, dim)` tensors, or `(out, lse)` with `return_attn_probs`."""
    if qv is not None:
        absorbed.check(q, k, v, qv, k_descale, v_descale)
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        **_descales(q=(q, q_descale), k=(k, k_descale), v=(v, v_descale)),
        chunk=attention_chunk if attention_chunk > 0 else None,
        num_splits=translation.splits(num_splits),
        deterministic=deterministic or None,
    )
    out, lse = api.attention(*absorbed.joined(q, k, v, qv), **options)
    return (out, lse) if return_attn_probs else out


@_not_flash_attention_2(dropout_place=1)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with Q, K and V in one `(batch, seqlen, 3, heads, dim)` tensor.

    With `num_heads_q`, it may be `(batch, seqlen, heads, dim)`: Q's heads, then K's, then V's.
    """
    if num_heads_q is None or getattr(qkv, "ndim", None) != 4:
        q, k, v = unbound("qkv", qkv, ("batch", "seqlen"), 3)
    else:
        heads_kv, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or min(heads_kv, num_heads_q) < 1:
            raise ValueError(
                f"qkv must have num_heads_q = {num_heads_q} heads and as many for K as for V, "
                f"but is {described(qkv)}"
            )
        q, k, v = qkv.split([num_heads_q, heads_kv, heads_kv], dim=2)
    return flash_attn_func(
        *(q, k, v),
        softmax_scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


@_not_flash_attention_2(dropout_place=7)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Varlen attention on `(tokens, heads, dim)` tensors. A side with no `cu_seqlens` is padded."""
    if qv is not None:
        absorbed.check(q, k, v, qv, k_descale, v_descale)
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        **_descales(q=(q, q_descale), k=(k, k_descale), v=(v, v_descale)),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        chunk=attention_chunk if attention_chunk > 0 else None,
        num_splits=translation.splits(num_splits),
        deterministic=deterministic or None,
    )
    out, lse = api.attention(*absorbed.joined(q, k, v, qv), **options)
    return (out, lse) if return_attn_probs else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches after `cache_seqlens` tokens, then attend to all of them.

    There is no gradient. With `return_softmax_lse` the result is `(out, lse, _, _)`: the last two
    are FlashAttention-3's buffers for splits, and are empty here.
    """
    if qv is not None:
        absorbed.check(q, k_cache, v_cache, qv, k_descale, v_descale)
    cache = Cache.of(k_cache, v_cache, page_table, cache_batch_idx)
    new = cache.new_tokens(k, v, cu_seqlens_k_new)
    options = translation.options(
        **translation.scores(softmax_scale, causal, window_size, softcap),
        **_descales(q=(q, q_descale), k=(k_cache, k_descale), v=(v_cache, v_descale)),
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=cache.lengths(cache_seqlens, new),
        page_table=page_table,
        num_splits=translation.splits(num_splits),
    )
    step = Step(q, cache, new, options).with_masks(cache_leftpad, attention_chunk)
    rotary = Rotary.of(cache, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved)
    out, lse = step.attend(rotary, qv)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *tuning: Any,
    **named_tuning: Any,
) -> Tensor:
    """An empty tensor, to pass as `scheduler_metadata`. Our kernels plan their work as they run."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _descales(**pairs: tuple[Tensor, Tensor | None]) -> dict[str, Tensor]:
    """FlashAttention-3 reads a descale only for an e4m3 tensor."""
    return {
        f"{name}_descale": descale
        for name, (tensor, descale) in pairs.items()
        if descale is not None and tensor.dtype == torch.float8_e4m3fn
    }
