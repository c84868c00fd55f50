"""sm100_fwd: load, MMA, softmax and correction warps; two Q tiles in flight; P fed from TMEM.

An MMA needs only one thread, so one MMA warp issues them all. It keeps the tensor cores busy with
one Q tile while the softmax warps work on the other:

    tensor cores    | S0 | S1 | S0' |  P0 V  | S1' |  P1 V  |          ' = the next step
    softmax 0            |  S0 to P0 |  S0' to P0'  |
    softmax 1                 |    S1 to P1     |  S1' to P1'  |

Softmax takes all of S into registers at once, so the two tiles can share one S in TMEM. P goes back
to TMEM, from where an MMA takes it with no trip through shared memory.

A row's maximum is raised only when a score passes it by more than the rescale threshold
(`Config.rescale_threshold`). When that happens, the correction warpgroup rescales O, while softmax
goes on to the next step. Some exponentials go by polynomial (`sm100.exponential`).

CTAs are persistent (`sm100.work_queue`), so the next work tile's loads and first GEMMs run under
this one's stores. As on Hopper, the loop is the same for every option: it asks the work tile where
its rows lie, and softmax applies the softcap, the mods and dropout.

The cost: 16 warps, and 256 queries a CTA, so short sequences leave much of it idle.

    barrier          who arrives                   who waits        what becomes safe
    Q, K, V full     the load warp, then TMA       the MMA warp     an MMA reading the tile
    Q, K, V empty    the tensor cores              the load warp    overwriting the slot
    and for each Q tile:
    S ready          the tensor cores              softmax          loading S
    S read           softmax                       the MMA warp     overwriting S
    scale ready      softmax                       correction       rescaling O by the rows' factors
    P and O ready    softmax and correction        the MMA warp     O += P V
    PV done          the tensor cores              softmax          overwriting P and the factors;
                                                                    loading O
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.recompute import afresh
from flash_ladder.common.scheduler import LptScheduler, QueryTile
from flash_ladder.features import pack_gqa, paged_kv
from flash_ladder.hardware import fragments
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm100 import epilogue, exponential, forward, tensor_cores, tmem_map
from flash_ladder.sm100.forward import Maps, RowScales
from flash_ladder.sm100.signals import BY_MMA, Signal
from flash_ladder.sm100.tensor_cores import TensorCores, release
from flash_ladder.sm100.tmem_map import LANES
from flash_ladder.sm100.work_queue import Work, WorkQueue

# Warps 0 to 7 do softmax, four for each Q tile. The last two warps are idle.
CORRECTION, MMA, LOAD, WARPS = 8, 12, 13, 16
# Registers for each thread of a warpgroup. The four warpgroups have 512 between them.
SOFTMAX_REGISTERS, CORRECTION_REGISTERS, OTHER_REGISTERS = 216, 32, 48


@dataclass(frozen=True)
class Shared:
    """What a CTA's warps share. Signals, P and O come in twos, one for each Q tile."""

    q_tiles: cutlass.Constexpr[int]
    cores: TensorCores
    queue: WorkQueue
    row_scales: RowScales
    Q: Channel
    K: Channel
    V: Channel
    S: cute.Tensor
    P: cute.Tensor
    O: cute.Tensor
    S_ready: Signal
    S_read: Signal
    scale_ready: Signal
    P_and_O_ready: Signal
    PV_done: Signal

    @staticmethod
    def open(
        cfg: Config, problem: Forward, maps: Maps, scheduler: LptScheduler[QueryTile], ctas: int = 1
    ) -> "Shared":
        arrivals = {"S_ready": BY_MMA, "PV_done": BY_MMA}
        arrivals |= {"S_read": 4, "scale_ready": 4, "P_and_O_ready": 8}
        signals = {name: Signal.open(each, count=2) for name, each in arrivals.items()}
        q_tiles, layout = cfg.tile_q // (ctas * LANES), tmem_map.forward(cfg.width_v, cfg.tile_k)
        cores, tmem = tensor_cores.allocate(cfg, layout, problem.counter, ctas)
        queue = WorkQueue.open(scheduler, cfg.tile_k, problem.counter, 4 * q_tiles + 6, ctas)
        row_scales, (Q, K, V) = RowScales.open(), maps.open(cfg, q_tiles)
        return Shared(q_tiles, cores, queue, row_scales, Q, K, V, **tmem, **signals)


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(pack_gqa.tiling(cfg, problem))
    maps = Maps.of(problem, cfg, pack_gqa.query_maps(cfg), paged_kv.key_maps(cfg))
    ctas = cutlass.min(problem.shape.sm_count, scheduler.count)
    kernel(cfg, problem, maps, scheduler).launch(
        grid=ctas, block=32 * WARPS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, maps: Maps, scheduler: LptScheduler[QueryTile]
) -> None:
    take_roles(cfg, problem, Shared.open(cfg, problem, maps, scheduler), load_warp, 0)


@cute.jit
def take_roles(
    cfg: Config, problem: Forward, shared: Shared, loads: cutlass.Constexpr, above: Int32 | int
) -> None:
    """Give each warp its role, for one work tile after another.

    `above` is how many of a work tile's Q tiles come before this CTA's. Only a pair has any.
    """
    queue, warp = shared.queue, cute.arch.warp_idx()
    if warp < CORRECTION:
        cute.arch.setmaxregister_increase(SOFTMAX_REGISTERS)
        if warp < 4 * shared.q_tiles:
            queue.run(softmax_warp, (problem, shared, above, warp >> 2, warp & 3))
    elif warp < MMA:
        cute.arch.setmaxregister_decrease(CORRECTION_REGISTERS)
        queue.run(correction_warp, (shared, warp & 3))
    else:
        cute.arch.setmaxregister_decrease(OTHER_REGISTERS)
        if warp == MMA:
            queue.run(mma_warp, (shared,))
        elif warp == LOAD:
            queue.run(loads, (cfg, shared), posts=True)
    shared.cores.free()


