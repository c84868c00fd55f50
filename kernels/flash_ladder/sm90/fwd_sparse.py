"""sm90_fwd_sparse: each query attends to the keys that it lists.

A work tile is up to 64 heads of one token, against a run of that token's list
(`features.key_lists`). The consumers are those of `sm90_fwd_wide`, and so is the scheduler, which
splits the lists of a small decoding batch among the SMs.

TMA is too slow for single rows, so `cp.async` gathers the keys. Finding one takes a read of the
list, and then one of the page table. A producer warp finds and copies 16 keys of each step.

The cost: every 64 heads gather their keys from L2 anew.

    barrier      who arrives                          who waits      what becomes safe
    K, V full    each lane of each producer warp      the readers    reading the tile
    the others   see `sm90_fwd_wide`
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import kv_cache
from flash_ladder.features.key_lists import Entry, KeyList, ListedMask
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import GatherChannel, RowGather, my_row
from flash_ladder.sm90 import fwd_wide, wide
from flash_ladder.sm90.fwd_wide import Shared


@dataclass(frozen=True)
class ListedTile(SplitTile):
    """A work tile whose `keys` are places in a list."""

    lists: cute.Tensor

    @property
    def token(self) -> Int32:
        return self.row // self.group

    @property
    def rows(self) -> Int32:
        """The rows end with this token's, since the next has another list."""
        return (self.token + 1) * self.group.divisor

    def entry(self, step: Int32, column: Int32) -> Entry:
        listed = KeyList.of(self.lists, self, self.token, self.mask, self.row)
        return listed.read(self.keys.start(step) + column)

    def mask_at(self, step: Int32) -> ListedMask:
        lane = cute.arch.lane_idx()
        return ListedMask([self.entry(step, lane + skip) for skip in range(0, self.keys.size, 32)])


@dataclass(frozen=True)
class ListedRing(TileRing):
    def tile(self, t: Int32) -> ListedTile:
        return ListedTile(**vars(super().tile(t)), lists=self.problem.forward.key_indices)


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    fwd_wide.start(kernel, cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    def channel(which: int, readers: int) -> Channel:
        source = replace(sources.in_use[which], warps=cfg.tile_k // WARP_ROWS)
        return fwd_wide.channel_of(cfg, [source], readers)

    shared = Shared.open(cfg, ListedRing.open(problem, cfg.tile_k), channel)
    fwd_wide.attend(cfg, shared, partial(gather, cfg, shared))


@cute.jit
def gather(cfg: Config, shared: Shared) -> None:
    """A producer warp: 16 keys of every step. It looks them up before it waits for their slot."""
    ring, problem, source = shared.tiles, shared.tiles.problem, cast(RowGather, shared.K.sources[0])
    if wide.warp() <= source.warps:
        t, n, column = Int32(0), Int32(0), source.first_row + (my_row() & WARP_ROWS - 1)
        while ring.wait(t):
            tile = cast(ListedTile, ring.tile(t))
            if wide.warp() == 1:
                tile.prefetch_queries(problem, cfg.tile_q)
            for step in cutlass.range(tile.keys.count, unroll=1):
                entry = tile.entry(step, column)
                entry.report(problem.forward.shape.log)
                rows = kv_cache.rows_of_keys(problem, tile, entry.key, entry.is_seen)
                shared.K.load(n + step, rows)
                if cutlass.const_expr(not cfg.has("latent")):
                    shared.V.load(n + step, rows)
            if wide.warp() == 1:
                ring.want_next()
            t, n = t + 1, n + tile.keys.count
        cast(GatherChannel, shared.K).close()
