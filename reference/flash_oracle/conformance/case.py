"""One case of the suite, which can build its tensors and check a function on them."""

from dataclasses import dataclass

import torch

from ..call import Call
from .calling import Attention
from .recipe import Recipe
from .result import CaseResult
from .runner import Runner
from .storage import build

LEVELS = ("quick", "default", "thorough")


@dataclass(frozen=True, repr=False)
class Case(Recipe):
    """`Recipe` lists the fields. Its `repr` is the code that makes it again."""

    def build(
        self, dtype: torch.dtype = torch.bfloat16, device: str | torch.device = "cpu", seed: int = 0
    ) -> Call:
        """The tensors and options: `.q`, `.k`, `.v`, `.options`, `.dout` and `.dlse`."""
        return build(self, dtype, torch.device(device), seed)

    def run(
        self,
        fn: Attention,
        dtype: torch.dtype = torch.bfloat16,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> "CaseResult[Case]":
        """Check `fn` on this case alone. A failure is diagnosed and shrunk."""
        return Runner(fn, dtype, torch.device(device), seed).run(self)
