"""The serving stages' work tile, and the ring in which their scheduler warp posts it.

A decode step has one query for each head, and an MMA wants at least 16 rows. So PackGQA puts the
heads of a GQA group in one tile: row `i` is token `i // group` of head `i % group`. K and V are
then read once for them all.

The ring has no empty barriers. A work tile is posted only when the one before it has been loaded,
and the loads cannot run further ahead of the consumers than their channel has slots.

    barrier    who arrives           who waits             what becomes safe
    posted     the scheduler warp    every other warp      reading the work tile
    loaded     the warp loading K    the scheduler warp    posting the next one
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.mask import BlockRange, Mask
from flash_ladder.common.scheduler import Divisor
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.common.softmax import Scores
from flash_ladder.features.serving import Serving
from flash_ladder.hardware import fragments, mbarrier
from flash_ladder.hardware.copy import Line
from flash_ladder.hardware.row_gather import Row, my_row

NOWHERE = -1
SLOTS = 16


@dataclass(frozen=True)
class PackGqaMask(Mask):
    """The mask of a packed tile, in which each token has `group` rows, one for each head."""

    group: Any = None

    @staticmethod
    def of(problem: Serving, seqlen_q: Int32, seqlen_k: Int32) -> "PackGqaMask":
        plain = problem.forward.shape.window.over(seqlen_q, seqlen_k)
        return PackGqaMask(**vars(plain), group=problem.group)

    def first(self, row: Int32) -> Int32:
        return super().first(row // self.group)

    def last(self, row: Int32) -> Int32:
        return super().last(row // self.group)


class Posted(NamedTuple):
    """A work tile as numbers. The scheduler has read the tables, so no other warp need."""

    blocks: Int32
    """How many blocks of keys it has. 0 says that no work is left."""
    last_block: Int32
    sequence: Int32
    head_kv: Int32
    row: Int32
    """The first of its packed rows."""
    source: Int32
    """The first of the scratch rows that hold the results of earlier keys, or `NOWHERE`."""
    target: Int32
    """Likewise for its own results. With `NOWHERE` they are final, and go to O and LSE."""
    q_batch: Int32
    q_start: Int32
    q_length: Int32
    k_batch: Int32
    k_start: Int32
    k_length: Int32


@dataclass(frozen=True)
class SplitTile:
    """A work tile: the packed queries of one KV head, against a run of the keys that they see."""

    keys: BlockRange
    sequence: Int32
    head_kv: Int32
    row: Int32
    source: Int32
    target: Int32
    q: SeqlenInfo
    k: SeqlenInfo
    mask: PackGqaMask

    @property
    def group(self) -> Divisor:
        return self.mask.group

    @property
    def rows(self) -> Int32:
        """How many packed rows the whole sequence has."""
        return self.q.length * self.group.divisor

    def token_and_head(self, row: Int32) -> tuple[Int32, Int32]:
        token, member = divmod(row, self.group)
        return token, self.head_kv * self.group.divisor + member

    def scores(self, problem: Serving) -> Scores:
        first_head = self.head_kv * self.group.divisor
        return problem.forward.scores.at(sequence=self.sequence, head=first_head, group=self.group)

    def mask_at(self, step: Int32) -> Any:
        """What hides keys at that step. Ask early: `features.key_lists` must read memory for it."""
        return self.mask

    def query_lines(self, problem: Serving, row: Int32) -> list[Line]:
        """This thread's two rows of Q, of the 16 from that packed row on."""
        return [self._query_line(problem, row + fragments.row(r)) for r in range(2)]

    def _query_line(self, problem: Serving, row: Int32) -> Line:
        token, head = self.token_and_head(row)
        return Line(self.q.matrix(problem.forward.Q, head)[token, None], row < self.rows)

    @cute.jit
    def prefetch_queries(self, problem: Serving, count: int) -> None:
        """One warp: bring the tile's `count` rows of Q into L2."""
        for row in cutlass.range(cute.arch.lane_idx(), count, 32, unroll=1):
            line = self._query_line(problem, self.row + row)
            if line.exists:
                cute.arch.inline_ptx(
                    "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};",
                    read_only_args=[
                        line.values.iterator.toint(),
                        Int32(cute.size(line.values) * line.values.element_type.width // 8),
                    ],
                )


@dataclass(frozen=True)
class QueryRows:
    """The `row_gather.Rows` of a work tile's queries."""

    tile: SplitTile

    def row(self, tensor: cute.Tensor, block: int) -> Row:
        q = self.tile.q
        token, head = self.tile.token_and_head(self.tile.row + 32 * block + my_row())
        return Row.of(tensor, q.coord(token, head), token < q.length)


@dataclass(frozen=True)
class TileRing:
    """The CTA's work tiles in shared memory. Every warp numbers them from 0."""

    tile_k: cutlass.Constexpr[int]
    polls: cutlass.Constexpr[bool]
    problem: Serving
    numbers: cute.Tensor
    posted: cute.Pointer
    loaded: cute.Pointer

    @classmethod
    def open(cls, problem: Serving, tile_k: int, polls: bool = False) -> "TileRing":
        """Every thread of the CTA calls this, and then `sync_threads` before it uses it."""
        layout = cute.make_layout((len(Posted._fields), SLOTS))
        numbers = SmemAllocator().allocate_tensor(Int32, layout, 4)
        barriers = mbarrier.allocate(SLOTS, 1), mbarrier.allocate(1, 1)
        return cls(tile_k, polls, problem, numbers, *barriers)

    def wait_until_wanted(self, t: Int32) -> None:
        """Scheduler warp: wait until the loads of work tile `t - 1` have all started."""
        mbarrier.wait(self.loaded, (t & 1) ^ 1, self.polls)

    @cute.jit
    def post(self, t: Int32, tile: Posted) -> None:
        mine = self.numbers[None, t & SLOTS - 1]
        if cute.arch.lane_idx() == 0:
            for i in cutlass.range_constexpr(len(tile)):
                mine[i] = tile[i]
        mbarrier.arrive(self.posted + (t & SLOTS - 1))

    def want_next(self) -> None:
        """The warp that loads K: say that all of a work tile's loads have started."""
        mbarrier.arrive(self.loaded)

    def wait(self, t: Int32) -> Boolean:
        """Wait for work tile `t`, and return whether there is one."""
        mbarrier.wait(self.posted + (t & SLOTS - 1), t // SLOTS & 1, self.polls)
        return self._read(t).blocks > 0

    def tile(self, t: Int32) -> SplitTile:
        p = self._read(t)
        return SplitTile(
            BlockRange(p.last_block, p.blocks, self.tile_k),
            *(p.sequence, p.head_kv, p.row, p.source, p.target),
            q=SeqlenInfo(p.q_batch, p.q_start, p.q_length, Int32(0)),
            k=SeqlenInfo(p.k_batch, p.k_start, p.k_length, Int32(0)),
            mask=PackGqaMask.of(self.problem, p.q_length, p.k_length),
        )

    def _read(self, t: Int32) -> Posted:
        mine = self.numbers[None, t & SLOTS - 1]
        return Posted(*(cute.arch.make_warp_uniform(mine[i]) for i in range(cute.size(mine))))
