"""Rotary embedding: turn pairs of a token's columns by angles that depend on its position.

    (a, b)  ->  (a cos - b sin, b cos + a sin)

A pair is two neighbouring columns if they are *interleaved*, and else columns `i` and `i + pairs`.
Columns from `2 * pairs` on stay as they are.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.features.strided import VECTOR, Row, Strided


@dataclass(frozen=True)
class Rotary:
    cos: Strided
    sin: Strided
    """Each has a row for each position, and a column for each pair."""
    positions: Int32
    pairs: Int32
    """Both are 0 with no embedding."""
    interleaved: Int32

    def is_aligned(self) -> Boolean:
        return self.cos.is_aligned() & self.sin.is_aligned() & (self.pairs % VECTOR == 0)

    def at(self, position: Int32) -> "Angles":
        rows = self.cos.row(0, position), self.sin.row(0, position)
        return Angles(*rows, self.pairs, self.interleaved != 0)


@dataclass(frozen=True)
class Angles:
    """One position's row of each table."""

    cos: Row
    sin: Row
    pairs: Int32
    interleaved: Boolean

    @cute.jit
    def turn(self, x: cute.Tensor, source: Row, head: Int32, column: Int32) -> None:
        """Rotate x in place. It holds the source's columns from `column` on."""
        if column < 2 * self.pairs:
            if cutlass.const_expr(cute.size(x) == 1):
                self._turn_with_partners(x, source, head, column)
            elif self.interleaved:
                self._turn_whole_pairs(x, column // 2)
            else:
                self._turn_with_partners(x, source, head, column)

    def _turn_whole_pairs(self, x: cute.Tensor, first_pair: Int32) -> None:
        cos, sin = self._load(first_pair, cute.size(x) // 2)
        for i in range(cute.size(cos)):
            a, b = x[2 * i], x[2 * i + 1]
            x[2 * i], x[2 * i + 1] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]

    @cute.jit
    def _turn_with_partners(self, x: cute.Tensor, source: Row, head: Int32, column: Int32) -> None:
        """x holds only the `a` of its pairs, or only the `b`, so load the other too."""
        is_b, apart = column >= self.pairs, self.pairs
        pair = column - apart if is_b else column
        if self.interleaved:
            is_b, apart, pair = column % 2 == 1, Int32(1), column // 2
        other = source.load(head, column - apart if is_b else column + apart, cute.size(x))
        cos, sin = self._load(pair, cute.size(x))
        for i in cutlass.range_constexpr(cute.size(x)):
            x[i] = x[i] * cos[i] + other[i] * (sin[i] if is_b else -sin[i])

    def _load(self, pair: Int32, count: int) -> tuple[cute.Tensor, cute.Tensor]:
        return self.cos.load(Int32(0), pair, count), self.sin.load(Int32(0), pair, count)
