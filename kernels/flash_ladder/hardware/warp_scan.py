"""Sums and searches over one integer in each lane. The whole warp calls each of these."""

import operator

from cutlass import Int32, cute

from flash_ladder.hardware.scalars import select


def total(value: Int32) -> Int32:
    return cute.arch.warp_reduction(value, operator.add)


def running_sum(value: Int32) -> Int32:
    """The sum over this lane and those before it, in five shuffles."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync(value, (lane - distance) & 31)
        value += select(lane >= distance, earlier, Int32(0))
    return value


def find(size: Int32, position: Int32) -> tuple[Int32, Int32]:
    """Lay the lanes' sizes end to end: which lane has that position, and how far into its part?

    If it lies past them all, the lane is 32.
    """
    end = running_sum(size)
    lane = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(end <= position)))
    before = cute.arch.shuffle_sync(end, (lane - 1) & 31)
    return lane, position - select(lane > 0, before, Int32(0))
