"""sm80_bwd: 32 keys for each warp, so fewer reads of shared memory for each MMA.

As in `sm80_fwd`, a warp that takes twice the rows gets twice as many MMAs from each block that it
reads, here of Q and dO.

The cost: dK and dV fill a thread's registers. Above dim 64 two warps share the same keys as a
*team*. Each computes S and dP for half of the queries, and sums half of the columns of dK and dV,
so within a team P and dS do pass through shared memory.

As a top stage it also takes the options, and splits key tiles that are too few to fill the card
(`features.split_q`).
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Statistics
from flash_ladder.common.scheduler import KeyTile, LptScheduler, Tiling
from flash_ladder.features import split_q
from flash_ladder.hardware import copy, fragments, mma, smem
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import backward


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(
        split_q.tiling(cfg, problem, Tiling.keys(problem.shape, cfg.tile_k))
    )
    threads = 32 * backward.warps(cfg)
    kernel(cfg, problem, scheduler).launch(
        grid=scheduler.count, block=threads, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, scheduler: LptScheduler[KeyTile]
) -> None:
    tile = scheduler.tile(problem.splits.work_id())
    if tile.exists:
        sweep(cfg, problem, tile)


@dataclass(frozen=True)
class Queries:
    """One tile of Q and of dO, and their statistics, in shared memory."""

    Q: cute.Tensor
    dO: cute.Tensor
    statistics: cute.Tensor

    @staticmethod
    def allocate(cfg: Config) -> "Queries":
        Q, dO = (backward.allocate(cfg, cfg.tile_q, width) for width in (cfg.width, cfg.width_v))
        return Queries(Q, dO, smem.allocate(Float32, smem.row_major((2, cfg.tile_q))))

    def start(
        self, loader: Loader, problem: Backward, tile: KeyTile, row: Int32, head: Int32
    ) -> None:
        """Start loading the Q tile at that row and head, with its dO and statistics."""
        loader.start(tile.q.matrix(problem.Q, head), row, self.Q)
        loader.start(tile.q.matrix(problem.dO, head), row, self.dO)
        loader.start(problem.statistics.matrix(tile.q, head), 0, self.statistics, column=row)

    def per_column(self, which: int, part: Int32, like: cute.Tensor) -> cute.Tensor:
        """LSE or sum_OdO for the part-th share of the queries."""
        share = fragments.tile_shape(like)[1]
        return copy.load_per_column(
            cute.local_tile(self.statistics[which, None], (share,), (part,)), like
        )


@cute.jit
def sweep(cfg: Config, problem: Backward, tile: KeyTile) -> None:
    """Loop over the Q tiles that see one key tile, and store its dK and dV."""
    q_blocks, team = tile.block_range(cfg.tile_q), backward.team(cfg)
    row_block, part = backward.place(cfg)
    key, share = tile.key + cfg.warp_rows * row_block, cfg.tile_q // team

    K, V = (backward.allocate(cfg, cfg.tile_k, width) for width in (cfg.width, cfg.width_v))
    all_dS = backward.allocate(cfg, cfg.tile_k, cfg.tile_q)
    all_P = backward.allocate(cfg, cfg.tile_k, cfg.tile_q) if cutlass.const_expr(team > 1) else None
    queries = Queries.allocate(cfg)
    dK, dV = (fragments.zeros(width // team, cfg.warp_rows) for width in (cfg.width, cfg.width_v))
    loader = Loader(32 * backward.warps(cfg))

    loader.start(tile.k.matrix(problem.K, tile.head_kv), tile.key, K)
    loader.start(tile.k.matrix(problem.V, tile.head_kv), tile.key, V)
    queries.start(loader, problem, tile, *q_blocks.at(0))

    for step in cutlass.range(q_blocks.count, unroll=1):
        row, head = q_blocks.at(step)
        scores = gradients.scores_by_key(problem, tile, step, key, share * part)
        loader.finish()  # Q and dO have arrived, and every warp has finished the last dQ

        S = mma.product(rows_of(K, cfg.warp_rows, row_block), rows_of(queries.Q, share, part))
        P = gradients.probabilities(scores, S, queries.per_column(Statistics.LSE, part, S))
        tile.transposed_mask.apply(P, key, row + share * part, hidden=0.0)
        dP = mma.product(rows_of(V, cfg.warp_rows, row_block), rows_of(queries.dO, share, part))
        sum_OdO = queries.per_column(Statistics.SUM_ODO, part, S)
        dS = gradients.softmax_backward(scores, scores.times_slope(P, S), dP, sum_OdO, to_drop=P)
        P_16 = fragments.rounded(P, cfg.dtype)

        mine = (cfg.warp_rows, share), (row_block, part)
        copy.store(dS, cute.local_tile(all_dS, *mine), by=copy.plain)
        if cutlass.const_expr(team > 1):
            copy.store(P_16, cute.local_tile(all_P, *mine), by=copy.plain)
            cute.arch.sync_threads()  # the team has written both halves
            P_16, dS = (
                rows_of(all_P, cfg.warp_rows, row_block),
                rows_of(all_dS, cfg.warp_rows, row_block),
            )

        mma.gemm(dV, P_16, rows_of(transposed(queries.dO), cfg.width_v // team, part))
        mma.gemm(dK, dS, rows_of(transposed(queries.Q), cfg.width // team, part))
        cute.arch.sync_threads()  # all of dS is there, and every warp has finished with Q and dO

        if step + 1 < q_blocks.count:
            queries.start(loader, problem, tile, *q_blocks.at(step + 1))
        if cutlass.const_expr(cfg.has("accumulate")):
            add_dQ(cfg, problem, tile, transposed(all_dS), K, row, head)

    backward.store(problem, tile, key, dK, dV, part)


@cute.jit
def add_dQ(
    cfg: Config,
    problem: Backward,
    tile: KeyTile,
    dS: cute.Tensor,
    K: cute.Tensor,
    row: Int32,
    head: Int32,
) -> None:
    """`dQ += dS K`, cut into blocks of 32 columns that the warps share out.

    The tiles may be wider than the head dim by a whole block, which has no place in dQ.
    """
    warps, across = backward.warps(cfg), cute.ceil_div(cfg.spec.head_dim, 32)
    height = 32 if cutlass.const_expr(cfg.tile_q // 32 * across >= warps) else 16
    blocks = cfg.tile_q // height * across
    for first in cutlass.range_constexpr(0, blocks, warps):
        block = Uint32(first + cute.arch.warp_idx())
        if first + warps <= blocks or block < blocks:
            down, right = Int32(block // across), Int32(block % across)
            dQ = mma.product(rows_of(dS, height, down), rows_of(transposed(K), 32, right))
            problem.dQ_sum.add(dQ, tile.q, row + height * down, head, 32 * right)
