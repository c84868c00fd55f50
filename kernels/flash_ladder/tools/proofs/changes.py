"""Changes to a kernel while it is compiled for a proof.

Some take out what the verifier cannot follow, and every claim that rests on one says so. The others
are faults, put in to show that a proof can fail. A change that the kernel never meets is an error,
since the claim would then describe another kernel than the one that was proved.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash_ladder import ladder
from flash_ladder.common.mask import Mask
from flash_ladder.common.softmax import Scores, Softmax, exp2
from flash_ladder.common.sweeps import Gradient
from flash_ladder.compiling import compiler
from flash_ladder.features.score_mod import Mods
from flash_ladder.features.split_kv import Cut
from flash_ladder.hardware import (
    descriptors,
    fragments,
    mbarrier,
    row_gather,
    semaphore,
    tma,
    warp_scan,
)
from flash_ladder.hardware.descriptors import Instruction
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.tcgen05 import Tcgen05
from flash_ladder.runtime import serving
from flash_ladder.sm80 import bwd_wide
from flash_ladder.sm100 import exponential
from flash_ladder.sm100.dq import DQ, Block
from flash_ladder.sm100.work_queue import WorkQueue

Change = Callable[[], contextlib.AbstractContextManager[Any]]


class NotAppliedError(LookupError):
    """A change names something that the kernel does not use."""


def instead(owner: object, name: str, replacement: Callable[..., Any]) -> Change:
    """Call `replacement` in place of the owner's function, which must exist and be called."""

    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        called = False

        def noted(*arguments: Any, **keywords: Any) -> Any:
            nonlocal called
            called = True
            return replacement(*arguments, **keywords)

        with mock.patch.object(owner, name, noted):
            yield
        if not called:
            raise NotAppliedError(f"a proof replaces `{name}`, but the kernel never calls it")

    return apply


def _store_plainly(buffer: cute.Tensor, address: Int64, count: int) -> None:
    assert count == cute.size(buffer)
    first = cute.make_ptr(Float32, address, cutlass.AddressSpace.gmem, assumed_align=16)
    lane, registers = cute.arch.lane_idx(), cute.make_rmem_tensor(buffer.shape[1], Float32)
    cute.autovec_copy(buffer[lane, None], registers)
    cute.autovec_copy(registers, cute.make_tensor(first, buffer.layout)[lane, None])


@cute.jit
def _copy_plainly(source: Int64, target: Int32, exists: Boolean) -> None:
    held, spaces = cute.make_rmem_tensor(8, cutlass.BFloat16), cutlass.AddressSpace
    held.fill(0.0)
    if exists:
        cute.autovec_copy(_like(held, source, spaces.gmem), held)
    cute.autovec_copy(held, _like(held, target, spaces.smem))


def _like(held: cute.Tensor, address: Int32 | Int64, space: Any) -> cute.Tensor:
    first = cute.make_ptr(held.element_type, address, space, assumed_align=16)
    return cute.make_tensor(first, held.layout)


def _start_from_zero(scores: Scores, start: Any = Softmax.start) -> Softmax:
    softmax = start(scores)
    softmax.row_max.fill(0.0)
    return softmax


def _simpler_step(
    self: Softmax, S: cute.Tensor, mask: Mask, row: Int32, key: Int32, partial: Any = False
) -> None:
    """Not a softmax: it has no maximum, and O is rescaled by the tile's row sums.

    The verifier cannot follow a running maximum. With this, every value still takes the same way
    through the stage, and each row's factor is still its own.
    """
    to_log2 = self.scores.at(query=row, key=key, partial=partial).prepare(S)
    rows, columns = fragments.shape(S)
    for r in range(rows):
        for c in range(columns):
            S[r, c] = exp2(S[r, c] * to_log2)
        self.row_max[r], self.row_sum[r] = 0.0, fragments.along_row(S, r, operator.add)
        self.row_scale[r] = fragments.across_quad(self.row_sum[r], operator.add)


