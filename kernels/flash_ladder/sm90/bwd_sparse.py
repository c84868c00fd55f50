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
    K, V full    each lane of that step's producer    the readers    reading the tile
    the others   see `sm90_bwd_wide`
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, cute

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
from flash_ladder.hardware.scalars import divide
from flash_ladder.hardware.smem import STRIP, transposed
from flash_ladder.sm90 import bwd_wide, roles, wide
from flash_ladder.sm90.bwd_wide import Budget, Shared

HEADS, PLACES = 128, 128  # a step of `scatter` sums over these heads, for these places of a list
SCATTER_THREADS = 2 * wgmma.THREADS
SCATTER_SHARE = 50  # per cent of the SMs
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

    @property
    def _size(self) -> int:
        return self.token.problem.scores.cfg.tile_q

    @property
    def steps(self) -> Int32:
        return cute.ceil_div(cute.size(self.token.list.entries), self._size)

    def resident(self) -> list[cute.Tensor]:
        return [self.token.by_head(t) for t in (self.token.problem.Q, self.token.problem.dO)]

    def prepare(self, step: Int32, row: Int32, skip: int, like: cute.Tensor) -> Any:
        entry = self.token.list.read(self._size * step + cute.arch.lane_idx())
        both = (self.token.statistic(which) for which in (Statistics.LSE, Statistics.SUM_ODO))
        return entry, *(copy.load_per_row(vector, row, like) for vector in both)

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
    K, V = (
        RowGather(problem.K, (cfg.tile_q, cfg.width)),
        RowGather(problem.V, (cfg.tile_q, cfg.width_v)),
    )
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
    """The producer warps take the steps in turn, as in `sm90_fwd_sparse`."""
    producers = min(4, *(channel.slots for channel in shared.streamed))
    if wide.warp() < producers:
        for step in cutlass.range(wide.warp(), sweep.steps, producers, unroll=1):
            entry = sweep.token.list.read(32 * step + row_gather.my_row())
            for which in cutlass.range_constexpr(len(shared.streamed)):
                shared.streamed[-1 - which].load(step, ListedRows(sweep.token.tile, entry))
        cast(GatherChannel, shared.streamed[0]).close()


def slice_width(cfg: Config, which: int) -> int:
    """The columns of dV or dK that one CTA adds to: an even share, of at most 256."""
    strips = (cfg.width_v, cfg.width)[which] // STRIP
    return STRIP * -(-strips // -(-strips // 4))


@cute.kernel
def scatter(cfg: cutlass.Constexpr[Config], work: Round) -> None:
    """All the CTAs take one slice of columns before the next, so L2 need hold only that slice."""
    dependent_launch.let_next_start(cfg.spec.arch)
    weights = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, PLACES, 2)))
    room = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, 4 * STRIP)))
    ctas, item = cute.arch.grid_dim()[0], cute.arch.block_idx()[0]
    per_slice = work.count * cute.ceil_div(work.heads, HEADS)
    for which in cutlass.range_constexpr(2):
        width = slice_width(cfg, which)
        items = per_slice * cute.ceil_div((cfg.width_v, cfg.width)[which], width)
        while item < items:
            which_slice, rest = divide(item, per_slice)
            block, index = divide(rest, work.count)
            token, buffers = work.token(index), (weights, smem.strips(room, 0, width // STRIP))
            if token.tile.exists:
                add_slice(token, which, HEADS * block, width * which_slice, buffers)
            item += ctas
        item -= items


@cute.jit
def add_slice(token: Token, which: int, head: Int32, column: Int32, buffers: tuple) -> None:
    """`dV += P^T dO`, or `dK += dS^T Q`, for the heads and the columns from those on."""
    problem, (weights, right), loader = token.problem, buffers, Loader(SCATTER_THREADS)
    tile, warp = token.tile, cute.arch.warp_idx()
    sums = tile.k.matrix((problem.lists.dV_sum, problem.lists.dK_sum)[which], tile.head_kv)
    steps = cute.ceil_div(cute.size(token.list.entries), PLACES)

    cute.arch.sync_threads()  # every warp has finished with the last slice
    loader.start(token.by_head((problem.dO, problem.Q)[which]), head, right, column)
    loader.start(token.stored(which), head, weights[None, None, 0])
    for step in cutlass.range(steps, unroll=1):
        stored = (PLACES * step + WARP_ROWS * warp + fragments.row(r) for r in range(2))
        entries = [token.list.read(place_of(each)) for each in stored]
        wide.wait_for_copies(SCATTER_THREADS)
        if step + 1 < steps:
            later = weights[None, None, step + 1 & 1]
            loader.start(token.stored(which), head, later, PLACES * (step + 1))
        rows = fragments.allocate(cute.size(right, mode=[1]))
        mine = smem.strips(weights[None, None, step & 1], warp >> 2)
        wgmma.gemm(rows, transposed(mine), transposed(right))
        wgmma.wait()
        if cutlass.const_expr(which == DS):
            fragments.scale(rows, problem.scores.scale)
        for r in cutlass.range_constexpr(2):
            add_row(rows[r, None], sums[entries[r].key, None], column, entries[r].is_seen)


def place_of(stored: Int32) -> Int32:
    """The place in the list of a column of the scratch. Of each 32, a lane stored 8 in a run."""
    lane, pair = stored >> 3 & 3, stored >> 1 & 3
    return (stored & ~0b11110) + 8 * pair + 2 * lane


@cute.jit
def add_row(values: cute.Tensor, line: cute.Tensor, column: Int32, exists: Boolean) -> None:
    """Add one of a thread's rows, 16 bytes at a time.

    Of each 16 columns a lane has two pairs, 8 apart. The sums keep those four side by side, and the
    host puts them in order when it rounds them.
    """
    first = line.iterator + column + 4 * (cute.arch.lane_idx() & 3)
    for i in cutlass.range_constexpr(cute.size(values) // 4):
        if exists & (column + 16 * i < cute.size(line)):
            cute.arch.inline_ptx(
                "red.relaxed.gpu.global.add.v4.f32 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
                read_only_args=[(first + 16 * i).toint(), *(values[4 * i + j] for j in range(4))],
            )