@cute.jit
def load_warp(cfg: Config, shared: Shared, work: Work[QueryTile]) -> None:
    """The load warp: have TMA load Q, K and V. K runs a step ahead of V, as S does of P V."""
    tile = work.tile
    keys = tile.block_range(cfg.tile_k)
    shared.K.load(work.n, tile.keys(keys.start(0)))  # K's slot comes free before Q's
    for i in cutlass.range_constexpr(shared.q_tiles):
        shared.Q.load(shared.q_tiles * work.t + i, replace(tile, row=tile.row + LANES * i).queries)
    for step in cutlass.range(work.steps, unroll=1):
        if step + 1 < work.steps:
            shared.K.load(work.n + step + 1, tile.keys(keys.start(step + 1)))
        shared.V.load(work.n + step, tile.keys(keys.start(step)))


@cute.jit
def mma_warp(shared: Shared, work: Work[QueryTile]) -> None:
    """The MMA warp: issue every GEMM of both Q tiles, with S one step ahead of P V."""
    for i in cutlass.range_constexpr(shared.q_tiles):
        issue_S(shared, work, i, work.n)
    for step in cutlass.range(work.steps, unroll=1):
        for i in cutlass.range_constexpr(shared.q_tiles):
            if step + 1 < work.steps:
                issue_S(shared, work, i, work.n + step + 1)
            else:  # the next work tile's Q may load
                release(shared.cores, shared.Q, i)
            issue_PV(shared, work, i, work.n + step)


def issue_S(shared: Shared, work: Work[QueryTile], i: int, n: Int32) -> None:
    cores, K, last = shared.cores, shared.K, shared.q_tiles - 1
    shared.S_read[last - i].wait(n if i == 1 else n - 1)  # the other Q tile had S last
    Q = shared.Q.wait(shared.q_tiles * work.t + i)
    cores.gemm(shared.S, Q, K.wait(n))
    cores.commit(shared.S_ready[i].barrier)
    if i == last:
        release(cores, K, n)


def issue_PV(shared: Shared, work: Work[QueryTile], i: int, n: Int32) -> None:
    cores, V = shared.cores, shared.V
    P, O = shared.P[None, None, i], shared.O[None, None, i]
    shared.P_and_O_ready[i].wait(n)
    cores.gemm(O, P, transposed(V.wait(n)), accumulate=n > work.n)
    if i == shared.q_tiles - 1:
        release(cores, V, n)
    cores.commit(shared.PV_done[i].barrier)


@cute.jit
def softmax_warp(
    problem: Forward, shared: Shared, above: Int32, i: Int32, warp: Int32, work: Work[QueryTile]
) -> None:
    """A softmax warp: turn S into P for two blocks of 16 rows of Q tile `i`, then store their O."""
    cfg, cores, tile = problem.scores.cfg, shared.cores, work.tile
    keys, blocks = tile.block_range(cfg.tile_k), [2 * warp, 2 * warp + 1]
    in_tile = [(above + i) * (LANES // WARP_ROWS) + block for block in blocks]
    rows, heads = zip(*map(tile.row_block, in_tile), strict=True)
    scores = [problem.scores.at(sequence=tile.sequence, head=head) for head in heads]
    softmax = [exponential.start_softmax(each) for each in scores]

    for step in cutlass.range(work.steps, unroll=1):
        shared.S_ready[i].wait(work.n + step)
        S = [cores.load(rows_of(shared.S, WARP_ROWS, block)) for block in blocks]
        shared.S_read[i].arrive()

        for b in cutlass.range_constexpr(2):
            row = afresh(cfg, rows[b])
            softmax[b].step(S[b], tile.mask, row, keys.start(step), keys.is_partial(step))
        P = [fragments.rounded(part, cfg.dtype) for part in S]

        shared.PV_done[i].wait(work.n + step - 1)
        for b in cutlass.range_constexpr(2):
            shared.row_scales.write(softmax[b].row_scale, blocks[b], i)
        shared.scale_ready[i].arrive()
        for b in cutlass.range_constexpr(2):
            cores.store(P[b], rows_of(shared.P[None, None, i], WARP_ROWS, blocks[b]))
        shared.P_and_O_ready[i].arrive()

    shared.PV_done[i].wait(work.n + work.steps - 1)
    for b in cutlass.range_constexpr(2):
        O = cores.load(rows_of(shared.O[None, None, i], WARP_ROWS, blocks[b]))
        epilogue.store(problem, tile, in_tile[b], softmax[b], O)


@cute.jit
def correction_warp(shared: Shared, warp: Int32, work: Work[QueryTile]) -> None:
    """A correction warp: rescale its 32 rows of both O tiles whenever their maxima have risen."""
    for turn in cutlass.range(shared.q_tiles * work.steps, unroll=1):
        step, i = turn // shared.q_tiles, turn % shared.q_tiles
        shared.scale_ready[i].wait(work.n + step)  # softmax has seen the last P V finish
        if step > 0:  # before that, there is no O
            for block in cutlass.range(2 * warp, 2 * warp + 2, unroll=1):
                row_scale = shared.row_scales.read(block, i)
                if cute.arch.vote_any_sync(cute.arch.fmin(row_scale[0], row_scale[1]) < 1.0):
                    O = rows_of(shared.O[None, None, i], WARP_ROWS, block)
                    forward.rescale(shared.cores, O, row_scale)
        shared.P_and_O_ready[i].arrive()
