"""A channel: a ring of tiles in shared memory, which TMA fills and consumer warps read.

CUTLASS calls this a pipeline, and each slot a stage. Each slot has two mbarriers:

    barrier   who arrives                       who waits       what becomes safe
    full      the producer, then TMA's bytes    the consumers   reading the slot
    empty     one lane of each consumer warp    the producer    overwriting it

Both sides number the tiles that pass through, from 0. Tile `n` uses slot `n % slots`, on lap
`n // slots` of the ring. An mbarrier flips a phase bit each time it completes, so the lap's parity
says which completion to wait for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
from cutlass import Int32, Int64, Uint32, cute
from cutlass.memory import SmemAllocator


class Source(Protocol):
    """What loads a tile into a slot: usually a `TensorMap`."""

    def allocate(self, tiles: int) -> cute.Tensor: ...
    def prefetch(self) -> None: ...
    def load(self, coord: Any, buffer: cute.Tensor, barrier: cute.Pointer) -> None: ...


@dataclass(frozen=True)
class Channel:
    """A ring of slots, with a full and an empty mbarrier for each."""

    sources: tuple[Source, ...]
    """The tensors that a slot holds one tile each of. They share the slot's two barriers."""
    slots: cutlass.Constexpr[int]
    buffers: tuple[cute.Tensor, ...]
    full: cute.Pointer
    empty: cute.Pointer

    @staticmethod
    def open_all(*streams: tuple[Sequence[Any], int], consumer_warps: int) -> list["Channel"]:
        """Allocate a channel for each `(sources, slots)`. Every thread of the CTA calls this."""
        # All barriers first, since any between two buffers would be padded to a kilobyte.
        barriers = [
            SmemAllocator().allocate_array(Int64, 2 * slots, byte_alignment=8)
            for _, slots in streams
        ]
        channels = [
            Channel(tuple(maps), slots, tuple(m.allocate(slots) for m in maps), full, full + slots)
            for (maps, slots), full in zip(streams, barriers, strict=True)
        ]
        for channel in channels:
            channel._initialize(consumer_warps)
        cute.arch.mbarrier_init_fence()  # shows the new barriers to TMA
        cute.arch.sync_threads()  # and to the other warps
        return channels

    @cute.jit
    def _initialize(self, consumer_warps: int) -> None:
        if cute.arch.warp_idx() == 0:
            for source in self.sources:
                source.prefetch()
            with cute.arch.elect_one():
                for slot in cutlass.range_constexpr(self.slots):
                    cute.arch.mbarrier_init(self.full + slot, 1)
                    cute.arch.mbarrier_init(self.empty + slot, consumer_warps)

    # The producer's side. One whole warp calls these.

    def load(self, n: Int32 | int, *coords: Any) -> None:
        """Wait until tile `n` has a slot, and start filling it."""
        self.acquire(n)
        self.fill(n, *coords)

    def acquire(self, n: Int32 | int) -> None:
        """Wait until the consumers have released the slot that tile `n` will use."""
        # On the first lap this asks for the phase before the first, which counts as complete.
        cute.arch.mbarrier_wait(self.empty + self.slot(n), self._phase(n) ^ 1)

    def fill(self, n: Int32 | int, *coords: Any) -> None:
        """Start loading tile `n` into its slot, which must be free, from each source's coord."""
        tiles, full = self.tiles(n), self.full + self.slot(n)
        size = sum(cute.size(tile) * tile.element_type.width // 8 for tile in tiles)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size)
        for source, coord, tile in zip(self.sources, coords, tiles, strict=True):
            source.load(coord, tile, full)

    @cute.jit
    def wake(self, n: Int32 | int) -> None:
        """Complete the full barrier of tile `n` with no load, when no tiles are left."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full + self.slot(n))

    # The consumers' side. Every consumer warp calls these.

    def wait(self, n: Int32 | int) -> cute.Tensor:
        """Wait until tile `n` has landed, and return it. For a channel with one source."""
        return self.wait_all(n)[0]

    def wait_all(self, n: Int32 | int) -> list[cute.Tensor]:
        """Wait until tile `n` has landed, and return one tile for each source."""
        cute.arch.mbarrier_wait(self.full + self.slot(n), self._phase(n))
        return self.tiles(n)

    def fence_schedule(self, n: Int32 | int) -> None:
        """Keep the next `wgmma.wait` below the arithmetic that is meant to run under that GEMM.

        ptxas lifts a wait as high in its basic block as it can, and so would undo the overlap.
        Waiting again for a tile that we already hold costs nothing, and its branch ends the block.
        """
        self.wait_all(n)

    @cute.jit
    def release(self, n: Int32 | int, after_loads: bool = False) -> None:
        """Tell the producer that this warp no longer reads tile `n`.

        WGMMA reads it through the async proxy, as TMA writes it. Loads into registers do not. After
        those, pass `after_loads`, which adds a proxy fence to keep TMA's refill behind them.
        """
        if cutlass.const_expr(after_loads):
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()  # one lane arrives for all, and so must come after their fences
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.empty + self.slot(n))

    def tiles(self, n: Int32 | int) -> list[cute.Tensor]:
        """The buffers of tile `n`, one for each source. This does not wait."""
        return [buffer[None, None, self.slot(n)] for buffer in self.buffers]

    def slot(self, n: Int32 | int) -> Int32:
        return Int32(Uint32(n) % Uint32(self.slots))

    def _phase(self, n: Int32 | int) -> Int32:
        return Int32(Uint32(n) // Uint32(self.slots)) & 1
