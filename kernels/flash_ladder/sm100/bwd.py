"""sm100_bwd: load, MMA, compute and reduce warps, with every accumulator in TMEM.

A CTA keeps 128 keys and streams queries past them, 128 at a time. As on Hopper, CTAs are
persistent, the queries come in an order that suits L2 (`features.gqa_order`), and S, P, dP and dS
are transposed: keys by queries. The MMA warp issues all five GEMMs, in an order that overlaps them
with the compute warps and the dQ reduce warps:

    tensor cores    | dV | dP | S' | dQ | dK | dV' | dP' |          ' = the next step
    compute                   | dS |   P'    |           | dS' |
    reduce                              | send dQ  |

dK and dV stay in TMEM for the whole loop. That leaves no room for the rest, so P overwrites S, and
dQ overwrites dP (`tmem_map.backward`). dS goes through shared memory, since dQ needs it the other
way round and an MMA cannot transpose what is in TMEM.

The cost: nothing in TMEM has a second buffer, so most of the barriers below guard a change of
owner. dQ's adds land in any order, so its last bit can differ from run to run.

    barrier        who arrives               who waits            what becomes safe
    tiles full     the load warp, then TMA   MMA, or compute      reading the tile
    tiles empty    the tensor cores          the load warp        overwriting the slot
    S ready        the tensor cores          compute              loading S
    P ready        compute                   the MMA warp         dV += P dO
    P used         the tensor cores          the MMA warp         the next S overwriting P
    dP ready       the tensor cores          compute              loading dP; overwriting dS
    dS ready       compute                   the MMA warp         dK; dQ overwriting dP
    dQ ready       the tensor cores          reduce               loading dQ
    dQ read        reduce                    the MMA warp         the next dP overwriting dQ
    all done       the tensor cores          compute              loading dK and dV
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.gradients import LSE, sum_OdO
from flash_ladder.common.problem import Backward
from flash_ladder.common.recompute import afresh
from flash_ladder.common.scheduler import KeyTile, LptScheduler
from flash_ladder.features import gqa_order, varlen
from flash_ladder.hardware import tma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm100 import tensor_cores, tmem_map
from flash_ladder.sm100.backward import Maps, part_width
from flash_ladder.sm100.dq import DQ
from flash_ladder.sm100.signals import BY_MMA, Signal
from flash_ladder.sm100.tensor_cores import TensorCores, release
from flash_ladder.sm100.tmem_map import LANES, TmemMap
from flash_ladder.sm100.work_queue import Work, WorkQueue

# Warps 0 to 7 compute. The last two warps are idle.
REDUCE, MMA, LOAD, WARPS = 8, 12, 13, 16
# Registers for each thread of a warpgroup. The four warpgroups have 512 between them.
COMPUTE_REGISTERS, REDUCE_REGISTERS, OTHER_REGISTERS = 192, 88, 40


@dataclass(frozen=True)
class Shared:
    """What a CTA's warps share."""

    cores: TensorCores
    queue: WorkQueue
    channels: Any
    dS: Any
    """These two are `backward.Channels` and `backward.ScoreGradient`, or `sm100_bwd_2cta`'s."""
    dQ: DQ
    S: cute.Tensor
    P: cute.Tensor
    dP: cute.Tensor
    dV: cute.Tensor
    dK: cute.Tensor
    S_ready: Signal
    P_ready: Signal
    P_used: Signal
    dP_ready: Signal
    dS_ready: Signal
    dQ_ready: Signal
    dQ_read: Signal
    all_done: Signal

    @staticmethod
    def open(
        cfg: Config, problem: Backward, maps: Any, scheduler: LptScheduler[KeyTile], layout: TmemMap
    ) -> "Shared":
        by_MMA = dict.fromkeys(("S_ready", "P_used", "dP_ready", "dQ_ready", "all_done"), BY_MMA)
        arrivals = by_MMA | {"P_ready": 8, "dS_ready": 8, "dQ_read": 4}
        signals = {name: Signal.open(count) for name, count in arrivals.items()}
        ctas = cfg.tile_k // LANES
        cores, tmem = tensor_cores.allocate(cfg, layout, problem.counter, ctas)
        queue = WorkQueue.open(scheduler, cfg.tile_q, problem.counter, LOAD + 1, ctas)
        channels, dS = maps.open(cfg, cores, tmem.pop("dS", None))
        return Shared(cores, queue, channels, dS, DQ.open(cfg, tmem.pop("dQ")), **tmem, **signals)


