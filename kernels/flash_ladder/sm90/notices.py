"""Notices: what the producer warp has worked out about each step, for the other warps to read.

The producer must know a step's queries in order to load them. It writes what follows from that to
a ring in shared memory. So the consumers keep no registers for it, and the dQ reduce warps need not
walk the work tiles at all.

The ring has no empty barriers. The channel of Q holds the producer back, and keeps it within five
steps of the oldest notice that is still being read.

    barrier    who arrives     who waits                what becomes safe
    posted     the producer    the dQ reduce warps      reading the notice

The consumers need not wait for `posted`: a notice is written before its Q tile starts to load. They
wait only to look a step ahead, for a bias (`backward_bias`).
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.memory import SmemAllocator

SLOTS = 8


@dataclass(frozen=True)
class StepBarriers:
    """A ring of mbarriers, on which one warp tells others that something holds for step `n`."""

    barriers: cute.Pointer

    @staticmethod
    @cute.jit
    def open() -> "StepBarriers":
        """Allocate it before `Maps.open`, whose CTA-wide barrier covers ours too."""
        barriers = SmemAllocator().allocate_array(Int64, SLOTS, byte_alignment=8)
        if cute.arch.thread_idx()[0] < SLOTS:
            cute.arch.mbarrier_init(barriers + cute.arch.thread_idx()[0], 1)
        return StepBarriers(barriers)

    @cute.jit
    def arrive(self, n: Int32) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.barriers + _slot(n))

    def wait(self, n: Int32) -> None:
        cute.arch.mbarrier_wait(self.barriers + _slot(n), (n >> 3) & 1)

    def has_arrived(self, n: Int32) -> Boolean:
        """One warp: whether `wait` would return at once. Every lane gets the same answer."""
        done = cute.arch.mbarrier_test_wait(self.barriers + _slot(n), (n >> 3) & 1)
        return cute.arch.vote_all_sync(done)


@dataclass(frozen=True)
class Notices:
    """A ring with one notice for each step. A notice is a few numbers, each with a name."""

    names: cutlass.Constexpr[tuple[str, ...]]
    table: cute.Tensor
    posted: StepBarriers

    @staticmethod
    def open(*names: str) -> "Notices":
        layout = cute.make_layout((1 + len(names), SLOTS))
        table = SmemAllocator().allocate_tensor(Int64, layout, 16)
        return Notices(("exists", *names), table, StepBarriers.open())

    def post(self, n: Int32, **numbers: Int32 | Int64 | Boolean) -> None:
        """Producer warp: post the notice of step `n`. An empty one means no steps are left."""
        with cute.arch.elect_one():
            for name, value in {"exists": Int32(bool(numbers)), **numbers}.items():
                kind = Int64 if isinstance(value, Int64) else Int32
                self._cell(n, name, kind)[0] = kind(value)
        self.posted.arrive(n)

    def wait(self, n: Int32) -> Boolean:
        """Wait for the notice of step `n`, and return whether there is such a step."""
        self.posted.wait(n)
        return self.flag(n, "exists")

    def number(self, n: Int32, name: str) -> Int32:
        return self._cell(n, name, Int32)[0]

    def flag(self, n: Int32, name: str) -> Boolean:
        return self.number(n, name) != 0

    def address(self, n: Int32, name: str) -> Int64:
        return self._cell(n, name, Int64)[0]

    def _cell(self, n: Int32, name: str, kind: type[cutlass.Numeric]) -> cute.Tensor:
        first = self.table[None, _slot(n)].iterator + self.names.index(name)
        return cute.make_tensor(cute.recast_ptr(first, dtype=kind), 1)


def _slot(n: Int32) -> Int32:
    return n & (SLOTS - 1)
