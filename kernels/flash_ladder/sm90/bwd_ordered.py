"""sm90_bwd_ordered: dQ's adds in a fixed order, so five GEMMs give the same bits every run.

The consumers' loop is that of `sm90_bwd`. What changes is the way of dQ to memory. Each tile of dQ
has a semaphore, and the key tiles take turns by it, from first to last. `features.ordered_dq` has
the schedule, under which a turn has usually come before it is needed.

A fixed order also tells each key tile whether it is the first or the last to add:

    the first      stores its part, so the accumulator need not be cleared
    the others     add theirs, as in `sm90_bwd`
    the last       fetches the sum, adds its own part and writes dQ, so no kernel need convert it

With short sequences, those two passes over the accumulator are much of a backward's time.

The cost: a turn takes a few microseconds to pass from one SM to another, so a head's key tiles
start one after another. That is felt when there are few heads, and many key tiles with few queries.

Besides the barriers of `sm90_bwd`, there are these. A *gate warp* watches the semaphores.

    barrier      who arrives                 who waits           what becomes safe
    semaphore    the key tile before ours    the gate warp       (it passes that on as our turn)
    our turn     the gate warp               the reduce warps    touching that tile of the sum
    fetched      a reduce warp, then TMA     that reduce warp    reading the earlier tiles' sum
"""

import functools
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.features import ordered_dq, varlen
from flash_ladder.features.ordered_dq import OrderedTile, SectionScheduler
from flash_ladder.hardware import copy, dependent_launch, fragments, semaphore, tma
from flash_ladder.sm90 import backward, bwd, dq_reduce, roles
from flash_ladder.sm90.backward import CONSUMERS, Maps, Share
from flash_ladder.sm90.bwd import Shared
from flash_ladder.sm90.dq_reduce import Staging
from flash_ladder.sm90.notices import Notices, StepBarriers


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = ordered_dq.key_tiles(cfg, problem, varlen.for_ragged_maps(cfg, problem.shape))
    bwd.launch_persistent(kernel, cfg, problem, scheduler, stream)


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: SectionScheduler
) -> None:
    shared = Shared.open(cfg, problem, maps, scheduler, OrderedDQ)
    dependent_launch.wait(cfg.spec.arch)
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            bwd.produce(cfg, problem, shared, scheduler)
        elif cute.arch.warp_idx() == 1:
            shared.dQ.gate_warp()
        else:
            shared.dQ.reduce_warp(cute.arch.warp_idx() - 2)
    else:
        warp = roles.become_consumer(CONSUMERS, roles.is_busy(cfg))
        bwd.consume(cfg, problem, shared, scheduler, warp)


