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
from cutlass.cute.nvgpu import tcgen05
from cutlass.memory import SmemAllocator

from flash_ladder.hardware import cluster, descriptors, fragments
from flash_ladder.hardware.descriptors import LANE, Instruction, Matrix
from flash_ladder.hardware.fragments import WARP_ROWS

LANES = 128
_WIDEST = 64  # elements of a row that one load or store moves


@dataclass(frozen=True)
class Tcgen05:
    """A CTA's tensor cores and its TMEM. `sm100.stand_in` has the same methods, for Hopper."""

    memory: cute.Tensor
    """This CTA's TMEM: `(128, columns)`, in fp32."""
    ctas: cutlass.Constexpr[int]
    """The instructions' `cta_group`. With 2, each acts on both CTAs of a pair (`sm100.pair`)."""

    @staticmethod
    @cute.jit
    def allocate(columns: int, ctas: int, scratch: Int64) -> "Tcgen05":
        """Allocate TMEM. Every thread calls this. Only the stand-in uses `scratch`."""
        address = SmemAllocator().allocate_array(Int32, 1)
        if cute.arch.warp_idx() == 0:
            cute.arch.alloc_tmem(columns, address, is_two_cta=ctas == 2)
            cute.arch.relinquish_tmem_alloc_permit(ctas == 2)  # the SM's next CTA may now ask
        # No fence: `alloc` is synchronous, and writes the address as an ordinary store would.
        sync(ctas)
        return Tcgen05(view(cute.arch.retrieve_tmem_ptr(Float32, 16, address), columns), ctas)

    @cute.jit
    def free(self) -> None:
        """Free TMEM. Every thread calls this, once some thread has seen the last MMA finish."""
        sync(self.ctas)
        if cute.arch.warp_idx() == 0:
            _fence("after")  # the other warps' last loads come before the columns change hands
            cute.arch.dealloc_tmem(self.memory.iterator, self.memory.shape[1], self.ctas == 2)

    @cute.jit
    def gemm(
        self, D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: Boolean | bool = False
    ) -> None:
        """One warp: start `D = A @ B.T`, or `D += A @ B.T`, and return at once.

        D is in TMEM, B is in shared memory, and A is in either. The ISA keeps two MMAs in order
        only if they have the same D. Between any others that touch the same columns, `commit`
        and wait.
        """
        _fence("after")  # keeps these below the barriers that said A, B and D are ours to use
        for column in cutlass.range(0, cute.size(B, mode=[1]), descriptors.RUN, unroll=1):
            _issue(descriptors.instructions(D, A, B, column, self.ctas), accumulate | (column > 0))

    @cute.jit
    def commit(self, barrier: cute.Pointer) -> None:
        """The warp that issued the MMAs: have them arrive on `barrier` once all have finished.

        In a pair the arrival is multicast, to that barrier in both CTAs.
        """
        with cute.arch.elect_one():
            if cutlass.const_expr(self.ctas == 1):
                tcgen05.commit(barrier)
            else:
                tcgen05.commit(barrier, cutlass.Int16(0b11), tcgen05.CtaGroup.TWO)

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


def view(first: cute.Pointer, columns: int) -> cute.Tensor:
    """That many columns of TMEM, as a matrix."""
    return cute.make_tensor(first, cute.make_layout((LANES, columns), stride=(LANE, 1)))


def sync(ctas: int) -> None:
    """Every thread of the CTA, or of the pair: wait for all the others."""
    if ctas == 1:
        cute.arch.sync_threads()
    else:
        cluster.sync()


def address_in(cta: Int32 | int, address: Int32) -> Int32:
    """The address of the same place in the shared memory of that CTA of the pair."""
    return cute.arch.inline_ptx(
        "mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};",
        write_only_types=[Int32],
        read_only_args=[address, Int32(cta)],
    )


def _issue(instructions: list[Instruction], accumulate: Boolean) -> None:
    """One lane issues them. Unless it is to `accumulate`, the first overwrites D."""
    with cute.arch.elect_one():
        for i, mma in enumerate(instructions):
            A, A_is = (mma.A.bits, "{$r1}") if isinstance(mma.A, Matrix) else (mma.A, "[{$r1}]")
            adds = Int32(1 if i else accumulate)
            cute.arch.inline_ptx(
                "{ .reg .pred adds; setp.ne.b32 adds, {$r4}, 0; "
                f"tcgen05.mma.cta_group::{mma.ctas}.kind::f16 "
                f"[{{$r0}}], {A_is}, {{$r2}}, {{$r3}}, adds; }}",
                read_only_args=[mma.D, A, mma.B.bits, Int32(mma.descriptor), adds],
            )


def _pieces(rows: cute.Tensor, fragment: cute.Tensor) -> Iterator[tuple[Int32, cute.Tensor]]:
    """Each block of 16 rows by up to 64 columns: its address, and this thread's registers."""
    height, width = fragments.tile_shape(fragment)
    per_column = 32 // fragment.element_type.width
    assert rows.shape == (height, width // per_column)
    piece = min(width, _WIDEST)
    assert width % piece == 0, f"{width} columns are not a whole number of pieces"
    first, blocks = descriptors.address(rows), (width // piece, height // WARP_ROWS)
    registers = cute.make_tensor(fragment.iterator, (piece // 2, *blocks))
    for across, down in itertools.product(*map(range, blocks)):
        column = across * piece // per_column
        yield first + down * WARP_ROWS * LANE + column, registers[None, across, down]


def _repeat(registers: cute.Tensor) -> str:
    """The instruction's repeat count. One repeat is 8 columns, and four elements for a thread."""
    return f"x{cute.size(registers) // 4}"


def _list(kind: str, count: int) -> str:
    return "{" + ", ".join(f"{{${kind}{i}}}" for i in range(count)) + "}"


def _fence(side: str) -> None:
    cute.arch.inline_ptx(f"tcgen05.fence::{side}_thread_sync;")
