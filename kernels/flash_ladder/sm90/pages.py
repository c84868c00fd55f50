"""Sequences whose keys lie in pages. Their tiles are gathered band by band (`gather`)."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.resident import Divisor
from flash_ladder.common.sequences import Corner, Ragged, Span
from flash_ladder.sm90.clipping import Frame

FRAME = Frame(WARP_ROWS, needed=True)  # a taller one would slide off its page


@dataclass(frozen=True)
class Paged(Ragged):
    table: cute.Tensor
    page_size: Divisor

    @staticmethod
    def of(keys: Ragged, table: cute.Tensor) -> "Paged":
        """`keys` took each page for a batch entry."""
        capacity = table.shape[1] * keys.extent
        return Paged(keys.batch, capacity, keys.offsets, keys.used, table, Divisor(keys.extent))

    def span(self, sequence: Int32) -> Span:
        return PagedSpan(**vars(super().span(sequence)), cache=self)


@dataclass(frozen=True)
class PagedSpan(Span):
    """Its `batch` is its row of the page table."""

    cache: Paged

    def corner(self, row: Int32, head: Int32) -> Any:
        return PagedTile(self, row, head)


@dataclass(frozen=True)
class PagedTile:
    keys: PagedSpan
    first: Int32
    head: Int32

    @cute.jit
    def corner_of(self, band: Int32) -> Corner:
        keys, key = self.keys, self.first + WARP_ROWS * band
        nth, into = divmod(key, keys.cache.page_size)
        page = Int32(0)
        if key < keys.length:  # else all of the band is clipped, and the entry may be anything
            page = keys.cache.table[keys.batch, nth]
        return FRAME.corner(Span(page, into - key, keys.length, Int32(0)), key, self.head)
