"""The serving stages' tile scheduler: stream-K, planned on the device from the real lengths.

Lay every tile's keys end to end on one *line*, and cut the line into even *shares*, one for each
CTA. A share may hold many short tiles, or a small part of a long one:

    tiles     | a | b |            c            | d |  e  |
    shares    |    0    |    1    |    2    |    3    |  4  |

Only a tile that a cut falls in is split, so however long the sequences are, a CTA has at most two
unfinished results for the combine kernel (`features.split_kv`).

A long prompt has so many tiles that none need be split, and L2 wants neighbouring ones to run
together. So those stay off the line, in a *queue*. Shares are sized for all the work, so some CTAs
may get none. Whichever CTA is idle takes the queue's next tile by ticket.

A *gang* of neighbouring CTAs takes each share together, for different heads or tiles of queries.
So they read the same pages at the same time.

The line is measured in *units* of keys. Usually a unit is one block. With `batch_invariant` it is a
fixed run of keys that always gets a softmax of its own, whether the tile is cut or not, and a row's
units are always merged in the same order. Its bits then do not depend on where the cuts fall.

Every CTA makes the same plan for itself, which is quicker than launching a kernel to make it once.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.abi import INVARIANT_KEYS, TOO_LONG
from flash_ladder.common.config import Config
from flash_ladder.common.mask import BlockRange
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_kv import Cut
from flash_ladder.features.split_tile import NOWHERE, PackGqaMask, Posted, TileRing
from flash_ladder.hardware import semaphore, warp_scan
from flash_ladder.hardware.scalars import divide, quotient, select

_LINE, _QUEUE = 0, 1
_L2_BYTES = 12 << 20  # of K and V, for the heads whose tiles leave the queue together


def _add(a: Int32, b: Int32) -> Int32:
    return cutlass.min(a + b, TOO_LONG)


def unit_of(cfg: Config) -> int:
    return INVARIANT_KEYS if cfg.has("batch_invariant") else cfg.tile_k


@dataclass(frozen=True)
class Sequence:
    """One sequence's work: for each KV head, some tiles of packed queries."""

    cfg: cutlass.Constexpr[Config]
    index: Int32
    q: SeqlenInfo
    k: SeqlenInfo
    mask: PackGqaMask
    rows: Int32

    @staticmethod
    def of(cfg: Config, problem: Serving, index: Int32) -> "Sequence":
        """An index past the batch gives a sequence with no queries."""
        shape = problem.forward.shape
        inside = cutlass.min(index, problem.batch - 1)
        q, k = shape.queries.info(inside), shape.keys.info(inside)
        rows = select(index == inside, q.length * problem.group.divisor, Int32(0))
        mask = PackGqaMask.of(problem, q.length, k.length)
        if (lists := problem.forward.key_indices) is not None:
            return ListedSequence(cfg, inside, q, k, mask, rows, places=lists.shape[1])
        return Sequence(cfg, inside, q, k, mask, rows)

    @property
    def tiles(self) -> Int32:
        return quotient(self.rows + self.cfg.tile_q - 1, self.cfg.tile_q)

    def first_row(self, tile: Int32) -> Int32:
        return tile * self.cfg.tile_q

    def height(self, tile: Int32) -> Int32:
        return cutlass.max(cutlass.min(self.rows - tile * self.cfg.tile_q, self.cfg.tile_q), 1)

    def keys(self, tile: Int32, size: int) -> BlockRange:
        """The blocks of `size` keys that one tile sees."""
        return self.mask.block_range(tile * self.cfg.tile_q, self.height(tile), size)

    @property
    def units(self) -> BlockRange:
        """The units that any of its tiles sees. On the line, each tile has room for them all."""
        return self.mask.block_range(Int32(0), cutlass.max(self.rows, 1), unit_of(self.cfg))

    def ends(self) -> tuple[Int32, Int32]:
        """How many units its first tile has, and its last."""
        first, last = Int32(0), cutlass.max(self.tiles - 1, 0)
        return self.keys(first, unit_of(self.cfg)).count, self.keys(last, unit_of(self.cfg)).count

    def work(self, problem: Serving) -> Int32:
        """About how many units all its tiles have, up to `TOO_LONG`."""
        tiles, (first, last) = self.tiles * problem.forward.shape.heads_kv, self.ends()
        return Int32(cutlass.min(Int64(tiles) * (first + last) >> 1, TOO_LONG))

    def queued(self, offset: Int32, heads_kv: Int32) -> tuple[Int32, Int32]:
        """The head and the tile at that place among this sequence's tiles in the queue.

        Its heads come in sections whose keys fit in L2, and in each the longest tiles are first.
        """
        unit_bytes = 2 * unit_of(self.cfg) * (self.cfg.width + self.cfg.width_v)
        fitting = cutlass.max(quotient(Int32(_L2_BYTES // unit_bytes), self.units.count), 1)
        sections = quotient(heads_kv + fitting - 1, fitting)
        heads = quotient(heads_kv + sections - 1, sections)
        section, offset = divide(offset, heads * self.tiles)
        rank, member = divide(offset, cutlass.min(heads, heads_kv - section * heads))
        return section * heads + member, self.tiles - 1 - rank

    def work_tile(self, head_kv: Int32, tile: Int32, last: Int32, units: Int32) -> Posted:
        """A tile against that many units, from number `last` down, with a final result."""
        per_unit, seen = unit_of(self.cfg) // self.cfg.tile_k, self.keys(tile, self.cfg.tile_k)
        lowest = (last - units + 1) * per_unit
        first_block = cutlass.max(lowest, seen.last - seen.count + 1)
        last_block = cutlass.min((last + 1) * per_unit - 1, seen.last)
        # If it sees none of them, it still gets one block, which is wholly masked.
        blocks = cutlass.max(last_block - first_block + 1, 1)
        place = self.index, head_kv, self.first_row(tile), Int32(NOWHERE), Int32(NOWHERE)
        q, k = ((side.batch, side.start, side.length) for side in (self.q, self.k))
        return Posted(blocks, cutlass.max(last_block, lowest), *place, *q, *k)


@dataclass(frozen=True)
class ListedSequence(Sequence):
    """With `key_indices`, each token has tiles of its own, and their keys are places in a list."""

    places: Int32

    @property
    def _per_token(self) -> Int32:
        return quotient(self.mask.group.divisor + self.cfg.tile_q - 1, self.cfg.tile_q)

    @property
    def tiles(self) -> Int32:
        return self.rows // self.mask.group * self._per_token

    def first_row(self, tile: Int32) -> Int32:
        token, part = divide(tile, self._per_token)
        return token * self.mask.group.divisor + part * self.cfg.tile_q

    def height(self, tile: Int32) -> Int32:
        before = divide(tile, self._per_token)[1] * self.cfg.tile_q
        return cutlass.min(self.mask.group.divisor - before, self.cfg.tile_q)

    def keys(self, tile: Int32, size: int) -> BlockRange:
        count = quotient(self.places + size - 1, size)
        return BlockRange(count - 1, count, size)

    @property
    def units(self) -> BlockRange:
        return self.keys(Int32(0), unit_of(self.cfg))


@dataclass(frozen=True)
class Rule:
    """Which sequences go on the line."""

    cfg: cutlass.Constexpr[Config]
    problem: Serving
    even_share: Int32
    """All the work, in units, divided among the CTAs. It is 0 if no sequence has two tiles."""
    least: Int32
    """The fewest units that a tile on the line may have: 0, unless the line is short of room."""

    def sizes(self, index: Int32) -> tuple[Int32, Int32]:
        """The sequence's length on the line, and its number of tiles in the queue. One is 0."""
        sequence, shape = Sequence.of(self.cfg, self.problem, index), self.problem.forward.shape
        units, shortest = sequence.units.count, cutlass.min(*sequence.ends())
        all_long = (8 * shortest > self.even_share) & (4 * shortest >= 3 * units)
        on_line = ((sequence.tiles == 1) | all_long) & (units >= self.least)
        tiles = sequence.tiles * shape.heads_kv
        length = quotient(tiles, self.problem.grid.gang) * units
        return select(on_line, length, Int32(0)), select(on_line, Int32(0), tiles)


@dataclass(frozen=True)
class Batch:
    """Sums over the batch, kept for up to 32 runs of sequences so that a warp can search them."""

    warps: cutlass.Constexpr[int]
    sequences: Int32
    run: Int32
    work: cute.Tensor
    sizes: cute.Tensor
    """`(run, 2)`: what `Rule.sizes` adds up to."""

    @staticmethod
    def open(sequences: Int32, warps: int) -> "Batch":
        work = SmemAllocator().allocate_tensor(Int32, cute.make_layout(32), 4)
        sizes = SmemAllocator().allocate_tensor(Int32, cute.make_layout((32, 2)), 4)
        return Batch(warps, sequences, 32 * quotient(sequences + 1023, 1024), work, sizes)

    @cute.jit
    def total_work(self, cfg: Config, problem: Serving) -> Int32:
        """Every thread: about how many units all the tiles have, up to `TOO_LONG`."""
        work, lane = self.work, cute.arch.lane_idx()
        for run in cutlass.range(cute.arch.warp_idx(), self._runs, self.warps, unroll=1):
            mine = Int32(0)
            for first in cutlass.range(run * self.run, (run + 1) * self.run, 32, unroll=1):
                mine = _add(mine, Sequence.of(cfg, problem, first + lane).work(problem))
            mine = cute.arch.warp_reduction(mine, _add)
            if lane == 0:
                work[run] = mine
        cute.arch.sync_threads()
        return cute.arch.warp_reduction(self._my_run(work), _add)

    @cute.jit
    def count(self, rule: Rule) -> tuple[Int32, Int32]:
        """Every thread: the line's length and the queue's."""
        sizes, lane = self.sizes, cute.arch.lane_idx()
        for run in cutlass.range(cute.arch.warp_idx(), self._runs, self.warps, unroll=1):
            line, queue = Int32(0), Int32(0)
            for first in cutlass.range(run * self.run, (run + 1) * self.run, 32, unroll=1):
                length, tiles = rule.sizes(first + lane)
                line, queue = line + length, queue + tiles
            line, queue = warp_scan.total(line), warp_scan.total(queue)
            if lane == 0:
                sizes[run, _LINE], sizes[run, _QUEUE] = line, queue
        cute.arch.sync_threads()
        line, queue = (warp_scan.total(self._my_run(sizes[None, i])) for i in (_LINE, _QUEUE))
        return line, queue

    @cute.jit
    def find(self, rule: Rule, where: int, position: Int32) -> tuple[Int32, Int32]:
        """One warp: the sequence at that position of the line or queue, and how far into it."""
        run, position = warp_scan.find(self._my_run(self.sizes[None, where]), position)
        first, lane = run * self.run - 32, Int32(32)
        while lane == 32:
            first += 32
            lane, position = warp_scan.find(
                rule.sizes(first + cute.arch.lane_idx())[where], position
            )
        return first + lane, position

    @property
    def _runs(self) -> Int32:
        return quotient(self.sequences + self.run - 1, self.run)

    @cute.jit
    def _my_run(self, sums: cute.Tensor) -> Int32:
        mine = Int32(0)
        if cute.arch.lane_idx() < self._runs:
            mine = sums[cute.arch.lane_idx()]
        return mine


def _in_whole_tiles(cfg: Config, problem: Serving, line: Int32, share: Int32) -> Int32:
    """Round a share up so that no tile is cut, if the tiles seem alike and that is quicker.

    A wide O is slow to write out and merge: about as slow as one step for every eight rows.
    """
    units = Sequence.of(cfg, problem, Int32(0)).units.count
    rounded = quotient(share + units - 1, units) * units
    is_quicker = rounded - share <= 4 + quotient(problem.scratch.slot_rows, 8)
    return select(is_quicker & (divide(line, units)[1] == 0), rounded, share)


class OnLine(NamedTuple):
    """This CTA's tile at some position of the line, and where that tile starts and ends."""

    sequence: Sequence
    head_kv: Int32
    tile: Int32
    start: Int32
    end: Int32


@dataclass(frozen=True)
class StreamKScheduler:
    cfg: cutlass.Constexpr[Config]
    problem: Serving
    batch: Batch
    rule: Rule
    line: Int32
    queue: Int32
    share: Int32

    @staticmethod
    @cute.jit
    def plan(cfg: Config, problem: Serving, batch: Batch) -> "StreamKScheduler":
        """Every thread of the CTA calls this. It includes a `sync_threads`."""
        grid, work = problem.grid, Int32(0)
        if grid.may_queue != 0:
            work = batch.total_work(cfg, problem)
        even_share = quotient(work, grid.ctas)
        may_split = (work < TOO_LONG) & (grid.longest_line > 0)
        rule = Rule(cfg, problem, even_share, Int32(0) if may_split else Int32(TOO_LONG))
        line, queue = batch.count(rule)
        if cutlass.const_expr(cfg.has("batch_invariant")):
            # Here each unit on the line may need a slot. If they run out, the longest get them.
            least = rule.least
            while line > grid.longest_line:
                cute.arch.sync_threads()
                least = 2 * least + 2
                line, queue = batch.count(replace(rule, least=least))
            rule = replace(rule, least=least)
        gangs = quotient(grid.ctas, grid.gang)
        share = cutlass.max(quotient(line + gangs - 1, gangs), even_share, grid.least_share)
        if cutlass.const_expr(cfg.width_v > 256):
            share = _in_whole_tiles(cfg, problem, line, share)
        return StreamKScheduler(cfg, problem, batch, rule, line, queue, share)

    @cute.jit
    def post_all(self, ring: TileRing) -> None:
        """The scheduler warp: post this CTA's share, then tiles from the queue, then the end."""
        t, position = Int32(0), self._start
        while position < self._end:
            tile, units = self._from_line(position)
            ring.wait_until_wanted(t)
            ring.post(t, tile)
            t, position = t + 1, position + units
        self._note_cut()

        ring.wait_until_wanted(t)  # only then is it clear that this CTA is the first to be idle
        ticket = self._ticket()
        while ticket < self.queue:
            t = self._post_from_queue(ring, t, ticket)
            ticket = self._ticket()
        ring.post(t, Posted(*[Int32(0)] * len(Posted._fields)))

    @property
    def _cta(self) -> Int32:
        return cute.arch.block_idx()[0]

    @property
    def _member(self) -> Int32:
        return self._cta & self.problem.grid.gang - 1

    @property
    def _start(self) -> Int32:
        return quotient(self._cta, self.problem.grid.gang) * self.share

    @property
    def _end(self) -> Int32:
        return cutlass.min(self._start + self.share, self.line)

    def _on_line(self, position: Int32) -> OnLine:
        index, offset = self.batch.find(self.rule, _LINE, position)
        sequence = Sequence.of(self.cfg, self.problem, index)
        units = sequence.units.count
        before, into = divide(offset, units)
        head_kv, tile = divide(before * self.problem.grid.gang + self._member, sequence.tiles)
        return OnLine(sequence, head_kv, tile, position - into, position - into + units)

    def _from_line(self, position: Int32) -> tuple[Posted, Int32]:
        """The work tile that starts at that position, and how many units it has."""
        sequence, head_kv, tile, start, end = self._on_line(position)
        stop = position + 1 if self._by_unit else cutlass.min(end, self._end)
        last = sequence.units.last - (position - start)
        began_here = start >= self._start
        if_unfinished = select(stop == self._end, self._first_slot(self._cta), self._kept)
        if_began_here = select(stop == end, Int32(NOWHERE), if_unfinished)
        work_tile = sequence.work_tile(head_kv, tile, last, stop - position)._replace(
            source=select(began_here & (position > start), self._kept, Int32(NOWHERE)),
            target=select(began_here, if_began_here, self._later_slot(self._number(position))),
        )
        return work_tile, stop - position

    @cute.jit
    def _post_from_queue(self, ring: TileRing, t: Int32, ticket: Int32) -> Int32:
        """Post that tile, and wait until the next is wanted."""
        index, offset = self.batch.find(self.rule, _QUEUE, ticket)
        sequence = Sequence.of(self.cfg, self.problem, index)
        head_kv, tile = sequence.queued(offset, self.problem.forward.shape.heads_kv)
        units = sequence.keys(tile, unit_of(self.cfg))
        at_once = Int32(1) if cutlass.const_expr(self._by_unit) else units.count
        for done in cutlass.range(0, units.count, at_once, unroll=1):
            work_tile = sequence.work_tile(head_kv, tile, units.last - done, at_once)._replace(
                source=select(done == 0, Int32(NOWHERE), self._kept),
                target=select(done + at_once == units.count, Int32(NOWHERE), self._kept),
            )
            ring.post(t, work_tile)
            t += 1
            ring.wait_until_wanted(t)
        return t

    @cute.jit
    def _ticket(self) -> Int32:
        """Each CTA ends by taking one past the last, which leaves the counter at 0."""
        ticket = Int32(0)
        if (self.queue > 0) & (cute.arch.lane_idx() == 0):
            counter = self.problem.forward.counter
            ticket = semaphore.ticket(counter, self.queue + self.problem.grid.ctas)
        return cute.arch.shuffle_sync(ticket, 0)

    @cute.jit
    def _note_cut(self) -> None:
        """Tell the combine kernel whether this CTA's share starts inside a tile."""
        cut = Cut(*[Int32(0)] * len(Cut._fields))
        if self._start < self.line:
            cut = self._cut(self._on_line(self._start))
        if cute.arch.lane_idx() == 0:
            cut.write(self.problem, self._cta)

    def _cut(self, found: OnLine) -> Cut:
        first_share, my_share, last_share = (
            quotient(position, self.share) for position in (found.start, self._start, found.end - 1)
        )
        second = self._number((first_share + 1) * self.share)
        splits = self._number(found.end - 1) - second + 2
        return Cut(
            splits=select(my_share > first_share, splits, Int32(0)),
            first=self._first_slot(first_share * self.problem.grid.gang + self._member),
            second=self._later_slot(second),
            helper=my_share - first_share - 1,
            helpers=last_share - first_share,
            sequence=found.sequence.index,
            head_kv=found.head_kv,
            row=found.sequence.first_row(found.tile),
            rows=found.sequence.height(found.tile),
        )

    # The scratch rows. Each CTA keeps some for itself, and has a slot for the first split of a tile
    # that it cannot finish. A tile's later splits have a slot for each share, or for each unit.

    @property
    def _by_unit(self) -> bool:
        return self.cfg.has("batch_invariant")

    @property
    def _kept(self) -> Int32:
        return self._cta * self.problem.scratch.kept_rows

    def _first_slot(self, cta: Int32) -> Int32:
        scratch = self.problem.scratch
        return self.problem.grid.ctas * scratch.kept_rows + cta * scratch.slot_rows

    def _number(self, position: Int32) -> Int32:
        return position if self._by_unit else quotient(position, self.share)

    def _later_slot(self, number: Int32) -> Int32:
        grid = self.problem.grid
        return self._first_slot(grid.ctas + number * grid.gang + self._member)
