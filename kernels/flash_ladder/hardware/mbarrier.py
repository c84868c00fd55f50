"""mbarriers for kernels that must build for Ampere too.

Ampere has mbarriers, but neither `elect` nor the `try_wait` in which a warp of a later card sleeps.
"""

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator


@cute.jit
def allocate(barriers: int, arrivals: int) -> cute.Pointer:
    """Every thread of the CTA calls this, and then `sync_threads` before it uses them."""
    first = SmemAllocator().allocate_array(Int64, barriers, byte_alignment=8)
    if cute.arch.thread_idx()[0] < barriers:
        cute.arch.mbarrier_init(first + cute.arch.thread_idx()[0], arrivals)
    return first


@cute.jit
def arrive(barrier: cute.Pointer, times: Int32 | int = 1) -> None:
    """One warp: arrive that many times, after all that its lanes have read and written."""
    cute.arch.sync_warp()
    if cute.arch.lane_idx() < times:
        cute.arch.inline_ptx(
            "mbarrier.arrive.shared.b64 _, [{$r0}];", read_only_args=[barrier.toint()]
        )


def arrive_after_copies(barrier: cute.Pointer) -> None:
    """One thread: arrive when all the `cp.async` copies that it has started have landed."""
    cute.arch.inline_ptx(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [{$r0}];", read_only_args=[barrier.toint()]
    )


@cute.jit
def wait(barrier: cute.Pointer, phase: Int32, polls: cutlass.Constexpr[bool]) -> None:
    """Wait until that phase is complete. With `polls`, use only what Ampere has."""
    if cutlass.const_expr(polls):
        while _test(barrier, phase) == 0:
            cute.arch.inline_ptx("nanosleep.u32 20;")
    else:
        cute.arch.mbarrier_wait(barrier, phase)


def _test(barrier: cute.Pointer, phase: Int32) -> Int32:
    return cute.arch.inline_ptx(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [{$r0}], {$r1};"
        " selp.b32 {$w0}, 1, 0, done; }",
        write_only_types=[Int32],
        read_only_args=[barrier.toint(), phase],
    )
