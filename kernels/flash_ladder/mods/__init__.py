"""Ready-made functions for `score_mod` and `mask_mod`, and examples of how to write one.

Each also works in `flash_oracle.attention` and in FlexAttention. What may change from call to
call is held in a tensor, because a Python number is compiled into the kernel.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flash_ladder.mods.tracing import trace

__all__ = ["alibi", "alibi_slopes", "documents", "prefix_lm", "relative_bias", "trace"]

_Mod = Callable[..., Tensor]


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """ALiBi's usual slopes: a geometric series that ends at 1 / 256.

    Heads beyond a power of two take the slopes that lie halfway between the first few.
    """
    if heads < 1:
        raise ValueError(f"heads must be at least 1, not {heads}")
    most = 1 << heads.bit_length() - 1
    steps = torch.arange(1.0, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(-8 / most * torch.where(steps <= most, steps, steps - most - 0.5))


def alibi(slopes: Tensor) -> _Mod:
    """A `score_mod` that takes `slopes[head]` off the score for each token of distance."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score - slopes[h] * (q_idx.float() - kv_idx.float()).abs()

    return score_mod


def relative_bias(bias: Tensor) -> _Mod:
    """A `score_mod` that adds `bias[head, reach + kv_idx - q_idx]`.

    `bias` is `(heads, 2 * reach + 1)`. Keys that are further away get its first or last entry.
    """
    if bias.ndim != 2 or bias.shape[1] % 2 == 0:
        raise ValueError(f"bias must be (heads, 2 * reach + 1), not {tuple(bias.shape)}")
    reach = bias.shape[1] // 2

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + bias[h, (kv_idx - q_idx).clamp(-reach, reach) + reach]

    return score_mod


def documents(ids: Tensor) -> _Mod:
    """A `mask_mod` that keeps each token within its document. `ids` is `(batch, seqlen)`."""
    if ids.ndim != 2:
        raise ValueError(f"ids must be (batch, seqlen), not {tuple(ids.shape)}")

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return ids[b, q_idx] == ids[b, kv_idx]

    return mask_mod


def prefix_lm(lengths: Tensor) -> _Mod:
    """A causal `mask_mod`, except that all tokens see the first `lengths[sequence]`."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < lengths[b]) | (kv_idx <= q_idx)

    return mask_mod
