"""Online softmax: one tile of scores at a time, in base 2, on a thread's own rows.

`Scores` turns `Q K^T` into the exponent of P: it applies the scale, the softcap and the mods. It
also knows which weights dropout keeps.

`Softmax` keeps, for each row, the largest score so far and the sum of
`2 ** (score - that maximum)`. When a tile raises the maximum, the sum and O are *rescaled* to the
new one.

Any number would do in place of the maximum, since it cancels in `O / sum`; it is there to keep the
exponentials in range. So it is raised only when a score passes it by more than
`Config.rescale_threshold`. This is FlashAttention-4's conditional rescaling: most steps need
neither touch O nor ask the other lanes for their maxima.
"""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.math import RoundingMode

from flash_ladder.common.config import Config
from flash_ladder.common.mask import Mask
from flash_ladder.hardware import fragments
from flash_ladder.hardware.scalars import select

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
HUGE = 2.0**22  # from here on, fp32 numbers are at least 0.5 apart
# The maximum of a row that has seen no key. It is finite, because -inf - -inf would be NaN.
NO_MAX = -3.4028234663852886e38


def exp2(x: Float32) -> Float32:
    """`2 ** x` in one instruction, good to two units in the last place."""
    return cute.math.exp2(x, approx=True, ftz=True)


@dataclass(frozen=True)
class Scores:
    """What is done to `Q K^T` before the softmax: the scale, the softcap and the mods."""

    cfg: cutlass.Constexpr[Config]
    scale: Float32
    softcap: Float32
    mods: Any = None
    """The caller's `score_mod` and masks, as a `features.score_mod.Mods`."""
    dropout: Any = field(default=None, repr=False)  # reprs name the kernel
    """A `features.dropout.Dropout`."""

    @property
    def needs_place(self) -> bool:
        return self.mods is not None or self.dropout is not None

    def at(self, **place: Any) -> "Scores":
        """A copy whose mods and dropout know the indices of the next fragment of S."""
        mods = self.mods and replace(self.mods, **place)
        return replace(self, mods=mods, dropout=self.dropout and self.dropout.at(**place))

    @property
    def has_score_mod(self) -> bool:
        return "score" in self.cfg.spec.program.results

    @property
    def unit(self) -> float:
        """How many powers of two one unit of a row's maximum is.

        A `score_mod` may add fp32's lowest number as a mask, which would overflow in base 2. So its
        scores stay in base e until the maximum has been taken off.
        """
        return LOG2_E if self.has_score_mod else 1.0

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
        if self.cfg.has("bias_tiles"):  # the stage has scaled S already, as it added the bias
            return Float32(1.0)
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
        """P times the derivatives of the softcap and the `score_mod`.

        S must be as `gradients.probabilities` left it.
        """
        if self.mods is not None:
            P = self.times_mod_slope(P, S)
        if self.cfg.has("softcap"):
            P = _each(lambda p, tanh: p * (1.0 - tanh * tanh), P, S)
        return P

    def times_mod_slope(self, P: cute.Tensor, S: cute.Tensor) -> cute.Tensor:
        """P times the derivative of the `score_mod` alone. This applies the softcap's tanh to S."""
        scale = self._scale_and_cap(S)
        if not self.mods.has("slope"):
            return P
        # Where P is masked, the mod may have been given indices that it was not meant for.
        return _each(lambda p, slope: select(p == 0, p, p * slope), P, self.mods.slopes(S, scale))

    def drop(self, P: cute.Tensor) -> None:
        """Zero the weights that dropout drops, if there is dropout."""
        for element, is_kept in self.dropout.keeps(P) if self.dropout else ():
            P[element] = select(is_kept, P[element], Float32(0.0))


def _each(combine: fragments.Combine, A: cute.Tensor, B: cute.Tensor) -> cute.Tensor:
    result = cute.make_rmem_tensor_like(A)
    for i in range(cute.size(A)):
        result[i] = combine(A[i], B[i])
    return result


