"""sm90_fwd_sparse: each query attends to the keys that it lists.

A work tile is up to 64 heads of one token, against a run of that token's list
(`features.key_lists`). The consumers are those of `sm90_fwd_wide`, and so is the scheduler, which
splits the lists of a small decoding batch among the SMs.

TMA is too slow for single rows, so `cp.async` gathers the keys. Finding one takes a read of the
list, and then one of the page table. Three producer warps take the steps in turn, which gives each
the time of three steps for that.

The cost: every 64 heads gather their keys from L2 anew.

    barrier      who arrives                          who waits      what becomes safe
    K, V full    each lane of that step's producer    the readers    reading the tile
    the others   see `sm90_fwd_wide`
"""

from dataclasses import dataclass
from functools import partial
from typing import cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import kv_cache
from flash_ladder.features.key_lists import Entry, KeyList, ListedMask
from flash_ladder.features.kv_cache import KeyRows, Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.hardware import row_gather, wgmma
from flash_ladder.hardware.row_gather import GatherChannel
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

    def entries(self, step: Int32, column: Int32) -> list[Entry]:
        """Start reading that step's entries, from `column` on and 32 apart."""
        listed = KeyList.of(self.lists, self, self.token, self.mask, self.row)
        first = self.keys.start(step) + column
        return [listed.read(first + skip) for skip in range(0, self.keys.size, 32)]

    def mask_at(self, step: Int32) -> ListedMask:
        return ListedMask(self.entries(step, cute.arch.lane_idx()))


@dataclass(frozen=True)
class ListedRing(TileRing):
    def tile(self, t: Int32) -> ListedTile:
        return ListedTile(**vars(super().tile(t)), lists=self.problem.forward.key_indices)


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    fwd_wide.start(kernel, cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    ring = ListedRing.open(problem, cfg.tile_k)
    shared = Shared.open(cfg, ring, partial(sources.open, cfg))
    fwd_wide.attend(cfg, shared, partial(gather, cfg, shared))


def find(problem: Serving, tile: ListedTile, step: Int32) -> KeyRows:
    """One warp: where that step's keys lie."""
    entries = tile.entries(step, row_gather.my_row())
    for entry in entries:
        entry.report(problem.forward.shape.log)
    return kv_cache.rows_of_keys(problem, tile, [(entry.key, entry.is_seen) for entry in entries])


@cute.jit
def gather(cfg: Config, shared: Shared) -> None:
    """A producer warp. `n` is the next key tile that is its turn, and `first` a work tile's first.

    With more producers than slots, one could mistake an earlier lap of the ring for its own.
    """
    ring, problem, producers = shared.tiles, shared.tiles.problem, min(3, cfg.slots)
    t, first, n = Int32(0), Int32(0), wide.warp() - 1
    if n < producers:
        while ring.wait(t):
            tile = cast(ListedTile, ring.tile(t))
            if wide.warp() == 1:
                tile.prefetch_queries(problem, 0, wgmma.ROWS)
            while n < first + tile.keys.count:
                rows = find(problem, tile, n - first)
                shared.K.load(n, rows)
                if cutlass.const_expr(not cfg.has("latent")):
                    shared.V.load(n, rows)
                if n == first + tile.keys.count - 1:
                    ring.want_next()
                n += producers
            t, first = t + 1, first + tile.keys.count
        cast(GatherChannel, shared.K).close()
