"""Copy a warp's fragments between its registers and shared or global memory."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import CopyUniversalOp, warp

from flash_ladder.hardware import fragments, smem
from flash_ladder.hardware.fragments import QUAD, WARP_ROWS
from flash_ladder.hardware.scalars import aligned


def warp_mma(dtype: type[cutlass.Numeric]) -> cute.TiledMma:
    """The tiled MMA of one warp: two m16n8k16, so that both operands come in 16 by 16 blocks."""
    op = warp.MmaF16BF16Op(dtype, Float32, (WARP_ROWS, 8, 16))
    return cute.make_tiled_mma(op, permutation_mnk=(16, 16, 16))


def ldmatrix(tile: cute.Tensor) -> cute.CopyAtom:
    """A copy atom that loads a 16 by 16 block into a warp's fragment, transposed if need be."""
    op = warp.LdMatrix8x8x16bOp(not smem.has_contiguous_rows(tile), num_matrices=4)
    return cute.make_copy_atom(op, tile.element_type)


def stmatrix(tile: cute.Tensor) -> cute.CopyAtom:
    """A copy atom that stores a 16 by 16 block: the reverse of `ldmatrix`. It needs SM90."""
    return cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), tile.element_type)


def plain(tile: cute.Tensor) -> cute.CopyAtom:
    """A copy atom with which each thread moves its own elements, in pairs if they are adjacent."""
    bits = 32 if smem.has_contiguous_rows(tile) else 16
    return cute.make_copy_atom(CopyUniversalOp(), tile.element_type, num_bits_per_copy=bits)


CopyMaker = Callable[[cute.Tensor], cute.CopyAtom]


