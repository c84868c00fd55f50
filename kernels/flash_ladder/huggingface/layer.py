"""The function that each attention layer of a transformers model calls."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import foreign_masks, lazy_mask, refusals, routing, running
from flash_ladder.huggingface.lazy_mask import LazyMask
from flash_ladder.huggingface.pattern import Pattern
from flash_ladder.huggingface.prepared import Prepared
from flash_ladder.huggingface.routes import Attention, Route

_PACKED_CROSS_ATTENTION = "cross attention does not take packed sequences"


def attend(
    attention: Attention,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Take `(batch, heads, seqlen, dim)` tensors, and return `(batch, seqlen, heads, dim)`."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {"scale": scaling, "softcap": extras.get("softcap"), "sink": extras.get("s_aux")}
    if dropout:
        options["dropout"] = dropout
    if extras.get("deterministic"):  # False is a config's default, and must not overrule torch's
        options["deterministic"] = True
    try:
        refusals.check_layer(extras, attention_mask)
        route = _route(module, q, k, attention_mask, extras)
        if (bias := extras.get("position_bias")) is not None:
            route = _with_bias(route, bias)
        out = route.attend(attention, q, k, v, **options)
    except UnsupportedError as error:
        raise refusals.refusal(type(module).__name__, error) from None
    return (out if out.dtype == value.dtype else out.to(value.dtype)).contiguous(), None


def _route(
    module: torch.nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, extras: dict[str, Any]
) -> Route:
    """Return the layer's route, which keeps the batch's shape if there is a `position_bias`."""
    shape, in_place = (q.shape[0], q.shape[1], k.shape[1]), extras.get("position_bias") is not None
    if isinstance(mask, LazyMask) and mask.stored is None and mask.prepared.pattern.shape == shape:
        return _prepared_route(_with_news(mask.prepared, extras), module, in_place)
    given, is_cross = running.packing_among(extras), _is_cross_attention(module)
    if isinstance(mask, LazyMask):
        mask, given = lazy_mask.stored(mask), given | (mask.prepared.given or {})

    is_causal = extras.get("is_causal")
    if mask is not None:
        foreign_masks.check(mask, shape)
    elif (getattr(module, "is_causal", False) if is_causal is None else is_causal) and shape[1] > 1:
        raise UnsupportedError("the layer is marked causal, but the model gave it no mask")
    if is_cross:
        given.pop("position_ids", None)
    apart = foreign_masks.sequences(mask, Pattern(shape, q.device), given)
    if is_cross and apart is not None:
        raise UnsupportedError(_PACKED_CROSS_ATTENTION)
    if mask is not None:
        return foreign_masks.route(mask, apart, q.dtype)
    if apart is None:  # every query sees every key, as in eager attention
        return Route({})
    return (routing.in_place if in_place else routing.choose)(apart, q.dtype)


def _with_news(prepared: Prepared, extras: dict[str, Any]) -> Prepared:
    """Prepare the mask again, if this layer is told of packing that its model was not."""
    told, pattern = prepared.given, prepared.pattern
    if pattern.shape[1] == 1:
        return prepared
    given = running.packing_among(extras)
    has_offsets = "cu_seq_lens_q" in given and "cu_seq_lens_q" not in (told or {})
    if not (has_offsets or (told is None and given)):
        return prepared
    return running.shared(
        lambda: Prepared.of(pattern, prepared.dtype, given | (told or {})),
        pattern.shape,
        (prepared, *given.values()),
    )


def _prepared_route(prepared: Prepared, module: torch.nn.Module, in_place: bool) -> Route:
    if prepared.is_packed and _is_cross_attention(module):
        if "cu_seq_lens_q" in (prepared.given or {}):
            raise UnsupportedError(_PACKED_CROSS_ATTENTION)
        return routing.in_place(prepared.pattern, prepared.dtype)
    if prepared.objection is not None:
        raise UnsupportedError(prepared.objection)
    if in_place and type(prepared.route) is not Route:
        return routing.in_place(prepared.apart or prepared.pattern, prepared.dtype)
    return prepared.route


def _with_bias(route: Route, bias: Tensor) -> Route:
    own = route.options.get("bias")
    if torch.is_autocast_enabled():  # as SDPA does. Only a bias of Q's dtype is loaded in tiles.
        dtype = torch.get_autocast_dtype("cuda")
        bias, own = bias.to(dtype), own if own is None else own.to(dtype)
    return replace(route, options=route.options | {"bias": bias if own is None else bias + own})


def _is_cross_attention(module: torch.nn.Module) -> bool:
    """Say whether a layer's keys are another sequence's. Models mark that in one of three ways."""
    return (
        getattr(module, "is_cross_attention", False)
        or "CrossAttention" in type(module).__name__
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
    )
