"""The first kernel of a varlen call: check the lengths, and fill the rows that it leaves out.

It copies `cu_seqlens_*` and `seqused_*` to scratch memory, and the kernels that follow read only
that copy. There a sequence with a bad entry on either side has the length `REJECTED`, so they pass
over it. Its rows of the result get NaN here. Rows of no sequence get 0, and an LSE of -inf.

Every CTA first looks at all the entries, which is quicker than a second launch. If one is bad, a
single CTA does the rest, so that it can use the copy as soon as it has written it.
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int16, Int32, Int64, cute

from flash_ladder.abi import REJECTED, Spec
from flash_ladder.common.config import Config
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.varlen import VarlenSeqlens
from flash_ladder.hardware.scalars import global_array, is_below, select

THREADS = 256
ROW_THREADS = 8  # threads that share a row, writing 16 bytes each at a time
CTAS_PER_SM = 8


@dataclass(frozen=True)
class Offsets:
    """A `cu_seqlens` that may have wrong entries, and which of its entries can be trusted.

    An entry outside the tensor is wrong, and says nothing about the others. But of two entries in
    the wrong order, either may be the wrong one, so neither is trusted. With 500 rows:

        cu_seqlens    0   100   9999   300   250   400   500
        trusted       y    y     no     no    no    y     y

    A sequence is *sound* if both of its ends are trusted. No other sequence then claims any of its
    rows. All lanes of a warp call the methods that scan the table, and all get the same answer.
    """

    address: Int64
    batch: Int32
    rows: Int32
    """How many rows the packed tensor has."""

    def __getitem__(self, index: Int32) -> Int32:
        return global_array(Int32, self.address)[index]

    def is_in_range(self, index: Int32) -> Boolean:
        return is_below(self[index], self.rows + 1) & ((index > 0) | (self[index] == 0))

    @cute.jit
    def settle(self, index: Int32) -> tuple[Int32, Boolean]:
        """A safe value for that entry, and whether it is the entry's own, trusted one.

        These values never fall from one entry to the next, whatever the table holds.
        """
        most_before, least_from = Int32(0), self.rows if index > 0 else Int32(0)
        for other in cutlass.range(cute.arch.lane_idx(), self.batch + 1, 32):
            if self.is_in_range(other):
                if other < index:
                    most_before = cutlass.max(most_before, self[other])
                else:
                    least_from = cutlass.min(least_from, self[other])
        most_before = cute.arch.warp_reduction(most_before, cutlass.max)
        least_from = cute.arch.warp_reduction(least_from, cutlass.min)
        is_in_order = (most_before <= self[index]) & (self[index] == least_from)
        return least_from, self.is_in_range(index) & is_in_order

    @cute.jit
    def report_if_bad(self, sequence: Int32, table: str, log: ErrorLog) -> None:
        """Report an end of that sequence which is out of range, or an end before its start."""
        if ~self.is_in_range(sequence):
            log.report(table, sequence, self[sequence])
        elif ~self.is_in_range(sequence + 1) | (self[sequence + 1] < self[sequence]):
            log.report(table, sequence + 1, self[sequence + 1])

    @cute.jit
    def owner(self, row: Int32) -> Int32:
        """The sound sequence that has this row, if there is one. Else any sequence."""
        last = Int32(0)
        for sequence in cutlass.range(cute.arch.lane_idx(), self.batch, 32):
            if self.is_in_range(sequence) & (self[sequence] <= row):
                last = sequence
        return cute.arch.warp_reduction(last, cutlass.max)


@dataclass(frozen=True)
class Side:
    """The lengths of the queries, or of the keys: the caller's tables, and our checked copy."""

    name: cutlass.Constexpr[str]
    given: VarlenSeqlens
    checked: VarlenSeqlens

    @cute.jit
    def looks_right(self, sequence: Int32) -> Boolean:
        """A quick check of one sequence. If all of them pass, this side has no bad entry."""
        given, is_right, room = self.given, Boolean(True), self.given.extent
        if given.offsets != 0:
            room = self._offsets[sequence + 1] - self._offsets[sequence]
            is_right = self._offsets.is_in_range(sequence) & self._offsets.is_in_range(sequence + 1)
        return is_right & is_below(self._used(sequence, room), room + 1)

    @cute.jit
    def copy(self, sequence: Int32) -> None:
        """Write a sequence's offsets and length to the checked copy, as they were given."""
        info = self.given.info(sequence)
        if self.given.offsets != 0:
            self._write_offsets(sequence, info.start, self._offsets[sequence + 1])
        self.write_length(sequence, info.length)

    @cute.jit
    def repair(self, sequence: Int32, log: ErrorLog) -> Int32:
        """One warp: write the sequence's offsets, and return its length or `REJECTED`."""
        offsets, is_sound, room = self._offsets, Boolean(True), self.given.extent
        if self.given.offsets != 0:
            start, start_is_trusted = offsets.settle(sequence)
            end, end_is_trusted = offsets.settle(sequence + 1)
            self._write_offsets(sequence, start, end)
            is_sound, room = start_is_trusted & end_is_trusted, end - start
            offsets.report_if_bad(sequence, f"cu_seqlens_{self.name}", log)
        length = self._used(sequence, room)
        fits = is_below(length, room + 1)
        if is_sound & ~fits & (length != REJECTED):
            log.report(f"seqused_{self.name}", sequence, length)
        return length if is_sound & fits else Int32(REJECTED)

    def write_length(self, sequence: Int32, length: Int32) -> None:
        global_array(Int32, self.checked.used)[sequence] = length

    def _write_offsets(self, sequence: Int32, start: Int32, end: Int32) -> None:
        """Write both ends of a sequence. Its neighbours write the same values to those entries."""
        offsets = global_array(Int32, self.checked.offsets)
        offsets[sequence], offsets[sequence + 1] = start, end

    @cute.jit
    def _used(self, sequence: Int32, room: Int32) -> Int32:
        used = room
        if self.given.used != 0:
            used = global_array(Int32, self.given.used)[sequence]
        return used

    @property
    def _offsets(self) -> Offsets:
        return Offsets(self.given.offsets, self.given.batch, self.given.extent)


