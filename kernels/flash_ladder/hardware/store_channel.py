"""A channel that warps fill with ordinary stores, for WGMMA to read.

barrier   who arrives           who waits        what becomes safe
full      each producer warp    the consumers    reading the slot
empty     each consumer warp    the producers    overwriting it
"""

from dataclasses import dataclass

from cutlass import Int32, cute

from flash_ladder.hardware import mbarrier
from flash_ladder.hardware.channel import Channel


@dataclass(frozen=True)
class StoreChannel(Channel):
    """A producer calls `acquire`, stores to `tiles`, and `commit`s. Either side must fence."""

    @staticmethod
    def open(*buffers: cute.Tensor, producer_warps: int, consumer_warps: int) -> "StoreChannel":
        """Every thread calls this, then `sync_threads`. Buffers are `(rows, columns, slots)`."""
        slots = cute.size(buffers[0], mode=[2])
        full, empty = (mbarrier.allocate(slots, each) for each in (producer_warps, consumer_warps))
        return StoreChannel((), slots, buffers, full, empty)

    def commit(self, n: Int32 | int) -> None:
        """Tell the consumers that this warp has written its part of tile `n`."""
        mbarrier.arrive(self.full + self.slot(n))

    def release(self, n: Int32 | int, after_loads: bool = False) -> None:
        mbarrier.arrive(self.empty + self.slot(n))
