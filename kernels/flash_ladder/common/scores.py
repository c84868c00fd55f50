"""From `Q K^T` to the exponent of P: the scale, the softcap, the mods, and base 2."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Float32, cute

from flash_ladder.common import fragments
from flash_ladder.common.config import Config
from flash_ladder.common.mods import Mods
from flash_ladder.common.pointers import select

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
HUGE = 2.0**22  # from here on, fp32 numbers are at least 0.5 apart


def exp2(x: Float32) -> Float32:
    """One instruction, good to two units in the last place."""
    return cute.math.exp2(x, approx=True, ftz=True)


@dataclass(frozen=True)
class Scores:
    cfg: cutlass.Constexpr[Config]
    scale: Float32
    softcap: Float32
    mods: Mods | None = None

    def at(self, **place: Any) -> "Scores":
        """Tell the mods, if there are any, where the next fragment lies. See `Mods`."""
        return self if self.mods is None else replace(self, mods=replace(self.mods, **place))

    @property
    def has_score_mod(self) -> bool:
        return self.mods is not None and self.mods.has("score")

    def prepare(self, S: cute.Tensor) -> Float32:
        """Change S in place, and return a factor such that `2 ** (S * factor)` is `e ** score`.

        The factor is left to the caller, who gets it for free in the FMA before each exponential.
        """
        factor = self._scale_and_cap(S)
        if self.mods is not None:
            if self.mods.has("score"):
                self.mods.change_scores(S, factor)
                factor = Float32(1.0)
            self.mods.hide(S)
        return factor * LOG2_E

    def _scale_and_cap(self, S: cute.Tensor) -> Float32:
        if self.cfg.has("softcap"):
            inner, values = self.scale / self.softcap, fragments.flat(S)
            for i in range(cute.size(values)):
                values[i] = cute.math.tanh(values[i] * inner, approx=True)
            return self.softcap
        if self.cfg.has("any_scale"):
            # Softmax masks S and takes its maximum before the factor, which must keep the order.
            fragments.scale(S, self.scale)
            return Float32(1.0)
        return self.scale

    def times_slope(self, P: cute.Tensor, S: cute.Tensor) -> cute.Tensor:
        """P times the softcap's and `score_mod`'s derivatives, from `probabilities`' S."""
        if self.mods is not None:
            scale = self._scale_and_cap(S)
            if self.mods.has("slope"):
                # Where P is masked, the mod may have been given indices that it was not meant for.
                P = _each(
                    lambda p, slope: select(p == 0, p, p * slope), P, self.mods.slopes(S, scale)
                )
        if self.cfg.has("softcap"):
            P = _each(lambda p, tanh: p * (1.0 - tanh * tanh), P, S)
        return P


def _each(combine: fragments.Combine, A: cute.Tensor, B: cute.Tensor) -> cute.Tensor:
    result = cute.make_rmem_tensor_like(A)
    for i in range(cute.size(A)):
        result[i] = combine(A[i], B[i])
    return result