def load(tile: cute.Tensor, by: CopyMaker = ldmatrix, columns: range | None = None) -> cute.Tensor:
    """Load a tile in shared memory, or some of its columns, into a new fragment."""
    rows, columns = cute.size(tile, mode=[0]), columns or range(cute.size(tile, mode=[1]))
    fragment = fragments.allocate(len(columns), tile.element_type, rows)
    mine = _copy(tile, by)
    source, target = mine.partition_S(tile), mine.retile(as_operand(fragment))
    for i, j in itertools.product(range(rows // 16), range(len(columns) // 16)):
        cute.copy(mine, smem.piece(source, i, columns.start // 16 + j), target[None, i, j])
    return fragment


def store(fragment: cute.Tensor, tile: cute.Tensor, by: CopyMaker) -> None:
    """Write a 16-bit fragment to shared memory."""
    mine = _copy(tile, by)
    run = cute.make_layout(cute.size(by(tile).layout_dst_tv, mode=[1]))
    source = cute.logical_divide(mine.retile(as_operand(fragment)), run)
    target = cute.logical_divide(mine.partition_D(tile), run)
    for i in range(cute.size(target, mode=[1])):
        cute.copy(by(tile), source[None, i], smem.piece(target, i))


def _copy(tile: cute.Tensor, by: CopyMaker) -> cute.ThrCopy:
    copy = cute.make_tiled_copy_A(by(tile), warp_mma(tile.element_type))
    return copy.get_slice(cute.arch.lane_idx())


def as_operand(fragment: cute.Tensor) -> cute.Tensor:
    """View a fragment as CuTe's left operand: `(one MMA's share, row block, column block)`."""
    rows, columns = fragments.tile_shape(fragment)
    shape = ((2, 2, 2), rows // WARP_ROWS, columns // 16)
    return cute.make_tensor(
        fragment.iterator, cute.make_layout(shape, stride=((1, 2, 4), fragment.stride[0][1], 8))
    )


@cute.jit
def store_rows(
    fragment: cute.Tensor, matrix: cute.Tensor, row: Int32, column: Int32 | int = 0
) -> None:
    """Round an fp32 fragment, and store it at `(row, column)` of a matrix in global memory.

    What lies outside the matrix is dropped. A lane's two columns would be a store of 4 bytes. So
    each quad first trades registers, until every lane has eight neighbouring columns: 16 bytes.
    """
    lane = cute.arch.lane_idx() & 3
    for r in cutlass.range_constexpr(fragments.shape(fragment)[0]):
        rounded = _in_eights(fragment[r, None], matrix.element_type)
        my_row = row + fragments.row(r)
        target = cute.logical_divide(matrix[my_row, None], 8)
        for i in cutlass.range_constexpr(cute.size(rounded, mode=[1])):
            _transpose_in_quad(cute.recast_tensor(rounded[None, i], Int32))
            piece = column // 8 + QUAD * i + lane
            if (my_row < cute.size(matrix, mode=[0])) & (piece < cute.size(target, mode=[1])):
                cute.autovec_copy(rounded[None, i], target[None, piece])


@cute.jit
def store_row(
    values: cute.Tensor, line: cute.Tensor, exists: Boolean, column: Int32 | int = 0
) -> None:
    """The same for one of each thread's rows, which goes to a `line` of its own if it exists."""
    rounded, target = _in_eights(values, line.element_type), cute.logical_divide(line, 8)
    for i in cutlass.range_constexpr(cute.size(rounded, mode=[1])):
        _transpose_in_quad(cute.recast_tensor(rounded[None, i], Int32))
        piece = column // 8 + QUAD * i + (cute.arch.lane_idx() & 3)
        if exists & (piece < cute.size(target, mode=[1])):
            cute.autovec_copy(rounded[None, i], target[None, piece])


class Line(NamedTuple):
    """The row in global memory that one of a thread's two rows comes from."""

    values: cute.Tensor
    exists: Boolean
    """If not, it loads as zeros."""


def lines_of(matrix: cute.Tensor, row: Int32) -> list[Line]:
    """This thread's two rows, of the 16 from `row` on."""
    rows = (row + fragments.row(r) for r in range(2))
    return [Line(matrix[each, None], each < cute.size(matrix, mode=[0])) for each in rows]


@cute.jit
def load_lines(lines: list[Line], width: int, column: Int32 | int = 0) -> cute.Tensor:
    """The reverse of `store_row`: a 16-bit fragment, of `width` columns from `column` on."""
    fragment = fragments.allocate(width, lines[0].values.element_type)
    layout = cute.make_layout((QUAD, width // 32, 2), stride=(2, 2 * QUAD, 1))
    words = cute.make_tensor(cute.recast_ptr(fragment.iterator, dtype=Int32), layout)
    loaded = cute.make_rmem_tensor(layout.shape, Int32)
    loaded.fill(0)
    for r in cutlass.range_constexpr(2):
        source = cute.logical_divide(lines[r].values, 8)
        for i in cutlass.range_constexpr(width // 32):
            piece = column // 8 + QUAD * i + (cute.arch.lane_idx() & 3)
            if lines[r].exists & (piece < cute.size(source, mode=[1])):
                cute.autovec_copy(
                    cute.recast_tensor(source[None, piece], Int32), loaded[None, i, r]
                )
    for r in cutlass.range_constexpr(2):
        for i in cutlass.range_constexpr(width // 32):
            _transpose_in_quad(loaded[None, i, r])
    words.store(loaded.load())
    return fragment


def _in_eights(values: cute.Tensor, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    rounded = cute.make_rmem_tensor((8, cute.size(values) // 8), dtype)
    rounded.store(values.load().reshape(rounded.shape).to(dtype))
    return rounded


@cute.jit
def _transpose_in_quad(words: cute.Tensor) -> None:
    """Four lanes have four words each. Word j of lane i becomes word i of lane j."""
    for swap in cutlass.range_constexpr(4):
        i, j, bit = ((0, 1, 1), (2, 3, 1), (0, 2, 2), (1, 3, 2))[swap]
        upper = (cute.arch.lane_idx() & bit) != 0
        received = cute.arch.shuffle_sync_bfly(words[i] if upper else words[j], bit)
        words[i] = received if upper else words[i]
        words[j] = words[j] if upper else received


@cute.jit
def store_per_row(values: cute.Tensor, vector: cute.Tensor, row: Int32) -> None:
    """Store one number for each of a warp's rows, from `row` on, up to the vector's end."""
    for r in cutlass.range_constexpr(cute.size(values)):
        my_row = row + fragments.row(r)
        if (my_row < cute.size(vector)) & (fragments.first_column() == 0):
            vector[my_row] = values[r]


@cute.jit
def load_per_row(vector: cute.Tensor, row: Int32, like: cute.Tensor) -> cute.Tensor:
    """Load one number for each row, or 0 past the vector's end, broadcast to `like`'s shape."""
    rows, columns = fragments.shape(like)
    values = cute.make_rmem_tensor(rows, Float32)
    values.fill(0.0)
    for r in cutlass.range_constexpr(rows):
        if row + fragments.row(r) < cute.size(vector):
            values[r] = vector[row + fragments.row(r)]
    return cute.make_tensor(values.iterator, cute.make_layout((rows, columns), stride=(1, 0)))


def load_per_column(vector: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
    """Load one number for each column from shared memory, broadcast to `like`'s shape."""
    rows, columns = fragments.shape(like)
    values = cute.make_rmem_tensor((2, columns // 2), Float32)
    first = (vector.iterator + fragments.first_column()).align(8)
    cute.autovec_copy(
        cute.make_tensor(first, cute.make_layout(values.shape, stride=(1, 8))), values
    )
    return cute.make_tensor(values.iterator, cute.make_layout((rows, columns), stride=(0, 1)))


def my_runs(line: cute.Tensor, run: int) -> cute.Tensor:
    """This thread's part of one row in global memory, as `(run, runs)`.

    A run is `run` adjacent elements. The four lanes of a quad take the runs in rotation.
    """
    first = line.iterator + run * (cute.arch.lane_idx() & 3)
    layout = cute.make_layout((run, cute.size(line) // (QUAD * run)), stride=(1, QUAD * run))
    return cute.make_tensor(aligned(first, run * line.element_type.width // 8), layout)


def store_runs(row: cute.Tensor, line: cute.Tensor, run: int) -> None:
    """Round one row of a fragment, and store it to this thread's `my_runs` of a global row."""
    target = my_runs(line, run)
    exact, rounded = (cute.make_rmem_tensor(target.shape, t.element_type) for t in (row, line))
    for c in range(cute.size(exact)):
        exact[c] = row[c]
    rounded.store(exact.load().to(line.element_type))
    cute.autovec_copy(rounded, target)
