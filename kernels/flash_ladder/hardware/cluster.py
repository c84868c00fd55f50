"""A cluster of two CTAs, which run on neighbouring SMs and can reach each other's shared memory.

If both need the same tile, each asks TMA for half of it and has that *multicast* to them both. The
tile then crosses from L2 once. A slot may be overwritten only when the consumers of both CTAs have
released it, so each of them arrives at both CTAs' empty barriers.

A CTA must outlive whatever its partner does to its shared memory. So the two `sync` before either
touches the other's, and again before they exit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Int32, cute

from flash_ladder.hardware import smem
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.tma import TensorMap

SIZE = 2


def shape(clusters: Int32) -> dict[str, Any]:
    """The arguments of a launch. `block_idx()[0]` then numbers the clusters."""
    return {"grid": (clusters, SIZE, 1), "cluster": (1, SIZE, 1)}


def rank() -> Int32:
    """Which CTA of its cluster this is."""
    return cute.arch.block_idx()[1]


def sync() -> None:
    """Every thread of both CTAs: wait for all the others."""
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


@dataclass(frozen=True)
class Multicast:
    """Takes the place of a `TensorMap`. Each CTA loads every other strip of the tile, for both."""

    strips: TensorMap
    tile_shape: cutlass.Constexpr[tuple[int, int]]

    @staticmethod
    def of(maker: Any, tensor: cute.Tensor, tile_shape: tuple[int, int]) -> "Multicast":
        strip = tile_shape[0], smem.STRIP
        return Multicast(maker.for_loads(tensor, strip, multicast=True), tile_shape)

    def allocate(self, tiles: int) -> cute.Tensor:
        return replace(self.strips, tile_shape=self.tile_shape).allocate(tiles)

    def prefetch(self) -> None:
        self.strips.prefetch()

    @cute.jit
    def load(self, coord: Any, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        count = self.tile_shape[1] // smem.STRIP
        for first in cutlass.range_constexpr(0, count, SIZE):
            strip = first + rank()
            if first + SIZE <= count or strip < count:
                self.strips.load(coord, smem.strips(buffer, strip), barrier, smem.STRIP * strip)


@dataclass(frozen=True)
class MulticastChannel(Channel):
    """A channel that the producers of both CTAs fill together. `sync` before using it."""

    @classmethod
    def open_all(cls, *streams: tuple[Sequence[Any], int], consumer_warps: int) -> list[Any]:
        channels = Channel.open_all(*streams, consumer_warps=SIZE * consumer_warps)
        return [cls(**vars(channel)) for channel in channels]

    @cute.jit
    def release(self, n: Int32 | int, after_loads: bool = False) -> None:
        if cutlass.const_expr(after_loads):
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
        if cute.arch.lane_idx() < SIZE:
            cute.arch.mbarrier_arrive(self.empty + self.slot(n), cute.arch.lane_idx())
