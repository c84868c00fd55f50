"""The dynamic persistent tile scheduler: a counter in global memory hands out the work tiles.

CTA `i` starts with work id `i`. When its producer warp runs out of things to load, it takes the
next id from the counter, so a CTA that had short tiles simply takes more of them.

With varlen the host cannot see the lengths, so it allows for more work tiles than there are. The
producer skips those spare ids, and the consumers never see them.

The counter is incremented once for each work id, and wraps round at their number. So a kernel that
finds it at zero leaves it at zero, and nothing need be launched to reset it.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.scheduler import LptScheduler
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
    def beside(channel: Channel, counter: Int64, scheduler: LptScheduler) -> "PersistentScheduler":
        """Make one whose work ids travel with the tiles of `channel`."""
        count, slots = scheduler.count, cute.make_layout(channel.slots)
        posted = SmemAllocator().allocate_tensor(Int32, slots, 4)
        return PersistentScheduler(counter, count, scheduler, channel, posted)

    def first(self) -> Int32:
        """Producer warp: this CTA's first work id."""
        return self._skip_spares(cute.arch.block_idx()[0])

    def next(self) -> Int32:
        """Producer warp: take the next work id that no CTA has."""
        return self._skip_spares(self._next_from_counter())

    @cute.jit
    def _skip_spares(self, work_id: Int32) -> Int32:
        if cutlass.const_expr(self.scheduler.has_spares):
            while self.scheduler.is_spare(work_id):
                work_id = self._next_from_counter()
        return work_id

    @cute.jit
    def _next_from_counter(self) -> Int32:
        old_count = Int32(0)
        if cute.arch.lane_idx() == 0:
            old_count = cute.arch.inline_ptx(
                "atom.relaxed.gpu.global.inc.u32 {$w0}, [{$r0}], {$r1};",
                write_only_types=[Int32],
                read_only_args=[self.counter, self.count - 1],
            )
        return cute.arch.grid_dim()[0] + cute.arch.shuffle_sync(old_count, 0)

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
