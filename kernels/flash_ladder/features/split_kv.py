"""Split-KV: the arguments of a serving stage, and the combine kernel that merges its splits.

Several CTAs or warps each attend to some of a row's keys, and each such *part* writes an O and an
LSE of its own. They are merged as in `flash_oracle.merge`:

    LSE = log(sum(exp(LSE_part)))          O = sum(exp(LSE_part - LSE) * O_part)

A part that had no keys holds O = 0 and LSE = -inf, and so adds nothing.
"""

import operator
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash_ladder.common.problem import Forward
from flash_ladder.common.softmax import LN_2, LOG2_E, NO_MAX, exp2


@dataclass(frozen=True)
class Table:
    """A matrix in global memory with a row for each sequence, which the caller may leave out."""

    address: Int64
    width: Int32

    def read(self, dtype: type[cutlass.Numeric], sequence: Int32, column: Int32) -> cutlass.Numeric:
        first = cute.make_ptr(dtype, self.address, cutlass.AddressSpace.gmem, assumed_align=4)
        return cute.make_tensor(first + (Int64(sequence) * self.width + column), 1)[0]

    @cute.jit
    def factor(self, sequence: Int32, column: Int32) -> Float32:
        """The entry, or 1 if there is no table."""
        value = Float32(1.0)
        if self.address != 0:
            value = self.read(Float32, sequence, column)
        return value


@dataclass(frozen=True)
class Parts:
    """How the keys of a tile of queries are split among CTAs and warps. See `sm120.work`."""

    splits: Int32
    """The most CTAs for one tile."""
    least_steps: Int32
    """The fewest tiles of keys that are worth a CTA of their own."""
    teams: Int32
    """How many teams a CTA's consumer warps form, each with its own keys: 1, 2 or 4."""

    @property
    def count(self) -> Int32:
        return self.splits * self.teams


@dataclass(frozen=True)
class Serving:
    """The arguments of a serving stage: a forward, and how its KV cache is stored and split."""

    forward: Forward
    """With a page table, K and V have a page where they would have a batch entry.

    An e4m3 cache is typed as 16-bit, and so half as wide: TMA and `ldmatrix` only move its bytes.
    """
    page_table: Table
    page_shift: Int32
    """A page holds `2 ** page_shift` keys."""
    k_descale: Table
    v_descale: Table
    parts: Parts
    partial_O: cute.Tensor
    partial_LSE: cute.Tensor
    """Like O and LSE, in fp32, with `parts.count` heads for each real one. Unused if that is 1."""


@cute.jit
def launch(problem: Serving, stream: CUstream) -> None:
    """Launch the combine kernel, unless there is only one part.

    Many parts mean few rows. The time is then the loads' latency, so more threads share them.
    """
    if problem.parts.count > 16:
        _launch(problem, 32, stream)
    elif problem.parts.count > 1:
        _launch(problem, 4, stream)


def _launch(problem: Serving, team: int, stream: CUstream) -> None:
    """Launch a CTA for each row of each head. `team` threads share the parts of every 8 columns."""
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
    member, piece = thread % team, cutlass.min(thread // team, dim // 8 - 1)  # spares store nothing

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
