"""Operations on single numbers and addresses that the DSL has no short way to write."""

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, Uint32, cute

TileCoord = tuple[Int32, Int32, Int32]
"""A tile coordinate, which says where a tile of a tensor starts: `(row, head, batch)`."""


def aligned(pointer: cute.Pointer, size: int) -> cute.Pointer:
    """Tell the compiler that a pointer is aligned to `size` bytes, so accesses can be that wide.

    `Pointer.align` rounds it up instead, after which the static proofs cannot tell where it points.
    """
    return cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=size)


def global_array(dtype: type[Numeric], address: Int64) -> cute.Tensor:
    """View an address in global memory as a contiguous vector. The caller must know its length."""
    first = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=dtype.width // 8)
    return cute.make_tensor(first, cute.make_layout(2**31 - 1))


def quotient(count: Int32, size: Int32 | int) -> Int32:
    """`count // size` for numbers that are not negative, which takes fewer instructions."""
    return Int32(Uint32(count) // Uint32(size))


def divide(count: Int32, size: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod(count, size)`, likewise."""
    whole = quotient(count, size)
    return whole, count - whole * size


def select(condition: Boolean, a: Numeric, b: Numeric) -> Numeric:
    """`a if condition else b`, with no branch: both sides are computed."""
    return cutlass.select_(Boolean(condition).ir_value(), a, b)


def is_below(index: Int32, size: Int32) -> Boolean:
    """Whether `0 <= index < size`."""
    return (index >= 0) & (index < size)
