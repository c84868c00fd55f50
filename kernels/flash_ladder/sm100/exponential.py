"""Some of softmax's exponentials by polynomial, to relieve the unit that computes the rest.

A B200's SM takes 16 exponentials a cycle, as Hopper's does, but its tensor cores are twice as fast.
At dim 128 a tile's exponentials now take as long as its two GEMMs. Meanwhile the FMA units, which
take 128 a cycle, are half idle. So they get every fourth exponential. The idea is
FlashAttention-4's.

    2 ** x = 2 ** n * 2 ** f        n is the nearest whole number, so f lies within 0.5 of 0

`2 ** n` is an exponent field, and `2 ** f` a polynomial.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.softmax import Scores, Softmax, exp2

COEFFICIENTS = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)
"""Fitted for the least relative error, which makes this as accurate as the instruction."""
BIAS = 127
ROUNDER = 1.5 * 2**23 + BIAS
"""fp32 has no fractions at this size. Adding it rounds, and leaves `n + BIAS` in the low bits."""


def polynomial_exp2(x: Float32) -> Float32:
    """`2 ** x`, for x below 127. It gives exactly 1 for 0 and 0 for -inf, and keeps a NaN."""
    x = cute.arch.fmax(x, Float32(-BIAS), nan=True)
    rounded = x + ROUNDER
    f = x - (rounded - ROUNDER)
    value = Float32(COEFFICIENTS[-1])
    for coefficient in reversed(COEFFICIENTS[:-1]):
        value = cute.math.fma(value, f, Float32(coefficient))
    return value * (rounded.bitcast(Int32) << 23).bitcast(Float32)


@dataclass(frozen=True)
class MixedSoftmax(Softmax):
    """A softmax that takes turns between ways to exponentiate. The turns are compiled in."""

    ways: cutlass.Constexpr[Iterator[Callable[[Float32], Float32]]]

    def _exp(self, difference: Float32) -> Float32:
        return next(self.ways)(difference * self.unit)


def start_softmax(scores: Scores) -> Softmax:
    """A B300's exponential unit is twice as fast, and needs no relief."""
    plain = Softmax.start(scores)
    if scores.cfg.spec.arch == "sm_103a":
        return plain
    return MixedSoftmax(**vars(plain), ways=itertools.cycle((exp2, exp2, exp2, polynomial_exp2)))
