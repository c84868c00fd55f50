"""The function that each attention layer of a transformers model calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface import masks, packing, refusals
from flash_ladder.huggingface.dense_mask import Route
from flash_ladder.huggingface.hooks import PACKING_ARGUMENTS
from flash_ladder.huggingface.pattern import Pattern


def attend(
    attention: Callable[..., Any],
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
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options = {"scale": scaling, "softcap": extras.get("softcap"), "sink": extras.get("s_aux")}
    if extras.get("deterministic"):  # False is a config's default, and must not overrule torch's
        options["deterministic"] = True
    shape = (len(q), q.shape[1], k.shape[1])
    try:
        refusals.check_layer(dropout, extras)
        if attention_mask is None:
            route = _unmasked_route(module, shape, q.device, extras)
        else:
            route = _masked_route(module, masks.read(attention_mask, shape), extras)
        out = route.attend(attention, q, k, v, **options).to(value.dtype)
    except UnsupportedError as error:
        raise refusals.refusal(type(module).__name__, error) from None
    if options["sink"] is None:  # a sink takes all the weight of a query that sees no key
        out = _fill_padding(out, v, route)
    return out.contiguous(), None


def _unmasked_route(
    module: torch.nn.Module,
    shape: tuple[int, int, int],
    device: torch.device,
    extras: dict[str, Any],
) -> Route:
    """With no mask, every query sees every key of its sequence, as in eager attention."""
    _, queries, _ = shape
    is_causal = extras.get("is_causal")
    if queries > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        raise UnsupportedError("the layer is marked causal, but the model gave it no mask")
    packed = _packed(module, Pattern.everything(shape, device), extras)
    return packed.route() if packed else Route()


def _masked_route(module: torch.nn.Module, pattern: Pattern, extras: dict[str, Any]) -> Route:
    """Work out the route in the first layer that gets this pattern, and reuse it in the others."""
    given = {name: extras[name] for name in PACKING_ARGUMENTS if extras.get(name) is not None}
    given |= pattern.packing_arguments
    key = (*given, *map(id, given.values()), _is_cross_attention(module))
    if key not in pattern.routes:
        route = pattern.route()  # first, or packing could hide that a caller's mask is no band
        if packed := _packed(module, pattern, given):
            route = packed.route()
        pattern.routes[key] = route, given  # the tensors are held so that no others get their ids
    return pattern.routes[key][0]


def _packed(module: torch.nn.Module, pattern: Pattern, given: dict[str, Any]) -> Pattern | None:
    """Return the pattern with packed sequences kept apart, or None if it needs no change."""
    is_cross = _is_cross_attention(module)
    starts = packing.starts(pattern, given | {"position_ids": None} if is_cross else given)
    if starts is None:
        return None
    if is_cross:
        raise UnsupportedError("cross attention does not take packed sequences")
    offsets, offsets_k = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    if offsets is not None and offsets_k is not None and offsets.tolist() != offsets_k.tolist():
        raise UnsupportedError("cu_seq_lens_k differs from cu_seq_lens_q")
    return packing.keep_apart(pattern, starts)


def _fill_padding(out: Tensor, v: Tensor, route: Route) -> Tensor:
    """Give the mean of V to each query that sees no key, as eager attention does.

    Such queries are padding, but some models pool over them or mix them into the next tokens.
    """
    if route.packing is None or len(route.packing[0][0]) == out.shape[:2].numel():
        return out
    sees_a_key = torch.zeros(*out.shape[:2], 1, 1, dtype=torch.bool, device=out.device)
    sees_a_key[route.packing[0]] = True
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], dim=2)
    return out.where(sees_a_key, mean)


def _is_cross_attention(module: torch.nn.Module) -> bool:
    """Say whether a layer's keys are another sequence's. Models mark that in one of three ways."""
    return (
        getattr(module, "is_cross_attention", False)
        or "CrossAttention" in type(module).__name__
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
    )