def _load_first_columns(self: Tcgen05, rows: cute.Tensor, load: Any = Tcgen05.load) -> cute.Tensor:
    fragment, first = fragments.zeros(rows.shape[1]), cute.local_tile(rows, (16, 8), (0, 0))
    cute.autovec_copy(load(self, first), fragments.columns_from(fragment, 0, 8))
    return fragment


def _store_first_columns(
    self: Tcgen05, fragment: cute.Tensor, rows: cute.Tensor, store: Any = Tcgen05.store
) -> None:
    first = cute.local_tile(rows, (16, fragment.element_type.width // 4), (0, 0))
    store(self, fragments.columns_from(fragment, 0, 8), first)


@cute.jit
def _work_id(queue: WorkQueue, t: Int32) -> Int32:
    work_id = Int32(-1)
    for _ in cutlass.range(t + 1, unroll=1):
        work_id += 1
        if cutlass.const_expr(queue.scheduler.tiling.has_spares):
            while queue.scheduler.is_spare(work_id):
                work_id += 1
    return work_id


def _next_in_order(
    self: WorkQueue, t: Int32, posts: bool, right: Any = WorkQueue._next
) -> tuple[Int32, Int32]:
    """The ring is written and read as ever, but each warp works out for itself what it holds."""
    work_id = _work_id(self, t)
    with mock.patch.object(WorkQueue, "_take", return_value=work_id):
        cute.arch.inline_ptx("// {$r0} {$r1}", read_only_args=list(right(self, t, posts)))
    return work_id, self.steps_of(work_id)


def _twice_as_tall(
    D: cute.Tensor,
    A: cute.Tensor,
    B: cute.Tensor,
    *rest: Any,
    right: Any = descriptors.instructions,
) -> list[Instruction]:
    """Give a pair's MMA of 128 rows each of its rows twice, so that it has 256."""
    found = right(D, A, B, *rest)
    if found[0].m == 256:
        return found
    return [replace(mma, m=256, A=replace(mma.A, leading=0)) for mma in found]


def _unfolded(self: DQ, warp: Int32, right: Any = DQ.blocks) -> list[Block]:
    """The last 64 lanes then repeat the first, so a block is found by its column too."""
    return [
        block._replace(lanes=cute.domain_offset((0, block.column), block.lanes))
        for block in right(self, warp)
    ]


def together(*changes: Change) -> Change:
    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(change())
            yield

    return apply


NO_REDUCE_ADD = instead(tma, "add", lambda *_: None)
ADD_FOR_BULK_STORE = instead(tma, "write", tma.add)  # it touches the same bytes
STORE_FOR_REDUCE_ADD = instead(tma, "add", _store_plainly)
NO_ATOMICS = instead(cute.arch, "red", lambda *_, **__: None)
# The same function, in instructions whose values the verifier can follow.
BALLOT_BY_SHUFFLES = instead(
    cute.arch, "vote_ballot_sync", lambda vote: warp_scan.total(Int32(vote) << cute.arch.lane_idx())
)
NO_CUTS = instead(Cut, "write", lambda *_: None)  # a formula accounts for every store
NO_POLLING = instead(mbarrier, "wait", lambda at, phase, _: cute.arch.mbarrier_wait(at, phase))
PLAIN_GATHER = together(
    instead(serving, "has_odd_pages", lambda *_: True),  # smaller pages defeat the verifier
    NO_POLLING,
    instead(row_gather, "_copy", _copy_plainly),
    instead(row_gather.GatherChannel, "close", lambda self: None),
    instead(mbarrier, "arrive_after_copies", cute.arch.mbarrier_arrive),
)
# The verifier cannot follow an atomic's result. A CTA that is alone gets the work ids in order.
WORK_IN_ORDER = instead(WorkQueue, "_next", _next_in_order)
NO_POLYNOMIAL = instead(exponential, "start_softmax", lambda scores: Softmax.start(scores))
# The verifier's time goes with the accesses. An MMA's are whole, so these still meet every one.
FIRST_COLUMNS = together(
    instead(Tcgen05, "load", _load_first_columns), instead(Tcgen05, "store", _store_first_columns)
)
# The verifier does not know where a pair's MMA of 128 rows puts its values.
TALLER_DQ = together(
    instead(descriptors, "instructions", _twice_as_tall), instead(DQ, "blocks", _unfolded)
)
# A CTA that is alone takes its turns in order anyway, and the verifier cannot follow a spin.
NO_TURNS = together(*(instead(semaphore, name, lambda *_: None) for name in ("wait", "post")))
NO_LOG2 = instead(cute.math, "log2", lambda x, **_: x)
SIMPLER_SOFTMAX = together(NO_LOG2, instead(Softmax, "step", _simpler_step))
ALWAYS_RESCALE = instead(cute.arch, "vote_any_sync", lambda _: True)
# It branches on the data, and in real arithmetic it changes nothing.
NO_HUGE_ROWS = instead(Softmax, "subtract_if_huge", lambda *_: None)

# The verifier cannot follow a running maximum. Any number that a row's lanes agree on cancels in
# `O / sum` just as well, so these two put others in its place and leave the rest of softmax alone.
_FROM_ZERO = together(NO_LOG2, NO_HUGE_ROWS, instead(Softmax, "start", _start_from_zero))
COUNT_FOR_MAXIMUM = together(
    _FROM_ZERO, instead(Softmax, "next_max", lambda self, r, old_max, tile_max: old_max + 1.0)
)
TILE_MAXIMUM = together(
    _FROM_ZERO, instead(Softmax, "next_max", lambda self, r, old_max, tile_max: tile_max)
)

NO_RESCALE = instead(Softmax, "rescale", lambda self, O: None)
UNSHARED_MAX = instead(
    fragments,
    "across_quad",
    lambda value, combine, right=fragments.across_quad: (
        value if combine is cute.arch.fmax else right(value, combine)
    ),
)
UNTRANSPOSED_MODS = instead(
    Mods,
    "_elements",
    lambda self, S, right=Mods._elements: right(replace(self, transposed=False), S),
)
NO_BARRIER_AFTER_LOADS = instead(Loader, "finish", lambda self: _wait_for_own_copies())


def _wait_for_own_copies() -> None:
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def with_tiles(tile_q: int, tile_k: int) -> Change:
    """Smaller tiles than the stage's own. The verifier's time goes with a tile's area."""
    return configured(tile_q=tile_q, tile_k=tile_k)


def configured(**fields: Any) -> Change:
    own = compiler.configure
    return instead(compiler, "configure", lambda spec: replace(own(spec), **fields))


def for_any_proof(stage: ladder.Stage) -> Change:
    """What the verifier cannot follow in a stage, whatever is claimed of it."""
    if not stage.hardware.uses_tmem or stage.is_teaching:
        return contextlib.nullcontext
    return WORK_IN_ORDER if stage.is_backward else together(WORK_IN_ORDER, NO_POLYNOMIAL)


def only_sweep(wanted: Gradient) -> Change:
    """A proof is about one kernel, and `sm80_bwd_wide` launches three."""
    start = bwd_wide.start

    def start_if_wanted(cfg: Any, gradient: Gradient, *rest: Any) -> None:
        if gradient is wanted:
            start(cfg, gradient, *rest)

    return instead(bwd_wide, "start", start_if_wanted)


@contextlib.contextmanager
def half_chunks() -> Iterator[None]:
    """Let `sm80_bwd_wide` take narrow heads, in chunks of half its own width."""
    narrow = {
        stage.name: replace(stage, accepts=replace(stage.accepts, leaves=lambda _: None))
        for stage in map(ladder.find, ("sm80_bwd_wide", "sm120_fwd_wide"))  # and its forward
    }
    with (
        mock.patch.object(bwd_wide, "CHUNK", bwd_wide.CHUNK // 2),
        mock.patch.dict(ladder.STAGES, narrow),
    ):
        yield
