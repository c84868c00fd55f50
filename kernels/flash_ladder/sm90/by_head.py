"""Walk a group's queries head by head, so that the CTAs share Q, dO and dQ in L2.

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

from flash_ladder.common.problem import Shape
from flash_ladder.common.resident import Divisor, KeyTile, QueryVisits
from flash_ladder.common.scheduler import LongestFirst, Tiling


@dataclass(frozen=True)
class HeadVisits(QueryVisits):
    per_head: Divisor

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        member, visit = divmod(Int32(step), self.per_head)
        row = self.rows.start(self.rows.count - 1 - visit)
        return row, self.head_kv * self.group.divisor + member


@dataclass(frozen=True)
class HeadTile(KeyTile):
    def visits(self, tile_q: int) -> Any:
        visits = super().visits(tile_q)
        if not isinstance(visits, QueryVisits):
            return visits  # a block mask's lists go row by row
        return HeadVisits(**vars(visits), per_head=Divisor(visits.rows.count))


@dataclass(frozen=True)
class HeadTiling(Tiling[KeyTile]):
    def tile(self, line: Int32, place: Int32) -> KeyTile:
        return HeadTile(**vars(super().tile(line, place)))


def key_tiles(shape: Shape, size: int) -> LongestFirst[KeyTile]:
    """A line streams the queries of a whole group, so L2 has room for fewer lines in the tail."""
    tiling = HeadTiling(**vars(Tiling.keys(shape, size)))
    waves = cute.ceil_div(LongestFirst.TAIL_WAVES, tiling.group.divisor)
    lines = cutlass.max(cute.ceil_div(waves * shape.sm_count, tiling.per_line.divisor), 2)
    return LongestFirst(tiling, Divisor(cutlass.min(lines, tiling.lines)))
