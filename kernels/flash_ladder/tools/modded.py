"""Mods that read tensors or skip blocks, for the parity suite and the benchmark.

Each function gives the options for a workload's sizes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ladder import mods
from flash_ladder.tools.workload import Workload

Options = dict[str, Any]


def alibi(w: Workload, device: torch.device) -> Options:
    return {"score_mod": mods.alibi(mods.alibi_slopes(w.heads, device))}


def bias_and_prefix(w: Workload, device: torch.device) -> Options:
    bias = torch.arange(w.heads * 81.0, device=device).view(w.heads, 81).sin()
    lengths = 130 * torch.arange(w.batch, device=device)
    return {"score_mod": mods.relative_bias(bias), "mask_mod": mods.prefix_lm(lengths)}


def learned_bias(w: Workload, device: torch.device) -> Options:
    sizes = 1, w.heads, w.seqlen_q, w.seqlen_k
    bias = torch.arange(float(math.prod(sizes)), device=device).view(sizes).sin()
    return {"bias": bias.to(w.wide_dtype).requires_grad_()}


def mask_as_bias(bias: float) -> Callable[[Workload, torch.device], Options]:
    """It is added to the last keys of one head, the first keys of the next, and all of a third."""

    def make(w: Workload, device: torch.device) -> Options:
        table = torch.zeros(w.heads, w.seqlen_k, device=device)
        table[0, 200:] = table[1, :300] = table[2] = bias
        return {"score_mod": lambda s, b, h, i, j: s + table[h, j]}

    return make


def sloped(w: Workload, device: torch.device) -> Options:
    """Its slope depends on the score and on every index. Its mask leaves rows with no key."""
    return {
        "score_mod": lambda s, b, h, i, j: (1.5 + b - h / 4) * s + (s * (j % 3 - i % 2)).tanh(),
        "mask_mod": lambda b, h, i, j: (i % 5 != 2) & (j // 128 != 1),
    }


def documents(w: Workload, device: torch.device) -> Options:
    """Causal within each of `w.documents`, by a block mask."""
    ids = torch.arange(len(w.documents), dtype=torch.int32)
    same = mods.documents(ids.repeat_interleave(torch.tensor(w.documents))[None].to(device))
    return _blocks(lambda b, h, i, j: same(0 * b, h, i, j) & (j <= i), w, device, 1, 1)


def blocks_by_head(w: Workload, device: torch.device) -> Options:
    """Each sequence and head has its own empty, partial and full blocks, or none at all."""

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        kind = (i // 128 + 2 * (j // 128) + b + h) % 4
        return ((kind == 0) | ((kind == 1) & ((i + j) % 3 == 0))) & (i // 128 != h)

    return _blocks(mask_mod, w, device, w.batch, w.heads)


def _blocks(
    mask_mod: Callable[..., Tensor], w: Workload, device: torch.device, batch: int, heads: int
) -> Options:
    from torch.nn.attention.flex_attention import create_block_mask

    shape = (batch, heads, w.seqlen_q, w.seqlen_k)
    return {"block_mask": create_block_mask(mask_mod, *shape, device=device)}
