"""sm90_fwd_wide: head dims to 512, and latent attention, on the serving scheduler.

O is too wide for one warpgroup, so the work is split by job (`sm90.wide`). The score warpgroup
holds P back until it has issued the next S. The sum warpgroups' GEMMs then run under its softmax:

    score    | S 0 | softmax 0 | S 1 | softmax 1 | S 2 | softmax 2 |
    sum                              | O += P V 0 |    | O += P V 1 |

With the trait `latent`, V is K's first columns, so one tile in shared memory serves both GEMMs.

The cost: P goes through shared memory, Q is loaded only when the tile before it is done, and with
64 rows a CTA does half the usual work on each byte that it reads from L2.

    barrier          who arrives                  who waits        what becomes safe
    posted, loaded   see `features.split_tile`
    K, V full        its producer and the copy    its readers      reading the tile
    K empty          each score warp              its producer     overwriting the slot
    V empty          each sum warp                its producer     the same, for K too if `latent`
    P full           each score warp              the sum warps    reading P and its rescale factors
    P empty          each sum warp                the score warps  overwriting them
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax, rescale_lazily
from flash_ladder.features import bad_tables, kv_cache, split_kv
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import SplitTile, TileRing
from flash_ladder.features.stream_k import Batch, StreamKScheduler
from flash_ladder.hardware import dependent_launch, fragments, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.row_gather import GatherChannel
from flash_ladder.sm90 import wide
from flash_ladder.sm90.wide import Handover, Resident


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory. With the trait `latent`, K and V are one channel."""

    tiles: TileRing
    batch: Batch
    Q: cute.Tensor | None
    P: Handover
    K: Channel
    V: Channel

    @staticmethod
    def open(cfg: Config, ring: TileRing, channel: Callable[[int, int], Channel]) -> "Shared":
        """`channel(which, readers)` opens K's or V's, for that many warps to release."""
        batch = Batch.open(ring.problem.batch, wide.THREADS // 32)
        Q = Resident.allocate(cfg, cfg.width - held_columns(cfg))
        P, sum_warps = (
            Handover.open(cfg, cfg.tile_k, cfg.width_v),
            4 * len(wide.halves(cfg.width_v)),
        )
        K = channel(0, sum_warps if cfg.has("latent") else 4)
        return Shared(ring, batch, Q, P, K, K if cfg.has("latent") else channel(1, sum_warps))


def held_columns(cfg: Config) -> int:
    return min(cfg.width, cfg.resident_columns)


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    start(kernel, cfg, problem, stream)


def start(kernel: Any, cfg: Config, problem: Serving, stream: CUstream) -> None:
    """Launch this stage's kernel, or one like it, and then the split-KV combine kernel."""
    kernel(cfg, problem, Sources.of(problem, cfg)).launch(
        grid=problem.grid.ctas, block=wide.THREADS, min_blocks_per_mp=1, stream=stream, use_pdl=True
    )
    split_kv.launch(cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    ring = TileRing.open(problem, cfg.tile_k)
    shared = Shared.open(
        cfg, ring, lambda i, readers: channel_of(cfg, [sources.in_use[i]], readers)
    )
    attend(cfg, shared, partial(load, cfg, shared))


def channel_of(cfg: Config, sources: list[Any], readers: int) -> Channel:
    kind = GatherChannel if cfg.has("gather") else Channel
    return kind.open_all((sources, cfg.slots), consumer_warps=readers)[0]


@cute.jit
def load(cfg: Config, shared: Shared) -> None:
    """The producer warps that do not schedule."""
    ring = shared.tiles
    if wide.warp() == 1:
        kv_cache.produce(cfg, ring.problem, ring, shared.K, sets_pace=True, prefetches_Q=True)
    elif not cfg.has("latent") and wide.warp() == 2:
        kv_cache.produce(cfg, ring.problem, ring, shared.V, sets_pace=False)


@cute.jit
def attend(cfg: Config, shared: Shared, load: Callable[[], None]) -> None:
    """Every thread: plan the batch, and then do its warpgroup's job on each work tile."""
    dependent_launch.wait(cfg.spec.arch)
    scheduler = StreamKScheduler.plan(cfg, shared.tiles.problem, shared.batch)
    dependent_launch.let_next_start(cfg.spec.arch)
    jobs = partial(produce, scheduler, shared, load), partial(score, cfg, shared)
    wide.take_roles(*jobs, partial(add_up, cfg, shared), cfg.width_v, producer_registers=40)


@cute.jit
def produce(scheduler: StreamKScheduler, shared: Shared, load: Callable[[], None]) -> None:
    if wide.warp() > 0:
        load()
    else:
        scheduler.post_all(shared.tiles)


def first_row(tile: SplitTile) -> Int32:
    """The first of this warp's 16 packed rows."""
    return tile.row + WARP_ROWS * wide.warp()


@cute.jit
def score(cfg: Config, shared: Shared) -> None:
    """`t` counts work tiles and `n` key tiles. Each work tile ends with a handover of its own."""
    problem, K, P = shared.tiles.problem, shared.K, shared.P
    t, n = Int32(0), Int32(0)
    while shared.tiles.wait(t):
        tile = shared.tiles.tile(t)
        keys, row = tile.keys, first_row(tile)
        wide.meet()  # no GEMM still reads the last Q
        Q = Resident.load(tile.query_lines(problem, row), held_columns(cfg), shared.Q)
        wide.wait_for_copies()
        S, softmax = fragments.allocate(cfg.tile_k), Softmax.start(scores_of(cfg, problem, tile))

        for step in cutlass.range(keys.count, unroll=1):
            K_tile = K.wait(n + step)
            mask = tile.mask_at(step)  # after the wait, whose fence would wait for its loads
            Q.gemm(S, K_tile)
            if step > 0:
                P.commit(t + n + step - 1)
            wgmma.wait()
            if cutlass.const_expr(not cfg.has("latent")):
                K.release(n + step)
            softmax.step(S, mask, row, keys.start(step))
            P.write(t + n + step, fragments.rounded(S, cfg.dtype), softmax.row_scale)

        n += keys.count
        P.commit(t + n - 1)
        bad_tables.check_tile(problem.forward, shared.tiles.tile(t), row, softmax)
        P.write(t + n, None, final_states(softmax))
        P.commit(t + n)
        t += 1


def scores_of(cfg: Config, problem: Serving, tile: SplitTile) -> Any:
    scores = tile.scores(problem)
    if cfg.has("e4m3"):
        descale = problem.k_descale.factor(tile.sequence, tile.head_kv)
        return replace(scores, scale=scores.scale * descale)
    return scores


def final_states(softmax: Softmax) -> cute.Tensor:
    """The `split_kv.Partial.state` of this thread's first row, and then that of its second."""
    states = cute.make_rmem_tensor(4, Float32)
    for r in range(2):
        states[2 * r] = softmax.row_max[r]
        states[2 * r + 1] = fragments.across_quad(softmax.row_sum[r], operator.add)
    return states


@cute.jit
def add_up(cfg: Config, shared: Shared, columns: range) -> None:
    """A sum warpgroup: those columns of O. It counts as `score` does."""
    problem, V, P = shared.tiles.problem, shared.V, shared.P
    t, n = Int32(0), Int32(0)
    while shared.tiles.wait(t):
        O = fragments.zeros(len(columns))
        for _ in cutlass.range(shared.tiles.tile(t).keys.count, unroll=1):
            # The score warps have waited for a latent tile already.
            values = V.tiles(n)[0] if cutlass.const_expr(cfg.has("latent")) else V.wait(n)
            P.wait(t + n)
            rescale_lazily(O, P.numbers(t + n, 2))
            P.add(t + n, O, values, columns)
            V.release(n)
            n += 1

        P.wait(t + n)
        states = P.numbers(t + n, 4)
        P.release(t + n)
        tile, unit = shared.tiles.tile(t), problem.forward.scores.unit
        if cutlass.const_expr(cfg.has("e4m3")):
            fragments.scale(O, problem.v_descale.factor(tile.sequence, tile.head_kv))
        rows = [
            split_kv.Partial(unit, O[r, None], cute.local_tile(states, (2,), (r,)))
            for r in range(2)
        ]
        split_kv.store_columns(problem, tile, first_row(tile), rows, columns.start)
        t += 1
