"""A bias for each pair, loaded a tile at a time by TMA.

As a `score_mod`, a bias costs a load from global memory for every score, and the softmax waits for
each. Here TMA brings a warp's part of the next step's bias to shared memory during this step, and
`ldmatrix` deals it out just as S is dealt out. For the backward's S^T it transposes on the way.

Each warp has a buffer and a barrier of its own, and starts its own loads. One buffer is enough: a
warp empties it in a few instructions, and then does not need it for a whole step.

    barrier    who arrives           who waits    what becomes safe
    full       the warp, then TMA    that warp    reading the buffer
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.mask import BlockRange
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.hardware import copy, fragments, smem, tma
from flash_ladder.hardware.tma import TensorMap


def tensor_map(bias: cute.Tensor | None, queries: int, keys: int) -> TensorMap | None:
    """The map that loads one warp's part of a bias, if the kernel has one."""
    return None if bias is None else TensorMap.for_loads(bias, (queries, keys))


@dataclass(frozen=True)
class BiasTiles:
    """Each consumer warp's buffer. A warp numbers its tiles from 0, as in a channel."""

    source: TensorMap
    buffers: cute.Tensor
    full: cute.Pointer

    @staticmethod
    @cute.jit
    def open(source: TensorMap, buffers: cute.Tensor) -> "BiasTiles":
        """Open it before the channels, whose CTA-wide barrier covers ours too."""
        warps = cute.size(buffers, mode=[2])
        full = SmemAllocator().allocate_array(Int64, warps, byte_alignment=8)
        if cute.arch.thread_idx()[0] < warps:
            cute.arch.mbarrier_init(full + cute.arch.thread_idx()[0], 1)
        return BiasTiles(source, buffers, full)

    @cute.jit
    def load(self, warp: Int32, sequence: Int32, head: Int32, query: Int32, key: Int32) -> None:
        """Start loading the warp's next tile, which starts at that query and key."""
        buffer, full = self.buffers[None, None, warp], self.full + warp
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, 2 * cute.size(buffer))
        self.source.load((query, head, sequence), buffer, full, column=key)

    def add(
        self, n: Int32, warp: Int32, S: cute.Tensor, scale: Float32, transposed: bool = False
    ) -> None:
        """Wait for tile `n`, and replace S with `S * scale + bias`. The buffer is then free."""
        cute.arch.mbarrier_wait(self.full + warp, n & 1)
        buffer = self.buffers[None, None, warp]
        tile = smem.transposed(buffer) if transposed else buffer
        for column in range(0, fragments.tile_shape(S)[1], 16):
            part = fragments.flat(fragments.columns_from(S, column, 16))
            bias = fragments.flat(copy.load(tile, columns=range(column, column + 16)))
            part.store(part.load() * scale + bias.load().to(Float32))
        tma.publish()  # the same fence keeps TMA's refill behind our loads


def open_tiles(source: TensorMap | None, warps: int) -> BiasTiles | None:
    """Buffers of their own for that many warps, if the kernel has a bias."""
    return None if source is None else BiasTiles.open(source, source.allocate(warps))


@dataclass(frozen=True)
class ForwardBias:
    """One warp's bias through one work tile of a forward. `tiles` is a `BiasTiles`, or None."""

    tiles: Any
    tile: QueryTile
    keys: BlockRange
    warp: Int32
    scale: Float32

    def load(self, step: Int32 | int) -> None:
        if self.tiles is not None:
            row, head = self.tile.row_block(self.warp)
            self.tiles.load(self.warp, self.tile.sequence, head, row, self.keys.start(step))

    @cute.jit
    def add(self, S: cute.Tensor, n: Int32, step: Int32 | int) -> None:
        """Scale S, add that step's bias, and start loading the next. `n` counts earlier tiles."""
        if cutlass.const_expr(self.tiles is not None):
            self.tiles.add(n + step, self.warp, S, self.scale)
            if step + 1 < self.keys.count:
                self.load(step + 1)
