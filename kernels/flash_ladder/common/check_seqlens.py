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
from cutlass import Boolean, Float32, Int16, Int32, cute

from flash_ladder.abi import REJECTED
from flash_ladder.common.config import Config
from flash_ladder.common.error_log import ErrorLog, is_below
from flash_ladder.common.offsets import Offsets
from flash_ladder.common.pointers import global_array, select
from flash_ladder.common.sequences import Ragged
from flash_ladder.runtime.spec import Spec

THREADS = 256
ROW_THREADS = 8  # that share a row, writing 16 bytes each at a time
CTAS_PER_SM = 8


@dataclass(frozen=True)
class Side:
    """The queries' sequences, or the keys'."""

    name: cutlass.Constexpr[str]
    given: Ragged
    checked: Ragged

    @cute.jit
    def looks_right(self, sequence: Int32) -> Boolean:
        """If this holds for every sequence, then the side has no bad entry."""
        given, is_right, room = self.given, Boolean(True), self.given.extent
        if given.offsets != 0:
            room = self._offsets[sequence + 1] - self._offsets[sequence]
            is_right = self._offsets.is_in_range(sequence) & self._offsets.is_in_range(sequence + 1)
        return is_right & is_below(self._used(sequence, room), room + 1)

    @cute.jit
    def copy(self, sequence: Int32) -> None:
        span = self.given.span(sequence)
        if self.given.offsets != 0:
            self._write_offsets(sequence, span.start, self._offsets[sequence + 1])
        self.write_length(sequence, span.length)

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
        """Two neighbours write the entry between them, and both write the same."""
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
    """As 16-bit integers, since zeros and NaN have the same bits in every float format."""
    result_is_of_keys: Boolean
    LSE: cute.Tensor
    """Its address is 0 if there is none."""
    log: ErrorLog
    sm_count: Int32

    def rows_of_result(self, q: Ragged, k: Ragged) -> Ragged:
        """Whichever of the two describes the result's rows."""
        pairs = {name: (getattr(k, name), getattr(q, name)) for name in vars(q)}
        return replace(q, **{n: select(self.result_is_of_keys, *pair) for n, pair in pairs.items()})


def configure(spec: Spec) -> Config:
    return Config(spec, tile_q=THREADS // ROW_THREADS, tile_k=0)


@cute.jit
def launch(cfg: Config, problem: Problem, stream: CUstream) -> None:
    extent, _, _, entries = problem.result.shape
    ctas = cutlass.min(extent * entries // cfg.tile_q + 1, CTAS_PER_SM * problem.sm_count)
    kernel(cfg, problem).launch(grid=ctas, block=THREADS, stream=stream)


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
    """A barrier for the CTA that also takes a vote."""
    votes = cute.arch.inline_ptx(
        "{ .reg .pred p; setp.ne.s32 p, {$r0}, 0; bar.red.popc.u32 {$w0}, 0, p; }",
        write_only_types=[Int32],
        read_only_args=[Int32(holds)],
    )
    return votes == THREADS


@cute.jit
def fill(cfg: Config, problem: Problem, sequences: Ragged, ctas: Int32) -> None:
    """Write the rows that lie outside every sequence's length. `ctas` share them out."""
    (extent, dim, heads, entries), LSE = problem.result.shape, problem.LSE
    thread, bits = cute.arch.thread_idx()[0], cute.make_rmem_tensor(8, Int16)
    first = cute.arch.block_idx()[0] * cfg.tile_q + thread // ROW_THREADS

    for index in cutlass.range(first, extent * entries, ctas * cfg.tile_q):
        entry, row = index // extent, index % extent
        sequence = sequences.search(index, size=1, spare=0)
        span = sequences.span(sequence)
        if row >= span.start + span.length:
            is_rejected = sequences.used_as_given(sequence) == REJECTED
            bits.fill(Int16(-1) if is_rejected else Int16(0))
            for head in cutlass.range(heads, unroll=1):
                target = cute.logical_divide(problem.result[row, None, head, entry], 8)
                for piece in cutlass.range(thread % ROW_THREADS, dim // 8, ROW_THREADS, unroll=1):
                    cute.autovec_copy(bits, target[None, piece])
                if (LSE.iterator.toint() != 0) & (thread % ROW_THREADS == 0):
                    LSE[row, head, entry] = Float32(Float32.nan if is_rejected else -Float32.inf)
