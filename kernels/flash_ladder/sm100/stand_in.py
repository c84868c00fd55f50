"""`tcgen05` for Hopper, slowly: so that the SM100 schedules can run where there is no Blackwell.

TMEM becomes a slab of global memory for each CTA, since its 256 KB would not fit in shared memory.
The warp that would issue an MMA computes it instead, by warp MMA, 16 by 16 results at a time.

Everything else in a stage runs as written: its roles, barriers, masks, TMEM map and TMA. What
this cannot show is a fault of timing, since here an MMA is over by the time `gemm` returns. The
static proofs are there for that.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int64, cute

from flash_ladder.hardware import fragments, mma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import aligned
from flash_ladder.sm100.tmem_map import COLUMNS, LANES


@dataclass(frozen=True)
class StandIn:
    """Has the methods of `hardware.tcgen05.Tcgen05`, with global memory in place of TMEM."""

    memory: cute.Tensor

    @staticmethod
    def allocate(columns: int, scratch: Int64) -> "StandIn":
        slab = scratch + Int64(cute.arch.block_idx()[0]) * (4 * LANES * COLUMNS)
        first = cute.make_ptr(Float32, slab, cutlass.AddressSpace.gmem, assumed_align=16)
        cute.arch.sync_threads()
        layout = cute.make_layout((LANES, columns), stride=(COLUMNS, 1))
        return StandIn(cute.make_tensor(first, layout))

    def free(self) -> None:
        cute.arch.sync_threads()

    @cute.jit
    def gemm(
        self, D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: Boolean | bool = False
    ) -> None:
        in_tmem = A.memspace != cutlass.AddressSpace.smem
        if cutlass.const_expr(in_tmem):
            A = cute.recast_tensor(A, B.element_type)
        for i in cutlass.range(LANES // WARP_ROWS, unroll=1):
            for j in cutlass.range(cute.size(B, mode=[0]) // 16, unroll=1):
                block, total = cute.local_tile(D, (16, 16), (i, j)), fragments.zeros(16)
                if accumulate:
                    cute.autovec_copy(_mine(block), total)
                for k in cutlass.range(cute.size(B, mode=[1]) // 16, unroll=1):
                    a = cute.local_tile(A, (16, 16), (i, k))
                    if cutlass.const_expr(in_tmem):
                        a = self.load(a)
                    mma.gemm(total, a, cute.local_tile(B, (16, 16), (j, k)))
                self.store(total, block)

    @cute.jit
    def commit(self, barrier: cute.Pointer) -> None:
        cute.arch.sync_warp()  # one lane arrives for all, and so must come after their stores
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(barrier)

    def load(self, rows: cute.Tensor) -> cute.Tensor:
        fragment = fragments.allocate(rows.shape[1], rows.element_type, rows.shape[0])
        cute.autovec_copy(_mine(rows), fragment)
        cute.arch.sync_warp()  # a lane may next overwrite what another has just read
        return fragment

    def store(self, fragment: cute.Tensor, rows: cute.Tensor) -> None:
        cute.autovec_copy(fragment, _mine(cute.recast_tensor(rows, fragment.element_type)))


def _mine(rows: cute.Tensor) -> cute.Tensor:
    """The elements that this thread's fragment stands for, in the fragment's shape."""
    (height, width), down = rows.shape, rows.stride[0]
    first = rows.iterator + (fragments.row(0) * down + fragments.first_column())
    shape = ((2, height // WARP_ROWS), (2, width // 8))
    layout = cute.make_layout(shape, stride=((8 * down, WARP_ROWS * down), (1, 8)))
    return cute.make_tensor(aligned(first, rows.element_type.width // 4), layout)
