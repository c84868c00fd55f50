"""sm100_bwd_2cta: two CTAs share each MMA, and swap half of dS to halve the adds to dQ.

A pair (`sm100.pair`) keeps 256 keys, 128 in each CTA. Four of the five GEMMs have keys for rows, so
each CTA brings its own rows and half of B. Which half depends on the GEMM, so Q and dO each come in
two cuts. The fifth GEMM sums over the keys, and so needs them all:

                       its rows of A and D     its half of B
    S^T  = K Q^T       its 128 keys            64 of Q's rows
    dP^T = V dO^T      the same                64 of dO's rows
    dV  += P^T dO      the same                half of dO's columns
    dK  += dS^T Q      the same                half of Q's columns
    dQ   = dS K        64 of the queries       half of the columns of all 256 keys

For that one, each CTA needs the other's dS for its own 64 queries, so they swap those halves. It
then has half a tile of dQ, already summed over 256 keys, and adds half as much to global memory.
dK takes dS from TMEM, and runs while the swap is on its way:

    tensor cores    | dV | dP | S' | dK | dQ | dV' | dP' |          ' = the next step
    TMA                            |swap|

Both CTAs need all the statistics. Each loads half of them, and TMA multicasts that to both.

The cost: a third cut of the keys, and a buffer to send dS from. At dim 128 that leaves one slot for
each cut of Q and dO. And with dQ last, only dV runs while the reduce warps take it out of TMEM.

The compute and reduce warps are those of `sm100_bwd`. There is one more barrier:

    barrier       who arrives                        who waits       what becomes safe
    dS swapped    the MMA warp, then the other's TMA the MMA warp    dQ = dS K
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile, LptScheduler
from flash_ladder.features import gqa_order, varlen
from flash_ladder.hardware import cluster, copy, smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import select
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.sm100 import bwd, pair, tmem_map
from flash_ladder.sm100.bwd import Roles, Shared
from flash_ladder.sm100.pair import ColumnHalf, MulticastColumns
from flash_ladder.sm100.signals import Signal
from flash_ladder.sm100.tensor_cores import TensorCores, release
from flash_ladder.sm100.tmem_map import LANES
from flash_ladder.sm100.work_queue import Work

HALF = 64  # of a step's queries, which is also what a compute warp takes at a time
_OUTGOING = 2


@dataclass(frozen=True)
class SwappedScoreGradient:
    """dS, twice: all of this CTA's keys in TMEM, and both CTAs' for its queries in `buffer`."""

    cores: TensorCores
    tmem: cute.Tensor
    buffer: cute.Tensor
    """`(keys, queries, 3)`: the leader's keys, the follower's, and the half that is to be sent."""
    swapped: Signal

    def store(self, dS: cute.Tensor, block: Int32, part: int) -> None:
        """A compute warp: write its 16 keys of the queries of the CTA whose rank is `part`."""
        self.cores.store(dS, cute.local_tile(self.tmem, (WARP_ROWS, HALF // 2), (block, part)))
        where = select(pair.rank() == part, pair.rank(), Int32(_OUTGOING))
        copy.store(dS, self._rows(where, block), by=copy.stmatrix)

    def publish(self, block: Int32) -> None:
        """A compute warp: it has written both parts, so send the other CTA its own."""
        tma.publish()
        pair.send(
            self._rows(_OUTGOING, block), self._rows(pair.rank(), block), self.swapped.barrier
        )

    @cute.jit
    def expect(self) -> None:
        """The MMA warp: have `swapped` complete once the other CTA's half has landed."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.swapped.barrier, 2 * LANES * HALF)

    def _rows(self, where: Int32 | int, block: Int32) -> cute.Tensor:
        return rows_of(self.buffer[None, None, where], WARP_ROWS, block)


@dataclass(frozen=True)
class Channels:
    keys: Channel
    """This CTA's K and V, and its half of the columns of each CTA's K."""
    Q_rows: Channel
    Q_columns: Channel
    dO: Channel
    """Both its cuts, which are needed one straight after the other."""
    statistics: Channel


