"""A bias in tiles (`features.bias`), for Hopper's fused backward. With no bias this does nothing.

The consumers have no registers in which to work out where the next step's bias lies. So the
producer writes that beside the step's notice, and they read it a step ahead. The notices run on
from one work tile to the next, and so do the loads.

Looking ahead cannot deadlock: once a step's tiles have landed, the producer posts the next notice
without waiting for any consumer.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.scheduler import KeyTile
from flash_ladder.features.bias import BiasTiles
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.sm90.notices import SLOTS, Notices


@dataclass(frozen=True)
class BackwardBias:
    tiles: Any = None
    """A `BiasTiles`, or None."""
    coords: Any = None
    """For each notice, the sequence, head and first key of its step."""

    @staticmethod
    def open(source: TensorMap | None, buffers: cute.Tensor | None) -> "BackwardBias":
        if source is None:
            return BackwardBias()
        tiles = BiasTiles.open(source, buffers)
        return BackwardBias(
            tiles, SmemAllocator().allocate_tensor(Int32, cute.make_layout((3, SLOTS)), 4)
        )

    def announce(self, n: Int32, tile: KeyTile, head: Int32) -> None:
        """Producer warp: say where step `n` lies. Posting its notice will publish this too."""
        if self.tiles is not None:
            with cute.arch.elect_one():
                for i, number in enumerate((tile.sequence, head, tile.key)):
                    self.coords[i, n & (SLOTS - 1)] = number

    @cute.jit
    def load(self, n: Int32, notices: Notices, warp: Int32) -> None:
        """Consumer warp: start loading step `n`'s bias, if there is such a step."""
        if cutlass.const_expr(self.tiles is not None):  # noqa: SIM102, the second is at run time
            if notices.wait(n):
                numbers = (
                    *(self.coords[i, n & (SLOTS - 1)] for i in (0, 1, 2)),
                    notices.number(n, "row"),
                )
                sequence, head, key, row = map(cute.arch.make_warp_uniform, numbers)
                self.tiles.load(warp, sequence, head, row, key + WARP_ROWS * warp)

    def add(self, S: cute.Tensor, scale: Float32, n: Int32, notices: Notices, warp: Int32) -> None:
        """Consumer warp: scale S^T, add step `n`'s bias, and start loading the next."""
        if self.tiles is not None:
            self.tiles.add(n, warp, S, scale, transposed=True)
            self.load(n + 1, notices, warp)
