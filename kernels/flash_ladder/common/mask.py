"""Which keys a query sees, and so which tiles a CTA skips, masks or takes whole.

Full, causal and windowed attention are one shape: a band round the diagonal, cut off at the last
key. The band's edges are run-time numbers, so one compiled kernel serves all three.
"""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.hardware import fragments


@dataclass(frozen=True)
class BlockRange:
    """The tiles that stream past a resident one. They are taken from last to first."""

    last: Int32
    count: Int32
    size: cutlass.Constexpr[int]

    def start(self, step: Int32 | int) -> Int32:
        """Where the tile that is visited at `step` starts."""
        return (self.last - step) * self.size

    def is_partial(self, step: Int32 | int) -> bool:
        """Whether a block mask's function must be asked about that tile. See `sparsity`."""
        return False


@dataclass(frozen=True)
class Mask:
    """Row `i` sees the columns from `i + low` to `i + high`, both included, that exist.

    Rows are queries and columns are keys, unless the mask is `transposed`.
    """

    low: Int32
    high: Int32
    columns: Int32
    rows: Int32 | None = None
    """If given, rows from here on see nothing. Else their results are simply never stored."""

    def transposed(self, rows: Int32) -> "Mask":
        return Mask(-self.high, -self.low, columns=rows, rows=self.columns)

    def first(self, row: Int32) -> Int32:
        return row + self.low

    def last(self, row: Int32) -> Int32:
        return cutlass.min(row + self.high, self.columns - 1)

    def block_range(self, row: Int32, height: int, width: int) -> BlockRange:
        """The tiles, `width` columns each, that the `height` rows from `row` on need.

        Rows that see nothing still visit one, wholly masked, so no loop has an empty case.
        """
        last = cutlass.max(self.last(row + height - 1), 0) // width
        first = cutlass.max(self.first(row), 0) // width
        return BlockRange(last, cutlass.max(last - first + 1, 1), width)

    @cute.jit
    def apply(self, S: cute.Tensor, row: Int32, column: Int32, hidden: float = -math.inf) -> None:
        """Overwrite what is hidden in a warp's fragment, whose corner is `(row, column)`.

        Most tiles lie inside the band. For them this is one branch that no lane takes.
        """
        height, width = fragments.tile_shape(S)
        cut_right = column + width - 1 > self.last(row)
        cut_left = column < self.first(row + height - 1)
        if cutlass.const_expr(self.rows is not None):
            cut_right |= row + height > self.rows
        if cut_right | cut_left:
            if cut_right:
                self._hide_right(S, row, column + fragments.first_column(), Float32(hidden))
            if cut_left:
                self._hide_left(S, row, column + fragments.first_column(), Float32(hidden))

    @cute.jit
    def _hide_right(self, S: cute.Tensor, row: Int32, my_column: Int32, hidden: Float32) -> None:
        rows, columns = fragments.shape(S)
        for r in cutlass.range_constexpr(rows):
            last = self.last(row + fragments.row(r)) - my_column
            if cutlass.const_expr(self.rows is not None):
                last = last if row + fragments.row(r) < self.rows else Int32(-1)
            for c in cutlass.range_constexpr(columns):
                S[r, c] = S[r, c] if fragments.column_offset(c) <= last else hidden

    @cute.jit
    def _hide_left(self, S: cute.Tensor, row: Int32, my_column: Int32, hidden: Float32) -> None:
        rows, columns = fragments.shape(S)
        for r in cutlass.range_constexpr(rows):
            first = self.first(row + fragments.row(r)) - my_column
            for c in cutlass.range_constexpr(columns):
                S[r, c] = S[r, c] if fragments.column_offset(c) >= first else hidden


@dataclass(frozen=True)
class Window:
    """The mask as the caller gave it. An unbounded side is a distance longer than any sequence."""

    left: Int32
    right: Int32
    bottom_right: Int32
    """1 if the diagonal ends at the last query and the last key, 0 if it starts at the first."""

    def over(self, seqlen_q: Int32, seqlen_k: Int32) -> Mask:
        diagonal = (seqlen_k - seqlen_q) * self.bottom_right
        return Mask(diagonal - self.left, diagonal + self.right, seqlen_k)
