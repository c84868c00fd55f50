"""FlashAttention-3's forward as a peer of the benchmark, where it is installed."""

import functools
import importlib
import importlib.util

import torch

from flash_ladder.abi import DESCALES
from flash_ladder.tools.timing import Contender
from flash_ladder.tools.workload import Inputs

_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # its own, and the `fa3-fwd` package's
_PACKED = {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}
_IN_EVERY_BUILD = {"causal", "softcap", "seqused_k", *_PACKED, *DESCALES}


def module_name() -> str | None:
    return next(filter(importlib.util.find_spec, _MODULES), None)


def contender(inputs: Inputs, latent: bool = False) -> Contender | None:
    """FlashAttention-3 on these inputs, or None if it is not here or cannot take them."""
    name, options = module_name(), dict(inputs.options)
    options.pop("deterministic", None)  # as every forward is
    on_hopper = name and torch.cuda.get_device_capability() == (9, 0)
    dims = inputs.q.shape[-1], inputs.v.shape[-1]
    has_dims = latent or dims == (192, 128) or (dims[0] == dims[1] and dims[0] % 8 == 0)
    if not (name and on_hopper and has_dims and options.keys() <= _IN_EVERY_BUILD):
        return None
    theirs = importlib.import_module(name)
    if "seqused_k" in options:
        options["cache_seqlens"], attend = options.pop("seqused_k"), theirs.flash_attn_with_kvcache
    elif options.keys() & _PACKED:
        attend = theirs.flash_attn_varlen_func
    else:
        attend = theirs.flash_attn_func
    q, k, v = (each.detach() for each in inputs.qkv)
    if latent:
        (options["qv"], q), (v, k) = (each.tensor_split([dims[1]], dim=-1) for each in (q, k))
    call = functools.partial(attend, q, k, v, **options)
    try:
        return Contender(call, (call(),))
    except RuntimeError as error:
        if "build does not support" not in str(error):  # as `fa3-fwd` says of fp16
            raise
        return None
