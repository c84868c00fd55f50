"""What each stage keeps in TMEM, and where.

TMEM is 128 lanes by 512 columns of 32 bits. A tile has a row in each lane, so placing it means
choosing its columns. Nothing in the hardware stops two tiles from overlapping, so a map refuses
every overlap that it was not told of.
"""

import itertools
from dataclasses import dataclass

LANES = 128
COLUMNS = 512


class OverlapError(ValueError):
    """Two regions share columns that they should not, or do not share those that they should."""


@dataclass(frozen=True)
class Region:
    """A named range of TMEM's columns, which starts at column `first`."""

    name: str
    first: int
    width: int
    """A tile's width in elements. Those of 16 bits lie two to a column."""
    bits: int = 32
    count: int = 1
    """How many such tiles lie side by side."""
    over: str | None = None
    """The region whose columns this one reuses, at other times."""

    @property
    def columns(self) -> range:
        return range(self.first, self.first + self.count * self.width * self.bits // 32)


@dataclass(frozen=True)
class TmemMap:
    regions: tuple[Region, ...]

    def __post_init__(self) -> None:
        for region in self.regions:
            if region.first < 0 or region.columns.stop > COLUMNS:
                raise ValueError(f"{region.name} does not fit in {COLUMNS} columns")
        for a, b in itertools.combinations(self.regions, 2):
            overlap = bool(set(a.columns) & set(b.columns))
            if overlap != (a.over == b.name or b.over == a.name):
                fault = "overlap" if overlap else "are said to share columns, but do not"
                raise OverlapError(f"{a.name} and {b.name} {fault}")

    @property
    def allocation(self) -> int:
        """How many columns to allocate, which must be a power of two from 32 up."""
        end = max(region.columns.stop for region in self.regions)
        return max(32, 1 << (end - 1).bit_length())

    def __str__(self) -> str:
        """Draw the map, with a line for each region and a character for every 8 columns."""
        lines = ["   " + "".join(f"{c:<16}" for c in range(0, COLUMNS, 128)) + str(COLUMNS)]
        for region in self.regions:
            tile = "[" + "=" * (len(region.columns) // region.count // 8 - 2) + "]"
            lines.append(f"{region.name:<3}" + " " * (region.first // 8) + tile * region.count)
        return "\n".join(lines)


def one_tile(dim: int) -> TmemMap:
    """The map of `sm100_fwd_tcgen05`: one S and one O."""
    return TmemMap((Region("S", 0, 128), Region("O", 128, dim)))


def forward(dim_v: int, keys: int = 128) -> TmemMap:
    """The map of `sm100_fwd`. Each of the two Q tiles has its own P and O, and they share one S."""
    P, O = Region("P", 128, keys, bits=16, count=2), Region("O", 256, dim_v, count=2)
    return TmemMap((Region("S", 0, keys), P, O))


def backward(dim: int, dim_v: int, queries: int = 128) -> TmemMap:
    """The map of `sm100_bwd`. dK and dV stay throughout, so P reuses S, and dQ reuses dP.

    With 64 queries a step, dQ has half as many rows, and is folded to fit (`sm100.dq`).
    """
    dQ = Region("dQ", queries, min(dim, 128), over="dP")
    return TmemMap((*_scores(queries), dQ, *_sums(queries + 128, dim, dim_v)))


def backward_2cta(dim: int, dim_v: int) -> TmemMap:
    """The map of `sm100_bwd_2cta`. A CTA has only half of dQ, which leaves room for dS."""
    dS, dQ = Region("dS", 128, 128, bits=16, over="dP"), Region("dQ", 192, dim // 2, over="dP")
    return TmemMap((*_scores(128), dS, dQ, *_sums(256, dim, dim_v)))


def _scores(queries: int) -> tuple[Region, ...]:
    P = Region("P", 0, queries, bits=16, over="S")
    return Region("S", 0, queries), P, Region("dP", queries, queries)


def _sums(first: int, dim: int, dim_v: int) -> tuple[Region, ...]:
    return Region("dV", first, dim_v), Region("dK", first + dim_v, dim)
