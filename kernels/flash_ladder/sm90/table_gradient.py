"""The kernel of `features.table_gradient` on WGMMA and TMA.

Nothing stays in shared memory: every member brings its own Q, dO, K and V. The larger a tile of
pairs, the less of those it loads for each pair, so it is as large as registers allow.

    barrier    who arrives               who waits        what becomes safe
    full       the producer, then TMA    the consumers    reading a member's tiles
    empty      each consumer warp        the producer     overwriting the slot
"""

import itertools
from dataclasses import replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.abi import GradientScalars, Spec
from flash_ladder.common.backward_maps import Maps
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Scores
from flash_ladder.features import table_gradient, varlen
from flash_ladder.features.table_gradient import Share, Sum
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import roles


def configure(spec: Spec) -> Config:
    """The largest tiles of which two sets fit. A plain bias has registers for 192 rows."""
    cfg = Config(spec, tile_q=128, tile_k=64)
    only_adds = spec.program.results.keys() == {"score", "slope"} and spec.program.bias is not None
    shapes = [(192, 64)] * (only_adds and not spec.traits) + [(128, 64), (64, 64), (64, 32)]
    rows = 224 * 1024 // (2 * (cfg.width + cfg.width_v) + 8)  # that fit, with their statistics
    tile_q, tile_k = next(shape for shape in shapes if 2 * sum(shape) <= rows)
    return replace(cfg, tile_q=tile_q, tile_k=tile_k, slots=rows // (tile_q + tile_k))


@cute.jit
def launch(cfg: Config, problem: Backward, plan: GradientScalars, stream: CUstream) -> None:
    maps = Maps.of(problem, cfg, varlen.maps(cfg))
    kernel(cfg, problem, plan, maps).launch(
        grid=table_gradient.ctas(plan),
        block=roles.threads(cfg.tile_q // wgmma.ROWS),
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, plan: GradientScalars, maps: Maps
) -> None:
    sources = [maps.Q, maps.dO, maps.K, maps.V, maps.statistics]
    (channel,) = Channel.open_all((sources, cfg.slots), consumer_warps=cfg.tile_q // WARP_ROWS)
    share = Share.of(cfg, varlen.for_ragged_maps(cfg, problem.shape), plan)
    consumers = cfg.tile_q // wgmma.ROWS  # if one, every thread has all the registers it can use
    if roles.in_producer_group():
        if cutlass.const_expr(consumers > 1):
            roles.become_producer(consumers, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            produce(problem, share, channel)
    else:
        if cutlass.const_expr(consumers > 1):
            roles.become_consumer(consumers, roles.is_busy(cfg))
        consume(problem, share, channel, plan.gradient, cute.arch.warp_idx() - 4)


@cute.jit
def produce(problem: Backward, share: Share, channel: Channel) -> None:
    """`n` counts the members loaded, here and in `consume`."""
    (members, rows, keys), n = share, Int32(0)
    for row in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
        for key in cutlass.range(keys[0], keys[1], keys[2], unroll=1):
            member = members.next_to_see(members.first, row, key)
            while member < members.count:
                tile = members.tile(member, row)
                statistics = problem.statistics.coord(tile.q, row, tile.head)
                channel.load(n, *[tile.queries] * 2, *[tile.keys(key)] * 2, statistics)
                n, member = n + 1, members.next_to_see(member + members.stride, row, key)


@cute.jit
def consume(
    problem: Backward, share: Share, channel: Channel, gradient: Int64, warp: Int32
) -> None:
    (members, rows, keys), n = share, Int32(0)
    for row in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
        for key in cutlass.range(keys[0], keys[1], keys[2], unroll=1):
            member = members.next_to_see(members.first, row, key)
            if member < members.count:
                mine = Sum.start(problem, members.tile(member, row), key, warp)
                while member < members.count:
                    tile = members.tile(member, row)
                    scores = problem.scores.at(partial=members.is_partial(tile, key))
                    tiles = channel.wait_all(n)
                    if row + wgmma.ROWS * (warp >> 2) < tile.q.length:
                        add_member(mine, scores, tile, tiles, warp)
                    channel.release(n, after_loads=True)
                    n, member = n + 1, members.next_to_see(member + members.stride, row, key)
                add_to_gradient(mine.afresh(members.cfg), gradient)


def add_member(
    mine: Sum, scores: Scores, tile: QueryTile, tiles: list[cute.Tensor], warp: Int32
) -> None:
    Q, dO, K, V, statistics = tiles
    spec, keys = scores.cfg.spec, scores.cfg.tile_k

    def products(block: int) -> tuple[cute.Tensor, cute.Tensor]:
        S, dP = fragments.allocate(keys), fragments.allocate(keys)
        wgmma.gemm(S, wgmma.my_rows(Q, warp), K, k=spec.head_dim)
        wgmma.gemm(dP, wgmma.my_rows(dO, warp), V, k=spec.head_dim_v)
        wgmma.wait()
        return S, dP

    mine.add(scores, tile, products, keys, transposed(statistics))


@cute.jit
def add_to_gradient(mine: Sum, gradient: Int64) -> None:
    """A bias's entries lie as the pairs do, so a whole tile adds two at a time."""
    mods, (height, width) = mine.mods, fragments.tile_shape(mine.total)
    if cutlass.const_expr(mods.program.bias == mods.learned_read):
        *_, rows, columns = mods.tables[mods.program.table_of(mods.learned_read)].shape
        query, key = Int32(mods.query), Int32(mods.key)
        is_inside = (query + height <= rows) & (key + width <= columns)
        first, exists = mods.entry_number(query + fragments.row(0), key)
        if cute.arch.vote_all_sync(is_inside & exists & ((columns | gradient >> 2) & 1 == 0)):
            _add_in_pairs(mine.total, gradient + 4 * (first + fragments.first_column()), columns)
        else:
            mine.scatter(gradient)
    else:
        mine.scatter(gradient)


def _add_in_pairs(total: cute.Tensor, first: Int64, columns: Int32) -> None:
    for r, c in itertools.product(range(2), range(0, fragments.shape(total)[1], 2)):
        target = first + 4 * (8 * r * Int64(columns) + fragments.column_offset(c))
        cute.arch.inline_ptx(
            "red.relaxed.gpu.global.add.v2.f32 [{$r0}], { {$r1}, {$r2} };",
            read_only_args=[target, total[r, c], total[r, c + 1]],
        )
