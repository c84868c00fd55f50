"""The backward's order under GQA: head by head, so that the CTAs share Q, dO and dQ in L2.

At dim 128 a step reads 32 KB and adds to 32 KB more. No memory delivers that at Hopper's rate, so
it must come from L2, where the CTA with the neighbouring keys has just left it. Under a causal mask
or a window, that CTA is two tiles of queries ahead:

    row by row      two tiles of each head of the group: by then, 132 CTAs have flushed L2
    head by head    two steps

The cost: dividing by a number that differs from tile to tile, which takes registers.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Shape
from flash_ladder.common.scheduler import Divisor, KeyTile, LptScheduler, QueryBlockRange, Tiling
from flash_ladder.features import split_q
from flash_ladder.hardware.scalars import select


@dataclass(frozen=True)
class HeadMajorBlockRange(QueryBlockRange):
    """A block range that finishes one head's Q tiles before it starts the next head's."""

    per_head: Divisor

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        member, block = divmod(Int32(step), self.per_head)
        row = self.rows.start(self.rows.count - 1 - block)
        return row, self.head_kv * self.group.divisor + member


@dataclass(frozen=True)
class HeadMajorTile(KeyTile):
    def queries(self, tile_q: int) -> Any:
        q_blocks = super().queries(tile_q)
        if not isinstance(q_blocks, QueryBlockRange):
            return q_blocks  # a block mask's lists go row by row
        return HeadMajorBlockRange(**vars(q_blocks), per_head=Divisor(q_blocks.rows.count))


@dataclass(frozen=True)
class HeadMajorTiling(Tiling[KeyTile]):
    def tile(self, line: Int32, place: Int32) -> KeyTile:
        return HeadMajorTile(**vars(super().tile(line, place)))


def key_tiles(cfg: Config, problem: Backward, shape: Shape) -> LptScheduler[KeyTile]:
    """The LPT scheduler of a backward whose work tiles take their queries head by head."""
    whole = HeadMajorTiling(**vars(Tiling.keys(shape, cfg.tile_k)))
    tail = Divisor(tail_lines(whole) * problem.splits.most)
    return LptScheduler(split_q.tiling(cfg, problem, whole), tail)


def tail_lines(tiling: Tiling[KeyTile]) -> Int32:
    """How many lines to sort together. Each streams a whole GQA group, so L2 has room for few."""
    waves = cute.ceil_div(LptScheduler.TAIL_WAVES, tiling.group.divisor)
    lines = cutlass.max(cute.ceil_div(waves * tiling.shape.sm_count, tiling.per_line.divisor), 2)
    return select(tiling.are_alike, Int32(1), cutlass.min(lines, tiling.lines))
