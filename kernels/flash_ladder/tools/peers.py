"""What we are timed beside: FlashAttention-2, -3 and -4 and cuDNN, or FlexAttention."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from flash_ladder.tools import fa3, fa4
from flash_ladder.tools.timing import Contender, Declined
from flash_ladder.tools.workload import KERNELS_ONLY, Inputs, Workload

NAMES = {
    "fa4": "FlashAttention-4",
    "fa3": "FlashAttention-3",
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
}

ALL_NAMES = NAMES | {"efficient": "SDPA, efficient", "flex": "FlexAttention"}

BACK_ENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}

Maker = Callable[[], Contender | None]
"""Runs a peer once. If the peer does not take the call, it returns None or raises `Declined`."""


def contenders(workload: Workload, inputs: Inputs, backward: bool) -> dict[str, Contender]:
    """The peers that are on this machine and take this call, which is in 16 bits."""
    found = {}
    for name, make in makers(workload, inputs, backward).items():
        with contextlib.suppress(Declined):
            found[name] = make()
    return {name: contender for name, contender in found.items() if contender}


def makers(workload: Workload, inputs: Inputs, backward: bool) -> dict[str, Maker]:
    """The peers that might take this call. None of them has run yet."""
    if workload.options.keys() & KERNELS_ONLY or workload.top_k:
        return {}

    def flex() -> Contender:
        return Contender.of(_flex(workload, inputs), inputs, backward)

    def efficient() -> Contender:
        return Contender.of(functools.partial(_efficient, inputs), inputs, backward)

    if workload.mods and "bias" not in inputs.options:
        return {"flex": flex}
    inputs = unpaged(inputs)
    if workload.latent:
        return {} if backward else {"fa3": functools.partial(fa3.contender, inputs, latent=True)}
    if "bias" in inputs.options:
        return {"efficient": efficient, "flex": flex}
    if workload.head_dim > 256:
        return {"efficient": efficient}
    found: dict[str, Maker] = {"fa4": functools.partial(fa4.contender, workload, inputs, backward)}
    if not backward:
        found["fa3"] = functools.partial(fa3.contender, inputs)
    if plain := _for_sdpa(workload, inputs):
        for name, back_end in BACK_ENDS.items():
            found[name] = functools.partial(_fused, back_end, plain, backward)
    return found


def _fused(back_end: SDPBackend, inputs: Inputs, backward: bool) -> Contender:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Contender.of(functools.partial(sdpa, back_end, inputs.options), inputs, backward)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        raise Declined("SDPA has no such kernel for this call on this card") from error


def _efficient(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SDPA's one fused back end for wide heads, or for a bias's gradient. It lacks GQA."""
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (each.repeat_interleave(group, dim=2) for each in (k, v))
    return sdpa(SDPBackend.EFFICIENT_ATTENTION, inputs.options, q, k, v)


def _flex(workload: Workload, inputs: Inputs) -> Callable[..., Tensor]:
    """Compiled for these shapes, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    block_mask = inputs.options.get("block_mask")
    if block_mask is None and inputs.options.get("causal"):
        sizes = None, None, workload.seqlen_q, workload.seqlen_k
        block_mask = create_block_mask(lambda b, h, i, j: j <= i, *sizes, device=inputs.q.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    score_mod, bias = inputs.options.get("score_mod"), inputs.options.get("bias")
    if bias is not None:  # the grid's biases are shared by the batch

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + bias[0, h, i, j]

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
        out = compiled(q, k, v, score_mod, block_mask, enable_gqa=True)
        return cast(Tensor, out).transpose(1, 2)

    return attend


def _for_sdpa(workload: Workload, inputs: Inputs) -> Inputs | None:
    """The call in SDPA's terms, if any will do: it has no lengths, and a top left diagonal."""
    options, (q, k, v) = dict(inputs.options), inputs.qkv
    if "seqused_k" in options and len(lengths := options["seqused_k"].unique()) == 1:
        del options["seqused_k"]
        k, v = k[:, : int(lengths)], v[:, : int(lengths)]
    if options.get("causal") and workload.mask.bottom_right and q.shape[1] != k.shape[1]:
        if q.shape[1] > 1:
            return None
        del options["causal"]  # one query sees every key
    is_plain = options.keys() <= {"causal", "align", "scale", "dropout"}
    return replace(inputs, k=k, v=v, options=options) if is_plain else None


def unpaged(inputs: Inputs) -> Inputs:
    """The peers get a cache's pages gathered beforehand, for free."""
    options = dict(inputs.options)
    if (table := options.pop("page_table", None)) is None:
        return inputs
    k, v = (cache[table.long()].flatten(1, 2) for cache in (inputs.k, inputs.v))
    return replace(inputs, k=k, v=v, options=options)


def sdpa(back_end: SDPBackend, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    causal, scale = bool(options.get("causal")), options.get("scale")
    bias, dropout = options.get("bias"), options.get("dropout", 0.0)
    with sdpa_kernel(back_end):
        out = scaled_dot_product_attention(
            q, k, v, bias, dropout, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )
    return out.transpose(1, 2)


def check_agreement(case: str, everyone: dict[str, Contender], drops: bool = False) -> None:
    """A fast wrong answer must not get a figure. With dropout, only the norms can agree."""
    for name, contender in list(everyone.items())[1:]:
        first, expected = next(iter(everyone.items()))
        for ours, theirs in zip(expected.results, contender.results, strict=True):
            a, b = (each.float().norm() if drops else each.float() for each in (ours, theirs))
            error = torch.dist(a, b)
            if not error <= 1e-2 * theirs.float().norm():
                raise RuntimeError(f"{first} and {name} disagree on {case}")
