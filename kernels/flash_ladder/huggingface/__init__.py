"""The kernels, or the oracle, as an attention implementation in Hugging Face transformers.

A model is treated as eager attention treats it: its mask alone says which keys a query sees. So
nothing here has to know about a model's caches or windows. The one addition is that packed
sequences are always kept apart.

Once in each forward, `masks.make` describes the mask as a `Pattern`, and `routing` picks the call
to `attention` that follows it. Each layer then only makes that call.
"""

import functools
from typing import Any

import torch

import flash_oracle
from flash_ladder import api
from flash_ladder.huggingface import hooks, layer, masks

__all__ = ["register"]


def register(*, oracle: bool = False) -> str:
    """Register the kernels, or the oracle, and return the name to pass as `attn_implementation`."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("transformers is missing: install flash-ladder[transformers]") from error
    name = hooks.ORACLE if oracle else hooks.KERNELS
    # The oracle reads its tables on the host, so a compiled model runs it eagerly.
    attention = torch.compiler.disable(_oracle) if oracle else api.attention
    transformers.AttentionInterface.register(name, functools.partial(layer.attend, attention))
    transformers.AttentionMaskInterface.register(name, masks.make)
    hooks.install()
    return name


def _oracle(*tensors: torch.Tensor, deterministic: bool = False, **options: Any) -> Any:
    """Call the oracle, which is always deterministic and so has no such option."""
    return flash_oracle.attention(*tensors, **options)