class Roles(NamedTuple):
    """The roles in which the SM100 backwards differ. Their compute warps are all the same."""

    load: Callable[..., None]
    mma: Callable[..., None]
    reduce: Callable[..., None]


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = gqa_order.key_tiles(cfg, problem, varlen.for_ragged_maps(cfg, problem.shape))
    launch_persistent(kernel, cfg, problem, scheduler, stream)


def launch_persistent(
    kernel: Any, cfg: Config, problem: Backward, scheduler: LptScheduler[KeyTile], stream: CUstream
) -> None:
    ctas = cutlass.min(problem.shape.sm_count, scheduler.count)
    kernel(cfg, problem, Maps.of(problem, cfg, varlen.maps(cfg)), scheduler).launch(
        grid=ctas, block=32 * WARPS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: LptScheduler[KeyTile]
) -> None:
    layout = tmem_map.backward(cfg.width, cfg.width_v, cfg.tile_q)
    shared = Shared.open(cfg, problem, maps, scheduler, layout)
    take_roles(problem, shared, Roles(load_warp, mma_warp, reduce_warp), 0)


@cute.jit
def take_roles(
    problem: Backward, shared: Shared, roles: cutlass.Constexpr[Roles], above: Int32 | int
) -> None:
    """Give each warp its role, for one work tile after another.

    `above` is how many of a work tile's keys come before this CTA's. Only a pair has any.
    """
    queue, warp = shared.queue, cute.arch.warp_idx()
    if warp < REDUCE:
        cute.arch.setmaxregister_increase(COMPUTE_REGISTERS)
        queue.run(compute_warp, (problem, shared, above, tensor_cores.row_block_of(warp)))
    elif warp < MMA:
        cute.arch.setmaxregister_decrease(REDUCE_REGISTERS)
        queue.run(roles.reduce, (problem, shared, warp & 3))
        tma.wait_for_stores()  # shared memory must outlive the adds that read it
    else:
        cute.arch.setmaxregister_decrease(OTHER_REGISTERS)
        if warp == MMA:
            queue.run(roles.mma, (shared,))
        elif warp == LOAD:
            queue.run(roles.load, (problem, shared), posts=True)
    shared.cores.free()


@cute.jit
def load_warp(problem: Backward, shared: Shared, work: Work[KeyTile]) -> None:
    """The load warp: have TMA load K and V once, and then each step's Q, statistics and dO."""
    channels, tile = shared.channels, work.tile
    q_blocks = tile.block_range(problem.scores.cfg.tile_q)
    channels.keys.load(work.t, tile.keys, tile.keys)
    for step in cutlass.range(work.steps, unroll=1):
        (row, head), n = q_blocks.at(step), work.n + step
        channels.Q.load(n, tile.q.coord(row, head))
        channels.statistics.load(n, problem.statistics.coord(tile.q, row, head))
        channels.dO.load(n, tile.q.coord(row, head))


@cute.jit
def mma_warp(shared: Shared, work: Work[KeyTile]) -> None:
    """The MMA warp: issue each step's five GEMMs, as soon as their operands are ready."""
    cores, channels, dS = shared.cores, shared.channels, shared.dS.buffer
    K, V = channels.keys.wait_all(work.t)
    cores.gemm(shared.S, K, channels.Q.wait(work.n))
    cores.commit(shared.S_ready.barrier)

    for step in cutlass.range(work.steps, unroll=1):
        n = work.n + step
        dO = channels.dO.wait(n)
        shared.P_ready.wait(n)
        cores.gemm(shared.dV, shared.P, transposed(dO), accumulate=step > 0)
        cores.commit(shared.P_used.barrier)

        shared.dQ_read.wait(n - 1)
        cores.gemm(shared.dP, V, dO)
        cores.commit(shared.dP_ready.barrier)
        release(cores, channels.dO, n)

        shared.P_used.wait(n)  # dP keeps the tensor cores busy meanwhile
        if step + 1 < work.steps:
            cores.gemm(shared.S, K, channels.Q.wait(n + 1))
            cores.commit(shared.S_ready.barrier)

        shared.dS_ready.wait(n)
        shared.dQ.gemm(cores, transposed(dS), K)
        cores.commit(shared.dQ_ready.barrier)
        cores.gemm(shared.dK, dS, transposed(channels.Q.tiles(n)[0]), accumulate=step > 0)
        release(cores, channels.Q, n)
        release(cores, channels.statistics, n)  # compute had them before dS
    release(cores, channels.keys, work.t)
    cores.commit(shared.all_done.barrier)


