"""sm90_bwd_specialized: a producer warp loads, and the two warpgroups only compute.

This is the step that `sm90_fwd_specialized` takes. The first warp no longer waits for a free slot
between its own GEMMs.

The cost: a consumer thread has 240 registers, where it had 255. The warpgroups still move in step,
since each waits for the other's dS, so this pays only together with `sm90_bwd_overlap`.

    barrier          who arrives                who waits        what becomes safe
    keys full        the producer, then TMA     the consumers    reading K and V
    queries full     the producer, then TMA     the consumers    reading Q, dO and statistics
    queries empty    each consumer warp         the producer     overwriting the slot
    dS shared        each consumer warp         the consumers    reading all of dS
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile, LinearScheduler, Tiling
from flash_ladder.hardware import fragments, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import backward, roles
from flash_ladder.sm90.backward import CONSUMERS, Exchange, Maps, Share


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.keys(problem.shape, cfg.tile_k))
    kernel(cfg, problem, Maps.of(problem, cfg), scheduler).launch(
        grid=scheduler.count, block=roles.threads(CONSUMERS), min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Backward,
    maps: Maps,
    scheduler: LinearScheduler[KeyTile],
) -> None:
    exchange = Exchange.open(cfg)
    keys, queries = maps.open(cfg)
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS)
        if cute.arch.warp_idx() == 0:
            produce(cfg, problem, keys, queries, tile)
    else:
        consume(cfg, problem, keys, queries, exchange, tile, roles.become_consumer(CONSUMERS))


@cute.jit
def produce(cfg: Config, problem: Backward, keys: Channel, queries: Channel, tile: KeyTile) -> None:
    q_blocks = tile.block_range(cfg.tile_q)
    keys.load(0, tile.keys, tile.keys)
    for step in cutlass.range(q_blocks.count, unroll=1):
        queries.load(step, *backward.query_coords(problem, tile, *q_blocks.at(step)))


@cute.jit
def consume(
    cfg: Config,
    problem: Backward,
    keys: Channel,
    queries: Channel,
    exchange: Exchange,
    tile: KeyTile,
    warp: Int32,
) -> None:
    q_blocks = tile.block_range(cfg.tile_q)
    key, mine = tile.key + fragments.WARP_ROWS * warp, Share.of(cfg, warp)
    S, dP, dQ = (
        fragments.allocate(cfg.tile_q),
        fragments.allocate(cfg.tile_q),
        fragments.allocate(64),
    )
    dK, dV = fragments.zeros(cfg.width), fragments.zeros(cfg.width_v)
    K, V = keys.wait_all(0)

    for step in cutlass.range(q_blocks.count, unroll=1):
        row, head = q_blocks.at(step)
        Q, dO, statistics = queries.wait_all(step)

        wgmma.gemm(S, wgmma.my_rows(K, warp), Q)
        wgmma.gemm(dP, wgmma.my_rows(V, warp), dO)
        wgmma.wait()
        P = gradients.probabilities(problem.scores, S, gradients.LSE(statistics, S))
        tile.transposed_mask.apply(P, key, row, hidden=0.0)
        dS = gradients.softmax_backward(problem.scores, P, dP, gradients.sum_OdO(statistics, S))
        exchange.share(step, dS, warp)

        wgmma.gemm(dV, fragments.rounded(P, cfg.dtype), transposed(dO), accumulate=True)
        wgmma.gemm(dK, dS, transposed(Q), accumulate=True)
        wgmma.wait()
        queries.release(step)

        mine.gemm(dQ, exchange.wait(step), K)
        wgmma.wait()
        problem.dQ_sum.add(dQ, tile.q, row + mine.row, head, mine.column)

    backward.store(problem, tile, key, dK, dV)
