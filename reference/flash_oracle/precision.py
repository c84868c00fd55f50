"""The formats that a tensor-core kernel works in, given the dtype of its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Precision:
    operand: torch.dtype  # what P is rounded to before it meets V
    result: torch.dtype  # out and the gradients; also P and dS in the backward
    accumulator: torch.dtype  # S, the softmax, every running sum, and LSE

    @classmethod
    def of(cls, q: Tensor) -> "Precision":
        """The formats follow Q's dtype: under a 16-bit Q, an e4m3 K and V are widened."""
        result = torch.bfloat16 if q.dtype == E4M3 else q.dtype
        return cls(q.dtype, result, torch.float64 if q.dtype == torch.float64 else torch.float32)

    def round_P(self, P: Tensor) -> Tensor:
        """One tile of P, as the forward's second GEMM is handed it."""
        return rounded(P, self.operand)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype` and widen again: the value that a tensor core is handed."""
    return x.to(dtype).to(x.dtype)
