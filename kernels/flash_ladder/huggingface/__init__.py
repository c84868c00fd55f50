"""The kernels, or the oracle, as an attention implementation in Hugging Face transformers.

A model is treated as eager attention treats it: its mask alone says which keys a query sees, and
`dense_mask` works out the call that does the same. So nothing here has to know about a model's
caches or windows. The one addition is that packed sequences are always kept apart.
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
    name, attention = (hooks.ORACLE, _oracle) if oracle else (hooks.KERNELS, api.attention)
    # A route depends on the mask's values, so compiled models run these two eagerly.
    attend = torch.compiler.disable(functools.partial(layer.attend, attention))
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, torch.compiler.disable(masks.make))
    hooks.install()
    return name


def _oracle(*tensors: torch.Tensor, deterministic: bool = False, **options: Any) -> Any:
    """Call the oracle, which is always deterministic and so has no such option."""
    return flash_oracle.attention(*tensors, **options)
