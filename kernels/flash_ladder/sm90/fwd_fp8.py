"""sm90_fwd_fp8: e4m3 WGMMA, and the V transpose that it needs.

With 8-bit operands the tensor cores do twice the work in the same time. That has three costs:

- WGMMA takes an 8-bit V only with its keys contiguous. So two spare warps turn each tile round in
  shared memory (`transpose_v`).
- P is rounded to four bits. Each tile has its own scale, so small ones survive
  (`FollowingSoftmax`).
- WGMMA adds these products in about 14 bits, and drops the rest. Over a long sequence O would come
  out too small. So each tile's `P V` starts from zero, and is added to O in fp32.

That sum takes the registers that the next S would need, so a warpgroup cannot overlap its own
softmax and GEMMs as in `sm90_fwd`. The other warpgroups fill the gaps, in ping-pong.

    barrier             who arrives                who waits          what becomes safe
    Q full              the producer, then TMA     all other warps    reading Q and its work id
    KV full             the producer, then TMA     all other warps    reading K and V
    Q, KV empty         each of those warps        the producer       overwriting the slot
    transposed full     each transposing warp      the consumers      reading the transposed V
    transposed empty    each consumer warp         those warps        overwriting the slot
    ping-pong           the warpgroup before       one warpgroup      issuing P V and the next S
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common import epilogue
from flash_ladder.common.config import Config
from flash_ladder.common.mask import BlockRange, Mask
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile
from flash_ladder.common.softmax import Scores, Softmax
from flash_ladder.features import bad_tables, fp8, pack_gqa, paged_kv, transpose_v
from flash_ladder.features.fp8 import FollowingSoftmax
from flash_ladder.features.transpose_v import KeysAndValues
from flash_ladder.hardware import copy, fragments, tma, wgmma
from flash_ladder.hardware.channel import Channel, Source
from flash_ladder.hardware.fragments import WARP_ROWS, columns_from
from flash_ladder.hardware.smem import recast, rows_of
from flash_ladder.sm90 import forward, roles
from flash_ladder.sm90.persistent import PersistentScheduler

_LEAST_SCALE = 1e-30  # safely above what fp32 flushes to zero
_SIGN_BITS = 0x80808080 - 2**32  # the sign bits of four e4m3 in an int32
_FIRST_BARRIER = 5  # named barriers: one for each warpgroup, after those of `PingPongBarrier`


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    Q: Channel
    KV: KeysAndValues
    persistent: PersistentScheduler

    @staticmethod
    def open(
        cfg: Config, maps: tuple[Source, ...], problem: Forward, scheduler: LptScheduler
    ) -> "Shared":
        readers = cfg.tile_q // WARP_ROWS + transpose_v.WARPS  # of each work id
        (Q,) = Channel.open_all((maps[:1], cfg.resident_slots), consumer_warps=readers)
        KV = KeysAndValues.open(cfg, maps[1], maps[2])
        return Shared(Q, KV, PersistentScheduler.beside(Q, problem.counter, scheduler))


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(pack_gqa.tiling(cfg, problem))
    ctas = cutlass.min(problem.shape.sm_count, scheduler.count)
    kernel(cfg, problem, tensor_maps(cfg, problem), scheduler).launch(
        grid=ctas, block=roles.threads(forward.consumers(cfg)), min_blocks_per_mp=1, stream=stream
    )


def tensor_maps(cfg: Config, problem: Forward) -> tuple[Source, ...]:
    Q = pack_gqa.query_maps(cfg).for_loads(problem.Q, (cfg.tile_q, cfg.width))
    K = paged_kv.key_maps(cfg).for_loads(problem.K, (cfg.tile_k, cfg.width))
    if cfg.has("v_by_key"):
        return Q, K, transpose_v.ByKey.of(cfg, problem.V)
    return Q, K, paged_kv.key_maps(cfg).for_loads(problem.V, (cfg.tile_k, cfg.width_v))


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    maps: tuple,
    scheduler: LptScheduler[QueryTile],
) -> None:
    shared = Shared.open(cfg, maps, problem, scheduler)
    if roles.in_producer_group():
        roles.become_producer(forward.consumers(cfg), busy=True)
        if cute.arch.warp_idx() == 0:
            produce(cfg, shared, scheduler)
        elif cute.arch.warp_idx() >= 4 - transpose_v.WARPS:
            transpose_values(cfg, shared, scheduler)
    else:
        warp = roles.become_consumer(forward.consumers(cfg), busy=True)
        consume(cfg, problem, shared, scheduler, warp)


@cute.jit
def produce(cfg: Config, shared: Shared, scheduler: LptScheduler[QueryTile]) -> None:
    """The producer warp's loads. `t` counts Q tiles and `n` key tiles, here and in every warp."""
    persistent = shared.persistent
    t, n = Int32(0), Int32(0)
    work_id = persistent.first()
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        keys = tile.block_range(cfg.tile_k)
        persistent.post(t, work_id)
        shared.Q.fill(t, tile.queries)
        for step in cutlass.range(keys.count, unroll=1):
            coord = tile.keys(keys.start(step))
            shared.KV.loaded.load(n + step, coord, coord)
        t, n = t + 1, n + keys.count
        work_id = persistent.next()

    persistent.post(t, work_id)  # an id past the end tells the other warps that no tiles are left
    shared.Q.wake(t)


