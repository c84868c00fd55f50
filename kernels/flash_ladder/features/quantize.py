"""Quantize Q, K and V to e4m3 in one launch. `flash_oracle.quantizing` has the math.

No value can be rounded before its whole head has been read, and one head may be work for the whole
card. So each tensor is cut into `chunks`, which are read twice, in three steps:

    measure    a chunk    its peak and, for a smoothed K, the sums of its columns
    combine    a group    its descale and mean, by whichever CTA was the last to measure
    convert    a chunk    take off the mean, rotate, scale and round

The CTA with ticket `t` measures chunk `t`, and then converts chunk `t - lag`. The lag is a little
more than a group, so that chunk is still in L2 if a group fits there. All of its group was handed
out with lower tickets, to CTAs that are running, and they wait for nothing before they combine. So
no size of grid can deadlock. Sums are taken in the chunks' order, so every run has the same bits.

    a group's semaphore   who sets it            who waits     what becomes safe
    up to its chunks      each, once measured    nobody        for the last: reading peaks and sums
    one more              the one that combined  all of them   reading the descale and the mean
"""

import operator
from dataclasses import dataclass
from functools import reduce

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.features import fp8
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.chunks import Chunk, Chunks, Group
from flash_ladder.features.quantize_abi import STEPS, THREADS, VECTOR, lanes
from flash_ladder.features.row_share import Share, widened, words, zeros
from flash_ladder.hardware import hadamard, semaphore
from flash_ladder.hardware.collectives import Cta, larger
from flash_ladder.hardware.scalars import is_below, select

CTAS_PER_SM = 4  # which leaves a thread 64 registers, half of them for its share of a chunk
SUMS_AT_ONCE = 3  # the chunks' sums that a thread loads together. More would spill.
SLACK = 2  # tickets for each SM that the lag has to spare, so that a group is combined in time

_LARGEST = 448.0  # of e4m3
_LEAST_DESCALE = 2.0**-126  # fp32's least normal number, whose reciprocal is finite
_FOUR_NANS = 0x7F7F7F7F


@dataclass(frozen=True)
class Method:
    """What the call asks for. These are decided at run time, so one kernel serves every way."""

    rotate: Int32
    mean: cute.Tensor
    """K's, as `(groups, dim)`. Its address is 0 if K is not to be smoothed."""
    sums: cute.Tensor
    """Scratch for that: `(chunks, dim)`."""


@dataclass(frozen=True)
class Operand:
    name: Constexpr[str]
    """Which of "q", "k" and "v" it is."""
    source: cute.Tensor
    """`(entries, rows, heads, dim)`"""
    target: cute.Tensor
    chunks: Chunks
    method: Method
    descale: cute.Tensor
    """One for each group."""
    semaphores: Int64
    """Scratch: one for each group, at 0."""
    peaks: cute.Tensor
    """Scratch: one for each chunk."""

    @property
    def dim(self) -> int:
        return self.source.shape[3]

    @property
    def is_rotated(self) -> Boolean:
        return Boolean(self.name != "v") & (self.method.rotate != 0)

    @property
    def is_smoothed(self) -> Boolean:
        return Boolean(self.name == "k") & (self.method.mean.iterator.toint() != 0)

    @property
    def shrink(self) -> Float32:
        """The factor that makes `hadamard.rotate` keep a row's length."""
        factor = Float32(hadamard.block_of(self.dim) ** -0.5)
        return Float32(select(self.is_rotated, factor, Float32(1)))

    def semaphore(self, group: Group) -> Int64:
        return self.semaphores + semaphore.BYTES * Int64(group.index)


@dataclass(frozen=True)
class Problem:
    operands: tuple[Operand, ...]
    tickets: Int64
    """Scratch: their counter, at 0."""
    sm_count: Int32
    log: ErrorLog

    def lag(self, operand: Operand) -> Int32:
        chunks = operand.chunks
        return cutlass.min(chunks.largest_group + SLACK * self.sm_count, chunks.count)

    def ctas(self, operand: Operand) -> Int32:
        return operand.chunks.count + self.lag(operand)


def configure(spec: Spec) -> Config:
    return Config(spec, tile_q=0, tile_k=0)


@cute.jit
def launch(cfg: Config, problem: Problem, stream: CUstream) -> None:
    ctas = sum(map(problem.ctas, problem.operands))
    kernel(problem, ctas).launch(
        grid=ctas, block=THREADS, min_blocks_per_mp=CTAS_PER_SM, stream=stream
    )


@cute.kernel
def kernel(problem: Problem, ctas: Int32) -> None:
    cta = Cta.open(THREADS, VECTOR)
    ticket = cta.take_ticket(problem.tickets, ctas)
    for i in cutlass.range_constexpr(len(problem.operands)):
        if is_below(ticket, problem.ctas(problem.operands[i])):
            work(problem, problem.operands[i], cta, ticket)
        ticket -= problem.ctas(problem.operands[i])


@cute.jit
def work(problem: Problem, operand: Operand, cta: Cta, ticket: Int32) -> None:
    if ticket < operand.chunks.count:
        chunk = operand.chunks.locate(ticket, problem.log)
        group = chunk.group
        measure(operand, cta, chunk)
        if cta.arrive(operand.semaphore(group)) == group.chunks - 1:
            combine(operand, cta, group)
            cta.post(operand.semaphore(group), group.chunks + 1)

    if ticket >= problem.lag(operand):
        earlier = operand.chunks.locate(ticket - problem.lag(operand), problem.log)
        rows = load(operand, earlier)  # these arrive during the wait
        cta.wait(operand.semaphore(earlier.group), earlier.group.chunks + 1)
        convert(operand, earlier, rows)


