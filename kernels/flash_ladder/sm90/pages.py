"""Sequences whose keys lie in pages. Their tiles are gathered band by band (`gather`)."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from flash_ladder.common.error_log import ErrorLog, is_below
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.problem import Forward
from flash_ladder.common.resident import Divisor
from flash_ladder.common.sequences import Corner, Ragged, Span
from flash_ladder.sm90.clipping import Frame

FRAME = Frame(WARP_ROWS, needed=True)  # a taller one would slide off its page


@cute.jit
def end_of_band(key: Int32, first_seen: Int32, length: Int32) -> Int32:
    """Where to clip the band that starts at `key`. If that leaves nothing, it needs no page.

    Servers free the pages that lie wholly behind the window, so those are clipped away too.
    """
    return length if key + WARP_ROWS > first_seen else Int32(0)


@dataclass(frozen=True)
class Paged(Ragged):
    table: cute.Tensor
    page_size: Divisor
    pool: Int32
    """How many pages the cache has."""
    log: ErrorLog

    @staticmethod
    def of(problem: Forward, keys: Ragged) -> "Paged":
        """`keys` took each page for a batch entry."""
        table = problem.page_table
        assert table is not None
        sequences = keys.batch, table.shape[1] * keys.extent, keys.offsets, keys.used
        return Paged(*sequences, table, Divisor(keys.extent), problem.K.shape[3], problem.shape.log)

    def span(self, sequence: Int32) -> Span:
        return PagedSpan(**vars(super().span(sequence)), cache=self)


@dataclass(frozen=True)
class PagedSpan(Span):
    """Its `batch` is its row of the page table."""

    cache: Paged


@dataclass(frozen=True)
class PagedTile:
    keys: PagedSpan
    first: Int32
    head: Int32
    first_seen: Int32
    """The first key that any query of the sequence sees."""

    @cute.jit
    def locate(self, band: Int32) -> tuple[Corner, Boolean]:
        keys, cache, key = self.keys, self.keys.cache, self.first + WARP_ROWS * band
        nth, into = divmod(key, cache.page_size)
        page, end = Int32(0), end_of_band(key, self.first_seen, keys.length)
        if key < end:
            page = cache.table[keys.batch, nth]
        is_missing = ~is_below(page, cache.pool)
        cache.log.report_if(is_missing, "page_table", keys.batch, page)
        return FRAME.corner(Span(page, into - key, end, Int32(0)), key, self.head), is_missing
