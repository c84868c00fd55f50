"""The persistent tile scheduler of the SM100 stages: the load warp tells every role what is next.

A CTA stays on its SM, and takes one work tile after another. When its load warp runs out of things
to load, it takes the next work id from a counter in global memory (`hardware.semaphore`). On Hopper
that id travels with a tile that all the consumers wait for. Here most warps never touch a tile in
shared memory, so the ids have a ring of their own. In a pair, the leader posts them to both CTAs.

    barrier    who arrives      who waits        what becomes safe
    posted     the load warp    every role       reading the work id and its number of steps
    read       every role       the load warp    overwriting them
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.scheduler import LptScheduler, Tile
from flash_ladder.hardware import semaphore
from flash_ladder.sm100 import pair
from flash_ladder.sm100.pair import PairSignal
from flash_ladder.sm100.signals import Signal

_SLOTS = 2


@dataclass(frozen=True)
class Work(Generic[Tile]):
    """A work tile, and its place among those that this CTA takes. Barriers count on across them."""

    scheduler: LptScheduler[Tile]
    id: Int32
    steps: Int32
    """How many tiles it streams. 0 means that no work tiles are left."""
    t: Int32
    """How many work tiles came before it."""
    n: Int32
    """How many steps those had."""

    @property
    def tile(self) -> Tile:
        return self.scheduler.tile(self.id)


@dataclass(frozen=True)
class WorkQueue:
    scheduler: LptScheduler
    streamed: cutlass.Constexpr[int]
    """The rows of a streamed tile."""
    ctas: cutlass.Constexpr[int]
    counter: Int64
    ring: cute.Tensor
    """`(2, slots)`: a work id, and its steps."""
    posted: Signal
    read: Signal

    @staticmethod
    def open(
        scheduler: LptScheduler, streamed: int, counter: Int64, warps: int, ctas: int
    ) -> "WorkQueue":
        """`warps` is how many of a CTA's warps have a role. Open the channels after this."""
        ring = SmemAllocator().allocate_tensor(Int32, cute.make_layout((2, _SLOTS)), 8)
        kind = Signal if ctas == 1 else PairSignal
        posted, read = (kind(Signal.open(each, _SLOTS).barrier) for each in (1, warps * ctas))
        return WorkQueue(scheduler, streamed, ctas, counter, ring, posted, read)

    @cute.jit
    def run(
        self,
        role: cutlass.Constexpr[Callable[..., None]],
        arguments: tuple[Any, ...],
        posts: cutlass.Constexpr[bool] = False,
    ) -> None:
        """One warp: call `role(*arguments, work)` for each work tile. The load warp `posts`."""
        t, n = Int32(0), Int32(0)
        work_id, steps = self._next(t, posts)
        while steps > 0:
            role(*arguments, Work(self.scheduler, work_id, steps, t, n))
            t, n = t + 1, n + steps
            work_id, steps = self._next(t, posts)

    @cute.jit
    def _next(self, t: Int32, posts: cutlass.Constexpr[bool]) -> tuple[Int32, Int32]:
        (posted, lap), (read, _) = self.posted.in_ring(t, _SLOTS), self.read.in_ring(t, _SLOTS)
        slot = self.ring[None, t % _SLOTS]
        if cutlass.const_expr(posts):  # noqa: SIM102, the second is at run time
            if self.ctas == 1 or pair.rank() == pair.LEADER:
                taken = self._take()
                numbers = taken, self.steps_of(taken)
                read.wait(lap - 1)
                self._post(numbers, slot, posted)
        posted.wait(lap)
        work_id, steps = (cute.arch.make_warp_uniform(slot[i]) for i in range(2))
        read.arrive()
        return work_id, steps

    @cute.jit
    def steps_of(self, work_id: Int32) -> Int32:
        steps = Int32(0)
        if work_id < self.scheduler.count:
            steps = self.scheduler.tile(work_id).block_range(self.streamed).count
        return steps

    @cute.jit
    def _take(self) -> Int32:
        """The next work id that nobody has. Varlen and splits leave spare ones, with no tile."""
        work_id = self._ticket()
        if cutlass.const_expr(self.scheduler.tiling.has_spares):
            while self.scheduler.is_spare(work_id):
                work_id = self._ticket()
        return work_id

    @cute.jit
    def _ticket(self) -> Int32:
        """Each CTA, or pair, ends by taking one past the last id. The counter is then 0 again."""
        ticket, takers = Int32(0), cute.arch.grid_dim()[0] // self.ctas
        if cute.arch.lane_idx() == 0:
            ticket = semaphore.ticket(self.counter, self.scheduler.count + takers)
        return cute.arch.shuffle_sync(ticket, 0)

    @cute.jit
    def _post(self, numbers: tuple[Int32, Int32], slot: cute.Tensor, posted: Any) -> None:
        if cutlass.const_expr(self.ctas == 1):
            with cute.arch.elect_one():
                slot[0], slot[1] = numbers
            posted.arrive()
        else:
            for cta in cutlass.range_constexpr(self.ctas):
                with cute.arch.elect_one():
                    cute.arch.inline_ptx(
                        "st.shared::cluster.v2.b32 [{$r0}], {{$r1}, {$r2}};",
                        read_only_args=[pair.address_in(cta, slot.iterator), *numbers],
                    )
                posted.arrive(cta)
