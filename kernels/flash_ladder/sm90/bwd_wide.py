"""sm90_bwd_wide: head dims to 576, as three kernels that each have `sm90_fwd_wide`'s shape.

Each kernel sums one gradient (`common.sweeps`). The score warpgroup computes S, dP and then dS, and
the two sum warpgroups multiply that into their halves of the gradient. Those hold 512 columns, so
if the gradient has more, the score warpgroup sums the rest itself.

A cluster of two CTAs takes 128 resident rows, and TMA multicasts each streamed tile to both. The
kernels do not depend on each other, so each starts on the SMs that the one before has left idle.

The cost: eight GEMMs in place of five.

    barrier           who arrives                   who waits         what becomes safe
    each tile full    both producers, then TMA      its readers       reading the tile
    each tile empty   its readers in both CTAs      both producers    overwriting the slot
    weights full      each score warp               the sum warps     reading P or dS
    weights empty     each sum warp                 the score warps   overwriting it
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import LptScheduler
from flash_ladder.common.sweeps import Gradient
from flash_ladder.features import varlen
from flash_ladder.hardware import cluster, copy, dependent_launch, fragments, smem, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.cluster import Multicast, MulticastChannel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import STRIP, transposed
from flash_ladder.sm90 import roles, wide
from flash_ladder.sm90.wide import Handover, Resident

_ROOM = 216 * 1024  # for the resident and the streamed tiles


@dataclass(frozen=True)
class Budget:
    """How one sweep shares out the score warpgroup's registers, and the shared memory."""

    cfg: Config
    gradient: Gradient

    @property
    def width(self) -> int:
        return self.gradient.width(self.cfg)

    @property
    def tail(self) -> int:
        """The columns of the gradient that the score warpgroup sums."""
        return max(self.width - wide.MOST_SUMMED, 0)

    @property
    def held(self) -> int:
        """The resident columns in registers. A sum takes twice the registers of an operand."""
        spared = STRIP * (not self.gradient.needs_dP)
        return min(self.cfg.width, self.cfg.resident_columns + spared - 2 * self.tail)

    @property
    def stored(self) -> tuple[int, int]:
        """The columns of each resident tile that lie in shared memory."""
        return self.cfg.width - self.held, self.cfg.width_v * self.gradient.needs_dP

    @property
    def slots(self) -> tuple[int, int]:
        """For each streamed tensor. The one that the sum reads is held longer, and gets more."""
        room = (_ROOM - 2 * wgmma.ROWS * sum(self.stored)) // (2 * self.cfg.tile_q)
        widths, kept = (self.cfg.width, self.cfg.width_v), self.gradient.kept
        others = 0 if self.cfg.has("latent") else min(room // sum(widths), 4)
        mine = min((room - others * widths[1 - kept]) // widths[kept], 6)
        return (others, mine) if kept else (mine, others)


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    resident: tuple[cute.Tensor | None, ...]
    weights: Handover
    streamed: tuple[Channel, ...]
    """Two channels, or with the trait `latent` one."""

    @staticmethod
    def open(budget: Budget, kind: type[Channel], sources: tuple[Any, ...]) -> "Shared":
        cfg, gradient = budget.cfg, budget.gradient
        resident = tuple(Resident.allocate(cfg, columns) for columns in budget.stored)
        weights, channels = Handover.open(cfg, cfg.tile_q, budget.width), []
        for which, source in enumerate(sources):
            # The sum warps finish with a tile after the score warps, and so release it for all.
            readers = 4 * len(wide.halves(budget.width)) if which == gradient.kept else 4
            channels += kind.open_all(([source], budget.slots[which]), consumer_warps=readers)
        return Shared(resident, weights, tuple(channels))


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    for gradient in cutlass.range_constexpr(len(Gradient)):
        start(Budget(cfg, Gradient(gradient)), problem, stream)


def start(budget: Budget, problem: Backward, stream: CUstream) -> None:
    cfg, gradient = budget.cfg, budget.gradient
    scheduler = LptScheduler.of(gradient.tiling(cfg, varlen.for_ragged_maps(cfg, problem.shape)))
    sources = tuple(
        Multicast.of(varlen.maps(cfg), tensor, (cfg.tile_q, width))
        for tensor, width in zip(gradient.streamed(problem), (cfg.width, cfg.width_v), strict=True)
    )
    kernel(budget, problem, sources, scheduler).launch(
        **cluster.shape(scheduler.count + 1),
        block=wide.THREADS,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=gradient is not Gradient.dK,  # the first waits for the statistics
    )


@cute.kernel
def kernel(
    budget: cutlass.Constexpr[Budget], problem: Backward, sources: tuple, scheduler: LptScheduler
) -> None:
    work_id, arch = cute.arch.block_idx()[0], budget.cfg.spec.arch
    if cutlass.const_expr(budget.gradient is not Gradient.dV):
        dependent_launch.let_next_start(arch)
    if work_id == scheduler.count:  # one more cluster keeps this kernel from finishing first
        dependent_launch.wait(arch)
    roles.leave_if((work_id == scheduler.count) | scheduler.is_spare(work_id))
    shared = Shared.open(budget, MulticastChannel, sources)
    cluster.sync()
    sweep = budget.gradient.sweep(problem, scheduler.tile(work_id))
    take_roles(budget, sweep, shared, partial(load, sweep, shared))
    cluster.sync()


@cute.jit
def load(sweep: Any, shared: Shared) -> None:
    """A producer warp for each streamed tensor, so that neither waits for the other's slots."""
    for which in cutlass.range_constexpr(2):
        if wide.warp() == which:
            for step in cutlass.range(sweep.steps, unroll=1):
                sequence, row, head = sweep.block(step)
                shared.streamed[which].load(step, sequence.coord(row, head))


def take_roles(budget: Budget, sweep: Any, shared: Shared, produce: Callable[[], None]) -> None:
    jobs = partial(score, budget, sweep, shared), partial(add_up, budget, sweep, shared)
    wide.take_roles(produce, *jobs, budget.width, producer_registers=24)


def first_row(sweep: Any) -> Int32:
    return sweep.first + wgmma.ROWS * cluster.rank() + WARP_ROWS * wide.warp()


@cute.jit
def score(budget: Budget, sweep: Any, shared: Shared) -> None:
    cfg, needs_dP, row = budget.cfg, budget.gradient.needs_dP, first_row(sweep)
    left_of_S, left_of_dP = (copy.lines_of(matrix, row) for matrix in sweep.resident())
    for_dP = Resident.load(left_of_dP, 0, shared.resident[1])
    for_S = Resident.load(left_of_S, budget.held, shared.resident[0])
    wide.wait_for_copies()
    S = fragments.allocate(cfg.tile_q)
    dP = fragments.allocate(cfg.tile_q) if cutlass.const_expr(needs_dP) else None
    tail = fragments.zeros(budget.tail) if cutlass.const_expr(budget.tail > 0) else None
    sweep = sweep.for_rows(row, S)

    for step in cutlass.range(sweep.steps, unroll=1):
        streamed = shared.streamed[-int(needs_dP)].wait(step)
        prepared = sweep.prepare(step, 0, S)
        if cutlass.const_expr(needs_dP):
            for_dP.gemm(dP, streamed)
        if cutlass.const_expr(needs_dP and len(shared.streamed) == 2):
            streamed = shared.streamed[0].wait(step)
        for_S.gemm(S, streamed)
        wgmma.wait()
        if cutlass.const_expr(len(shared.streamed) == 2):
            shared.streamed[1 - budget.gradient.kept].release(step)
        weights = sweep.weights(step, row, 0, S, dP, prepared)
        if cutlass.const_expr(tail is not None):
            rest = smem.strips(streamed, wide.MOST_SUMMED // STRIP)
            wgmma.gemm(tail, weights, transposed(rest), accumulate=True)
            wgmma.wait()
        shared.weights.write(step, weights, None)
        shared.weights.commit(step)

    if cutlass.const_expr(tail is not None):
        sweep.store(tail, row, wide.MOST_SUMMED)


@cute.jit
def add_up(budget: Budget, sweep: Any, shared: Shared, columns: range) -> None:
    total, channel = fragments.zeros(len(columns)), shared.streamed[budget.gradient.kept]
    for step in cutlass.range(sweep.steps, unroll=1):
        is_awaited = budget.gradient.needs_dP  # by the score warps, which then read it too
        streamed = channel.tiles(step)[0] if cutlass.const_expr(is_awaited) else channel.wait(step)
        shared.weights.wait(step)
        shared.weights.add(step, total, streamed, columns)
        channel.release(step)
    sweep.store(total, first_row(sweep), columns.start)
