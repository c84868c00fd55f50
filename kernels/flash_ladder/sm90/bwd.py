"""sm90_bwd: persistent CTAs, whose spare warps see to dQ's adds.

The step is its parent's, but CTAs stay, as in `sm90_fwd_persistent`. What a step needs to know
then comes from the producer (`notices`), and a dQ reduce warp for each warpgroup starts its adds.
That frees the consumers' registers for the options. The queries go in an order that suits L2
(`features.gqa_order`).

The cost: dQ's adds land in any order, so its last bit can differ from run to run. And registers are
full: there are none for dims above 128, for mods at dim 64, or for keeping a softcap's or a
`score_mod`'s slope beside P. `sm90_bwd_split` takes all those calls.

    barrier          who arrives                who waits        what becomes safe
    keys full        the producer, then TMA     the consumers    reading K, V and the work id
    queries full     the producer, then TMA     the consumers    reading Q, dO and statistics
    both empty       each consumer warp         the producer     overwriting the slot
    dS shared        each consumer warp         the consumers    reading all of dS
    dQ full, empty   see `dq_reduce`
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile, LptScheduler
from flash_ladder.features import bias, gqa_order, varlen
from flash_ladder.hardware import dependent_launch, fragments, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm90 import backward, roles
from flash_ladder.sm90.backward import CONSUMERS, Exchange, Maps, Share
from flash_ladder.sm90.backward_bias import BackwardBias
from flash_ladder.sm90.dq_reduce import DQReduce
from flash_ladder.sm90.persistent import PersistentScheduler


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    keys: Channel
    queries: Channel
    dS: Exchange
    dQ: Any
    """A `DQReduce`, or in `sm90_bwd_ordered` an `OrderedDQ`."""
    persistent: PersistentScheduler
    bias: BackwardBias

    @staticmethod
    def open(
        cfg: Config, problem: Backward, maps: Maps, scheduler: LptScheduler[KeyTile], way_of_dQ: Any
    ) -> "Shared":
        # A bias fills shared memory but for a kilobyte, which all the small things must then share.
        bias_buffers = maps.bias and maps.bias.allocate(backward.WARPS)
        dS, bias = Exchange.open(cfg), BackwardBias.open(maps.bias, bias_buffers)
        posted = maps.bias and PersistentScheduler.allocate(cfg.resident_slots)
        dQ = way_of_dQ.open(cfg)
        keys, queries = maps.open(cfg)
        persistent = PersistentScheduler.beside(keys, problem.counter, scheduler, posted)
        return Shared(keys, queries, dS, dQ, persistent, bias)


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    is_sloped = cfg.has("softcap") or "slope" in cfg.spec.program.results
    assert not is_sloped, "that is for sm90_bwd_split"
    scheduler = gqa_order.key_tiles(cfg, problem, varlen.for_ragged_maps(cfg, problem.shape))
    launch_persistent(kernel, cfg, problem, scheduler, stream)


def launch_persistent(
    kernel: Any, cfg: Config, problem: Backward, scheduler: LptScheduler[KeyTile], stream: CUstream
) -> None:
    """Launch a CTA on each SM. The next kernel must not start early: it would crowd on idle SMs."""
    ctas, threads = cutlass.min(problem.shape.sm_count, scheduler.count), roles.threads(CONSUMERS)
    maps = Maps.of(problem, cfg, varlen.maps(cfg))
    maps = replace(maps, bias=bias.tensor_map(problem.bias, cfg.tile_q, WARP_ROWS))
    kernel(cfg, problem, maps, scheduler).launch(
        grid=ctas, block=threads, min_blocks_per_mp=1, stream=stream, use_pdl=True
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: LptScheduler[KeyTile]
) -> None:
    shared = Shared.open(cfg, problem, maps, scheduler, DQReduce)
    dependent_launch.wait(cfg.spec.arch)
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            produce(cfg, problem, shared, scheduler)
        elif cute.arch.warp_idx() >= 2:
            shared.dQ.reduce_warp(cute.arch.warp_idx() - 2)
    else:
        warp = roles.become_consumer(CONSUMERS, roles.is_busy(cfg))
        consume(cfg, problem, shared, scheduler, warp)


@cute.jit
def produce(
    cfg: Config, problem: Backward, shared: Shared, scheduler: LptScheduler[KeyTile]
) -> None:
    """The producer warp: load each work tile's K and V, and stream its Q tiles.

    `t` counts key tiles and `n` counts Q tiles, here and in `consume`.
    """
    keys, queries, persistent = shared.keys, shared.queries, shared.persistent
    t, n = Int32(0), Int32(0)
    work_id = persistent.first()
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        q_blocks = tile.block_range(cfg.tile_q)
        for step in cutlass.range(q_blocks.count, unroll=1):
            row, head = q_blocks.at(step)
            shared.bias.announce(n + step, tile, head)
            shared.dQ.announce(n + step, problem, tile, row, head)
            queries.load(n + step, *backward.query_coords(problem, tile, row, head))
            if step == 0:  # Q's slot comes free before K's and V's
                persistent.post(t, work_id)
                keys.fill(t, tile.keys, tile.keys)
        t, n = t + 1, n + q_blocks.count
        work_id = persistent.next()

    shared.dQ.notices.post(n)
    persistent.post(t, work_id)  # an id past the end tells the consumers that no tiles are left
    keys.wake(t)


@cute.jit
def consume(
    cfg: Config, problem: Backward, shared: Shared, scheduler: LptScheduler[KeyTile], warp: Int32
) -> None:
    t, n = Int32(0), Int32(0)
    shared.bias.load(n, shared.dQ.notices, warp)
    work_id = shared.persistent.read(t)
    while work_id < scheduler.count:
        tile = scheduler.tile(work_id)
        steps = tile.block_range(cfg.tile_q).count
        K, V = shared.keys.tiles(t)
        dK, dV = fragments.zeros(cfg.width), fragments.zeros(cfg.width_v)
        sweep = Sweep(cfg, problem, shared, Share.of(cfg, warp), tile, n, K, V, dK, dV)

        sweep.step(Int32(0), is_first=True)
        for step in cutlass.range(1, steps, unroll=1):
            sweep.step(step, is_first=False)
        sweep.last_dQ(steps - 1)

        # Working the tile out again takes less than the registers to keep it through the loop.
        tile = scheduler.tile(shared.persistent.read(t))
        shared.keys.release(t)
        backward.store(problem, tile, tile.key + fragments.WARP_ROWS * warp, dK, dV)
        t, n = t + 1, n + steps
        work_id = shared.persistent.read(t)


@dataclass(frozen=True)
class Sweep:
    """One consumer warp's pass over the queries that see one key tile."""

    cfg: cutlass.Constexpr[Config]
    problem: Backward
    shared: Shared
    mine: Share
    tile: KeyTile
    n: Int32
    """How many Q tiles the channel carried before this work tile's first."""
    K: cute.Tensor
    V: cute.Tensor
    dK: cute.Tensor
    dV: cute.Tensor

    @property
    def key(self) -> Int32:
        return self.tile.key + fragments.WARP_ROWS * self.mine.warp

    def step(self, step: Int32, is_first: bool) -> None:
        """Add one Q tile's part to dK and dV, and compute and send dQ for the step before."""
        cfg, shared = self.cfg, self.shared
        dim, dim_v = cfg.spec.head_dim, cfg.spec.head_dim_v
        S, dP, dQ = (fragments.allocate(columns) for columns in (cfg.tile_q, cfg.tile_q, 64))
        n, warp = self.n + step, self.mine.warp
        scores = gradients.scores_by_key(self.problem, self.tile, step, self.key)

        Q, dO, statistics = shared.queries.wait_all(n)
        row = cute.arch.make_warp_uniform(shared.dQ.notices.number(n, "row"))
        # Under a GEMM a read of shared memory is slow. So LSE goes first, if registers allow.
        is_early = cfg.tile_q == 64 and not cfg.spec.runs_mods
        LSE = gradients.LSE(statistics, S) if is_early else None
        wgmma.gemm(S, wgmma.my_rows(self.K, warp), Q, k=dim)
        wgmma.gemm(dP, wgmma.my_rows(self.V, warp), dO, k=dim_v)
        wgmma.wait(pending=1)  # S is ready; dP is still running
        shared.bias.add(S, scores.scale, n, shared.dQ.notices, warp)
        P = gradients.probabilities(scores, S, LSE if is_early else gradients.LSE(statistics, S))
        self.tile.transposed_mask.apply(P, self.key, row, hidden=0.0)
        earlier_dS = None if is_first else shared.dS.wait(n - 1)
        wgmma.wait()
        dS = gradients.softmax_backward(scores, P, dP, gradients.sum_OdO(statistics, S), to_drop=P)
        P_16 = fragments.rounded(P, cfg.dtype)

        if not is_first:
            self.mine.gemm(dQ, earlier_dS, self.K)
        wgmma.gemm(self.dV, P_16, transposed(dO), accumulate=True, n=dim_v)
        wgmma.gemm(self.dK, dS, transposed(Q), accumulate=True, n=dim)

        wgmma.wait(pending=2)  # dQ is ready; dV and dK are still running
        shared.dS.share(n, dS, warp)
        if not is_first:
            shared.dQ.send(n - 1, self.problem, dQ, self.mine)
        wgmma.wait()
        shared.queries.release(n)

    def last_dQ(self, step: Int32) -> None:
        """Compute and send dQ for the last step, which no later step does."""
        dQ = fragments.allocate(64)
        self.mine.gemm(dQ, self.shared.dS.wait(self.n + step), self.K)
        wgmma.wait()
        self.shared.dQ.send(self.n + step, self.problem, dQ, self.mine)
