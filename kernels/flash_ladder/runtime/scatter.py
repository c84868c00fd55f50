"""The scratch of a backward with `key_indices`. The device's half is `sm90.bwd_sparse`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_BYTES = 128 << 20  # of a round's P and dS. With 128 heads and 2,048 keys, that is 128 tokens.


class Scratch(NamedTuple):
    """Its fields are `abi.SCATTER`."""

    weights: Tensor
    dK_sum: Tensor
    dV_sum: Tensor

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, places: int) -> "Scratch":
        """For tensors with a batch mode, and lists of that length."""
        tokens, group = q.shape[:2].numel() * k.shape[2], q.shape[2] // k.shape[2]
        places = math.ceil(places / 32) * 32
        per_round = min(max(_MOST_BYTES // (2 * q.itemsize * group * places), 1), tokens)
        dK_sum, dV_sum = (
            t.new_zeros((*t.shape[:-1], math.ceil(t.shape[-1] / 16) * 16), dtype=torch.float32)
            for t in (k, v)
        )
        return Scratch(q.new_empty((2, 2 * per_round, group, places)), dK_sum, dV_sum)

    def deliver(self, dk: Tensor, dv: Tensor) -> None:
        """Round the sums. Each 16 columns lie as `(4 lanes, 2 eights, 2)`, and go back in order."""
        for total, gradient in ((self.dK_sum, dk), (self.dV_sum, dv)):
            in_order = total.unflatten(-1, (-1, 4, 2, 2)).transpose(-3, -2)
            if total.shape == gradient.shape:
                gradient.unflatten(-1, (-1, 2, 4, 2)).copy_(in_order)
            else:
                gradient.copy_(in_order.flatten(-4)[..., : gradient.shape[-1]])
