"""A step's dQ: where its GEMM leaves it in TMEM, and its way from there to global memory.

Each of the four reduce warps can reach 32 lanes, and so takes two *blocks* of 16. Which part of dQ
those hold depends on the MMA's height (`descriptors.Instruction.address_in_D`). For warp 1:

    queries a CTA has    its first block              its second
    128                  rows 32 to 47                rows 48 to 63
    64, alone            rows 16 to 31, 128 columns   the same rows, the columns after those
    64, in a pair        rows 32 to 47, left half     rows 48 to 63, left half (warp 3: the right)
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.hardware import fragments, smem, tma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of
from flash_ladder.sm100 import pair
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES


class Block(NamedTuple):
    """16 lanes of TMEM, and where their numbers belong in the step's tile of dQ."""

    lanes: cute.Tensor
    row: Int32
    column: Int32 | int


@dataclass(frozen=True)
class DQ:
    cfg: cutlass.Constexpr[Config]
    tmem: cute.Tensor
    staging: cute.Tensor
    """The staging buffer, `(lane, register, reduce warp)`: a block, in fragment order."""

    @staticmethod
    def open(cfg: Config, tmem: cute.Tensor) -> "DQ":
        return DQ(cfg, tmem, smem.allocate(Float32, cute.make_layout((32, tmem.shape[1] // 2, 4))))

    def gemm(self, cores: TensorCores, dS: cute.Tensor, K: cute.Tensor) -> None:
        """The MMA warp of a CTA that works alone: start `dQ = dS K`, given dS as queries by keys.

        Past dim 128 it is two GEMMs, and the second fills the lanes that the first leaves idle.
        """
        if self.cfg.width <= 128:
            cores.gemm(self.tmem, dS, smem.transposed(K))
        else:
            cores.gemm(self.tmem, dS, smem.transposed(smem.strips(K, 0, count=2)))
            cores.gemm(rows_of(self.tmem, WARP_ROWS, 1), dS, smem.transposed(smem.strips(K, 2)))

    def blocks(self, warp: Int32) -> list[Block]:
        """The two blocks that a reduce warp takes."""
        lanes = [rows_of(self.tmem, WARP_ROWS, 2 * warp + i) for i in range(2)]
        if self.cfg.tile_k > LANES:  # a pair
            row = 64 * pair.rank() + 32 * (warp & 1)
            column = cute.assume(self.tmem.shape[1] * (warp >> 1), divby=8)
            return [Block(lanes[i], row + WARP_ROWS * i, column) for i in range(2)]
        if self.cfg.width > 128:
            rest = cute.local_tile(lanes[1], (WARP_ROWS, self.cfg.width - 128), (0, 0))
            return [Block(lanes[0], WARP_ROWS * warp, 0), Block(rest, WARP_ROWS * warp, 128)]
        return [Block(lanes[i], WARP_ROWS * (2 * warp + i), 0) for i in range(2)]

    def stage(self, part: cute.Tensor, warp: Int32) -> cute.Tensor:
        """A reduce warp: put a block in its staging buffer for TMA to read, and return that."""
        mine = cute.local_tile(self.staging[None, None, warp], (32, cute.size(part)), (0, 0))
        tma.wait_for_stores()  # the last add may still be reading the staging buffer
        cute.autovec_copy(fragments.flat(part), mine[cute.arch.lane_idx(), None])
        tma.publish()  # TMA reads through the async proxy, and our stores did not
        return mine

    def count(self, block: Block) -> int:
        """How many numbers of a block to send. Columns past the head dim are left out."""
        first = (
            block.column if isinstance(block.column, int) else 0
        )  # a pair's dims have no padding
        return WARP_ROWS * min(block.lanes.shape[1], self.cfg.spec.head_dim - first)
