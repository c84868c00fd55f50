"""sm90_bwd_sparse: the backward of `key_indices`, in two kernels for each round of tokens.

No key knows which tokens list it, so both kernels go token by token, and dK and dV are summed by
atomic adds. Those are as many bytes as a gather of every key in fp32. The way to need fewer
is to sum over all of a token's heads first, and no SM has the room to do that beside dQ. So:

1. `sm90_bwd_wide`'s dQ sweep runs on gathered keys, and also stores P and dS, in 16 bits;
2. `scatter` multiplies those by dO and Q, 128 heads at a time, and adds the rows to dV and dK.

A round has only as many tokens as half of a bounded scratch can hold P and dS for. The first kernel
waits for the tensor cores and the second for L2, so they run side by side, on neighbouring rounds:

    some SMs      | dQ 0 |   dQ 1    |   dQ 2    | scatter 2 |
    the others    | dQ 0 | scatter 0 | scatter 1 | scatter 2 |

The cost: the atomic adds land in any order, so dK and dV differ in their last bits from run to run.

    barrier      who arrives                          who waits      what becomes safe
    K, V full    each lane of each producer warp      the readers    reading the tile
    the others   see `sm90_bwd_wide`
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.common import gradients, sweeps
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Statistics
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.sweeps import Gradient
from flash_ladder.features.key_lists import Entry, KeyList, ListedMask
from flash_ladder.hardware import copy, dependent_launch, fragments, row_gather, smem, wgmma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.row_gather import GatherChannel, Row, RowGather
from flash_ladder.hardware.scalars import divide, select
from flash_ladder.hardware.smem import STRIP, transposed
from flash_ladder.sm90 import bwd_wide, roles, wide
from flash_ladder.sm90.bwd_wide import Budget, Shared

HEADS, PLACES = 128, 128  # a step of `scatter` sums over these heads, for these places of a list
SCATTER_THREADS = 2 * wgmma.THREADS
SCATTER_SHARE = 51  # per cent of the SMs
P, DS = 0, 1  # their places in the scratch


@dataclass(frozen=True)
class Token:
    """One token's heads of one KV head. In every matrix of theirs, each head is a row."""

    problem: Backward
    tile: QueryTile
    slot: Int32
    """Its place in the scratch."""

    @property
    def heads(self) -> Int32:
        return self.problem.lists.weights.shape[2]

    @property
    def list(self) -> KeyList:
        tile = self.tile
        return KeyList.of(self.problem.lists.key_indices, tile, tile.row, tile.mask, tile.row)

    def by_head(self, tensor: cute.Tensor) -> cute.Tensor:
        """Its rows of Q, dO or dQ."""
        first = self.tile.q.matrix(tensor, self.heads * self.tile.head_kv)[self.tile.row, None]
        layout = cute.make_layout((self.heads, tensor.shape[1]), stride=(tensor.stride[2], 1))
        return cute.make_tensor(first.iterator, layout)

    def statistic(self, which: int) -> cute.Tensor:
        statistics = self.problem.statistics
        first = statistics.matrix(self.tile.q, self.heads * self.tile.head_kv)[which, None]
        layout = cute.make_layout(self.heads, stride=statistics.tensor.stride[2])
        return cute.make_tensor(first.iterator + self.tile.row, layout)

    def stored(self, which: int) -> cute.Tensor:
        """Its P or dS in the scratch: heads by places in the list."""
        return self.problem.lists.weights[which, self.slot, None, None]