@dataclass(frozen=True)
class Maps:
    K: TensorMap
    V: TensorMap
    Q_rows: TensorMap
    dO_rows: TensorMap
    K_columns: ColumnHalf
    Q_columns: ColumnHalf
    dO_columns: ColumnHalf
    statistics: MulticastColumns

    @staticmethod
    def of(problem: Backward, cfg: Config) -> "Maps":
        maker, whole, half = varlen.maps(cfg), (LANES, cfg.width), (HALF, cfg.width)
        both = problem.statistics.tensor
        by_row = cute.make_tensor(both.iterator, cute.select(both.layout, mode=[1, 0, 2, 3]))
        return Maps(
            K=maker.for_loads(problem.K, whole),
            V=maker.for_loads(problem.V, whole),
            Q_rows=maker.for_loads(problem.Q, half),
            dO_rows=maker.for_loads(problem.dO, half),
            K_columns=ColumnHalf.of(maker, problem.K, whole),
            Q_columns=ColumnHalf.of(maker, problem.Q, whole),
            dO_columns=ColumnHalf.of(maker, problem.dO, whole),
            statistics=MulticastColumns.of(maker, by_row, cfg.tile_q),
        )

    def open(
        self, cfg: Config, cores: TensorCores, tmem: cute.Tensor
    ) -> tuple[Channels, SwappedScoreGradient]:
        swapped = Signal.open(1)
        channels = Channel.open_all(
            ([self.K, self.V, self.K_columns, self.K_columns], 1),
            ([self.Q_rows], cfg.slots),
            ([self.Q_columns], cfg.slots),
            ([self.dO_rows, self.dO_columns], cfg.slots),
            ([self.statistics], 2),
            consumer_warps=1,
        )
        buffer = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (LANES, HALF, 3)))
        return Channels(*channels), SwappedScoreGradient(cores, tmem, buffer, swapped)


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = gqa_order.key_tiles(cfg, problem, varlen.for_ragged_maps(cfg, problem.shape))
    pairs = cutlass.min(problem.shape.sm_count // pair.SIZE, scheduler.count)
    kernel(cfg, problem, Maps.of(problem, cfg), scheduler).launch(
        **pair.shape(pairs), block=32 * bwd.WARPS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: LptScheduler[KeyTile]
) -> None:
    layout = tmem_map.backward_2cta(cfg.width, cfg.width_v)
    shared = Shared.open(cfg, problem, maps, scheduler, layout)
    cluster.sync()  # the other CTA's barriers are set up too
    bwd.take_roles(
        problem, shared, Roles(load_warp, mma_warp, bwd.reduce_warp), LANES * pair.rank()
    )


@cute.jit
def load_warp(problem: Backward, shared: Shared, work: Work[KeyTile]) -> None:
    """The load warp: have TMA load this CTA's cuts of the keys, and of each step's queries."""
    channels, tile, rank = shared.channels, work.tile, pair.rank()
    q_blocks = tile.block_range(problem.scores.cfg.tile_q)
    mine, *of_each = (tile.k.coord(tile.key + LANES * cta, tile.head_kv) for cta in (rank, 0, 1))
    channels.keys.load(work.t, mine, mine, *of_each)
    for step in cutlass.range(work.steps, unroll=1):
        (row, head), n = q_blocks.at(step), work.n + step
        all_rows, my_rows = tile.q.coord(row, head), tile.q.coord(row + HALF * rank, head)
        channels.Q_rows.load(n, my_rows)
        channels.statistics.load(n, problem.statistics.coord(tile.q, row, head))
        channels.dO.load(n, my_rows, all_rows)
        channels.Q_columns.load(n, all_rows)


@cute.jit
def mma_warp(shared: Shared, work: Work[KeyTile]) -> None:
    """Each CTA's MMA warp: issue a step's GEMMs, or as the follower let the leader do so."""
    cores, channels, dS = shared.cores, shared.channels, shared.dS
    K, V, *K_columns = channels.keys.wait_all(work.t)
    issue_S(shared, K, work.n)

    for step in cutlass.range(work.steps, unroll=1):
        n = work.n + step
        dO_rows, dO_columns = channels.dO.wait_all(n)
        shared.P_ready.wait(n)
        cores.gemm(shared.dV, shared.P, transposed(dO_columns), accumulate=step > 0)
        cores.commit(shared.P_used.barrier)

        shared.dQ_read.wait(n - 1)  # dK came before dQ, so it has finished with dS too
        cores.gemm(shared.dP, V, dO_rows)
        cores.commit(shared.dP_ready.barrier)
        release(cores, channels.dO, n)

        shared.P_used.wait(n)
        if step + 1 < work.steps:
            issue_S(shared, K, n + 1)

        dS.expect()
        shared.dS_ready.wait(n)
        cores.gemm(shared.dK, dS.tmem, transposed(channels.Q_columns.wait(n)), accumulate=step > 0)
        release(cores, channels.Q_columns, n)
        release(cores, channels.statistics, n)  # both CTAs' compute warps had them before dS

        dS.swapped.wait(n)
        for cta in cutlass.range_constexpr(pair.SIZE):
            its_dS = transposed(dS.buffer[None, None, cta])
            cores.gemm(shared.dQ.tmem, its_dS, transposed(K_columns[cta]), accumulate=cta > 0)
        cores.commit(shared.dQ_ready.barrier)
    release(cores, channels.keys, work.t)
    cores.commit(shared.all_done.barrier)


def issue_S(shared: Shared, K: cute.Tensor, n: Int32) -> None:
    shared.cores.gemm(shared.S, K, shared.channels.Q_rows.wait(n))
    shared.cores.commit(shared.S_ready.barrier)
    release(shared.cores, shared.channels.Q_rows, n)
