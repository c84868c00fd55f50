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
    varlen: float = 1.0
    """How many times longer it takes in the varlen kernel than the others, if it spills there."""


# By the tiles' width. The speeds and overheads were fitted to timings on an H100 and an H200.
TILES = {
    64: (
        Tile(None, 192, 128, speed=1.0, overhead=40),
        Tile("rows_256", 256, 64, speed=0.95, overhead=20),
        Tile("rows_128", 128, 128, speed=0.87, overhead=30),
        Tile("rows_64", 64, 64, speed=0.84, overhead=10, alone=2.0),
    ),
    96: (
        Tile(None, 192, 64, speed=1.0, overhead=100, varlen=1.4),
        Tile("rows_128", 128, 128, speed=0.85, overhead=90),
    ),
    128: (
        Tile(None, 128, 128, speed=1.0, overhead=160),
        Tile("rows_64", 64, 64, speed=0.86, overhead=150, alone=1.5),
    ),
}
_WIDE = Tile(None, 128, 64, speed=1.0, overhead=80)

_PACKING = 1.3  # how many times longer the varlen kernel takes for the same tiles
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
    return _quickest(sizes, dim, dim_v, packs_gqa)[1].trait


def gains_by_packing(sizes: Sizes, dim: int, dim_v: int) -> bool:
    """Whether dense queries leave so much of a tile empty that PackGQA is worth its cost."""
    apart, packed = (_quickest(sizes, dim, dim_v, each)[0] for each in (False, True))
    return packed * _PACKING < apart


def _quickest(sizes: Sizes, dim: int, dim_v: int, packs_gqa: bool) -> tuple[float, Tile]:
    tiles = [_as_loads_allow(tile, dim) for tile in tiles_for(dim, dim_v) or (_WIDE,)]
    times = (_time(sizes, tile, packs_gqa) * (tile.varlen if packs_gqa else 1) for tile in tiles)
    return min(zip(times, tiles, strict=True), key=lambda each: each[0])


def _as_loads_allow(tile: Tile, dim: int) -> Tile:
    """TMA is slow if rows do not start on a 32-byte sector. Only a tall tile can hide that."""
    is_aligned = math.ceil(dim / 8) % 2 == 0
    return tile if is_aligned else tile._replace(speed=min(tile.speed, tile.queries / _TALL))


def _time(sizes: Sizes, tile: Tile, packs_gqa: bool) -> float:
    heads = sizes.group if packs_gqa else 1  # in each tile
    lines = sizes.group // heads * (sizes.lines / H100_SMS if sizes.may_follow_batch else 1)
    if sizes.is_packed:
        lengths = (
            sizes._replace(queries=round(share * sizes.queries), keys=round(share * sizes.keys))
            for share in _SPREAD
        )
        samples = [_line(each, tile, heads) for each in lengths]
        mean = sum(total for _, total, _ in samples) / len(samples)
        return lines * mean + tile.alone * max(samples[-1][0]) / 2
    costs, total, count = _line(sizes, tile, heads)
    if not sizes.may_follow_batch:
        return lines * total
    return max(lines * total, tile.alone * max(costs), math.ceil(lines * count) * min(costs))


def _line(sizes: Sizes, tile: Tile, heads: int) -> tuple[list[float], float, int]:
    """Of one line of work tiles: the times of a sample, the time of them all, and their number."""
    blocks = math.ceil(sizes.queries / 16) * heads  # PackGQA deals out blocks of 16 rows
    count = max(math.ceil(16 * blocks / tile.queries), 1)
    samples, rows = min(count, _SAMPLES), max(tile.queries // heads, 16)
    places = (round(i * (count - 1) / max(samples - 1, 1)) for i in range(samples))
    steps = (sizes.key_blocks(i * tile.queries // heads, rows, tile.keys) for i in places)
    costs = [tile.queries * (each * tile.keys + tile.overhead) / tile.speed for each in steps]
    return costs, sum(costs) * count / samples, count
