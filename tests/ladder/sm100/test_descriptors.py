"""The descriptors' fields, held against CuTe's own layouts and the PTX ISA's tables."""

import pytest
import torch

cutlass = pytest.importorskip("cutlass")

from cutlass import Int32, cute  # noqa: E402
from cutlass.cute.runtime import from_dlpack  # noqa: E402

from flash_ladder.hardware import smem  # noqa: E402
from flash_ladder.hardware.descriptors import RUN, Instruction, Matrix  # noqa: E402

FIRST = 3072


def operand(shape, transposed):
    layout = smem.swizzled(cutlass.BFloat16, shape, smem.widest_strip(cutlass.BFloat16, shape[1]))
    first = cute.make_ptr(cutlass.BFloat16, FIRST, cutlass.AddressSpace.smem, assumed_align=1024)
    tile = cute.make_tensor(cute.recast_ptr(first, layout.inner), layout.outer)
    return smem.transposed(tile) if transposed else tile


def addresses(shape, transposed):
    """Where the descriptors say that each element is. These are plain sums, for the host."""
    rows, columns = shape[::-1] if transposed else shape

    @cute.jit
    def fill(found: cute.Tensor):
        for row in range(rows):
            for run in range(0, columns, RUN):
                matrices = Matrix.run_of(operand(shape, transposed), run)
                for column in range(16):
                    for i in cutlass.range_constexpr(len(matrices)):
                        found[row, run + 16 * i + column] = matrices[i].address(row, column)

    found = torch.zeros(rows, columns, dtype=torch.int32)
    cute.compile(fill, from_dlpack(found), options="--gpu-arch sm_90a")(from_dlpack(found))
    return found.T if transposed else found


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [
        ((128, 192), False),
        ((64, 64), False),
        ((128, 192), True),
        ((64, 64), True),
        ((128, 32), True),
    ],
)
def test_the_fields_lead_to_where_tma_puts_each_element(shape, transposed):
    strip = min(128, 2 * shape[1])
    row, byte = torch.arange(shape[0])[:, None], 2 * torch.arange(shape[1])
    line = byte // strip * shape[0] + row
    piece = byte % strip // 16 ^ (line * strip // 128) % (strip // 16)
    assert torch.equal(addresses(shape, transposed), FIRST + line * strip + 16 * piece + byte % 16)


@pytest.mark.parametrize(
    ("dtype", "A_major", "B_major", "m", "n", "bits"),
    [
        (cutlass.BFloat16, False, False, 128, 128, 0x08200490),
        (cutlass.Float16, False, True, 256, 64, 0x10110010),
        (cutlass.BFloat16, True, True, 64, 128, 0x04218490),
    ],
)
def test_the_instruction_descriptor(dtype, A_major, B_major, m, n, bits):
    A, B = (Matrix(Int32(0), 0, 128, major, 1024, 16) for major in (A_major, B_major))
    assert Instruction(Int32(0), A, B, dtype, m, n, ctas=1).descriptor == bits
