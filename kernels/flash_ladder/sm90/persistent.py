"""How persistent CTAs share out the tiles: a counter in global memory deals the tickets.

CTA `i` starts with ticket `i`. Its producer draws each further one when it runs out of things to
load, so a CTA that had short tiles simply takes more of them.

The host cannot see the lengths of ragged sequences, so it allows for more tiles than there are.
The producer passes over those spare tickets, and no consumer hears of them.

There is one draw for each ticket, and the counter wraps round at that number. So a kernel that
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
    """The producer leaves each ticket beside its tile, so the tile's barriers guard both."""

    counter: Int64
    count: Int32
    scheduler: LptScheduler
    channel: Channel
    posted: cute.Tensor

    @staticmethod
    def beside(channel: Channel, counter: Int64, scheduler: LptScheduler) -> "PersistentScheduler":
        count, slots = scheduler.count, cute.make_layout(channel.slots)
        posted = SmemAllocator().allocate_tensor(Int32, slots, 4)
        return PersistentScheduler(counter, count, scheduler, channel, posted)

    def first(self) -> Int32:
        return self._skip_spares(cute.arch.block_idx()[0])

    def next(self) -> Int32:
        """Producer warp: take the next tile that no CTA has."""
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
        """Producer warp: claim the slot of tile `n` and leave the ticket. Then fill or wake it."""
        self.channel.acquire(n)
        posted = self.posted
        with cute.arch.elect_one():
            posted[self.channel.slot(n)] = work_id

    def read(self, n: Int32) -> Int32:
        """Consumer warp: wait for tile `n`, and return its ticket."""
        self.channel.wait(n)
        return cute.arch.make_warp_uniform(self.posted[self.channel.slot(n)])