@dataclass(frozen=True)
class OrderedDQ:
    """dQ's way from the consumers to memory, in turns. It takes the place of `DQReduce`."""

    staging: Staging
    notices: Notices
    our_turn: StepBarriers
    fetched: cute.Pointer
    """An mbarrier for each warpgroup."""

    @staticmethod
    @cute.jit
    def open(cfg: Config) -> "OrderedDQ":
        staging = Staging.open(cfg)
        in_order = "dQ", "semaphores", "turn", "is_first", "is_last"
        notices = Notices.open(*dq_reduce.NOTICE, *in_order)
        fetched = SmemAllocator().allocate_array(Int64, CONSUMERS, byte_alignment=8)
        if cute.arch.thread_idx()[0] < CONSUMERS:
            cute.arch.mbarrier_init(fetched + cute.arch.thread_idx()[0], 1)
        return OrderedDQ(staging, notices, StepBarriers.open(), fetched)

    def announce(
        self, n: Int32, problem: Backward, tile: OrderedTile, row: Int32, head: Int32
    ) -> None:
        """Producer warp: post the notice of step `n`, with this key tile's place in the order."""
        tile_q = self.staging.cfg.tile_q
        self.notices.post(
            n,
            **dq_reduce.notice(problem, tile, row, head),
            dQ=tile.q.matrix(problem.dQ, head)[row, None].iterator.toint(),
            semaphores=problem.order.semaphores_of(tile.q, row, head),
            turn=tile.turn,
            is_first=tile.adds_first(row, tile_q),
            is_last=tile.adds_last(row, tile_q),
        )

    @cute.jit
    def send(self, n: Int32, problem: Backward, dQ: cute.Tensor, mine: Share) -> None:
        """Every consumer warp: hand over its part of step `n`'s dQ or, as the last, finish it."""
        self.staging.wait_until_empty(mine.group)
        if self.notices.flag(n, "is_last"):
            if ~self.notices.flag(n, "is_first"):
                self.staging.add_to(dQ, mine.warp)
            self.staging.signal_full(mine.group)
            fragments.scale(dQ, problem.scores.scale)
            copy.store_rows(dQ, self._target(n, problem.dQ, mine), mine.row, mine.column)
        else:
            self.staging.write(dQ, mine.warp)
            self.staging.signal_full(mine.group)

    @cute.jit
    def gate_warp(self) -> None:
        """Wait for each step's turn, while the reduce warps still see to the step before."""
        notices, n = self.notices, Int32(0)
        while notices.wait(n):
            if ~notices.flag(n, "is_first"):
                group = cute.arch.lane_idx() & 1
                semaphore.wait(self._semaphore(n, group), notices.number(n, "turn"))
                cute.arch.fence_proxy("async.global")  # TMA, too, must see the earlier adds
            self.our_turn.arrive(n)
            n += 1

    @cute.jit
    def reduce_warp(self, group: Int32) -> None:
        """A dQ reduce warp's loop, for that consumer warpgroup."""
        notices, staging = self.notices, self.staging
        n, fetches = Int32(0), Int32(0)
        while notices.wait(n):
            if notices.flag(n, "is_last"):
                self._end_turn(n - 1, group)
                self.our_turn.wait(n)
                if ~notices.flag(n, "is_first"):
                    self._fetch(n, group, fetches & 1)
                    fetches += 1
                staging.signal_empty(group)
                staging.wait_until_full(group)
            else:
                staging.signal_empty(group)  # the consumers need not wait for our turn
                self._add(n, group)
            n += 1
        self._end_turn(n - 1, group)

    @cute.jit
    def _add(self, n: Int32, group: Int32) -> None:
        """Add step `n`'s part to the sum, and end the turn of the step before.

        Ending a turn takes a slow fence, so that runs under the add if it can. But if our next
        turn has yet to come, the tile that we wait for may be waiting for us.
        """
        staging, notices, is_our_turn = self.staging, self.notices, self.our_turn.has_arrived(n)
        if ~is_our_turn:
            self._end_turn(n - 1, group)
        self.our_turn.wait(n)
        staging.wait_until_full(group)
        tma.wait_until_landed()
        if notices.flag(n, "is_first"):
            staging.start(tma.write, notices, n, group)
        else:
            staging.start(tma.add, notices, n, group)
        if is_our_turn:
            self._pass_turn(n - 1, group)
        tma.wait_for_stores()

    def _end_turn(self, n: Int32, group: Int32) -> None:
        tma.wait_until_landed()
        self._pass_turn(n, group)

    @cute.jit
    def _pass_turn(self, n: Int32, group: Int32) -> None:
        """Let the next key tile have its turn at step `n`'s tile of dQ. Our adds have landed."""
        if n >= 0 and ~self.notices.flag(n, "is_last"):
            semaphore.post(self._semaphore(n, group), self.notices.number(n, "turn") + 1)

    @cute.jit
    def _fetch(self, n: Int32, group: Int32, phase: Int32) -> None:
        """Load the earlier key tiles' sum into the staging buffer."""
        barrier = self.fetched + group
        self.staging.start(functools.partial(tma.read, barrier=barrier), self.notices, n, group)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(barrier)
        cute.arch.mbarrier_wait(barrier, phase)

    def _semaphore(self, n: Int32, group: Int32) -> Int64:
        return self.notices.address(n, "semaphores") + semaphore.BYTES * group

    def _target(self, n: Int32, dQ: cute.Tensor, mine: Share) -> cute.Tensor:
        """dQ from step `n`'s first row to the sequence's end, as far across as our share goes."""
        address, rows = self.notices.address(n, "dQ"), self.notices.number(n, "rows_left")
        columns = mine.column + backward.columns_to_add(self.staging.cfg, mine.group)
        first = cute.make_ptr(dQ.element_type, address, dQ.memspace, assumed_align=16)
        return cute.make_tensor(first, cute.make_layout((rows, columns), stride=dQ.stride[:2]))
