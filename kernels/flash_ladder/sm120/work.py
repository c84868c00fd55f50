"""How a CTA's four consumer warps share a work tile.

A tile has room for 64 rows, 16 for each warp, but a decode step fills only a few. So if the rows
fit in one warp or two, the warps form four *teams* or two. The teams take the key tiles in turn,
and merge their results at the end, through rows of the scratch that the CTA keeps for that.

    barrier    who arrives          who waits     what becomes safe
    done       each consumer warp   all of them   overwriting the kept rows; another team's slots
    stored     each consumer warp   all of them   reading the other teams' rows
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_kv import Partial, Stored
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.hardware import fragments, mbarrier
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import select
from flash_ladder.hardware.smem import rows_of

CONSUMERS = 4
BLOCK = WARP_ROWS  # keys


@dataclass(frozen=True)
class Work:
    """One warp's part of a work tile: 16 packed rows, against every `teams`-th tile of keys."""

    cfg: cutlass.Constexpr[Config]
    problem: Serving
    ring: TileRing
    channel: Channel
    t: Int32
    n: Int32
    """How many work tiles, and how many key tiles, came before this one."""
    halvings: Int32
    """There are `2 ** halvings` teams."""

    @staticmethod
    def of(cfg: Config, ring: TileRing, channel: Channel, t: Int32, n: Int32) -> "Work":
        # A team that shared a slot would miss some of its laps, and mistake one for another.
        assert cfg.slots % CONSUMERS == 0
        problem, tile = ring.problem, ring.tile(t)
        rows = tile.rows - tile.row
        halvings = Int32(rows <= WARP_ROWS) + Int32(rows <= 2 * WARP_ROWS)
        # Teams split the keys too, so there are none where a row's bits must not follow the batch.
        may_split = (problem.grid.longest_line > 0) & (not cfg.has("batch_invariant"))
        return Work(cfg, problem, ring, channel, t, n, select(may_split, halvings, Int32(0)))

    @property
    def tile(self) -> SplitTile:
        return self.ring.tile(self.t)

    @property
    def teams(self) -> Int32:
        return 1 << self.halvings

    @property
    def team(self) -> Int32:
        return cute.arch.warp_idx() & self.teams - 1

    @property
    def row(self) -> Int32:
        return self.tile.row + WARP_ROWS * (cute.arch.warp_idx() >> self.halvings)

    def wait(self, step: Int32) -> list[list[cute.Tensor]]:
        """Wait for that step's tiles, and return the 16-key blocks of K and those of V."""
        return [
            [rows_of(tile, BLOCK, b) for b in range(self.cfg.tile_k // BLOCK)]
            for tile in self.channel.wait_all(self.n + step)
        ]

    def release(self, step: Int32) -> None:
        """Release that step's slot, for this warp and for those of the other teams."""
        if not self.cfg.has("gather"):
            cute.arch.fence_view_async_shared()  # keeps TMA's refill behind our loads
        mbarrier.arrive(self.channel.empty + self.channel.slot(self.n + step), self.teams)

    @cute.jit
    def merge_teams(self, rows: list[Partial]) -> None:
        """Every consumer warp: leave the merged results of all the teams with the first."""
        warp = cute.arch.warp_idx()
        _meet()
        if self.teams > 1:
            for r in cutlass.range_constexpr(2):
                rows[r].store(self._kept(warp, r))
            _meet()
            for r in cutlass.range_constexpr(2):
                rows[r].clear()  # merging into the old registers would spill
                is_needed = (self.team == 0) & (self.row + 8 * r < self.tile.rows)
                for other in cutlass.range(self.teams if is_needed else Int32(0), unroll=1):
                    rows[r].become(rows[r], rows[r].at(self._kept(warp + other, r)))

    def _kept(self, warp: Int32, r: int) -> Stored:
        first = cute.arch.block_idx()[0] * self.problem.scratch.kept_rows
        return Stored.of_lane(self.problem, first + WARP_ROWS * warp + fragments.row(r), run=2)


def _meet() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=32 * CONSUMERS)