@dataclass(frozen=True)
class Problem:
    q: Side
    k: Side
    result: cute.Tensor
    """O or a gradient, as 16-bit integers: 0 and -1 are zero and NaN in every float format."""
    twin: cute.Tensor
    """Another with the same rows, as dV is to dK, or else the same one again."""
    result_is_of_keys: Boolean
    LSE: cute.Tensor
    """Its address is 0 if there is none."""
    log: ErrorLog
    sm_count: Int32

    def rows_of_result(self, q: VarlenSeqlens, k: VarlenSeqlens) -> VarlenSeqlens:
        """The queries' or the keys' sequences, whichever describe the result's rows."""
        pairs = {name: (getattr(k, name), getattr(q, name)) for name in vars(q)}
        return replace(q, **{n: select(self.result_is_of_keys, *pair) for n, pair in pairs.items()})


def configure(spec: Spec) -> Config:
    return Config(spec, tile_q=THREADS // ROW_THREADS, tile_k=0)


@cute.jit
def launch(cfg: Config, problem: Problem, stream: CUstream) -> None:
    extent, _, _, entries = problem.result.shape
    ctas = cutlass.min(extent * entries // cfg.tile_q + 1, CTAS_PER_SM * problem.sm_count)
    # Left to itself, ptxas spills in order to fit 32 registers.
    kernel(cfg, problem).launch(grid=ctas, block=THREADS, min_blocks_per_mp=1, stream=stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Problem) -> None:
    q, k, batch = problem.q, problem.k, problem.q.given.batch
    thread, cta, ctas = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]

    is_right = Boolean(True)
    for sequence in cutlass.range(thread, batch, THREADS):
        is_right &= q.looks_right(sequence) & k.looks_right(sequence)

    if in_every_thread(is_right):
        for sequence in cutlass.range(cta * THREADS + thread, batch, ctas * THREADS):
            q.copy(sequence)
            k.copy(sequence)
        fill(cfg, problem, problem.rows_of_result(q.given, k.given), ctas)
    elif cta == 0:
        for sequence in cutlass.range(cute.arch.warp_idx(), batch, THREADS // 32):
            length_q, length_k = q.repair(sequence, problem.log), k.repair(sequence, problem.log)
            is_sound = (length_q != REJECTED) & (length_k != REJECTED)
            q.write_length(sequence, length_q if is_sound else Int32(REJECTED))
            k.write_length(sequence, length_k if is_sound else Int32(REJECTED))
        cute.arch.sync_threads()
        fill(cfg, problem, problem.rows_of_result(q.checked, k.checked), Int32(1))


def in_every_thread(holds: Boolean) -> Boolean:
    """Whether `holds` is true in every thread. This is also a barrier for the CTA."""
    votes = cute.arch.inline_ptx(
        "{ .reg .pred p; setp.ne.s32 p, {$r0}, 0; bar.red.popc.u32 {$w0}, 0, p; }",
        write_only_types=[Int32],
        read_only_args=[Int32(holds)],
    )
    return votes == THREADS


@cute.jit
def fill(cfg: Config, problem: Problem, sequences: VarlenSeqlens, ctas: Int32) -> None:
    """Write the rows that lie outside every sequence's length. `ctas` share them out."""
    (extent, _, heads, entries), LSE = problem.result.shape, problem.LSE
    thread, bits = cute.arch.thread_idx()[0], cute.make_rmem_tensor(8, Int16)
    first = cute.arch.block_idx()[0] * cfg.tile_q + thread // ROW_THREADS
    if sequences.used == 0:  # sequences have no gaps, so only rows after the last can be left out
        last = sequences.info(sequences.batch - 1)
        first += last.batch * extent + last.start + last.length

    for index in cutlass.range(first, extent * entries, ctas * cfg.tile_q):
        entry, row = index // extent, index % extent
        sequence = sequences.search(index, size=1, spare=0)
        info = sequences.info(sequence)
        if row >= info.start + info.length:
            is_rejected = sequences.used_as_given(sequence) == REJECTED
            bits.fill(Int16(-1) if is_rejected else Int16(0))
            for head in cutlass.range(heads, unroll=1):
                _fill_row(problem.result[row, None, head, entry], bits)
                _fill_row(problem.twin[row, None, head, entry], bits)
                if (LSE.iterator.toint() != 0) & (thread % ROW_THREADS == 0):
                    LSE[row, head, entry] = Float32(Float32.nan if is_rejected else -Float32.inf)


@cute.jit
def _fill_row(row: cute.Tensor, bits: cute.Tensor) -> None:
    pieces, first = cute.logical_divide(row, 8), cute.arch.thread_idx()[0] % ROW_THREADS
    for piece in cutlass.range(first, cute.size(row) // 8, ROW_THREADS, unroll=1):
        cute.autovec_copy(bits, pieces[None, piece])
