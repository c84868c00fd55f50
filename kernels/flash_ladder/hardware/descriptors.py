"""The descriptors that tell a `tcgen05.mma` what to multiply, by the PTX ISA's field names.

One instruction contracts over 16. It finds an operand in shared memory by a *matrix descriptor*,
and its shape and types in an *instruction descriptor*. `instructions` works out the fields from
the operands' layouts. The real MMA gets them packed into bits, and `sm100.stand_in` computes its
addresses from the same fields. So a wrong field gives a wrong value on either card.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from flash_ladder.hardware import smem
from flash_ladder.hardware.scalars import divide

RUN = 64
"""A GEMM's loop contracts over this many columns a turn, with four instructions. If it were
unrolled whole, the compiler would pack all of a stage's descriptors ahead of time, and spill."""
LANE = 1 << 16
"""A TMEM address has the lane in its upper half, and the column in its lower."""

_STARTS = range(0, RUN, 16)
_SWIZZLE_MODES = {128: 2, 64: 4, 32: 6}
_TYPES = {cutlass.Float16: 0, cutlass.BFloat16: 1}


@dataclass(frozen=True)
class Matrix:
    """A matrix descriptor: 16 columns of a swizzled operand. All its numbers are bytes.

    Shared memory holds the operand as blocks of 8 lines, each line one swizzle wide. A line is part
    of a row if the operand is *K-major*, and part of a column if it is *MN-major*.
    """

    first: Int32
    offset: cutlass.Constexpr[int]
    """The start address is `first + offset`."""
    swizzle: cutlass.Constexpr[int]
    is_mn_major: cutlass.Constexpr[bool]
    stride: cutlass.Constexpr[int]
    """The stride dimension byte offset (SBO): from 8 lines to the next 8."""
    leading: cutlass.Constexpr[int]
    """The leading dimension byte offset (LBO): from a line to the one that carries it on."""

    @staticmethod
    def run_of(operand: cute.Tensor, column: Int32) -> list["Matrix"]:
        """The descriptors of an operand's `RUN` columns from `column` on."""

        def place(row: int, column: Int32 | int) -> Int32 | int:
            return 2 * cute.crd2idx((row, column), operand.layout)

        swizzle = 16 << operand.iterator.type.swizzle_type.num_bits
        is_mn_major = not smem.has_contiguous_rows(operand)
        stride = place(0, 8) if is_mn_major else place(8, 0)
        goes_on = is_mn_major and cute.size(operand, mode=[0]) > swizzle // 2
        leading = place(swizzle // 2, 0) if goes_on else 16  # else it is not used
        first, offsets = address(operand) + place(0, column), (place(0, k) for k in _STARTS)
        return [Matrix(first, offset, swizzle, is_mn_major, stride, leading) for offset in offsets]

    @property
    def bits(self) -> Int64:
        """The ISA's 64 bits. The major mode is not here, but in the instruction descriptor."""
        low = ((self.first & 0x3FFFF) >> 4) + (self.offset >> 4 | self.leading >> 4 << 16)
        high = self.stride >> 4 | 1 << 14 | _SWIZZLE_MODES[self.swizzle] << 29
        return Int64(low) | Int64(high) << 32

    def address(self, row: Int32, column: Int32) -> Int32:
        """Where the tensor cores look for an element: the ISA's "canonical layouts"."""
        line, along = (column, row) if self.is_mn_major else (row, column)
        (block, line), (piece, along) = divide(line, 8), divide(2 * along, self.swizzle)
        within = block * self.stride + line * self.swizzle + piece * self.leading + along
        plain = self.first + self.offset + within
        return plain ^ (plain >> 3) & (self.swizzle - 16)


@dataclass(frozen=True)
class Instruction:
    """One `tcgen05.mma`: `D += A @ B.T`, of `m` by `n` by 16, on `ctas` CTAs."""

    D: Int32
    """A TMEM address."""
    A: Matrix | Int32
    """It may be a TMEM address too."""
    B: Matrix
    dtype: cutlass.Constexpr[type[cutlass.Numeric]]
    m: cutlass.Constexpr[int]
    n: cutlass.Constexpr[int]
    ctas: cutlass.Constexpr[int]

    @property
    def descriptor(self) -> int:
        """The instruction descriptor's 32 bits. D is always fp32."""
        types = 1 << 4 | _TYPES[self.dtype] << 7 | _TYPES[self.dtype] << 10
        A_is_mn_major = isinstance(self.A, Matrix) and self.A.is_mn_major
        majors = A_is_mn_major << 15 | self.B.is_mn_major << 16
        return types | majors | self.n >> 3 << 17 | self.m >> 4 << 24

    def address_in_D(self, row: Int32, column: Int32) -> Int32:
        """Where one of a CTA's rows lies in its TMEM: the ISA's "data path layouts".

        With 128 rows to a CTA, a row is a lane. 64 rows would leave half of the lanes idle. A CTA
        that works alone does leave them so, and uses the first 16 of each warp's 32. In a pair,
        the second half of the columns goes to the last 64 lanes.
        """
        if self.m // self.ctas == 128:
            return self.D + LANE * row + column
        if self.ctas == 1:
            return self.D + LANE * (row + (row & ~15)) + column
        half, column = divide(column, self.n // 2)
        return self.D + LANE * (row + 64 * half) + column


def instructions(
    D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, column: Int32, ctas: int
) -> list[Instruction]:
    """Those of `A @ B.T` for the `RUN` columns from `column` on.

    In a pair, A and B are one CTA's half of their rows.
    """
    m, n = (ctas * cute.size(operand, mode=[0]) for operand in (A, B))
    assert m in (64 * ctas, 128 * ctas), "the only heights that an MMA has"
    assert cute.size(B, mode=[1]) % RUN == 0
    if A.memspace == cutlass.AddressSpace.tmem:  # where a column holds two elements
        of_A = [address(A) + (column >> 1) + k // 2 for k in _STARTS]
    else:
        of_A = Matrix.run_of(A, column)
    operands = zip(of_A, Matrix.run_of(B, column), strict=True)
    return [Instruction(address(D), a, b, B.element_type, m, n, ctas) for a, b in operands]


def address(tile: cute.Tensor) -> Int32:
    """The address of a tile in shared memory or in TMEM."""
    return Int32(tile.iterator.toint())