@cute.jit
def transpose_values(cfg: Config, shared: Shared, scheduler: LptScheduler[QueryTile]) -> None:
    t, n = Int32(0), Int32(0)
    work_id = shared.persistent.read(t)
    while work_id < scheduler.count:
        shared.Q.release(t)
        count = scheduler.tile(work_id).block_range(cfg.tile_k).count
        shared.KV.transpose_tiles(n, count)
        t, n = t + 1, n + count
        work_id = shared.persistent.read(t)


@cute.jit
def consume(
    cfg: Config, problem: Forward, shared: Shared, scheduler: LptScheduler[QueryTile], warp: Int32
) -> None:
    pingpong = roles.PingPongBarrier.start(warp, forward.consumers(cfg))
    t, n = Int32(0), Int32(0)
    work_id = shared.persistent.read(t)
    while work_id < scheduler.count:
        tile, Q = scheduler.tile(work_id), shared.Q.tiles(t)[0]
        keys, (row, head) = tile.block_range(cfg.tile_k), tile.row_block(warp)
        scores = problem.scores.at(sequence=tile.sequence, head=head)
        softmax = start_softmax(
            scores, descale(problem, tile, 0) * descale(problem, tile, 1), Q, warp
        )
        O = attend(shared.KV, n, keys, Q, warp, softmax, tile.mask, row, pingpong)
        shared.Q.release(t)
        store(problem, scheduler.tile(work_id), warp, softmax, O)
        t, n = t + 1, n + keys.count
        work_id = shared.persistent.read(t)


@cute.jit
def attend(
    KV: KeysAndValues,
    n: Int32,
    keys: BlockRange,
    Q: cute.Tensor,
    warp: Int32,
    softmax: Softmax,
    mask: Mask,
    row: Int32,
    pingpong: Any,
) -> cute.Tensor:
    """A warpgroup's loop over a work tile's keys, which are the tiles from `n` on. Returns O."""
    cfg = KV.cfg
    S, O = fragments.allocate(cfg.tile_k), fragments.zeros(cfg.spec.head_dim_v)
    pingpong.wait()
    for step in cutlass.range(keys.count, unroll=1):
        K, _ = KV.loaded.wait_all(n + step)
        wgmma.gemm(S, wgmma.my_rows(Q, warp), K, k=cfg.spec.head_dim)
        pingpong.arrive()
        wgmma.wait()
        KV.loaded.release(n + step)
        softmax.step(S, mask, row, keys.start(step), keys.is_partial(step))
        P, V = transpose_v.quantize(S), KV.transposed.wait(n + step)

        pingpong.wait()
        add_PV(O, softmax.row_scale, P, V, partial(KV.transposed.fence_schedule, n + step))
        KV.transposed.release(n + step)
    pingpong.arrive()
    return O


@cute.jit
def start_softmax(scores: Scores, descales: Float32, Q: cute.Tensor, warp: Int32) -> Softmax:
    """Start a softmax whose scale includes Q's and K's descales.

    Softmax needs a positive scale. If this one is negative, Q is negated in shared memory instead.
    """
    scale = scores.scale * descales
    if scale < 0:
        words = recast(rows_of(Q, WARP_ROWS, warp), Int32)
        for i in cutlass.range(cute.arch.lane_idx(), cute.size(words), 32, unroll=1):
            words[i] ^= _SIGN_BITS
        tma.publish()
        sync_warpgroup(warp)
    scale = cute.arch.fmax(cute.math.abs(scale), _LEAST_SCALE)
    return FollowingSoftmax.start(replace(scores, scale=scale))


def sync_warpgroup(warp: Int32) -> None:
    cute.arch.barrier(barrier_id=_FIRST_BARRIER + (warp >> 2), number_of_threads=wgmma.THREADS)


def descale(problem: Forward, tile: Any, which: int) -> Float32:
    """This work tile's descale factor for Q, K or V, as `which` is 0, 1 or 2."""
    assert problem.descales is not None
    return problem.descales[which][tile.sequence, tile.head_kv]


def add_PV(
    O: cute.Tensor,
    row_scale: cute.Tensor,
    P: cute.Tensor,
    V: cute.Tensor,
    fence: Callable[[], None],
) -> None:
    """`O = O * row_scale + P V`. The product takes the registers that S has just left free.

    Those hold 128 columns. The widest O goes 64 at a time, so that one part is added while the
    next is multiplied. `fence` keeps ptxas from lifting the last wait above those additions.
    """
    width = fragments.tile_shape(O)[1]
    part = 128 if width <= 192 else 64
    at_once = 2 if width == 256 else 1  # just below 256, two would spill
    running: list[tuple[int, cute.Tensor]] = []

    def add_oldest() -> None:
        column, PV = running.pop(0)
        wgmma.wait(pending=len(running))
        mine = columns_from(O, column, fragments.tile_shape(PV)[1])
        for r, c in itertools.product(*map(range, fragments.shape(PV))):
            mine[r, c] = cute.math.fma(mine[r, c], row_scale[r], PV[r, c])

    for column in range(0, width, part):
        if len(running) == at_once:
            add_oldest()
        PV = fragments.allocate(min(part, width - column))
        wgmma.gemm(PV, P, rows_of(V, part, column // part), n=width - column)
        running.append((column, PV))
    if len(running) == 2:
        add_oldest()
        fence()
    add_oldest()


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
