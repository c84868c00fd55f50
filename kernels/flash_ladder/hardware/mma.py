"""Warp MMA: one warp multiplies 16 by 16 by 8, with every operand in its registers."""

import cutlass
from cutlass import cute

from flash_ladder.hardware import copy, fragments
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import piece


def gemm(
    D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, by: copy.CopyMaker = copy.ldmatrix
) -> None:
    """`D += A @ B.T`. D is a fragment, B is in shared memory, and A is either.

    Operands in shared memory are read, `by` the given instruction, 16 columns at a time.
    """
    rows, n = fragments.tile_shape(D)
    mma = copy.warp_mma(B.element_type)
    d_layout = cute.make_layout(((2, 2), rows // WARP_ROWS, n // 8), stride=((1, 2), n // 2, 4))
    d = cute.make_tensor(D.iterator, d_layout)
    lane = cute.arch.lane_idx()
    read_B = cute.make_tiled_copy_B(by(B), mma).get_slice(lane)

    for i in range(cute.size(B, mode=[1]) // 16):
        if A.memspace == cutlass.AddressSpace.rmem:
            a = fragments.columns_from(A, 16 * i, 16)
        else:
            a = copy.load(A, by, columns=range(16 * i, 16 * i + 16))
        b = cute.make_rmem_tensor(mma.partition_shape_B((n, 16)), B.element_type)
        for j in range(n // 16):
            cute.copy(read_B, piece(read_B.partition_S(B), j, i), read_B.retile(b)[None, j, 0])
        cute.gemm(mma, d, copy.as_operand(a)[None, None, 0], b[None, None, 0], d)


def product(A: cute.Tensor, B: cute.Tensor, by: copy.CopyMaker = copy.ldmatrix) -> cute.Tensor:
    """`A @ B.T`, as a new fragment."""
    in_registers = A.memspace == cutlass.AddressSpace.rmem
    rows = fragments.tile_shape(A)[0] if in_registers else cute.size(A, mode=[0])
    D = fragments.zeros(cute.size(B, mode=[0]), rows)
    gemm(D, A, B, by)
    return D
