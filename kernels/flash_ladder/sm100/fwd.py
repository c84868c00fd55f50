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
goes on to the next step.

The cost: 16 warps, and 256 queries a CTA, so short sequences leave much of it idle. And a CTA takes
one tile, so nothing runs under its first loads or its last stores.

    barrier          who arrives                   who waits        what becomes safe
    Q, K, V full     the load warp, then TMA       the MMA warp     an MMA reading the tile
    K, V empty       the tensor cores              the load warp    overwriting the slot
    and for each Q tile:
    S ready          the tensor cores              softmax          loading S
    S read           softmax                       the MMA warp     overwriting S
    scale ready      softmax                       correction       reading the rows' factors
    P and O ready    softmax and correction        the MMA warp     O += P V
    PV done          the tensor cores              softmax and      overwriting P and the factors;
                                                   correction       loading O
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile, Tiling
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables, varlen
from flash_ladder.hardware import fragments, smem
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm100 import forward, tensor_cores, tmem_map
from flash_ladder.sm100.forward import Maps
from flash_ladder.sm100.signals import BY_MMA, Signal
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES

# Warps 0 to 7 do softmax, four for each Q tile. The last two warps are idle.
CORRECTION, MMA, LOAD, WARPS = 8, 12, 13, 16
# Registers for each thread of a warpgroup. The four warpgroups have 512 between them.
SOFTMAX_REGISTERS, OTHER_REGISTERS = 216, 40


