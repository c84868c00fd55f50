"""SM100's tcgen05 instructions: allocate tensor memory (TMEM), MMA, commit, load and store.

One thread issues an MMA for the whole CTA, and the result stays in TMEM. To work on it, a warp
loads its rows into registers. The loads here have the shape that deals a tile out just as warp MMA
does (`hardware.fragments`), so softmax and the masks are the same as on every other card.

MMAs, loads and stores are all asynchronous, and a barrier alone does not order them between
threads. The PTX ISA ("Memory Consistency Model for 5th generation of TensorCore operations") asks
for three more things, and each is done here so that no stage can forget it:

    the first thread     sees its operation finish: `tcgen05.wait`, or `commit` to an mbarrier
                         fences before its barrier (`commit` does that by itself)
    the second thread    fences after the barrier
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.memory import SmemAllocator

from flash_ladder.hardware import fragments, smem
from flash_ladder.hardware.fragments import WARP_ROWS

LANES = 128  # of TMEM, and so the rows of an MMA
_ROW = 1 << 16  # a TMEM address is the lane, in its upper half, and the column
_WIDEST = 64  # elements of a row that one load or store moves


@dataclass(frozen=True)
class Tcgen05:
    """A CTA's tensor cores and its TMEM. `sm100.stand_in` has the same methods, for Hopper."""

    memory: cute.Tensor
    """This CTA's TMEM: `(128, columns)`, in fp32."""

    @staticmethod
    @cute.jit
    def allocate(columns: int, scratch: Int64) -> "Tcgen05":
        """Allocate TMEM. Every thread of the CTA calls this. Only the stand-in uses `scratch`."""
        address = SmemAllocator().allocate_array(Int32, 1)
        if cute.arch.warp_idx() == 0:
            cute.arch.alloc_tmem(columns, address)
            cute.arch.relinquish_tmem_alloc_permit()  # the SM's next CTA may now ask for its own
        # No fence: `alloc` is synchronous, and writes the address as an ordinary store would.
        cute.arch.sync_threads()
        first = cute.arch.retrieve_tmem_ptr(Float32, 16, address)
        layout = cute.make_layout((LANES, columns), stride=(_ROW, 1))
        return Tcgen05(cute.make_tensor(first, layout))

    @cute.jit
    def free(self) -> None:
        """Free TMEM. Every thread calls this, once some thread has seen the last MMA finish."""
        cute.arch.sync_threads()
        if cute.arch.warp_idx() == 0:
            _fence("after")  # the other warps' last loads come before the columns change hands
            cute.arch.dealloc_tmem(self.memory.iterator, self.memory.shape[1])

    def gemm(
        self, D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: Boolean | bool = False
    ) -> None:
        """One warp: start `D = A @ B.T`, or `D += A @ B.T`, and return at once.

        D is in TMEM, B is in shared memory, and A is in either. The ISA keeps two MMAs in order
        only if they have the same D. Between any others that touch the same columns, `commit`
        and wait.
        """
        n, k = cute.size(B, mode=[0]), cute.size(B, mode=[1])
        in_tmem = A.memspace == cutlass.AddressSpace.tmem
        source = tcgen05.OperandSource.TMEM if in_tmem else tcgen05.OperandSource.SMEM
        shape, alone, majors = (LANES, n, 16), tcgen05.CtaGroup.ONE, (_major(A), _major(B))
        op = tcgen05.MmaF16BF16Op(B.element_type, Float32, shape, alone, source, *majors)
        mma = cute.make_tiled_mma(op)

        whole = mma.get_slice(0)  # the CTA is this MMA's only "thread"
        d, b = whole.partition_C(D), mma.make_fragment_B(whole.partition_B(B))
        if in_tmem:
            a = whole.partition_A(cute.recast_tensor(A, B.element_type))
        else:
            a = mma.make_fragment_A(whole.partition_A(A))

        _fence("after")  # keeps these below the barriers that said A, B and D are ours to use
        for i in range(k // 16):
            mma.set(tcgen05.Field.ACCUMULATE, True if i else accumulate)
            cute.gemm(mma, d, a[None, None, i], b[None, None, i], d)

    @cute.jit
    def commit(self, barrier: cute.Pointer) -> None:
        """The warp that issued the MMAs: have them arrive on `barrier` once all have finished."""
        with cute.arch.elect_one():
            tcgen05.commit(barrier)

    def load(self, rows: cute.Tensor) -> cute.Tensor:
        """One warp: load some rows of an fp32 tile in TMEM into a new fragment.

        Warp w reaches only 32 of the 128 rows, from `32 * (w % 4)` on.
        """
        fragment = fragments.allocate(rows.shape[1], rows=rows.shape[0])
        _fence("after")  # keeps the loads below the wait for the MMA that wrote these rows
        for address, registers in _pieces(rows, fragment):
            count, repeat = cute.size(registers), _repeat(registers)
            values = cute.arch.inline_ptx(
                f"tcgen05.ld.sync.aligned.16x256b.{repeat}.b32 {_list('w', count)}, [{{$r0}}];",
                write_only_types=[Float32] * count,
                read_only_args=[address],
            )
            for i, value in enumerate(values):
                registers[i] = value
        cute.arch.fence_view_async_tmem_load()  # `wait::ld`: only now has TMEM been read
        _fence("before")  # keeps them above the arrival that lets an MMA overwrite the rows
        return fragment

    def store(self, fragment: cute.Tensor, rows: cute.Tensor) -> None:
        """One warp: store a fragment to rows of TMEM. A 16-bit one can then be an MMA's A."""
        _fence("after")  # keeps the stores below the wait for the last MMA that used these rows
        for address, registers in _pieces(rows, fragment):
            in_fp32 = fragment.element_type.width == 32
            words = registers if in_fp32 else cute.recast_tensor(registers, Int32)
            shape, count = "16x256b" if in_fp32 else "16x128b", cute.size(words)
            instruction = f"tcgen05.st.sync.aligned.{shape}.{_repeat(registers)}.b32"
            cute.arch.inline_ptx(
                f"{instruction} [{{$r{count}}}], {_list('r', count)};",
                read_only_args=[*(words[i] for i in range(count)), address],
            )
        cute.arch.fence_view_async_tmem_store()  # `wait::st`: only now has TMEM been written
        _fence("before")  # keeps them above the arrival that lets an MMA read the rows


def _major(operand: cute.Tensor) -> OperandMajorMode:
    """Which mode of an operand in shared memory is contiguous."""
    return OperandMajorMode.K if smem.has_contiguous_rows(operand) else OperandMajorMode.MN


def _pieces(rows: cute.Tensor, fragment: cute.Tensor) -> Iterator[tuple[Int32, cute.Tensor]]:
    """Each block of 16 rows by up to 64 columns: its address, and this thread's registers."""
    height, width = fragments.tile_shape(fragment)
    per_column = 32 // fragment.element_type.width
    assert rows.shape == (height, width // per_column)
    piece = min(width, _WIDEST)
    first, blocks = Int32(rows.iterator.toint()), (width // piece, height // WARP_ROWS)
    registers = cute.make_tensor(fragment.iterator, (piece // 2, *blocks))
    for across, down in itertools.product(*map(range, blocks)):
        column = across * piece // per_column
        yield first + down * WARP_ROWS * _ROW + column, registers[None, across, down]


def _repeat(registers: cute.Tensor) -> str:
    """The instruction's repeat count. One repeat is 8 columns, and four elements for a thread."""
    return f"x{cute.size(registers) // 4}"


def _list(kind: str, count: int) -> str:
    return "{" + ", ".join(f"{{${kind}{i}}}" for i in range(count)) + "}"


def _fence(side: str) -> None:
    cute.arch.inline_ptx(f"tcgen05.fence::{side}_thread_sync;")