@dataclass(frozen=True)
class Round:
    """Some of the tiles of `tokens`, which has one for each token and KV head."""

    problem: Backward
    tokens: Tiling
    number: Int32

    @property
    def size(self) -> Int32:
        return self.problem.lists.weights.shape[1] // 2

    @property
    def count(self) -> Int32:
        return cutlass.min(self.size, self.tokens.count - self.number * self.size)

    @property
    def heads(self) -> Int32:
        return self.problem.lists.weights.shape[2]

    def token(self, index: Int32) -> Token:
        tile = LinearScheduler(self.tokens).tile(self.number * self.size + index)
        return Token(self.problem, tile, (self.number & 1) * self.size + index)


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    tokens, sm_count = Tiling.queries(problem.shape.by_kv_head(), 1), problem.shape.sm_count
    rounds = cute.ceil_div(tokens.count, Round(problem, tokens, Int32(0)).size)
    for number in cutlass.range(rounds, unroll=1):
        work = Round(problem, tokens, number)
        sum_dQ(Budget(cfg, Gradient.dQ), work).launch(
            grid=work.count * cute.ceil_div(work.heads, wgmma.ROWS) + 1,
            block=wide.THREADS,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        ctas = sm_count if number == rounds - 1 else cute.ceil_div(sm_count * SCATTER_SHARE, 100)
        scatter(cfg, work).launch(
            grid=ctas, block=SCATTER_THREADS, min_blocks_per_mp=1, stream=stream
        )


@dataclass(frozen=True)
class ListSweep:
    """A `sweeps.QuerySweep` whose rows are a token's heads, and whose columns are its list."""

    token: Token
    first: Int32
    statistics: Any = None

    @property
    def _size(self) -> int:
        return self.token.problem.scores.cfg.tile_q

    @property
    def steps(self) -> Int32:
        return cute.ceil_div(cute.size(self.token.list.entries), self._size)

    def resident(self) -> list[cute.Tensor]:
        return [self.token.by_head(t) for t in (self.token.problem.Q, self.token.problem.dO)]

    def for_rows(self, row: Int32, like: cute.Tensor) -> "ListSweep":
        both = (self.token.statistic(which) for which in (Statistics.LSE, Statistics.SUM_ODO))
        return replace(self, statistics=[copy.load_per_row(each, row, like) for each in both])

    def prepare(self, step: Int32, skip: int, like: cute.Tensor) -> Any:
        return self.token.list.read(self._size * step + cute.arch.lane_idx()), *self.statistics

    def weights(
        self, step: Int32, row: Int32, skip: int, S: cute.Tensor, dP: Any, prepared: Any
    ) -> cute.Tensor:
        (entry, LSE, sum_OdO), scores = prepared, self.token.problem.scores
        probabilities = gradients.probabilities(scores, S, LSE)
        ListedMask([entry]).apply(probabilities, row, 0, hidden=0.0)
        self._keep(P, probabilities, step, row)
        dS = sweeps.weights(scores, probabilities, S, dP, sum_OdO)
        self._keep(DS, dP, step, row)  # which now holds dS in fp32
        return dS

    @cute.jit
    def _keep(self, which: int, fragment: cute.Tensor, step: Int32, row: Int32) -> None:
        """Store P or dS in the scratch, in the order in which the lanes hold it."""
        for r in cutlass.range_constexpr(2):
            line = copy.lines_of(self.token.stored(which), row)[r]
            if line.exists:
                run = cute.local_tile(line.values, (self._size,), (step,))
                copy.store_runs(fragment[r, None], run, run=8)

    def store(self, total: cute.Tensor, row: Int32, column: int) -> None:
        fragments.scale(total, self.token.problem.scores.scale)
        copy.store_rows(total, self.token.by_head(self.token.problem.dQ), row, column)


@cute.kernel
def sum_dQ(budget: cutlass.Constexpr[Budget], work: Round) -> None:
    cfg, problem = budget.cfg, work.problem
    index, part = divide(cute.arch.block_idx()[0], cute.ceil_div(work.heads, wgmma.ROWS))
    # The first round waits for the statistics. Later, one more CTA outlasts the `scatter` ahead.
    if (work.number == 0) | (index == work.count):
        dependent_launch.wait(cfg.spec.arch)
    roles.leave_if(index == work.count)
    token = work.token(index)
    roles.leave_if(~token.tile.exists)
    both = zip((problem.K, problem.V), (cfg.width, cfg.width_v), strict=True)
    K, V = (RowGather(tensor, (cfg.tile_q, width), warps=4) for tensor, width in both)
    shared = Shared.open(budget, GatherChannel, (K,) if cfg.has("latent") else (K, V))
    sweep = ListSweep(token, wgmma.ROWS * part)
    bwd_wide.take_roles(budget, sweep, shared, partial(gather, sweep, shared))


@dataclass(frozen=True)
class ListedRows:
    """The `row_gather.Rows` of the keys that a warp has read from a list."""

    tile: QueryTile
    entry: Entry

    def row(self, tensor: cute.Tensor, block: int) -> Row:
        return Row.of(tensor, self.tile.keys(self.entry.key), self.entry.is_seen)


@cute.jit
def gather(sweep: ListSweep, shared: Shared) -> None:
    """Each of the four producer warps copies 8 keys of every step."""
    channels = cast(tuple[GatherChannel, ...], shared.streamed)
    column = cast(RowGather, channels[0].sources[0]).first_row + (row_gather.my_row() & 7)
    for step in cutlass.range(sweep.steps, unroll=1):
        rows = ListedRows(sweep.token.tile, sweep.token.list.read(32 * step + column))
        for which in cutlass.range_constexpr(len(channels)):
            channels[-1 - which].load(step, rows)  # V first, as dP comes first
    channels[0].close()


def slice_width(cfg: Config, which: int) -> int:
    """The columns of dV or dK that one CTA adds to: an even share, of at most 256."""
    strips = (cfg.width_v, cfg.width)[which] // STRIP
    return STRIP * -(-strips // -(-strips // 4))


@cute.kernel
def scatter(cfg: cutlass.Constexpr[Config], work: Round) -> None:
    """All the CTAs take one slice of columns before the next, so L2 need hold only that slice.

    Each takes an even share of a slice's steps, whatever tokens it cuts.
    """
    dependent_launch.let_next_start(cfg.spec.arch)
    weights = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, PLACES, 2)))
    room = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, 4 * STRIP)))
    steps = cute.ceil_div(work.problem.lists.weights.shape[3], PLACES)
    total, cta = (
        Int64(work.count * cute.ceil_div(work.heads, HEADS) * steps),
        cute.arch.block_idx()[0],
    )
    start, end = (Int32(total * each // cute.arch.grid_dim()[0]) for each in (cta, cta + 1))
    for which in cutlass.range_constexpr(2):
        width = slice_width(cfg, which)
        buffers = weights, smem.strips(room, 0, width // STRIP)
        for column in cutlass.range(0, (cfg.width_v, cfg.width)[which], width, unroll=1):
            for item in cutlass.range(start // steps, cute.ceil_div(end, steps), unroll=1):
                block, index = divide(item, work.count)
                mine = cutlass.max(start - item * steps, 0), cutlass.min(end - item * steps, steps)
                token = work.token(index)
                if token.tile.exists & (start < end):
                    add_slice(token, which, (HEADS * block, column), mine, buffers)


@cute.jit
def add_slice(token: Token, which: int, corner: tuple, steps: tuple, buffers: tuple) -> None:
    """`dV += P^T dO`, or `dK += dS^T Q`, from the `corner`'s head and column on, in those steps."""
    problem, (head, column), (weights, right) = token.problem, corner, buffers
    tile, warp, loader = token.tile, cute.arch.warp_idx(), Loader(SCATTER_THREADS)
    sums = tile.k.matrix((problem.lists.dV_sum, problem.lists.dK_sum)[which], tile.head_kv)
    strips = cute.size(right, mode=[1]) // STRIP

    cute.arch.sync_threads()  # every warp has finished with the last slice
    loader.start(token.by_head((problem.dO, problem.Q)[which]), head, right, column)
    loader.start(token.stored(which), head, weights[None, None, steps[0] & 1], PLACES * steps[0])
    for step in cutlass.range(steps[0], steps[1], unroll=1):
        first = PLACES * step + WARP_ROWS * warp + (fragments.row(0) & ~1)
        entries = [token.list.read(place_of(first + row)) for row in (0, 1, 8, 9)]
        wide.wait_for_copies(SCATTER_THREADS)
        mine = transposed(smem.strips(weights[None, None, step & 1], warp >> 2))
        parts = [fragments.allocate(STRIP) for _ in range(strips)]
        for i in cutlass.range_constexpr(strips):
            wgmma.gemm(parts[i], mine, transposed(smem.strips(right, i)))
        if step + 1 < steps[1]:
            later = weights[None, None, step + 1 & 1]
            loader.start(token.stored(which), head, later, PLACES * (step + 1))
        for i in cutlass.range_constexpr(strips):
            wgmma.wait(pending=strips - 1 - i)
            scale = problem.scores.scale if cutlass.const_expr(which == DS) else 1.0
            for r in cutlass.range_constexpr(2):
                values = parts[i][r, None].load() * scale
                add_rows(values, sums, entries[2 * r : 2 * r + 2], column + STRIP * i)


def place_of(stored: Int32) -> Int32:
    """The place in the list of a column of the scratch. Of each 32, a lane stored 8 in a run."""
    lane, pair = stored >> 3 & 3, stored >> 1 & 3
    return (stored & ~0b11110) + 8 * pair + 2 * lane


@cute.jit
def add_rows(
    values: cute.TensorSSA, sums: cute.Tensor, entries: list[Entry], column: Int32
) -> None:
    """Two neighbouring quads: add a strip of each one's row to the keys that the entries name.

    Of each 16 columns a lane has two pairs, 8 apart. The sums keep those four side by side, and the
    host puts them in order. The quads trade halves, so that together they add 128 bytes of one row.
    """
    lane = cute.arch.lane_idx()
    is_odd = lane & 4 != 0
    for i in cutlass.range_constexpr(STRIP // 32):
        left, right = ([values[8 * i + half + j] for j in range(4)] for half in (0, 4))
        got = [
            cute.arch.shuffle_sync_bfly(select(is_odd, a, b), 4)
            for a, b in zip(left, right, strict=True)
        ]
        first = column + 32 * i + 4 * (lane & 7)
        for row in cutlass.range_constexpr(2):
            pairs = zip(*((got, left), (right, got))[row], strict=True)
            four = [select(is_odd, a, b) for a, b in pairs]
            if entries[row].is_seen & (first < sums.shape[1]):
                cute.arch.inline_ptx(
                    "red.relaxed.gpu.global.add.v4.f32 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
                    read_only_args=[(sums[entries[row].key, None].iterator + first).toint(), *four],
                )