@dataclass(frozen=True)
class Shared:
    """What a CTA's warps share. Signals, P, O and `row_scale` come in twos, one for each Q tile."""

    cores: TensorCores
    Q: Channel
    K: Channel
    V: Channel
    row_scale: cute.Tensor
    """`(2, lane, row_block, Q tile)`: rescale factors, from a softmax to a correction thread."""
    S: cute.Tensor
    P: cute.Tensor
    O: cute.Tensor
    S_ready: Signal
    S_read: Signal
    scale_ready: Signal
    P_and_O_ready: Signal
    PV_done: Signal

    @staticmethod
    def open(cfg: Config, problem: Forward, maps: Maps) -> "Shared":
        arrivals = {"S_ready": BY_MMA, "PV_done": BY_MMA}
        arrivals |= {"S_read": 4, "scale_ready": 4, "P_and_O_ready": 8}
        signals = {name: Signal.open(each, count=2) for name, each in arrivals.items()}
        cores, tmem = tensor_cores.allocate(cfg, tmem_map.forward(cfg.width), problem.counter)
        Q, K, V = maps.open(cfg)
        row_scale = smem.allocate(Float32, cute.make_layout((2, 32, LANES // WARP_ROWS, 2)))
        return Shared(cores, Q, K, V, row_scale, **tmem, **signals)


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(Tiling.queries(problem.shape, cfg.tile_q))
    kernel(cfg, problem, Maps.of(problem, cfg, varlen.maps(cfg)), scheduler).launch(
        grid=scheduler.count, block=32 * WARPS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, maps: Maps, scheduler: LptScheduler[QueryTile]
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if tile.exists:
        shared = Shared.open(cfg, problem, maps)
        steps, warp = tile.block_range(cfg.tile_k).count, cute.arch.warp_idx()
        if warp < CORRECTION:
            cute.arch.setmaxregister_increase(SOFTMAX_REGISTERS)
            softmax_warp(cfg, problem, shared, tile, warp >> 2, warp & 3)
        else:
            cute.arch.setmaxregister_decrease(OTHER_REGISTERS)
            if warp < MMA:
                correction_warp(shared, steps, warp & 3)
            elif warp == MMA:
                mma_warp(shared, steps)
            elif warp == LOAD:
                load_warp(cfg, shared, tile)
        shared.cores.free()


@cute.jit
def load_warp(cfg: Config, shared: Shared, tile: QueryTile) -> None:
    """The load warp: have TMA load the two Q tiles, and then each step's K and V."""
    keys, ragged_maps = tile.block_range(cfg.tile_k), varlen.maps(cfg)
    for i in cutlass.range_constexpr(2):
        shared.Q.load(i, ragged_maps.coord(tile.q, tile.row + LANES * i, tile.head))
    for step in cutlass.range(keys.count, unroll=1):
        coord = ragged_maps.coord(tile.k, keys.start(step), tile.head_kv)
        shared.K.load(step, coord)
        shared.V.load(step, coord)


@cute.jit
def mma_warp(shared: Shared, steps: Int32) -> None:
    """The MMA warp: issue every GEMM of both Q tiles, with S one step ahead of P V."""
    for i in cutlass.range_constexpr(2):
        issue_S(shared, i, Int32(0))
    for step in cutlass.range(steps, unroll=1):
        for i in cutlass.range_constexpr(2):
            if step + 1 < steps:
                issue_S(shared, i, step + 1)
            issue_PV(shared, i, step)


def issue_S(shared: Shared, i: int, step: Int32) -> None:
    cores, K = shared.cores, shared.K
    shared.S_read[1 - i].wait(step if i == 1 else step - 1)  # the other Q tile had S last
    cores.gemm(shared.S, shared.Q.wait(i), K.wait(step))
    cores.commit(shared.S_ready[i].barrier)
    if i == 1:
        cores.commit(K.empty + K.slot(step))


def issue_PV(shared: Shared, i: int, step: Int32) -> None:
    cores, V = shared.cores, shared.V
    P, O = shared.P[None, None, i], shared.O[None, None, i]
    shared.P_and_O_ready[i].wait(step)
    cores.gemm(O, P, transposed(V.wait(step)), accumulate=step > 0)
    if i == 1:
        cores.commit(V.empty + V.slot(step))
    cores.commit(shared.PV_done[i].barrier)


@cute.jit
def softmax_warp(
    cfg: Config, problem: Forward, shared: Shared, tile: QueryTile, i: Int32, warp: Int32
) -> None:
    """A softmax warp: turn S into P for two blocks of 16 rows of Q tile `i`, then store their O."""
    cores, keys, lane = shared.cores, tile.block_range(cfg.tile_k), cute.arch.lane_idx()
    row_blocks = [2 * warp, 2 * warp + 1]
    rows = [tile.row + LANES * i + WARP_ROWS * row_block for row_block in row_blocks]
    softmax = [Softmax.start(problem.scores) for _ in row_blocks]

    for step in cutlass.range(keys.count, unroll=1):
        shared.S_ready[i].wait(step)
        S = [cores.load(rows_of(shared.S, WARP_ROWS, row_block)) for row_block in row_blocks]
        shared.S_read[i].arrive()

        for b in cutlass.range_constexpr(2):
            softmax[b].step(S[b], tile.mask, rows[b], keys.start(step))
        P = [fragments.rounded(part, cfg.dtype) for part in S]

        shared.PV_done[i].wait(step - 1)
        for b in cutlass.range_constexpr(2):
            cute.autovec_copy(softmax[b].row_scale, shared.row_scale[None, lane, row_blocks[b], i])
        shared.scale_ready[i].arrive()
        for b in cutlass.range_constexpr(2):
            cores.store(P[b], rows_of(shared.P[None, None, i], WARP_ROWS, row_blocks[b]))
        shared.P_and_O_ready[i].arrive()

    shared.PV_done[i].wait(keys.count - 1)
    for b in cutlass.range_constexpr(2):
        O = cores.load(rows_of(shared.O[None, None, i], WARP_ROWS, row_blocks[b]))
        bad_tables.check_tile(problem, tile, rows[b], softmax[b])
        epilogue.store(problem, tile, rows[b], softmax[b], O)


@cute.jit
def correction_warp(shared: Shared, steps: Int32, warp: Int32) -> None:
    """A correction warp: rescale its 32 rows of both O tiles whenever their maxima have risen."""
    row_scale, lane = cute.make_rmem_tensor(2, Float32), cute.arch.lane_idx()
    for n in cutlass.range(2 * steps, unroll=1):
        step, i = n >> 1, n & 1
        shared.scale_ready[i].wait(step)
        shared.PV_done[i].wait(step - 1)
        if step > 0:  # before that, there is no O
            for row_block in cutlass.range(2 * warp, 2 * warp + 2, unroll=1):
                cute.autovec_copy(shared.row_scale[None, lane, row_block, i], row_scale)
                if cute.arch.vote_any_sync(cute.arch.fmin(row_scale[0], row_scale[1]) < 1.0):
                    O = rows_of(shared.O[None, None, i], WARP_ROWS, row_block)
                    forward.rescale(shared.cores, O, row_scale)
        shared.P_and_O_ready[i].arrive()
