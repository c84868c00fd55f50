"""Split-KV: the serving stages' epilogue, and the combine kernel that merges their splits.

A split attends to some of a row's keys, and ends with the online softmax's state: the row's
maximum, its sum, and an O that is not yet divided by that sum. Two such `Partial` results merge
just as the online softmax takes in another tile:

    max = max(max_a, max_b)     O = 2 ** (max_a - max) * O_a + 2 ** (max_b - max) * O_b

and the sum likewise. A split that saw no key adds nothing, and changes no bit of the other.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash_ladder.abi import CUT_WORDS, PARTIAL_STATE
from flash_ladder.common.config import Config
from flash_ladder.common.softmax import LN_2, LOG2_E, NO_MAX, Softmax, exp2, rounded_product
from flash_ladder.features import bad_tables
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import NOWHERE, SplitTile
from flash_ladder.hardware import copy, dependent_launch, fragments
from flash_ladder.hardware.scalars import aligned, divide, global_array, quotient

THREADS = 512  # of the combine kernel
IN_FLIGHT = 24  # columns of all the splits that a thread loads before it merges any


@dataclass(frozen=True)
class Partial:
    """One row's unfinished result: some of O's columns, and the whole row's maximum and sum.

    Every rounding here is spelled out, so that the stages and the combine kernel get the same bits.
    """

    unit: cutlass.Constexpr[float]
    """See `Scores.unit`."""
    O: cute.Tensor
    state: cute.Tensor
    """The maximum, and then the sum."""

    @staticmethod
    def empty(unit: float, columns: int) -> "Partial":
        made = Partial(unit, *(cute.make_rmem_tensor(size, Float32) for size in (columns, 2)))
        made.clear()
        return made

    def clear(self) -> None:
        self.O.fill(0.0)
        self.state[0], self.state[1] = Float32(NO_MAX), Float32(0.0)

    def blank(self) -> "Partial":
        return Partial.empty(self.unit, cute.size(self.O))

    def become(self, earlier: "Partial", later: "Partial") -> None:
        """Overwrite this with the merge of those two. It may be one of them."""
        most = cute.arch.fmax(earlier.state[0], later.state[0])
        a, b = (exp2((each.state[0] - most) * self.unit) for each in (earlier, later))
        for c in range(min(cute.size(earlier.O), cute.size(later.O))):  # the rest is padding
            self.O[c] = cute.math.fma(earlier.O[c], a, rounded_product(later.O[c], b))
        self.state[1] = cute.math.fma(earlier.state[1], a, rounded_product(later.state[1], b))
        self.state[0] = most

    def at(self, place: "Stored") -> "Partial":
        """A view of another result of the same kind, which stays in global memory."""
        return Partial(self.unit, *place)

    def load(self, place: "Stored") -> None:
        cute.autovec_copy(place.O, self.O)
        cute.autovec_copy(place.state, self.state)

    def store(self, place: "Stored") -> None:
        held = cute.make_rmem_tensor(place.O.shape, Float32)
        for c in range(cute.size(held)):
            held[c] = self.O[c]
        cute.autovec_copy(held, place.O)
        cute.autovec_copy(self.state, place.state)

    def finish(self, sink: cute.Tensor | None, head: Int32) -> Float32:
        """Add the head's sink if there is one, divide O by the sum, and return LSE."""
        if sink is not None:
            one_key = self.blank()
            one_key.state[0] = rounded_product(sink[head], Float32(LOG2_E / self.unit))
            one_key.state[1] = Float32(1.0)
            self.become(self, one_key)
        most, total = self.state[0], self.state[1]
        inverse = _inverse(total)
        for c in range(cute.size(self.O)):
            self.O[c] = self.O[c] * inverse
        log_sum = cute.math.log2(total, approx=True, ftz=True)
        return cute.math.fma(log_sum, Float32(1 / self.unit), most) * (self.unit * LN_2)


@cute.jit
def _inverse(total: Float32) -> Float32:
    return Float32(0.0) if total == 0.0 else cute.arch.rcp_approx(total)


class Stored(NamedTuple):
    """One thread's part of a row of the scratch: O, and then a copy of the state for each lane."""

    O: cute.Tensor
    state: cute.Tensor

    @staticmethod
    def of_lane(problem: Serving, row: Int32, run: int) -> "Stored":
        """For a lane of the quad that holds the row, in runs of that many columns."""
        O, states = _scratch_row(problem, row)
        return Stored(copy.my_runs(O, run), _piece(states, cute.arch.lane_idx() & 3, 2))

    @staticmethod
    def of_columns(problem: Serving, row: Int32, index: Int32, columns: int) -> "Stored":
        O, states = _scratch_row(problem, row)
        return Stored(_piece(O, index, columns), _piece(states, Int32(0), 2))


