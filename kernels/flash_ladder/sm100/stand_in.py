"""`tcgen05` for Hopper, slowly: so that the SM100 schedules can run where there is no Blackwell.

TMEM becomes a slab of global memory for each CTA, since its 256 KB would not fit in shared memory.
The warp that would issue an MMA computes it instead, by warp MMA, 16 by 16 results at a time. It
knows of its operands only what the real MMA would: the fields in `hardware.descriptors`. In a pair,
the leader's warp computes both CTAs' rows, and reads the follower's shared memory for that.

Everything else in a stage runs as written: its roles, barriers, masks, TMEM map and TMA. What
this cannot show is a fault of timing, since here an MMA is over by the time `gemm` returns. The
static proofs are there for that.
"""

import itertools
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warp

from flash_ladder.hardware import copy, descriptors, fragments, tcgen05
from flash_ladder.hardware.descriptors import LANE, Instruction, Matrix
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import divide
from flash_ladder.sm100.tmem_map import COLUMNS, LANES

_SLAB = 4 * LANES * COLUMNS


@dataclass(frozen=True)
class StandIn:
    """Has the methods of `hardware.tcgen05.Tcgen05`, with global memory in place of TMEM."""

    memory: cute.Tensor
    """It only gives the tiles their TMEM addresses, which `_block` turns into places in a slab."""
    ctas: cutlass.Constexpr[int]
    slab: Int64

    @staticmethod
    def allocate(columns: int, ctas: int, scratch: Int64) -> "StandIn":
        """The scratch's first slab is left to the tile scheduler's counter."""
        slab = scratch + Int64(1 + cute.arch.block_idx()[0]) * _SLAB
        first = cute.make_ptr(Float32, 0, cutlass.AddressSpace.tmem, assumed_align=16)
        tcgen05.sync(ctas)
        return StandIn(tcgen05.view(first, columns), ctas, slab)

    def free(self) -> None:
        tcgen05.sync(self.ctas)

    @cute.jit
    def gemm(
        self, D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: Boolean | bool = False
    ) -> None:
        first = descriptors.instructions(D, A, B, Int32(0), self.ctas)[0]
        for down in cutlass.range(0, first.m, WARP_ROWS, unroll=1):
            cta, row = divide(down, first.m // self.ctas)
            for column in cutlass.range(0, first.n, 16, unroll=1):
                block = self._block(first.address_in_D(row, column), Float32, 16, cta)
                total = fragments.zeros(16)
                if accumulate:
                    cute.autovec_copy(block, total)
                for k in cutlass.range(0, cute.size(B, mode=[1]), descriptors.RUN, unroll=1):
                    run = descriptors.instructions(D, A, B, k, self.ctas)
                    for i in cutlass.range_constexpr(len(run)):
                        self._add_product(total, run[i], cta, row, column)
                cute.autovec_copy(total, block)

    def _add_product(
        self, total: cute.Tensor, mma: Instruction, cta: Int32, row: Int32, column: Int32
    ) -> None:
        if isinstance(mma.A, Matrix):
            a = self._read(mma.A, mma.dtype, cta, row)
        else:
            a = fragments.allocate(16, mma.dtype)
            cute.autovec_copy(self._block(mma.A + LANE * row, mma.dtype, 16, cta), a)
        b = self._read(mma.B, mma.dtype, *divide(column, mma.n // self.ctas))
        # A fragment's upper 8 rows are warp MMA's first B, and its lower 8 the second.
        b = cute.make_tensor(b.iterator, cute.make_layout(((2, 2), 2), stride=((1, 4), 2)))
        d = cute.make_tensor(total.iterator, cute.make_layout(((2, 2), 1, 2)))
        atom = cute.make_tiled_mma(warp.MmaF16BF16Op(mma.dtype, Float32, (WARP_ROWS, 8, 16)))
        dense = cute.make_rmem_tensor(b.shape, mma.dtype)
        cute.basic_copy(b, dense)
        cute.gemm(atom, d, copy.as_operand(a)[None, None, 0], dense, d)

    def _read(
        self, matrix: Matrix, dtype: type[cutlass.Numeric], cta: Int32, row: Int32
    ) -> cute.Tensor:
        """A fragment of 16 rows of an operand, from that CTA's shared memory."""
        fragment = fragments.allocate(16, dtype)
        for r, c in itertools.product(range(2), range(4)):
            column = fragments.first_column() + fragments.column_offset(c)
            address = matrix.address(row + fragments.row(r), column)
            if self.ctas > 1:
                address = tcgen05.address_in(cta, address)
            bits = cute.arch.inline_ptx(
                f"ld.shared{'::cluster' * (self.ctas > 1)}.b16 {{$w0}}, [{{$r0}}];",
                write_only_types=[cutlass.Int16],
                read_only_args=[address],
            )
            fragment[r, c] = bits.bitcast(dtype)
        return fragment

    @cute.jit
    def commit(self, barrier: cute.Pointer) -> None:
        self._fence()
        cute.arch.sync_warp()  # one lane arrives for all, and so must come after their stores
        if cutlass.const_expr(self.ctas == 1):
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(barrier)
        elif cute.arch.lane_idx() < self.ctas:
            cute.arch.mbarrier_arrive(barrier, cute.arch.lane_idx())

    def load(self, rows: cute.Tensor) -> cute.Tensor:
        fragment = fragments.allocate(rows.shape[1])
        self._fence()
        cute.autovec_copy(self._reachable(rows, fragment), fragment)
        cute.arch.sync_warp()  # a lane may next overwrite what another has just read
        return fragment

    def store(self, fragment: cute.Tensor, rows: cute.Tensor) -> None:
        cute.autovec_copy(fragment, self._reachable(rows, fragment))
        self._fence()

    def _fence(self) -> None:
        """A stage's barriers order global memory within a CTA. This extends that to the pair."""
        if self.ctas > 1:
            cute.arch.fence_acq_rel_cluster()

    def _reachable(self, rows: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
        """A warp reaches only its own 32 lanes. If it asks for others, it gets those."""
        assert rows.shape[0] == WARP_ROWS
        address = descriptors.address(rows) % (32 * LANE) + 32 * LANE * (cute.arch.warp_idx() & 3)
        return self._block(address, like.element_type, fragments.tile_shape(like)[1])

    def _block(
        self, address: Int32, dtype: type[cutlass.Numeric], width: int, cta: Int32 | int = 0
    ) -> cute.Tensor:
        """This thread's elements of 16 rows at a TMEM address, `cta` CTAs on from this one."""
        (lane, column), size = divide(address, LANE), dtype.width // 8
        offset = 4 * (COLUMNS * (lane + fragments.row(0)) + column)
        offset += size * fragments.first_column() + _SLAB * cta
        gmem = cutlass.AddressSpace.gmem
        first = cute.make_ptr(dtype, self.slab + Int64(offset), gmem, assumed_align=2 * size)
        shape, stride = ((2, 1), (2, width // 8)), ((8 * COLUMNS * 4 // size, 0), (1, 8))
        return cute.make_tensor(first, cute.make_layout(shape, stride=stride))