@cute.jit
def compute_warp(
    problem: Backward, shared: Shared, above: Int32, block: Int32, work: Work[KeyTile]
) -> None:
    """A compute warp: make P and dS for 16 keys, and at the end write their dK and dV."""
    cfg, cores, tile = problem.scores.cfg, shared.cores, work.tile
    q_blocks, key = tile.block_range(cfg.tile_q), tile.key + above + WARP_ROWS * block
    width = part_width(cfg)
    parts = cfg.tile_q // width

    for step in cutlass.range(work.steps, unroll=1):
        n, row = work.n + step, q_blocks.at(step)[0]
        scores = [
            gradients.scores_by_key(problem, tile, step, key, width * i) for i in range(parts)
        ]
        statistics = shared.channels.statistics.wait(n)
        weights = []

        shared.S_ready.wait(n)
        for i in cutlass.range_constexpr(parts):
            S = cores.load(cute.local_tile(shared.S, (WARP_ROWS, width), (block, i)))
            P = gradients.probabilities(scores[i], S, LSE(rows_of(statistics, width, i), S))
            tile.transposed_mask.apply(P, key, row + width * i, hidden=0.0)
            my_P = cute.local_tile(shared.P, (WARP_ROWS, width // 2), (block, i))
            cores.store(gradients.dropped(scores[i], P), my_P)
            weights += [scores[i].times_slope(P, S)]
        shared.P_ready.arrive()

        same_key = afresh(cfg, key)
        scores = [each.at(key=same_key) for each in scores]
        shared.dP_ready.wait(n)
        for i in cutlass.range_constexpr(parts):
            dP = cores.load(cute.local_tile(shared.dP, (WARP_ROWS, width), (block, i)))
            sums = sum_OdO(rows_of(statistics, width, i), dP)
            shared.dS.store(gradients.softmax_backward(scores[i], weights[i], dP, sums), block, i)
        shared.dS.publish(block)
        shared.dS_ready.arrive()

    shared.all_done.wait(work.t)
    gradients.store_dV(problem, tile, cores.load(rows_of(shared.dV, WARP_ROWS, block)), key)
    for column in cutlass.range_constexpr(0, cfg.width, 128):  # more would not fit in registers
        width = min(cfg.width - column, 128)
        dK = cute.local_tile(shared.dK, (WARP_ROWS, width), (block, column // width))
        gradients.store_dK(problem, tile, cores.load(dK), key, column)


@cute.jit
def reduce_warp(problem: Backward, shared: Shared, warp: Int32, work: Work[KeyTile]) -> None:
    """A dQ reduce warp: take two blocks of each dQ out of TMEM, for TMA to add to its sum."""
    tile, dQ = work.tile, shared.dQ
    q_blocks = tile.block_range(dQ.cfg.tile_q)
    for step in cutlass.range(work.steps, unroll=1):
        first_row, head = q_blocks.at(step)
        shared.dQ_ready.wait(work.n + step)
        for i in cutlass.range_constexpr(2):
            block = dQ.blocks(warp)[i]
            row, count = first_row + block.row, dQ.count(block)
            part = shared.cores.load(block.lanes)
            if cutlass.const_expr(i == 1):
                shared.dQ_read.arrive()
            total = problem.dQ_sum.at(tile.q, row, head, block.column)
            if row < tile.q.length:
                tma.add(dQ.stage(part, warp), total.toint(), count)
