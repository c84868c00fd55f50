"""sm90_fwd_fp8: e4m3 WGMMA, and the V transpose that it needs.

With 8-bit operands the tensor cores do twice the work in the same time. That has three costs:

- WGMMA takes an 8-bit V only with its keys contiguous. So a small kernel first writes a copy of V
  that way round (`transpose_v`).
- P is rounded to four bits. Each tile has its own scale, so small ones survive
  (`FollowingSoftmax`).
- WGMMA adds these products in about 14 bits, and drops the rest. Over a long sequence O would come
  out too small. So each tile's `P V` starts from zero, and is added to O in fp32.

That sum takes the registers that the next S would need, so a warpgroup cannot overlap its own
softmax and GEMMs as in `sm90_fwd`. The other warpgroups fill the gaps, in ping-pong.

    barrier          who arrives                who waits        what becomes safe
    Q full           the producer, then TMA     the consumers    reading the tile and its work id
    K, V full        the producer, then TMA     the consumers    reading the tile
    Q, K, V empty    each consumer warp         the producer     overwriting the slot
    ping-pong        the warpgroup before       one warpgroup    issuing P V and the next S
"""

import itertools
from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile
from flash_ladder.common.softmax import Softmax
from flash_ladder.features import bad_tables, fp8, pack_gqa, transpose_v, varlen
from flash_ladder.features.fp8 import FollowingSoftmax
from flash_ladder.hardware import copy, fragments, tma, wgmma
from flash_ladder.hardware.channel import Channel, Source
from flash_ladder.hardware.fragments import WARP_ROWS, columns_from
from flash_ladder.hardware.smem import recast, rows_of
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.sm90 import forward, roles
from flash_ladder.sm90.persistent import PersistentScheduler