def _scratch_row(problem: Serving, row: Int32) -> tuple[cute.Tensor, cute.Tensor]:
    dim = problem.forward.O.shape[1]
    first = global_array(Float32, problem.scratch.partials).iterator
    first += Int64(row) * (dim + PARTIAL_STATE)
    return cute.make_tensor(first, dim), cute.make_tensor(first + dim, PARTIAL_STATE)


def _piece(line: cute.Tensor, index: Int32, size: int) -> cute.Tensor:
    first = aligned(line.iterator + size * index, min(size * line.element_type.width // 8, 16))
    return cute.make_tensor(first, size)


# The stages' epilogue.


def partials(
    problem: Serving, tile: SplitTile, row: Int32, softmax: Softmax, O: cute.Tensor
) -> list[Partial]:
    """A thread's two rows after the loop. The warp's rows start at `row`."""
    bad_tables.check_tile(problem.forward, tile, row, softmax)
    rows = []
    for r in range(2):
        state = cute.make_rmem_tensor(2, Float32)
        state[0] = softmax.row_max[r]
        state[1] = fragments.across_quad(softmax.row_sum[r], operator.add)
        rows.append(Partial(softmax.unit, O[r, None], state))
    return rows


@cute.jit
def store(
    cfg: Config, problem: Serving, tile: SplitTile, row: Int32, rows: list[Partial], run: int
) -> None:
    """Write a warp's rows: to O and LSE if they are final, and else to the scratch.

    A thread holds its columns in runs of 2 as in any fragment, or of 4 with an e4m3 cache.
    """
    for r in cutlass.range_constexpr(2):
        mine, packed = rows[r], row + fragments.row(r)
        exists, in_tile = packed < tile.rows, packed - tile.row
        if cutlass.const_expr(cfg.has("batch_invariant")):  # noqa: SIM102, the second is at run time
            if exists & (tile.source != NOWHERE):
                mine.become(mine.at(Stored.of_lane(problem, tile.source + in_tile, run)), mine)
        if tile.target == NOWHERE:
            _write_result(problem, tile, packed, exists, mine, run)
        elif exists:
            mine.store(Stored.of_lane(problem, tile.target + in_tile, run))


@cute.jit
def store_columns(
    problem: Serving, tile: SplitTile, row: Int32, rows: list[Partial], column: Int32 | int
) -> None:
    """The same for a warp that holds only some of O's columns, from `column` on."""
    for r in cutlass.range_constexpr(2):
        mine, packed = rows[r], row + fragments.row(r)
        exists = packed < tile.rows
        if tile.target == NOWHERE:
            _write_result(problem, tile, packed, exists, mine, 2, column)
        elif exists:
            place = Stored.of_lane(problem, tile.target + packed - tile.row, run=2)
            pair = cute.make_rmem_tensor(2, Float32)
            for i in cutlass.range_constexpr(cute.size(mine.O) // 2):
                if column // 8 + i < cute.size(place.O, mode=[1]):
                    pair[0], pair[1] = mine.O[2 * i], mine.O[2 * i + 1]
                    cute.autovec_copy(pair, place.O[None, column // 8 + i])
            if column == 0:
                cute.autovec_copy(mine.state, place.state)


@cute.jit
def _write_result(
    problem: Serving,
    tile: SplitTile,
    packed: Int32,
    exists: Boolean,
    mine: Partial,
    run: int,
    column: Int32 | int = 0,
) -> None:
    token, head = tile.token_and_head(packed)
    LSE = mine.finish(problem.forward.sink, head)
    line = tile.q.matrix(problem.forward.O, head)[token, None]
    if cutlass.const_expr(run == 2):
        copy.store_row(mine.O, line, exists, column)
    elif exists:
        copy.store_runs(mine.O, line, run)
    if column == 0 and exists & (fragments.first_column() == 0):
        tile.q.vector(problem.forward.LSE, head)[token] = LSE


# The combine kernel.


class Cut(NamedTuple):
    """What the scheduler notes for the combine kernel: the tile inside which a share starts.

    Every share that starts inside a tile helps to merge it. So a tile with many splits gets many
    CTAs, and each CTA has about the same to read.
    """

    splits: Int32
    """How many the tile has, or 0 if the share starts with a whole tile."""
    first: Int32
    second: Int32
    """The scratch rows of the first two splits. The others follow, a gang's slots apart."""
    helper: Int32
    helpers: Int32
    sequence: Int32
    head_kv: Int32
    row: Int32
    rows: Int32

    @staticmethod
    def of(problem: Serving, cta: Int32) -> "Cut":
        words = Cut._words(problem, cta)
        return Cut(*(words[i] for i in range(len(Cut._fields))))

    def write(self, problem: Serving, cta: Int32) -> None:
        words = Cut._words(problem, cta)
        for i, number in enumerate(self):
            words[i] = number

    @staticmethod
    def _words(problem: Serving, cta: Int32) -> cute.Tensor:
        return _piece(global_array(Int32, problem.scratch.cuts), cta, CUT_WORDS)


def columns_of(cfg: Config) -> int:
    """How many of a row's columns a thread merges. Splits that go in order need more threads."""
    return 4 if cfg.has("batch_invariant") else 8


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    """Launch the combine kernel, unless the host knows that no tile is split."""
    if problem.grid.longest_line > 0:
        threads = problem.scratch.slot_rows * (cfg.spec.head_dim_v // columns_of(cfg))
        copies = cutlass.min(cute.ceil_div(threads, THREADS), 2)  # CTAs for each of the stage's
        kernel(cfg, problem, copies).launch(
            grid=problem.grid.ctas * copies,
            block=THREADS,
            min_blocks_per_mp=2,
            stream=stream,
            use_pdl=dependent_launch.exists_on(cfg.spec.arch),
        )


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, copies: Int32) -> None:
    cta, which = divide(cute.arch.block_idx()[0], copies)
    dependent_launch.wait(cfg.spec.arch)
    cut = Cut.of(problem, cta)
    if cut.splits > 0:
        # Many splits mean few rows, and the time is the loads' latency. So a team of lanes shares
        # them, unless they must be merged in order.
        team, columns = Int32(1), columns_of(cfg)
        if cutlass.const_expr(not cfg.has("batch_invariant")):
            while (team < 32) & (team * (IN_FLIGHT // columns) < cut.splits):
                team *= 2
        threads = cut.rows * (cfg.spec.head_dim_v // columns) * team
        # The helpers take a warp's worth in turn, so that a little work still spreads over the SMs.
        helper, helpers = cut.helper * copies + which, cut.helpers * copies
        first = 32 * (helper + helpers * cute.arch.warp_idx())
        for start in cutlass.range(first, threads, helpers * THREADS, unroll=1):
            combine(cfg, problem, cut, start + cute.arch.lane_idx(), team)


@cute.jit
def combine(cfg: Config, problem: Serving, cut: Cut, thread: Int32, team: Int32) -> None:
    """One team of lanes: merge a few columns of one row, and write them."""
    forward, apart = problem.forward, problem.grid.gang * problem.scratch.slot_rows
    columns, at_once = columns_of(cfg), IN_FLIGHT // columns_of(cfg)
    row, index = divide(quotient(thread, team), cfg.spec.head_dim_v // columns)
    exists, member = row < cut.rows, thread & team - 1
    mine = Partial.empty(forward.scores.unit, columns)

    for first in cutlass.range(
        member, cut.splits if exists else Int32(0), at_once * team, unroll=1
    ):
        loaded = [mine.blank() for _ in range(at_once)]
        for i in cutlass.range_constexpr(at_once):
            split = cutlass.min(first + i * team, cut.splits - 1)
            slot = cut.first if split == 0 else cut.second + (split - 1) * apart
            loaded[i].load(Stored.of_columns(problem, slot + row, index, columns))
        for i in cutlass.range_constexpr(at_once):
            if first + i * team < cut.splits:
                mine.become(mine, loaded[i])
    _merge_team(mine, team)

    if exists & (member == 0):
        token, head = divmod(cut.row + row, problem.group)
        q, head = (
            forward.shape.queries.info(cut.sequence),
            cut.head_kv * problem.group.divisor + head,
        )
        LSE = mine.finish(forward.sink, head)
        rounded = cute.make_rmem_tensor(columns, forward.O.element_type)
        rounded.store(mine.O.load().to(rounded.element_type))
        cute.autovec_copy(rounded, _piece(q.matrix(forward.O, head)[token, None], index, columns))
        if index == 0:
            q.vector(forward.LSE, head)[token] = LSE


@cute.jit
def _merge_team(mine: Partial, team: Int32) -> None:
    distance = team >> 1
    while distance > 0:
        theirs = mine.blank()
        for c in cutlass.range_constexpr(cute.size(mine.O)):
            theirs.O[c] = cute.arch.shuffle_sync_bfly(mine.O[c], distance)
        for c in cutlass.range_constexpr(2):
            theirs.state[c] = cute.arch.shuffle_sync_bfly(mine.state[c], distance)
        mine.become(mine, theirs)
        distance >>= 1
