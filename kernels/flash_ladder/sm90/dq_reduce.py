"""The dQ reduce warps, which have TMA add dQ from a staging buffer to global memory.

Each consumer warpgroup has one, a spare warp of the producer warpgroup. The consumers write their
parts of dQ to the staging buffer in shared memory, with the addresses that they go to, and move on.

    barrier    who arrives           who waits             what becomes safe
    full       the warpgroup         its dQ reduce warp    adding from the staging buffer
    empty      the dQ reduce warp    its warpgroup         overwriting the staging buffer
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.hardware import fragments, smem, tma, wgmma

NOWHERE = 0  # in place of an address: these rows lie past the sequence's end
_FINISHED = -1  # in place of an address: no tiles are left

_FULL, _EMPTY = 1, 3  # named barriers, one of each for each warpgroup
_THREADS = wgmma.THREADS + 32


@dataclass(frozen=True)
class DQReduce:
    """The staging buffer for dQ, and for each consumer warp the address to add its part to."""

    staging: cute.Tensor
    """`(lane, register, warp)`: each warp's 16 by 64 part, in the `in_fours` order of dQ."""
    addresses: cute.Tensor

    @staticmethod
    def open(warps: int) -> "DQReduce":
        layout = cute.make_layout((32, (4, 8), warps), stride=(4, (1, 128), 1024))
        staging = smem.allocate(Float32, layout)
        return DQReduce(staging, SmemAllocator().allocate_tensor(Int64, cute.make_layout(warps), 8))

    def send(self, dQ: cute.Tensor, warp: Int32, address: Int64) -> None:
        """Every warp of a consumer warpgroup: hand over a fragment, to be added at `address`."""
        cute.arch.barrier(barrier_id=_EMPTY + (warp >> 2), number_of_threads=_THREADS)
        mine = self.staging[cute.arch.lane_idx(), None, warp]
        cute.autovec_copy(cute.make_tensor(dQ.iterator, mine.shape), mine)
        self._signal_full(warp, address)

    def finish(self, warp: Int32) -> None:
        """Every warp of a consumer warpgroup: tell its dQ reduce warp that no tiles are left."""
        cute.arch.barrier(barrier_id=_EMPTY + (warp >> 2), number_of_threads=_THREADS)
        self._signal_full(warp, Int64(_FINISHED))

    @cute.jit
    def _signal_full(self, warp: Int32, address: Int64) -> None:
        addresses = self.addresses
        with cute.arch.elect_one():
            addresses[warp] = address
        cute.arch.barrier_arrive(barrier_id=_FULL + (warp >> 2), number_of_threads=_THREADS)

    @cute.jit
    def reduce_warp(self, group: Int32, columns: Int32 | int) -> None:
        """The dQ reduce warp's loop. It adds that many columns of each warp's staged part."""
        self._wait_for_work(group)
        while self.addresses[4 * group] != _FINISHED:
            for member in cutlass.range_constexpr(4):
                warp = 4 * group + member
                if self.addresses[warp] != NOWHERE:
                    staging = self.staging[None, None, warp]
                    tma.add(staging, self.addresses[warp], fragments.WARP_ROWS * columns)
            tma.wait_for_stores()
            self._wait_for_work(group)

    def _wait_for_work(self, group: Int32) -> None:
        cute.arch.barrier_arrive(barrier_id=_EMPTY + group, number_of_threads=_THREADS)
        cute.arch.barrier(barrier_id=_FULL + group, number_of_threads=_THREADS)
        # TMA must see what ordinary stores wrote. The barrier has ordered those before us, so the
        # fence can be ours, and no consumer waits for its stores to drain.
        cute.arch.fence_view_async_shared()