_LEAST_SCALE = 1e-30  # safely above what fp32 flushes to zero
_SIGN_BITS = 0x80808080 - 2**32  # the sign bits of four e4m3 in an int32
_SIGN_BARRIER = 4  # named barriers: one for each warpgroup, after those of `PingPongBarrier`


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    Q: Channel
    K: Channel
    V: Channel
    persistent: PersistentScheduler

    @staticmethod
    def open(
        cfg: Config, maps: tuple[Source, ...], problem: Forward, scheduler: LptScheduler
    ) -> "Shared":
        slots = cfg.resident_slots, cfg.slots, cfg.slots
        streams = (([source], count) for source, count in zip(maps, slots, strict=True))
        Q, K, V = Channel.open_all(*streams, consumer_warps=cfg.tile_q // WARP_ROWS)
        return Shared(Q, K, V, PersistentScheduler.beside(Q, problem.counter, scheduler))


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    transpose_v.launch(cfg, problem, stream)
    scheduler = LptScheduler.of(pack_gqa.tiling(cfg, problem))
    Q = pack_gqa.query_maps(cfg).for_loads(problem.Q, (cfg.tile_q, cfg.width))
    K = varlen.maps(cfg).for_loads(problem.K, (cfg.tile_k, cfg.width))
    V = TensorMap.for_loads(transpose_v.tiles(cfg, problem), (cfg.width_v, cfg.tile_k))
    ctas = cutlass.min(problem.shape.sm_count, scheduler.count)
    kernel(cfg, problem, (Q, K, V), scheduler).launch(
        grid=ctas, block=roles.threads(forward.consumers(cfg)), min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    maps: tuple,
    scheduler: LptScheduler[QueryTile],
) -> None:
    shared = Shared.open(cfg, maps, problem, scheduler)
    if roles.in_producer_group():
        roles.become_producer(forward.consumers(cfg), roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            produce(cfg, problem, shared, scheduler)
    else:
        warp = roles.become_consumer(forward.consumers(cfg), roles.is_busy(cfg))
        consume(cfg, problem, shared, scheduler, warp)


@cute.jit
def produce(
    cfg: Config, problem: Forward, shared: Shared, scheduler: LptScheduler[QueryTile]
) -> None:
    """The producer warp's loads. `t` counts Q tiles and `n` key tiles, here and in `consume`."""
    persistent = shared.persistent
    t, n = Int32(0), Int32(0)
    work_id = persistent.first()
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys = tile.block_range(cfg.tile_k)
        persistent.post(t, work_id)
        shared.Q.fill(t, tile.queries)
        for step in cutlass.range(keys.count, unroll=1):
            shared.K.load(n + step, tile.keys(keys.start(step)))
            shared.V.load(n + step, transpose_v.coord(problem, tile, keys.start(step)))
        t, n = t + 1, n + keys.count
        work_id = persistent.next()

    persistent.post(t, work_id)  # an id past the end tells the consumers that no tiles are left
    shared.Q.wake(t)


@cute.jit
def consume(
    cfg: Config, problem: Forward, shared: Shared, scheduler: LptScheduler[QueryTile], warp: Int32
) -> None:
    K, V, S = shared.K, shared.V, fragments.allocate(cfg.tile_k)
    pingpong = roles.PingPongBarrier.start(warp, forward.consumers(cfg))
    t, n = Int32(0), Int32(0)
    work_id = shared.persistent.read(t)
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys, (row, _) = tile.block_range(cfg.tile_k), tile.row_block(warp)
        Q, O = wgmma.my_rows(shared.Q.tiles(t)[0], warp), fragments.zeros(cfg.width_v)
        softmax = start_softmax(problem, tile, shared.Q.tiles(t)[0], warp)

        pingpong.wait()
        for step in cutlass.range(keys.count, unroll=1):
            wgmma.gemm(S, Q, K.wait(n + step))
            pingpong.arrive()
            wgmma.wait()
            K.release(n + step)
            softmax.step(S, tile.mask, row, keys.start(step))
            P, V_tile = transpose_v.quantize(S), V.wait(n + step)

            pingpong.wait()
            add_PV(O, softmax.row_scale, P, V_tile, S)
            V.release(n + step)
        pingpong.arrive()

        shared.Q.release(t)
        store(problem, scheduler.tile(work_id), warp, softmax, O)
        t, n = t + 1, n + keys.count
        work_id = shared.persistent.read(t)


@cute.jit
def start_softmax(problem: Forward, tile: QueryTile, Q: cute.Tensor, warp: Int32) -> Softmax:
    """Start a softmax whose scale includes Q's and K's descales.

    Softmax needs a positive scale. If this one is negative, Q is negated in shared memory instead.
    """
    scale = problem.scores.scale * descale(problem, tile, 0) * descale(problem, tile, 1)
    if scale < 0:
        words = recast(rows_of(Q, WARP_ROWS, warp), Int32)
        for i in cutlass.range(cute.arch.lane_idx(), cute.size(words), 32, unroll=1):
            words[i] ^= _SIGN_BITS
        tma.publish()
        cute.arch.barrier(barrier_id=_SIGN_BARRIER + (warp >> 2), number_of_threads=wgmma.THREADS)
    scale = cute.arch.fmax(cute.math.abs(scale), _LEAST_SCALE)
    return FollowingSoftmax.start(replace(problem.scores, scale=scale))


def descale(problem: Forward, tile: QueryTile, which: int) -> Float32:
    """This work tile's descale factor for Q, K or V, as `which` is 0, 1 or 2."""
    assert problem.descales is not None
    return problem.descales[which][tile.sequence, tile.head_kv]


def add_PV(
    O: cute.Tensor, row_scale: cute.Tensor, P: cute.Tensor, V: cute.Tensor, S: cute.Tensor
) -> None:
    """`O = O * row_scale + P V`. Once P is rounded, S's registers are free to take the product."""
    width = fragments.tile_shape(O)[1]
    PV = S if width >= fragments.tile_shape(S)[1] else fragments.allocate(width)
    at_once = fragments.tile_shape(PV)[1]
    for part in range(width // at_once):
        mine = columns_from(O, at_once * part, at_once)
        wgmma.gemm(PV, P, rows_of(V, at_once, part))
        wgmma.wait()
        for r, c in itertools.product(*map(range, fragments.shape(PV))):
            mine[r, c] = cute.math.fma(mine[r, c], row_scale[r], PV[r, c])


@cute.jit
def store(problem: Forward, tile: QueryTile, warp: Int32, softmax: Softmax, O: cute.Tensor) -> None:
    """Finish the softmax, and write O and LSE. Each thread stores its own runs of four columns."""
    row, head = tile.row_block(warp)
    bad_tables.check_tile(problem, tile, row, softmax)
    LSE = epilogue.finish(problem, softmax, O, head)
    fragments.scale(O, descale(problem, tile, 2))
    fp8.in_order(O)
    if row >= 0:
        copy.store_per_row(LSE, tile.q.vector(problem.LSE, head), row)
        for r in cutlass.range_constexpr(2):
            if row + fragments.row(r) < tile.q.length:
                line = tile.q.matrix(problem.O, head)[row + fragments.row(r), None]
                copy.store_runs(O[r, None], line, run=4)
