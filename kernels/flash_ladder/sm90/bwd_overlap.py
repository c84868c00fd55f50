"""sm90_bwd_overlap: dQ is put off by a step, so that the warpgroups need not move together.

dQ needs dS from both warpgroups, and waiting for it holds them in step: both want the tensor cores
at once, and then both leave them idle. A step later the other's dS has long arrived. The two then
drift apart by themselves, with no ping-pong barrier, and each waits only for the GEMM it needs:

    warpgroup 0    | S  dP | P, dS | dQ' dV  dK | add dQ' | S  dP |          ' = the step before
    warpgroup 1            | S  dP | P, dS      | dQ' dV  dK | add dQ' |

The cost: the first step multiplies zeros, and the last dQ comes after the loop.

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
    exchange.share(Int32(0), fragments.rounded(fragments.zeros(cfg.tile_q), cfg.dtype), warp)
    K, V = keys.wait_all(0)

    for step in cutlass.range(q_blocks.count, unroll=1):
        row, _ = q_blocks.at(step)
        Q, dO, statistics = queries.wait_all(step)

        wgmma.gemm(S, wgmma.my_rows(K, warp), Q)
        wgmma.gemm(dP, wgmma.my_rows(V, warp), dO)
        wgmma.wait(pending=1)  # S is ready; dP is still running
        P = gradients.probabilities(problem.scores, S, gradients.LSE(statistics, S))
        tile.transposed_mask.apply(P, key, row, hidden=0.0)
        earlier_dS = exchange.wait(step)
        wgmma.wait()
        dS = gradients.softmax_backward(problem.scores, P, dP, gradients.sum_OdO(statistics, S))
        P_16 = fragments.rounded(P, cfg.dtype)

        mine.gemm(dQ, earlier_dS, K)
        wgmma.gemm(dV, P_16, transposed(dO), accumulate=True)
        wgmma.gemm(dK, dS, transposed(Q), accumulate=True)
        wgmma.wait(pending=2)  # dQ is ready; dV and dK are still running
        exchange.share(step + 1, dS, warp)
        if step > 0:
            add_dQ(problem, staging, tile, mine, dQ, *q_blocks.at(step - 1))
        wgmma.wait()
        queries.release(step)

    mine.gemm(dQ, exchange.wait(q_blocks.count), K)
    wgmma.wait()
    add_dQ(problem, staging, tile, mine, dQ, *q_blocks.at(q_blocks.count - 1))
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
