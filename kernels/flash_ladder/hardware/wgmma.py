"""WGMMA: four warps multiply 64 rows by a matrix in shared memory, asynchronously."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from flash_ladder.hardware import copy, fragments, smem

ROWS = 64
THREADS = 128


def _major(matrix: cute.Tensor) -> OperandMajorMode:
    """Which mode of an operand in shared memory is contiguous."""
    return OperandMajorMode.K if smem.has_contiguous_rows(matrix) else OperandMajorMode.MN


def gemm(D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: bool = False) -> None:
    """Start `D = A @ B.T`, or `D += A @ B.T`, and return at once.

    D is a fragment, B is in shared memory, and A is either. None of the three may be touched
    until `wait` has seen this GEMM finish.
    """
    n, k = cute.size(B, mode=[0]), cute.size(B, mode=[1])
    in_registers = A.memspace == cutlass.AddressSpace.rmem
    source = warpgroup.OperandSource.RMEM if in_registers else warpgroup.OperandSource.SMEM
    a_major = OperandMajorMode.K if in_registers else _major(A)
    dtype, depth = B.element_type, 256 // B.element_type.width  # 32 bytes at a time
    form = Float32, (ROWS, n, depth), source, a_major, _major(B)
    op = (
        warpgroup.MmaF16BF16Op(dtype, *form)
        if depth == 16
        else warpgroup.MmaF8Op(dtype, dtype, *form)
    )
    mma = cute.make_tiled_mma(op)

    # An operand in shared memory is a descriptor, and every thread has the same one.
    any_thread = mma.get_slice(0)
    d = cute.make_tensor(D.iterator, mma.partition_shape_C((ROWS, n)))
    b = mma.make_fragment_B(any_thread.partition_B(B))
    if in_registers:
        a = cute.make_tensor(A.iterator, mma.partition_shape_A((ROWS, k)))
    else:
        a = mma.make_fragment_A(any_thread.partition_A(A))

    warpgroup.fence()  # orders our own writes to D and A before the tensor cores read them
    for i in range(k // depth):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or i > 0)
        cute.gemm(mma, d, a[None, None, i], b[None, None, i], d)
    warpgroup.commit_group()


def my_rows(tile: cute.Tensor, warp: Int32, in_registers: bool = False) -> cute.Tensor:
    """The 64 rows of a tile that belong to this warp's warpgroup, as a left operand."""
    if in_registers:
        return copy.load(smem.rows_of(tile, fragments.WARP_ROWS, warp))
    return smem.rows_of(tile, ROWS, warp >> 2)


def wait(pending: int = 0) -> None:
    """Block until all of this warpgroup's GEMMs are done, but for the newest `pending`."""
    warpgroup.wait_group(pending)
