"""The dynamic persistent tile scheduler: a counter in global memory hands out the work tiles.

CTA `i` starts with work id `i`. When its producer warp runs out of things to load, it takes the
next id from the counter, so a CTA that had short tiles simply takes more of them.

With varlen the host cannot see the lengths, so it allows for more work tiles than there are. The
producer skips those spare ids, and the consumers never see them.

In a backward, one work tile may wait for an earlier one. There the first id comes from the counter
too, so that no id belongs to a CTA that has yet to start (`hardware.semaphore`).

The counter wraps round at the number of times that it is read. So a kernel that finds it at zero
leaves it at zero, and nothing need be launched to reset it.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.scheduler import LptScheduler
from flash_ladder.hardware import semaphore
from flash_ladder.hardware.channel import Channel


@dataclass(frozen=True)
class PersistentScheduler:
    """Fetches work ids for the producer warp, and passes them on to the consumers.

    The producer writes each id beside the resident tile's slot, so that slot's barriers guard both.
    """

    counter: Int64
    count: Int32
    scheduler: LptScheduler
    channel: Channel
    posted: cute.Tensor
    """A work id for each slot of `channel`, in shared memory."""

    @staticmethod
    def beside(
        channel: Channel, counter: Int64, scheduler: LptScheduler, posted: cute.Tensor | None = None
    ) -> "PersistentScheduler":
        """Make one whose work ids travel with the tiles of `channel`."""
        count = scheduler.count
        posted = PersistentScheduler.allocate(channel.slots) if posted is None else posted
        return PersistentScheduler(counter, count, scheduler, channel, posted)

    @staticmethod
    def allocate(slots: int) -> cute.Tensor:
        return SmemAllocator().allocate_tensor(Int32, cute.make_layout(slots), 4)

    def first(self) -> Int32:
        """Producer warp: this CTA's first work id."""
        return self.next() if self._by_ticket else self._skip_spares(cute.arch.block_idx()[0])

    @property
    def _by_ticket(self) -> bool:
        return self.scheduler.tiling.of_keys

    def next(self) -> Int32:
        """Producer warp: take the next work id that no CTA has."""
        return self._skip_spares(self._next_from_counter())

    @cute.jit
    def _skip_spares(self, work_id: Int32) -> Int32:
        if cutlass.const_expr(self.scheduler.tiling.has_spares):
            while self.scheduler.is_spare(work_id):
                work_id = self._next_from_counter()
        return work_id

    @cute.jit
    def _next_from_counter(self) -> Int32:
        """Each CTA ends by taking one id past the last."""
        ctas, ticket = cute.arch.grid_dim()[0], Int32(0)
        given_at_launch = 0 if cutlass.const_expr(self._by_ticket) else ctas
        if cute.arch.lane_idx() == 0:
            ticket = semaphore.ticket(self.counter, self.count + ctas - given_at_launch)
        return given_at_launch + cute.arch.shuffle_sync(ticket, 0)

    @cute.jit
    def post(self, n: Int32, work_id: Int32) -> None:
        """Producer warp: wait for the slot of tile `n`, and write the work id beside it.

        The caller must then call `Channel.fill`, or `Channel.wake` if no tiles are left.
        """
        self.channel.acquire(n)
        posted = self.posted
        with cute.arch.elect_one():
            posted[self.channel.slot(n)] = work_id

    def read(self, n: Int32) -> Int32:
        """Consumer warp: wait for tile `n`, and return its work id."""
        self.channel.wait(n)
        return cute.arch.make_warp_uniform(self.posted[self.channel.slot(n)])
