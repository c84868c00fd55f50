"""Which thread holds which element of an MMA's accumulator.

Warp MMA and WGMMA deal a tile out in the same way. Of 16 rows, each quad (four neighbouring
lanes) holds two, 8 apart, and each lane has two columns out of every eight:

    column    0  1  2  3  4  5  6  7    8  9 10 11 12 13 14 15 ...
    row 0     0  0  1  1  2  2  3  3    0  0  1  1  2  2  3  3      <- the lane that holds it
    row 1     4  4  5  5  6  6  7  7    4  4  5  5  6  6  7  7
    ...
    row 8     0  0  1  1  2  2  3  3    0  0  1  1  2  2  3  3

A thread's share is its *fragment*. Here a fragment is a small matrix in registers, indexed by
`[r, c]`: the thread's r-th row and c-th column. An MMA's left operand is dealt out the same way,
so one GEMM's result can feed the next without leaving its registers.
"""

import functools
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, cute

WARP_ROWS = 16
QUAD = 4

Combine = Callable[[Float32, Float32], Float32]


def allocate(
    columns: int, dtype: type[cutlass.Numeric] = Float32, rows: int = WARP_ROWS
) -> cute.Tensor:
    """A thread's fragment of a warp's `rows` by `columns` tile."""
    # The MMA's order: a pair of columns, the row 8 below, the next pair; then the next 16 rows.
    shape = ((2, rows // WARP_ROWS), (2, columns // 8))
    return cute.make_rmem_tensor(cute.make_layout(shape, stride=((2, columns // 2), (1, 4))), dtype)


def zeros(columns: int, rows: int = WARP_ROWS) -> cute.Tensor:
    fragment = allocate(columns, rows=rows)
    fragment.fill(0.0)
    return fragment


def shape(fragment: cute.Tensor) -> tuple[int, int]:
    """How many rows and columns this thread holds."""
    return cute.size(fragment, mode=[0]), cute.size(fragment, mode=[1])


def tile_shape(fragment: cute.Tensor) -> tuple[int, int]:
    """How many rows and columns the whole warp holds."""
    rows, columns = shape(fragment)
    return 8 * rows, QUAD * columns


def row(r: int) -> Int32:
    """Where this thread's r-th row lies among its warp's rows."""
    return (cute.arch.lane_idx() >> 2) + 8 * r


def first_column() -> Int32:
    """The first column of the tile that this thread holds."""
    return 2 * (cute.arch.lane_idx() & 3)


def column_offset(c: int) -> int:
    """How far a thread's c-th column lies from its first. The same for every thread."""
    return 8 * (c // 2) + c % 2


def columns_from(fragment: cute.Tensor, column: int, width: int) -> cute.Tensor:
    """A view of the fragment's part of `width` columns of the tile, from `column` on."""
    layout = cute.make_layout((fragment.shape[0], (2, width // 8)), stride=fragment.stride)
    return cute.make_tensor(fragment.iterator + column // 2, layout)


def along_row(fragment: cute.Tensor, r: int, combine: Combine) -> Float32:
    """Reduce this thread's part of its r-th row."""
    return functools.reduce(combine, (fragment[r, c] for c in range(shape(fragment)[1])))


def across_quad(value: Float32, combine: Combine) -> Float32:
    """Finish a reduction along a row, by combining the four lanes that share the row."""
    return cute.arch.warp_reduction(value, combine, threads_in_group=QUAD)


def scale_rows(fragment: cute.Tensor, factors: cute.Tensor) -> None:
    for r in range(cute.size(factors)):
        fragment[r, None].store(fragment[r, None].load() * factors[r])


def scale(fragment: cute.Tensor, factor: Float32) -> None:
    flat(fragment).store(flat(fragment).load() * factor)


def flat(fragment: cute.Tensor) -> cute.Tensor:
    """The same registers as a vector, in the MMA's order."""
    return cute.make_tensor(fragment.iterator, cute.make_layout(cute.size(fragment)))


def convert(source: cute.Tensor, target: cute.Tensor) -> None:
    """Round an fp32 fragment into a 16-bit one, two neighbouring columns to a register."""
    flat(target).store(flat(source).load().to(target.element_type))


def rounded(source: cute.Tensor, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    """A new fragment that holds `source` rounded to `dtype`."""
    rows, columns = tile_shape(source)
    target = allocate(columns, dtype, rows)
    convert(source, target)
    return target
