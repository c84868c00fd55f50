"""The backward's two scratch tensors, which `preprocess` sets up."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common import fragments
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.sequences import Corner, Span

LSE, SUM_ODO = 0, 1


@dataclass(frozen=True)
class Statistics:
    """Two numbers for each query: LSE in base 2, and `sum_OdO - dLSE`.

    A query that saw no key has an LSE of +inf here, so that its P is 0 rather than NaN.
    """

    tensor: cute.Tensor
    """`(2, seqlen, heads, batch)`, with `LSE` and `SUM_ODO` for its first index."""

    def corner(self, span: Span, row: Int32, head: Int32) -> Corner:
        return span.in_scratch.corner(row, head)

    def matrix(self, span: Span, head: Int32) -> cute.Tensor:
        """One head of one sequence, padded to a multiple of 16: `(2, length)`."""
        whole = self.tensor[None, None, head, span.batch]
        length = cute.ceil_div(span.length, WARP_ROWS) * WARP_ROWS
        first = (whole.iterator + span.scratch_start).align(16)
        return cute.make_tensor(first, cute.make_layout((2, length), stride=whole.stride))


@dataclass(frozen=True)
class Accumulator:
    """dQ before its scale, in fp32. Every CTA adds the part that its keys give.

    Only our kernels read it, so it is stored as the MMA deals it out. Each block of 16 rows is
    `(dim / 8, 4, 32)`: for each 8 columns, the first register of all 32 lanes, then the second,
    and so on. A warp's add is then 128 contiguous bytes, and its whole part one run.

    With the trait `in_fours` it is `(dim / 8, 32, 4)`, so that a lane can store 16 bytes at once.
    """

    tensor: cute.Tensor
    """`(16 * dim, blocks, heads, batch)`."""

    @property
    def dim(self) -> int:
        return cute.size(self.tensor, mode=[0]) // WARP_ROWS

    def at(self, span: Span, row: Int32, head: Int32, column: Int32 | int = 0) -> cute.Pointer:
        """The 16 rows from `row`, from `column` on. These are multiples of 16 and of 8."""
        block = self.tensor[None, (span.scratch_start + row) >> 4, head, span.batch]
        return (block.iterator + WARP_ROWS * column).align(16)

    @cute.jit
    def add(
        self, part: cute.Tensor, span: Span, row: Int32, head: Int32, column: Int32 | int = 0
    ) -> None:
        """Add a warp's fragment, with one atomic for each element that exists."""
        height, width = fragments.tile_shape(part)
        registers = cute.make_tensor(part.iterator, (4, width // 8, height // WARP_ROWS))
        for block in cutlass.range_constexpr(height // WARP_ROWS):
            if row + WARP_ROWS * block < span.length:
                mine = self.at(span, row + WARP_ROWS * block, head, column) + cute.arch.lane_idx()
                for group in cutlass.range_constexpr(width // 8):
                    if self.dim % width == 0 or column + 8 * group < self.dim:
                        for i in cutlass.range_constexpr(4):
                            target, value = mine + 32 * (4 * group + i), registers[i, group, block]
                            cute.arch.red(
                                target, value, op="add", dtype=Float32, sem="relaxed", scope="gpu"
                            )
