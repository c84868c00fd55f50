"""Rotate a row by a Hadamard matrix, where neighbouring lanes each hold a few of its columns.

The matrix of size `2 n` is `[[H, H], [H, -H]]`. So the product takes one *butterfly*, from `(a, b)`
to `(a + b, a - b)`, for each bit of a column's number. The low bits pair columns of one thread, and
the high bits pair lanes, by a shuffle. Nothing here divides by the square root of the size.
"""

from cutlass import Float32, Int32, cute

from flash_ladder.hardware.scalars import select


def block_of(dim: int) -> int:
    """A row is rotated in blocks of the largest power of two that divides its length."""
    return dim & -dim


def rotate(x: cute.Tensor, first_column: Int32, block: int) -> None:
    """A whole warp: flip each column's sign as `fp8.rotation` does, and rotate each block."""
    width = cute.size(x)
    for i in range(width):
        # The sign counts pairs of neighbouring ones. Those within `i` are known at compile time.
        column = first_column + (i & width // 2)
        sign = _minus_if(cute.arch.popc(column & (column >> 1)) & 1)
        x[i] *= -sign if (i & i >> 1).bit_count() & 1 else sign

    for bit in _powers_of_two(1, width):
        for i in range(width):
            if not i & bit:
                x[i], x[i + bit] = x[i] + x[i + bit], x[i] - x[i + bit]

    for bit in _powers_of_two(width, block):
        sign = _minus_if(first_column & bit)
        for i in range(width):
            x[i] = cute.math.fma(x[i], sign, cute.arch.shuffle_sync_bfly(x[i], bit // width))


def _minus_if(bit: Int32) -> Float32:
    return Float32(select(bit != 0, Float32(-1), Float32(1)))


def _powers_of_two(first: int, end: int) -> list[int]:
    return [1 << n for n in range(first.bit_length() - 1, end.bit_length() - 1)]
