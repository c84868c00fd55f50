"""The score and mask functions that cases name. Each uses its indices in a different way."""

from collections.abc import Callable

import torch
from torch import Tensor

# The numbers that models add to a score in place of -inf.
MASK_BIASES = {
    "minus_1e4": -1e4,
    "minus_1e9": -1e9,
    "minus_1e30": -1e30,
    "lowest_fp16": torch.finfo(torch.float16).min,
    "lowest_bf16": torch.finfo(torch.bfloat16).min,
    "lowest_fp32": torch.finfo(torch.float32).min,
}


def _additive_mask(bias: float) -> Callable[..., Tensor]:
    """Add `bias` to the last keys in head 0, the first keys in head 1, and whole rows in head 2."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        masked = ((h == 0) & (j >= 120)) | ((h == 1) & (j < 270)) | ((h == 2) & (i % 4 == 1))
        return torch.where(masked, score + bias, score)

    return score_mod


SCORE_MODS: dict[str, Callable[..., Tensor]] = {
    "alibi": lambda score, b, h, i, j: score - (i - j).abs() * (h + 1) / 64,
    "sharpen": lambda score, b, h, i, j: score * (1.5 + b) + (j % 3),
    **{name: _additive_mask(bias) for name, bias in MASK_BIASES.items()},
}

MASK_MODS: dict[str, Callable[..., Tensor]] = {
    "documents": lambda b, h, i, j: (i + 7 * b) // 75 == (j + 7 * b) // 75,
    "prefix": lambda b, h, i, j: (j < 130) | (j <= i),
    "stripes": lambda b, h, i, j: (i + j + h) % 3 == 0,
    "holes": lambda b, h, i, j: (i % 5 != 2) & (j // 128 != 1),  # empty rows, and an empty tile
}
