"""Choose how many queries a Hopper forward's tile holds. `sm90.tiles` has the rest of each choice.

A tall tile is the quickest for each score, but it costs as much when it is partly empty, and it
gives fewer work tiles to share among the SMs. So each height is priced by the scores that it
computes, padding included, and by how evenly they fill the card.
"""

import math
from typing import NamedTuple

from flash_ladder.runtime.sizes import H100_SMS, Sizes


class Tile(NamedTuple):
    trait: str | None
    queries: int
    keys: int
    speed: float
    """For each score, as a share of the usual tile's."""
    overhead: int
    """Starting and finishing a work tile take as long as this many more keys."""
    alone: float = 1.0
    """How many times longer a work tile takes with no other CTA on its SM to overlap with."""


# By the tiles' width. The speeds and overheads were fitted to timings on an H200.
TILES = {
    64: (
        Tile(None, 192, 128, speed=1.0, overhead=40),
        Tile("rows_256", 256, 64, speed=0.95, overhead=20),
        Tile("rows_128", 128, 128, speed=0.87, overhead=30),
        Tile("rows_64", 64, 64, speed=0.84, overhead=10, alone=2.0),
    ),
    96: (
        Tile(None, 192, 64, speed=1.0, overhead=100),
        Tile("rows_128", 128, 128, speed=0.85, overhead=90),
    ),
    128: (
        Tile(None, 128, 128, speed=1.0, overhead=160),
        Tile("rows_64", 64, 64, speed=0.86, overhead=150, alone=1.5),
    ),
}

_TALL = 170  # queries
_SAMPLES = 16  # of a long sequence's tiles
_SPREAD = (0.3, 0.7, 1.1, 1.9)  # packed sequences' lengths, as shares of their mean


def tiles_for(dim: int, dim_v: int) -> tuple[Tile, ...]:
    """There is no choice above dim 128, where only one shape fits."""
    widest = max(dim, dim_v)
    if widest <= 64 or (min(dim, dim_v) > 64 and widest <= 96):
        return TILES[64 if widest <= 64 else 96]
    return TILES[128] if widest <= 128 else ()


def trait(sizes: Sizes, dim: int, dim_v: int, packs_gqa: bool) -> str | None:
    """The trait that asks for the quickest tile, or None for the usual one."""
    tiles = [_as_loads_allow(tile, dim) for tile in tiles_for(dim, dim_v)]
    return min(tiles, key=lambda tile: _time(sizes, tile, packs_gqa)).trait if tiles else None


def _as_loads_allow(tile: Tile, dim: int) -> Tile:
    """TMA is slow if rows do not start on a 32-byte sector. Only a tall tile can hide that."""
    is_aligned = math.ceil(dim / 8) % 2 == 0
    return tile if is_aligned else tile._replace(speed=min(tile.speed, tile.queries / _TALL))


def _time(sizes: Sizes, tile: Tile, packs_gqa: bool) -> float:
    heads = sizes.group if packs_gqa else 1  # in each tile
    if sizes.is_packed:
        lengths = (
            sizes._replace(queries=round(share * sizes.queries), keys=round(share * sizes.keys))
            for share in _SPREAD
        )
        return sum(_line(each, tile, heads)[1] for each in lengths)
    costs, total, count = _line(sizes, tile, heads)
    if not sizes.may_follow_batch:
        return total
    lines = sizes.lines * sizes.group // heads
    waves = math.ceil(lines * count / H100_SMS)
    return max(lines * total / H100_SMS, tile.alone * max(costs), waves * min(costs))


def _line(sizes: Sizes, tile: Tile, heads: int) -> tuple[list[float], float, int]:
    """Of one line of work tiles: the times of a sample, the time of them all, and their number."""
    blocks = math.ceil(sizes.queries / 16) * heads  # PackGQA deals out blocks of 16 rows
    count = max(math.ceil(16 * blocks / tile.queries), 1)
    samples, rows = min(count, _SAMPLES), max(tile.queries // heads, 16)
    places = (round(i * (count - 1) / max(samples - 1, 1)) for i in range(samples))
    steps = (sizes.key_blocks(i * tile.queries // heads, rows, tile.keys) for i in places)
    costs = [tile.queries * (each * tile.keys + tile.overhead) / tile.speed for each in steps]
    return costs, sum(costs) * count / samples, count
