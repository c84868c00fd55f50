"""Tensors whose dtype and strides are known only at run time, read and written as fp32.

A kernel that only moves data has time to branch on a dtype, and then one compiled kernel serves
every mix of them. All threads take the same branch. e4m3 is converted with integer arithmetic,
since cards before Ada have no instruction for it.
"""

from dataclasses import dataclass

import cutlass
from cutlass import (
    BFloat16,
    Boolean,
    Constexpr,
    Float16,
    Float32,
    Int8,
    Int32,
    Int64,
    Numeric,
    cute,
)

from flash_ladder.abi import E4M3, STRIDED_DTYPES
from flash_ladder.hardware.scalars import select

VECTOR = 8  # columns that a thread moves at once, where they are aligned: 16 bytes of fp16

_STORED_AS = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32, E4M3: Int8}
_TYPES = [_STORED_AS[name] for name in STRIDED_DTYPES]


@dataclass(frozen=True)
class Strided:
    """A tensor of `(entries, rows, heads, columns)`, with the fields of `abi.StridedTensor`."""

    address: Int64
    dtype: Int32
    entry_stride: Int64
    row_stride: Int64
    head_stride: Int64
    column_stride: Int64

    def is_aligned(self) -> Boolean:
        """Whether its rows can be moved a `VECTOR` at a time."""
        strides = self.entry_stride | self.row_stride | self.head_stride
        return (self.address % 16 == 0) & (strides % VECTOR == 0) & (self.column_stride == 1)

    def row(self, entry: Int32 | int, row: Int32 | int) -> "Row":
        return Row(self, Int64(entry) * self.entry_stride + Int64(row) * self.row_stride)


@dataclass(frozen=True)
class Row:
    """One token's `(heads, columns)`. To move more than one column at once, it must be aligned."""

    tensor: Strided
    offset: Int64

    @cute.jit
    def load(self, head: Int32, column: Int32, width: Constexpr[int]) -> cute.Tensor:
        values = cute.make_rmem_tensor(width, Float32)
        values.fill(0.0)
        for dtype in cutlass.range_constexpr(len(_TYPES)):
            if self.tensor.dtype == dtype:
                _widen(self._columns(_TYPES[dtype], head, column, width), values)
        return values

    @cute.jit
    def store(self, head: Int32, column: Int32, values: cute.Tensor) -> None:
        for dtype in cutlass.range_constexpr(len(_TYPES)):
            if self.tensor.dtype == dtype:
                _narrow(values, self._columns(_TYPES[dtype], head, column, cute.size(values)))

    def _columns(self, dtype: type[Numeric], head: Int32, column: Int32, width: int) -> cute.Tensor:
        tensor, size = self.tensor, dtype.width // 8
        across = Int64(column) * (tensor.column_stride if width == 1 else 1)
        address = tensor.address + size * (self.offset + Int64(head) * tensor.head_stride + across)
        alignment = min(size * width, 16)
        first = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment)
        return cute.make_tensor(first, cute.make_layout(width))


def _widen(source: cute.Tensor, values: cute.Tensor) -> None:
    held = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, held)
    is_e4m3 = source.element_type.width == 8
    for i in range(cute.size(held)):
        values[i] = from_e4m3(Int32(held[i])) if is_e4m3 else Float32(held[i])


def _narrow(values: cute.Tensor, target: cute.Tensor) -> None:
    dtype = target.element_type
    held = cute.make_rmem_tensor(target.shape, dtype)
    for i in range(cute.size(held)):
        held[i] = dtype(to_e4m3(values[i]) if dtype.width == 8 else values[i])
    cute.autovec_copy(held, target)


def from_e4m3(byte: Int32) -> Float32:
    """Put the exponent and mantissa where fp32 has them, and correct the bias from 7 to 127."""
    magnitude = byte & 0x7F
    value = (((byte & 0x80) << 24) | (magnitude << 20)).bitcast(Float32) * 2.0**120
    return Float32(select(magnitude == 0x7F, Float32(Float32.nan), value))


def to_e4m3(value: Float32) -> Int32:
    """Round to the nearest e4m3, with ties to even. Anything past 448 becomes 448, and NaN stays.

    Adding a power of two whose last bit is worth one step of e4m3 makes the adder do the rounding.
    The sum's low bits then count those steps: 8 to 16 of them, or fewer for a subnormal.
    """
    bits = value.bitcast(Int32)
    magnitude = bits & 0x7FFF_FFFF
    clamped = cutlass.min(magnitude, 0x43E0_0000)  # 448
    exponent = cutlass.max(clamped >> 23, 127 - 6)  # subnormals have the steps of 2 ** -6
    total = clamped.bitcast(Float32) + ((exponent + 20) << 23).bitcast(Float32)
    byte = 8 * (exponent - (127 - 6)) + (total.bitcast(Int32) & 0x1F)
    return Int32(select(magnitude > 0x7F80_0000, Int32(0x7F), byte)) | ((bits >> 24) & 0x80)
