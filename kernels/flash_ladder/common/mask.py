"""Which keys a query sees, and so which tiles a CTA skips, masks or takes whole.

Full, causal and windowed attention are one shape: a band round the diagonal, cut off at the last
key. The band's edges are run-time numbers, so one compiled kernel serves all three.
"""

import math
from dataclasses import dataclass, field

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.hardware import fragments


@dataclass(frozen=True)
class BlockRange:
    """The blocks that a work tile's loop runs over: `count` of them, from number `last` down.

    A block is one streamed tile of `size` rows. FlashAttention's forward calls the range's ends
    n_block_min and n_block_max.
    """

    last: Int32
    count: Int32
    size: cutlass.Constexpr[int]

    def start(self, step: Int32 | int) -> Int32:
        """The first row of the block that the loop takes at `step`."""
        return (self.last - step) * self.size

    def is_partial(self, step: Int32 | int) -> bool:
        """Whether a block mask hides part of that block. Only `features.block_sparse` says yes."""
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
    """If given, rows from this one on see nothing. Else their results are just never stored."""
    floor: Int32 | None = field(default=None, repr=False, kw_only=True)  # reprs name the kernel
    """If given, a mod hides the columns before this one from every row."""

    @property
    def first_seen(self) -> Int32:
        """The first column that any row sees. A server may have freed the pages before it."""
        return self.low if self.floor is None else cutlass.max(self.low, self.floor)

    def transposed(self, rows: Int32) -> "Mask":
        return Mask(-self.high, -self.low, columns=rows, rows=self.columns)

    def first(self, row: Int32) -> Int32:
        """The first column that a row sees. It may be negative."""
        return row + self.low

    def last(self, row: Int32) -> Int32:
        """The last column that a row sees."""
        return cutlass.min(row + self.high, self.columns - 1)

    def block_range(self, row: Int32, height: int, width: int) -> BlockRange:
        """The blocks, `width` columns each, that the `height` rows from `row` on can see.

        Rows that see nothing still get one block, wholly masked, so no loop has an empty case.
        """
        last = cutlass.max(self.last(row + height - 1), 0) // width
        first = cutlass.max(self.first(row), 0) // width
        return BlockRange(last, cutlass.max(last - first + 1, 1), width)

    @cute.jit
    def apply(self, S: cute.Tensor, row: Int32, column: Int32, hidden: float = -math.inf) -> None:
        """Overwrite the masked elements of a warp's fragment, which starts at `(row, column)`.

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
    chunk: cutlass.Constexpr[int] = field(default=0, repr=False)
    """The size of the chunks that a mod keeps each query within, or 0."""

    def over(self, seqlen_q: Int32, seqlen_k: Int32) -> Mask:
        """The mask of one sequence that has these lengths."""
        diagonal = (seqlen_k - seqlen_q) * self.bottom_right
        floor = cutlass.max(diagonal, 0) // self.chunk * self.chunk if self.chunk else None
        return Mask(diagonal - self.left, diagonal + self.right, seqlen_k, floor=floor)
