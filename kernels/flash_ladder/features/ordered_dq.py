"""A fixed order for dQ's adds: each tile of queries takes its key tiles from first to last.

A key tile may add to a tile of dQ only when the key tile before it has. That is a chain of waits,
and the schedule's job is that they are over before they begin.

Every key tile walks its queries from the *last* row up. Under a causal mask they then all start on
the same row, each a little after the one before, and the later ones just stop sooner:

    key tile 0    | 7 | 6 | 5 | 4 | 3 | 2 | 1 | 0 |          the tile of queries at each step
    key tile 1        | 7 | 6 | 5 | 4 | 3 | 2 |
    key tile 2            | 7 | 6 | 5 | 4 |

So the longest tiles still go first, and each finds in L2 what its neighbour has just used. For that
head start, neighbours must not begin together. So the scheduler interleaves a *section* of several
heads, and other heads' work ids come between those of two neighbours.

With GQA each row goes through all the group's heads, which keeps unequal tiles in step. But under a
wide window, neighbours start on different rows. There they go head by head, as in `gqa_order`.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.common.mask import BlockRange
from flash_ladder.common.problem import Backward, Shape
from flash_ladder.common.scheduler import Divisor, KeyTile, LptScheduler, QueryBlockRange, Tiling
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features import gqa_order, split_q
from flash_ladder.hardware.scalars import quotient, select

_WIDE = 6  # tiles of queries that see one key tile


@dataclass(frozen=True)
class Order:
    """What the host provides for it."""

    semaphores: cute.Tensor
    """`(2, blocks, heads, batch)`: for each half of a tile of dQ, whose turn it is to add."""
    section_lines: Int32
    """How many heads the scheduler interleaves."""

    def semaphores_of(self, q: SeqlenInfo, row: Int32, head: Int32) -> Int64:
        """The address of the two semaphores of the tile of dQ that starts at that row."""
        return self.semaphores[None, (q.scratch_start + row) >> 4, head, q.batch].iterator.toint()


@dataclass(frozen=True)
class UpwardBlockRange(QueryBlockRange):
    """A block range that goes from the last row to the first."""

    by_head: Boolean
    """Whether it finishes one head before the next. Else each row goes through all the heads."""
    inner: Divisor
    """How many rows there are in the first case, and how many heads in the second."""

    def at(self, step: Int32 | int) -> tuple[Int32, Int32]:
        outer, inner = divmod(Int32(step), self.inner)
        block, member = select(self.by_head, inner, outer), select(self.by_head, outer, inner)
        return self.rows.start(block), self.head_kv * self.group.divisor + member


@dataclass(frozen=True)
class OrderedTile(KeyTile):
    """A key tile that knows its place among those that add to each tile of dQ.

    The last of those writes dQ, so every query needs one, even if it sees no key. The first key
    tile therefore reaches up to the first query, and the last one down to the last query. A
    sequence with no keys still has a first tile.
    """

    @property
    def has_keys(self) -> Boolean:
        return self.key < cutlass.max(self.k.length, 1)

    @property
    def turn(self) -> Int32:
        return quotient(self.key, self.size)

    def queries(self, tile_q: int) -> QueryBlockRange:
        seen = self._seen_by(self.key, tile_q)
        first = select(self.key == 0, Int32(0), seen.last - seen.count + 1)
        last = select(
            self._ends_keys, quotient(cutlass.max(self.q.length, 1) - 1, tile_q), seen.last
        )
        rows = BlockRange(last, last - first + 1, tile_q)
        band = self.transposed_mask.high - self.transposed_mask.low
        by_head = (rows.count >= _WIDE) & (band < self.q.length >> 1)
        inner = Divisor(select(by_head, rows.count, self.group.divisor))
        return UpwardBlockRange(rows, self.head_kv, self.group, by_head, inner)

    def adds_first(self, row: Int32, tile_q: int) -> Boolean:
        """Whether no earlier key tile adds to the tile of dQ that starts at `row`."""
        before = self._seen_by(self.key - self.size, tile_q)
        return (self.key == 0) | (row > before.start(0)) | (self.q.length == 0)

    def adds_last(self, row: Int32, tile_q: int) -> Boolean:
        """Whether no later key tile adds to it."""
        after = self._seen_by(self.key + self.size, tile_q)
        return self._ends_keys | (row < after.start(after.count - 1)) | (self.q.length == 0)

    @property
    def _ends_keys(self) -> Boolean:
        return self.key + self.size >= self.k.length

    def _seen_by(self, key: Int32, tile_q: int) -> BlockRange:
        return self.transposed_mask.block_range(key, self.size, tile_q)


@dataclass(frozen=True)
class OrderedTiling(Tiling[KeyTile]):
    def tile(self, line: Int32, place: Int32) -> KeyTile:
        return OrderedTile(**vars(super().tile(line, place)))


@dataclass(frozen=True)
class SectionScheduler(LptScheduler[KeyTile]):
    """An LPT scheduler that interleaves the lines of each section, as it does those of its tail.

    head        0  1  0  1  0  1    2  3  2  3  2  3    4  5  6  4  5  6  4  5  6
    key tile    0  0  1  1  2  2    0  0  1  1  2  2    0  0  0  1  1  1  2  2  2
    """

    section_lines: Divisor

    @cute.jit
    def _place(self, work_id: Int32) -> tuple[Int32, Int32]:
        per_line, front_lines = self.tiling.per_line, self.tiling.lines - self.tail_lines.divisor
        lap, line = divmod(work_id, self.section_lines)
        section, rank = divmod(lap, per_line)
        line += section * self.section_lines.divisor
        if line >= front_lines:
            rank, line = divmod(work_id - front_lines * per_line.divisor, self.tail_lines)
            line += front_lines
        return line, rank


def key_tiles(cfg: Config, problem: Backward, shape: Shape) -> SectionScheduler:
    """The scheduler. A section holds all the splits of its heads, so waits are for lower ids."""
    whole = OrderedTiling(**vars(Tiling.keys(shape, cfg.tile_k)))
    section = problem.order.section_lines
    least_tail = cutlass.max(gqa_order.tail_lines(whole), section)
    tail = whole.lines - cutlass.max(whole.lines - least_tail, 0) // section * section
    lines = (Divisor(each * problem.splits.most) for each in (tail, section))
    return SectionScheduler(split_q.tiling(cfg, problem, whole), *lines)
