"""sm90_bwd_sparse: the backward of `key_indices`, in two kernels for each round of tokens.

No key knows which tokens list it, so both kernels go token by token, and dK and dV are summed by
atomic adds. L2 does those far more slowly than the tensor cores produce them. The way to need fewer
is to sum over all of a token's heads first, and no SM has the room to do that beside dQ. So:

1. `sm90_bwd_wide`'s dQ sweep runs on gathered keys, and also stores P and dS, in 16 bits;
2. `scatter` multiplies those by dO and Q, 128 heads at a time, and adds the rows to dV and dK.

A round has only as many tokens as a scratch of bounded size can hold P and dS for.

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
from cutlass import Boolean, Float32, Int32, cute

from flash_ladder.common import gradients, sweeps
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Statistics
from flash_ladder.common.scheduler import LinearScheduler, QueryTile, Tiling
from flash_ladder.common.sweeps import Gradient
from flash_ladder.features.key_lists import Entry, KeyList
from flash_ladder.hardware import copy, fragments, row_gather, smem, wgmma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.row_gather import GatherChannel, Row, RowGather
from flash_ladder.hardware.scalars import divide
from flash_ladder.hardware.smem import STRIP, transposed
from flash_ladder.sm90 import bwd_wide, roles, wide
from flash_ladder.sm90.bwd_wide import Budget, Shared

HEADS = 128  # that `scatter` sums over before it adds
P, DS = 0, 1  # their places in the scratch


@dataclass(frozen=True)
class Token:
    """One token's heads of one KV head. In every matrix of theirs, each head is a row."""

    problem: Backward
    tile: QueryTile
    slot: Int32
    """Its place in this round."""

    @staticmethod
    def of(problem: Backward, tokens: Tiling, first: Int32, slot: Int32) -> "Token":
        """`tokens` has a tile for each token and KV head. A round starts with its `first`."""
        tile = LinearScheduler(tokens).tile(first + slot)
        return Token(problem, tile, slot)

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


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    lists, shape = problem.lists, problem.shape
    tokens = Tiling.queries(shape.by_kv_head(), 1)
    _, per_round, heads, _ = lists.weights.shape
    for first in cutlass.range(0, tokens.count, per_round, unroll=1):
        count, work = cutlass.min(per_round, tokens.count - first), (problem, tokens, first)
        sum_dQ(Budget(cfg, Gradient.dQ), *work).launch(
            grid=count * cute.ceil_div(heads, wgmma.ROWS),
            block=wide.THREADS,
            min_blocks_per_mp=1,
            stream=stream,
        )
        for which in cutlass.range_constexpr(2):
            slices = cute.ceil_div((cfg.width_v, cfg.width)[which], slice_width(cfg, which))
            scatter(cfg, which, *work).launch(
                grid=(count, cute.ceil_div(heads, HEADS), slices),
                block=wgmma.THREADS,
                min_blocks_per_mp=2,
                stream=stream,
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
        entry.apply(probabilities, row, 0, hidden=0.0)
        copy.store_rows(probabilities, self.token.stored(P), row, self._size * step)
        dS = sweeps.weights(scores, probabilities, S, dP, sum_OdO)
        copy.store_rows(dS, self.token.stored(DS), row, self._size * step)
        return dS

    def store(self, total: cute.Tensor, row: Int32, column: int) -> None:
        fragments.scale(total, self.token.problem.scores.scale)
        copy.store_rows(total, self.token.by_head(self.token.problem.dQ), row, column)


@cute.kernel
def sum_dQ(
    budget: cutlass.Constexpr[Budget], problem: Backward, tokens: Tiling, first: Int32
) -> None:
    cfg, parts = budget.cfg, cute.ceil_div(problem.lists.weights.shape[2], wgmma.ROWS)
    slot, part = divide(cute.arch.block_idx()[0], parts)
    token = Token.of(problem, tokens, first, slot)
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
def scatter(
    cfg: cutlass.Constexpr[Config],
    which: cutlass.Constexpr[int],
    problem: Backward,
    tokens: Tiling,
    first: Int32,
) -> None:
    """`dV += P^T dO`, or `dK += dS^T Q`. All the CTAs take one slice of columns before the next.

    So L2 need only hold that slice of the sum. Two CTAs share an SM, and hide each other's waits.
    """
    slot, head_block, index = cute.arch.block_idx()
    token, width = Token.of(problem, tokens, first, slot), slice_width(cfg, which)
    roles.leave_if(~token.tile.exists)
    tile, loader, head = token.tile, Loader(wgmma.THREADS), HEADS * head_block
    weights = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, wgmma.ROWS, 2)))
    right = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (HEADS, width)))
    sums = tile.k.matrix((problem.lists.dV_sum, problem.lists.dK_sum)[which], tile.head_kv)
    scale = problem.scores.scale if cutlass.const_expr(which == DS) else Float32(1.0)
    steps = cute.ceil_div(cute.size(token.list.entries), wgmma.ROWS)

    loader.start(token.by_head((problem.dO, problem.Q)[which]), head, right, width * index)
    loader.start(token.stored(which), head, weights[None, None, 0])
    for step in cutlass.range(steps, unroll=1):
        place = wgmma.ROWS * step + WARP_ROWS * wide.warp()
        entries = [token.list.read(place + fragments.row(r)) for r in range(2)]
        wide.wait_for_copies()
        if step + 1 < steps:
            later = weights[None, None, step + 1 & 1]
            loader.start(token.stored(which), head, later, wgmma.ROWS * (step + 1))
        rows = fragments.allocate(width)
        wgmma.gemm(rows, transposed(weights[None, None, step & 1]), transposed(right))
        wgmma.wait()
        fragments.scale(rows, scale)
        for r in cutlass.range_constexpr(2):
            add_row(rows[r, None], sums[entries[r].key, None], width * index, entries[r].is_seen)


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
