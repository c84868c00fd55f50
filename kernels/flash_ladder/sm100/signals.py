"""A signal: an mbarrier that completes once a step, to say one thing such as "S is ready"."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.hardware.scalars import divide

BY_MMA = 1
"""The arrivals of a signal that the tensor cores give: a `commit` counts as one."""


@dataclass(frozen=True)
class Signal:
    barrier: cute.Pointer

    @staticmethod
    @cute.jit
    def open(arrivals: int, count: int = 1) -> "Signal":
        """Allocate `count` signals. Open the channels after them: their fence covers these too."""
        barriers = SmemAllocator().allocate_array(Int64, count, byte_alignment=8)
        if cute.arch.thread_idx()[0] == 0:
            for i in cutlass.range_constexpr(count):
                cute.arch.mbarrier_init(barriers + i, arrivals)
        return Signal(barriers)

    def __getitem__(self, index: Int32 | int) -> "Signal":
        return type(self)(self.barrier + index)

    @cute.jit
    def arrive(self) -> None:
        """One warp: arrive once, on behalf of all its lanes."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.barrier)

    def wait(self, step: Int32 | int) -> None:
        """Wait until the signal has been given for `step`. Step -1 counts as given from the start.

        An mbarrier remembers only whether it has completed an odd number of times. So the next
        step's signal must not be able to overtake this wait.
        """
        cute.arch.mbarrier_wait(self.barrier, step & 1)

    def in_ring(self, n: Int32, slots: int) -> tuple["Signal", Int32]:
        """Of `slots` signals that are used in turn: that of use `n`, and its step."""
        step, slot = divide(n, slots)
        return self[slot], step
