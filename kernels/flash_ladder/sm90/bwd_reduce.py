"""sm90_bwd_reduce: TMA adds dQ to global memory, a warp's whole part at a time.

Its parent spends an atomic instruction on every element of dQ. Here a warp writes its part to a
staging buffer in shared memory, and asks for one *bulk reduce-add*. L2 does the adds while the warp
goes on to the next step.

The cost: 32 KB of shared memory, and one more trip through it. That takes as long as the atomics
did, until `sm90_bwd_overlap` runs GEMMs under it.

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
from flash_ladder.hardware import fragments, tma, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import backward, roles
from flash_ladder.sm90.backward import CONSUMERS, Exchange, Maps, Share
from flash_ladder.sm90.dq_reduce import Staging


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
    staging, exchange = Staging.open(cfg), Exchange.open(cfg)
    keys, queries = maps.open(cfg)
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS)
        if cute.arch.warp_idx() == 0:
            produce(cfg, problem, keys, queries, tile)
    else:
        warp = roles.become_consumer(CONSUMERS)
        consume(cfg, problem, keys, queries, exchange, staging, tile, warp)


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
    staging: Staging,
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
        add_dQ(problem, staging, tile, mine, dQ, row, head)

    backward.store(problem, tile, key, dK, dV)
    tma.wait_for_stores()  # shared memory must outlive the adds that read it


@cute.jit
def add_dQ(
    problem: Backward,
    staging: Staging,
    tile: KeyTile,
    mine: Share,
    dQ: cute.Tensor,
    row: Int32,
    head: Int32,
) -> None:
    """One warp: start adding its part of dQ, for the Q tile at that row and head."""
    tma.wait_for_stores()  # the last add may still be reading the staging buffer
    staging.write(dQ, mine.warp)
    tma.publish()
    if row + mine.row < tile.q.length:
        part = staging.buffer[None, None, mine.warp]
        target = problem.dQ_sum.at(tile.q, row + mine.row, head, mine.column)
        tma.add(part, target.toint(), cute.size(part))
