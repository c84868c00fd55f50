"""Merge the parts of a row, each of which has seen some of its keys. This is `flash_oracle.merge`.

    LSE = log(sum(exp(LSE_part)))          O = sum(exp(LSE_part - LSE) * O_part)

A part that had no keys holds O = 0 and LSE = -inf, and so adds nothing.
"""

import operator

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from flash_ladder.common.scores import LN_2, LOG2_E, exp2
from flash_ladder.common.softmax import NO_MAX
from flash_ladder.sm120.problem import Serving


@cute.jit
def launch(problem: Serving, stream: CUstream) -> None:
    """Many parts mean few rows. The time is then the loads' latency, so more threads share them."""
    if problem.parts.count > 16:
        _launch(problem, 32, stream)
    elif problem.parts.count > 1:
        _launch(problem, 4, stream)


def _launch(problem: Serving, team: int, stream: CUstream) -> None:
    """A CTA for each row of each head. A team takes 8 columns, and deals out the parts."""
    rows, dim, heads, entries = problem.forward.O.shape
    threads = -(-team * dim // 8 // 32) * 32
    kernel(problem, team).launch(
        grid=rows * heads * entries, block=threads, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(problem: Serving, team: cutlass.Constexpr[int]) -> None:
    out, lse, parts = problem.forward.O, problem.forward.LSE, problem.parts.count
    rows, dim, heads, _ = out.shape
    head, row, entry = cute.idx2crd(cute.arch.block_idx()[0], (heads, rows, out.shape[3]))
    thread = cute.arch.thread_idx()[0]
    member, piece = thread % team, cutlass.min(thread // team, dim // 8 - 1)  # spares tag along

    largest = Float32(NO_MAX)
    for part in cutlass.range(head * parts + member, (head + 1) * parts, team):
        largest = cute.arch.fmax(largest, problem.partial_LSE[row, part, entry])
    largest = cute.arch.warp_reduction(largest, cute.arch.fmax, threads_in_group=team)

    total, O, O_part = Float32(0.0), *(cute.make_rmem_tensor(8, Float32) for _ in range(2))
    O.fill(0.0)
    for part in cutlass.range(head * parts + member, (head + 1) * parts, team, unroll=4):
        weight = exp2((problem.partial_LSE[row, part, entry] - largest) * LOG2_E)
        line = problem.partial_O[row, None, part, entry]
        cute.autovec_copy(cute.local_tile(line, (8,), (piece,)), O_part)
        O.store(O.load() + weight * O_part.load())
        total += weight

    total = cute.arch.warp_reduction(total, operator.add, threads_in_group=team)
    inverse = Float32(0.0) if total == 0.0 else cute.arch.rcp_approx(total)
    for c in cutlass.range_constexpr(8):
        O[c] = cute.arch.warp_reduction(O[c], operator.add, threads_in_group=team) * inverse
    rounded = cute.make_rmem_tensor(8, out.element_type)
    rounded.store(O.load().to(out.element_type))
    if (member == 0) & (thread < team * dim // 8):
        cute.autovec_copy(rounded, cute.local_tile(out[row, None, head, entry], (8,), (piece,)))
    if thread == 0:
        lse[row, head, entry] = largest + cute.math.log2(total, approx=True, ftz=True) * LN_2
