"""How the threads of `quantize` share a matrix: neighbouring lanes take a row, a `VECTOR` each."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash_ladder.features.quantize_abi import THREADS, VECTOR, lanes
from flash_ladder.hardware.scalars import aligned, divide

_PTX_TYPES = {cutlass.Float16: "f16", cutlass.BFloat16: "bf16"}


@dataclass(frozen=True)
class Share:
    """One thread's: the columns from `column` on, of row `row + step * stride` in each step."""

    dim: Constexpr[int]
    stride: Constexpr[int]
    row: Int32
    column: Int32

    @staticmethod
    def of(dim: int) -> "Share":
        row, lane = divide(cute.arch.thread_idx()[0], lanes(dim))
        return Share(dim, THREADS // lanes(dim), row, VECTOR * lane)

    def has(self, step: int, rows: Int32) -> Boolean:
        """Whether the thread has any of a matrix's first `rows` in that step."""
        return (self.column < self.dim) & (step * self.stride < rows - self.row)

    def view(self, matrix: cute.Tensor, first: Int32, steps: int) -> cute.Tensor:
        """Its share of the rows from `first` on, as `(VECTOR, steps)`."""
        start = matrix[first + self.row, None].iterator + self.column
        layout = cute.make_layout((VECTOR, steps), stride=(1, self.stride * matrix.stride[0]))
        return cute.make_tensor(start, layout)

    @cute.jit
    def load(self, view: cute.Tensor, rows: Int32) -> list[cute.Tensor]:
        """Start all of a view's loads. What lies past `rows` is not read, and comes as zeros."""
        held = [zeros(view.element_type) for _ in range(view.shape[1])]
        for step in cutlass.range_constexpr(len(held)):
            if self.has(step, rows):
                cute.autovec_copy(words(view[None, step]), words(held[step]))
        return held


def words(vector: cute.Tensor) -> cute.Tensor:
    """A vector as int32. Moved as 16-bit floats, each of those would get a register of its own."""
    size = VECTOR * vector.element_type.width // 8
    first = vector.iterator
    if first.memspace == cutlass.AddressSpace.gmem:
        first = aligned(first, min(size, 16))
    return cute.make_tensor(cute.recast_ptr(first, dtype=Int32), size // 4)


def widened(vector: cute.Tensor) -> cute.Tensor:
    """The same numbers in fp32. Only here are the halves of a word taken apart."""
    if vector.element_type is Float32:
        return vector
    x, kind = zeros(), _PTX_TYPES[vector.element_type]
    for i in range(VECTOR // 2):
        x[2 * i], x[2 * i + 1] = cute.arch.inline_ptx(
            "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0};"
            f" cvt.f32.{kind} {{$w0}}, low; cvt.f32.{kind} {{$w1}}, high; }}",
            write_only_types=[Float32, Float32],
            read_only_args=[words(vector)[i]],
        )
    return x


def zeros(dtype: type[cutlass.Numeric] = Float32) -> cute.Tensor:
    vector = cute.make_rmem_tensor(VECTOR, dtype)
    words(vector).fill(0)
    return vector