@cute.jit
def measure(operand: Operand, cta: Cta, chunk: Chunk) -> None:
    rows = load(operand, chunk)
    if operand.is_smoothed:
        total = cta.column_sum(added(zeros(), rows), lanes(operand.dim))
        if cta.thread < operand.dim:
            operand.method.sums[chunk.number, cta.thread] = total
    peak = cta.maximum(peak_of(operand, rows))
    if cta.thread == 0:
        operand.peaks[chunk.number] = peak


@cute.jit
def combine(operand: Operand, cta: Cta, group: Group) -> None:
    peak = Float32(0)
    for number in cutlass.range(group.first + cta.thread, group.first + group.chunks, THREADS):
        peak = larger(peak, operand.peaks[number])
    peak = cta.maximum(peak)
    if operand.is_smoothed:
        write_mean(operand, cta, group)
        peak += cta.maximum(peak_of(operand, [read_mean(operand, group)]))

    descale = larger(peak * operand.shrink / _LARGEST, Float32(_LEAST_DESCALE))
    if cta.thread == 0:
        operand.descale[group.index] = guarded(descale, peak, group)


def guarded(descale: Float32, peak: Float32, group: Group) -> Float32:
    """1 for a head of zeros. NaN for a bad head or a bad table, which makes every value NaN too."""
    descale = select(peak == 0, Float32(1), descale)
    return Float32(select(group.is_sound & (peak < Float32.inf), descale, Float32(Float32.nan)))


@cute.jit
def write_mean(operand: Operand, cta: Cta, group: Group) -> None:
    mine, sums = Share.of(operand.dim), zeros()
    for done in cutlass.range(0, group.chunks, SUMS_AT_ONCE * mine.stride, unroll=1):
        view = mine.view(operand.method.sums, group.first + done, SUMS_AT_ONCE)
        added(sums, mine.load(view, group.chunks - done))
    total = cta.column_sum(sums, lanes(mine.dim))
    if cta.thread < mine.dim:
        operand.method.mean[group.index, cta.thread] = total / Float32(cutlass.max(group.length, 1))
    cute.arch.sync_threads()


@cute.jit
def read_mean(operand: Operand, group: Group) -> cute.Tensor:
    """The thread's columns of the mean, or zeros if there is none."""
    mine, mean = Share.of(operand.dim), zeros()
    if operand.is_smoothed & (mine.column < mine.dim):
        first = operand.method.mean[group.index, None].iterator + mine.column
        cute.autovec_copy(words(cute.make_tensor(first, VECTOR)), words(mean))
    return mean


@cute.jit
def convert(operand: Operand, chunk: Chunk, rows: list[cute.Tensor]) -> None:
    mine, mean = Share.of(operand.dim), read_mean(operand, chunk.group)
    target = mine.view(chunk.matrix(operand.target), chunk.row, STEPS)
    scale = operand.shrink / operand.descale[chunk.group.index]
    filler = select(chunk.group.is_sound, Int32(0), Int32(_FOUR_NANS))

    for step in cutlass.range_constexpr(STEPS):
        x, rounded = widened(rows[step]), cute.make_rmem_tensor(VECTOR // 4, Int32)
        x.store((x.load() - mean.load()) * scale)
        if operand.is_rotated:
            hadamard.rotate(x, mine.column, hadamard.block_of(operand.dim))
        for i in cutlass.range_constexpr(VECTOR // 4):
            four = fp8.packed([x[4 * i + j] for j in range(4)])
            rounded[i] = select(mine.has(step, chunk.used), four, filler)
        if mine.has(step, chunk.room):
            cute.autovec_copy(rounded, words(target[None, step]))


def load(operand: Operand, chunk: Chunk) -> list[cute.Tensor]:
    """The thread's share of a chunk, still in 16 bits."""
    mine = Share.of(operand.dim)
    return mine.load(mine.view(chunk.matrix(operand.source), chunk.row, STEPS), chunk.used)


@cute.jit
def peak_of(operand: Operand, rows: list[cute.Tensor]) -> Float32:
    """A whole warp: a magnitude that none of the thread's values can pass, even once rotated."""
    peak = Float32(0)
    if operand.is_rotated:  # a rotated value is a sum over its block, with some signs
        sharers = hadamard.block_of(operand.dim) // VECTOR
        for step in cutlass.range_constexpr(len(rows)):
            total = reduce(operator.add, magnitudes(rows[step]))
            total = cute.arch.warp_reduction(total, operator.add, threads_in_group=sharers)
            peak = larger(peak, total)
    else:
        for step in cutlass.range_constexpr(len(rows)):
            peak = reduce(larger, magnitudes(rows[step]), peak)
    return peak


def magnitudes(vector: cute.Tensor) -> list[Float32]:
    x = widened(vector)
    return [cute.math.abs(x[i]) for i in range(VECTOR)]


def added(sums: cute.Tensor, rows: list[cute.Tensor]) -> cute.Tensor:
    for row in rows:
        sums.store(sums.load() + widened(row).load())
    return sums