@dataclass(frozen=True)
class Softmax:
    """The running state of the online softmax, for the rows that this thread holds."""

    cfg: cutlass.Constexpr[Config]
    scores: Scores
    row_max: cute.Tensor
    """Each row's running maximum, with the scale applied, in multiples of `unit`."""
    row_sum: cute.Tensor
    """Each row's running sum, over this thread's columns. `finish` adds up the quad's four."""
    row_scale: cute.Tensor
    """The factor by which the last `step` rescaled each sum, and by which O must be rescaled."""

    @staticmethod
    def start(scores: Scores) -> "Softmax":
        rows = scores.cfg.warp_rows // 8
        row_max, row_sum, row_scale = (cute.make_rmem_tensor(rows, Float32) for _ in range(3))
        row_max.fill(NO_MAX)
        row_sum.fill(0.0)
        return Softmax(scores.cfg, scores, row_max, row_sum, row_scale)

    @property
    def unit(self) -> float:
        return self.scores.unit

    @property
    def rescale_threshold(self) -> float:
        return self.cfg.rescale_threshold / self.unit

    @property
    def lift(self) -> float:
        return self.cfg.lift / self.unit

    def step(
        self, S: cute.Tensor, mask: Mask, row: Int32, key: Int32, partial: Boolean | bool = False
    ) -> None:
        """Turn raw scores into unnormalized probabilities, in place. S starts at `(row, key)`."""
        scale, subtracted = self.update_max(S, mask, row, key, partial)
        rows, columns = fragments.shape(S)
        for r in range(rows):
            for c in range(columns):
                S[r, c] = self._exp(cute.math.fma(S[r, c], scale, -subtracted[r]))
            self.update_sum(S, r)
        self.scores.at(query=row, key=key).drop(S)  # after the sum, since LSE ignores dropout

    @cute.jit
    def update_max(
        self, S: cute.Tensor, mask: Mask, row: Int32, key: Int32, partial: Boolean | bool = False
    ) -> tuple[Float32, cute.Tensor]:
        """Mask S, and update `row_max` and `row_scale`.

        Returns `scale` and `subtracted`, such that P's exponent is `S * scale - subtracted[r]`.
        """
        to_log2 = self.scores.at(query=row, key=key, partial=partial).prepare(S)
        scale = Float32(1.0) if cutlass.const_expr(self.scores.has_score_mod) else to_log2
        mask.apply(S, row, key)

        rows, _ = fragments.shape(S)
        my_max, subtracted = (cute.make_rmem_tensor(rows, Float32) for _ in range(2))
        for r in cutlass.range_constexpr(rows):
            my_max[r] = fragments.along_row(S, r, cute.arch.fmax)
            subtracted[r], self.row_scale[r] = self.row_max[r], Float32(1.0)

        if self.is_behind(my_max, scale):
            for r in cutlass.range_constexpr(rows):
                old_max = self.row_max[r]
                tile_max = rounded_product(fragments.across_quad(my_max[r], cute.arch.fmax), scale)
                subtracted[r] = self.row_max[r] = self.next_max(r, old_max, tile_max)
                self.row_scale[r] = self._exp(old_max - self.row_max[r])
            if cutlass.const_expr(not self.scores.has_score_mod):
                self.subtract_if_huge(S, scale, subtracted)
        return scale, subtracted

    def update_sum(self, P: cute.Tensor, r: int) -> None:
        """Rescale a row's sum, and add this tile's P to it."""
        tile_sum = fragments.along_row(P, r, operator.add)
        self.row_sum[r] = cute.math.fma(self.row_sum[r], self.row_scale[r], tile_sum)

    def is_behind(self, my_max: cute.Tensor, scale: Float32) -> Boolean | bool:
        """Whether any row of this warp passes the rescale threshold, or has a huge maximum."""
        if self.cfg.rescale_threshold == 0:
            return True
        needs = Boolean(False)
        for r in range(cute.size(my_max)):
            needs |= self._exceeds(rounded_product(my_max[r], scale), self.row_max[r])
            needs |= cute.math.abs(self.row_max[r]) > HUGE
        return cute.arch.vote_any_sync(needs)

    @cute.jit
    def next_max(self, r: int, old_max: Float32, tile_max: Float32) -> Float32:
        """A row's maximum after this tile: the old one, unless the tile passes the threshold."""
        return self.lifted(tile_max) if self._exceeds(tile_max, old_max) else old_max

    def _exceeds(self, tile_max: Float32, old_max: Float32) -> Boolean:
        """Whether the tile's maximum passes the old one by more than the rescale threshold.

        A difference is exact where `old_max + rescale_threshold` could round up and let P overflow.
        """
        return self.lifted(tile_max) - old_max > self.rescale_threshold

    def lifted(self, maximum: Float32) -> Float32:
        """What to subtract so that the largest P is `2 ** lift`, and after rounding is no more."""
        if self.lift == 0:
            return maximum
        return cute.math.add(maximum, Float32(-self.lift), rounding=RoundingMode.UP)

    @cute.jit
    def subtract_if_huge(self, S: cute.Tensor, scale: Float32, subtracted: cute.Tensor) -> None:
        """Round a huge row's scores just as its maximum was, and subtract that from them now.

        The FMA in `step` does not round its product. So the largest score's exponent is not 0 but
        the maximum's rounding error, and beyond `HUGE` that could overflow P.
        """
        rows, columns = fragments.shape(S)
        any_is_huge = Boolean(False)
        for r in cutlass.range_constexpr(rows):
            any_is_huge |= self._is_huge(r)
        if cute.arch.vote_any_sync(any_is_huge):
            inverse = cute.arch.rcp_approx(scale)  # since that FMA will apply the scale again
            for r in cutlass.range_constexpr(rows):
                is_huge = self._is_huge(r)
                for c in cutlass.range_constexpr(columns):
                    difference = rounded_product(S[r, c], scale) - subtracted[r]
                    S[r, c] = difference * inverse if is_huge else S[r, c]
                subtracted[r] = Float32(0.0) if is_huge else subtracted[r]

    def _is_huge(self, r: int) -> Boolean:
        return (cute.math.abs(self.row_max[r]) > HUGE) & (self.row_max[r] != NO_MAX)

    def _exp(self, difference: Float32) -> Float32:
        return exp2(difference * self.unit)

    @cute.jit
    def rescale(self, O: cute.Tensor) -> None:
        """Bring O, which was summed under the old maximum, to the new one."""
        if cutlass.const_expr(self.cfg.rescale_threshold == 0):
            fragments.scale_rows(O, self.row_scale)
        else:
            rescale_lazily(O, self.row_scale)

    @cute.jit
    def largest_scores(self) -> cute.Tensor:
        """Each row's largest score, or -inf if it saw no key. Ask before the sink joins."""
        assert self.cfg.rescale_threshold == self.cfg.lift == 0, "else the maximum may lag"
        largest = cute.make_rmem_tensor_like(self.row_max)
        for r in cutlass.range_constexpr(cute.size(largest)):
            row_sum = fragments.across_quad(self.row_sum[r], operator.add)
            nothing_or_nan = row_sum - Float32(math.inf)
            largest[r] = self.row_max[r] * (self.unit * LN_2) if row_sum > 0 else nothing_or_nan
        return largest

    def add_sink(self, O: cute.Tensor, logit: Float32) -> None:
        """Add an attention sink: one more key, whose score is `logit` and whose value is zero."""
        logit = rounded_product(logit, Float32(LOG2_E / self.unit))
        for r in range(cute.size(self.row_max)):
            row_max = cute.arch.fmax(self.row_max[r], logit)
            self.row_scale[r] = self._exp(self.row_max[r] - row_max)
            share = self._exp(logit - row_max) / fragments.QUAD
            self.row_max[r], self.row_sum[r] = row_max, self.row_sum[r] * self.row_scale[r] + share
        fragments.scale_rows(O, self.row_scale)

    @cute.jit
    def finish(self, O: cute.Tensor) -> cute.Tensor:
        """Divide O by the row sums and return LSE. A row that saw no key gets 0 and -inf."""
        inverse, LSE = (
            cute.make_rmem_tensor_like(self.row_sum),
            cute.make_rmem_tensor_like(self.row_sum),
        )
        for r in cutlass.range_constexpr(cute.size(LSE)):
            row_sum = fragments.across_quad(self.row_sum[r], operator.add)
            inverse[r] = Float32(0.0) if row_sum == 0.0 else cute.arch.rcp_approx(row_sum)
            if cutlass.const_expr(self.scores.dropout is not None):
                inverse[r] *= self.scores.dropout.kept_scale
            log_sum = cute.math.log2(row_sum, approx=True, ftz=True) * (1 / self.unit)
            LSE[r] = (self.row_max[r] + log_sum) * (self.unit * LN_2)
        fragments.scale_rows(O, inverse)
        return LSE


@cute.jit
def rescale_lazily(O: cute.Tensor, row_scale: cute.Tensor) -> None:
    """Multiply O's rows by their factors, unless those of the whole warp are 1."""
    least = row_scale[0]
    for r in cutlass.range_constexpr(1, cute.size(row_scale)):
        least = cute.arch.fmin(least, row_scale[r])
    if cute.arch.vote_any_sync(least < 1.0):
        fragments.scale_rows(O, row_scale)


def rounded_product(a: Float32, b: Float32) -> Float32:
    """`a * b`. Naming the rounding keeps the compiler from fusing this with an addition."""
    return cute.math.mul(a, b, rounding=RoundingMode.NEAREST_EVEN)
