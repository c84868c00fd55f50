"""Split-Q: several CTAs share the queries of one key tile, so that few keys still fill the card.

A backward has one work tile for each tile of keys of each KV head. With one KV head, or with the
short keys of a cross attention, those are fewer than the SMs, and each is very long. So the host
(`runtime.splitting`) may ask for `n` splits. Split `i` takes every n-th step of the tile's loop.

Each split then holds a part of dK and dV. Adding the parts atomically would give other bits on each
run. So a running sum passes from one split to the next, in fp32, and the last one stores it:

    split 0    | loop | write |
    split 1    | loop |  wait | add, write |
    split 2    | loop |        wait        | add, round, store |

Each warp passes its own rows on, with a semaphore of its own. A split waits only for a lower work
id, and work ids are tickets (`hardware.semaphore`), so this cannot deadlock.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Accumulator, Backward, Shape
from flash_ladder.common.scheduler import Divisor, KeyTile, Tiling
from flash_ladder.hardware import fragments, semaphore
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import quotient


@dataclass(frozen=True)
class Splits:
    """How the host asks for a call to be split, and the scratch memory for that."""

    most: Int32
    """The number of splits of a long key tile. With 1, the addresses below go unused."""
    least_steps: Int32
    """A short key tile gets fewer splits, so that each has this many steps."""
    counter: Int64
    """The address of the counter that deals out tickets."""
    sums: tuple[Accumulator, Accumulator]
    """The running sums of dK and of dV, in the `in_fours` order."""
    semaphores: cute.Tensor
    """`(4, blocks, heads_kv, batch)`: for 16 keys, one for each half of dK and of dV."""

    @cute.jit
    def work_id(self) -> Int32:
        """Every thread of a CTA that takes just one work tile: the id of that tile."""
        taken = SmemAllocator().allocate_tensor(Int32, cute.make_layout(1), 4)
        work_id = cute.arch.block_idx()[0]
        if self.most > 1:
            if cute.arch.thread_idx()[0] == 0:
                taken[0] = semaphore.ticket(self.counter, cute.arch.grid_dim()[0])
            cute.arch.sync_threads()
            work_id = cute.arch.make_warp_uniform(taken[0])
        return work_id


@dataclass(frozen=True)
class StridedBlockRange:
    """Every `stride`-th step of another block range, from step `first` on."""

    whole: Any
    first: Int32
    stride: Int32

    @property
    def count(self) -> Int32:
        return quotient(self.whole.count - self.first + self.stride - 1, self.stride)

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        return self.whole.at(self.first + step * self.stride)

    def is_partial(self, step: Int32 | int) -> Boolean | bool:
        return self.whole.is_partial(self.first + step * self.stride)


@dataclass(frozen=True)
class Split:
    """One of the `count` work tiles that share a key tile."""

    index: Int32
    count: Int32

    @property
    def exists(self) -> Boolean:
        return self.index < self.count

    def share_of(self, whole: Any) -> StridedBlockRange:
        """This split's steps. Any that are left over go to the later splits, which wait longer."""
        return StridedBlockRange(whole, self.count - 1 - self.index, self.count)

    @property
    def is_last(self) -> Boolean:
        return self.index == self.count - 1

    @cute.jit
    def pass_on(
        self,
        splits: Splits,
        which: int,
        part: cute.Tensor,
        tile: KeyTile,
        key: Int32,
        column: Int32 | int,
    ) -> None:
        """Add the earlier splits' sum to a warp's part of dK or dV, and leave it for the next.

        `which` is 0 for dK and 1 for dV. The part starts at `(key, column)`, and that column
        must exist.
        """
        if (self.count > 1) & (key < tile.k.length):
            half, block = Int32(column > 0), (tile.k.scratch_start + key) >> 4
            mine = splits.semaphores[None, block, tile.head_kv, tile.k.batch]
            address = (mine.iterator + 2 * which + half).toint()
            if self.index > 0:
                semaphore.wait(address, self.index)
                _for_each_four(_add, part, splits.sums[which], tile, key, column)
            if ~self.is_last:
                _for_each_four(_write, part, splits.sums[which], tile, key, column)
                semaphore.post(address, self.index + 1)


@cute.jit
def _for_each_four(
    act: cutlass.Constexpr,
    part: cute.Tensor,
    total: Accumulator,
    tile: KeyTile,
    key: Int32,
    column: Int32 | int,
) -> None:
    """Call `act` on each four registers of a fragment that exist, and their place in `total`."""
    height, width = fragments.tile_shape(part)
    registers = cute.make_tensor(part.iterator, (4, width // 8, height // WARP_ROWS))
    for block in cutlass.range_constexpr(height // WARP_ROWS):
        row = key + WARP_ROWS * block
        if block == 0 or row < tile.k.length:
            first = total.at(tile.k, row, tile.head_kv, column) + 4 * cute.arch.lane_idx()
            mine = cute.make_tensor(first.align(16), cute.make_layout((4, 32), stride=(1, 128)))
            for group in cutlass.range_constexpr(width // 8):
                if total.dim % width == 0 or column + 8 * group < total.dim:
                    act(registers[None, group, block], mine[None, group])


def _add(registers: cute.Tensor, memory: cute.Tensor) -> None:
    earlier = cute.make_rmem_tensor(4, Float32)
    cute.autovec_copy(memory, earlier)
    registers.store(registers.load() + earlier.load())


def _write(registers: cute.Tensor, memory: cute.Tensor) -> None:
    cute.autovec_copy(registers, memory)


@dataclass(frozen=True)
class SplitTiling:
    """A tiling of the keys in which each line has become `splits` lines, one after another."""

    whole: Tiling[KeyTile]
    tile_q: cutlass.Constexpr[int]
    splits: Divisor
    least_steps: Divisor

    of_keys: ClassVar[bool] = True
    has_spares: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return self.whole.shape

    @property
    def per_line(self) -> Divisor:
        return self.whole.per_line

    @property
    def lines(self) -> Int32:
        return self.whole.lines * self.splits.divisor

    @property
    def count(self) -> Int32:
        return self.lines * self.per_line.divisor

    @property
    def are_alike(self) -> Boolean:
        return self.whole.are_alike

    def tile(self, line: Int32, place: Int32) -> KeyTile:
        line, index = divmod(line, self.splits)
        tile = self.whole.tile(line, place)
        worth = tile.block_range(self.tile_q).count // self.least_steps
        count = cutlass.max(cutlass.min(worth, self.splits.divisor), 1)
        return replace(tile, split=Split(index, count))


def tiling(cfg: Config, problem: Backward, whole: Tiling[KeyTile]) -> Any:
    """Those key tiles, each split as the host asks."""
    splits = problem.splits
    return SplitTiling(whole, cfg.tile_q, Divisor(splits.most), Divisor(splits.least_steps))
