"""dQ's way to global memory: a patch of shared memory, and a warp that has TMA add it.

Each consumer warpgroup has a courier: one of the producer warpgroup's spare warps. The consumers
leave their parts of dQ with the addresses that they go to, and move on.

    barrier    who arrives      who waits        what becomes safe
    full       the warpgroup    its courier      adding the patches
    empty      the courier      its warpgroup    overwriting them
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.hardware import fragments, smem, tma, wgmma

NOWHERE = 0  # in place of an address: these rows lie past the sequence's end
_FINISHED = -1

_FULL, _EMPTY = 1, 3  # named barriers, one of each for each warpgroup
_THREADS = wgmma.THREADS + 32


@dataclass(frozen=True)
class DQReduce:
    staging: cute.Tensor
    """`(lane, register, warp)`: each warp's 16 by 64 part, in the accumulator's order, in fours."""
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
        """The courier warp's whole life. It adds that many columns of each patch."""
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
