"""Write new tokens into a KV cache, after those that each sequence has there already.

Every table that says where a token goes is checked first. A sequence with a bad entry writes
nothing, and its new length is `REJECTED`, which makes attention give it NaN.

CTA `i` writes the i-th new token, and the new length of the i-th sequence.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.abi import REJECTED, Spec
from flash_ladder.common.config import Config
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.check_seqlens import Offsets
from flash_ladder.hardware.scalars import global_array, is_below

WARPS = 8  # each takes one head at a time
AT_ONCE = 8  # elements that a lane loads before it stores any


@dataclass(frozen=True)
class Problem:
    """The kernel's arguments.

    Tensors are `(rows, dim, heads, entries)`. A table's address is 0 if there is none.
    """

    caches: tuple[cute.Tensor, cute.Tensor]
    new: tuple[cute.Tensor, cute.Tensor]
    batch: Int32
    tokens: Int32
    """How many tokens `new` holds, over all sequences."""
    cu_seqlens_k_new: Int64
    cache_seqlens: Int64
    cache_batch_idx: Int64
    cache_rows: Int32
    """How many sequences the cache, or its page table, has room for."""
    page_table: Int64
    pages: Int32
    """How many pages each row of the page table lists, or 1 with no table."""
    results: cute.Tensor
    """`(2, batch)`: each sequence's new length, and a row of the cache that is safe to read."""
    log: ErrorLog


@dataclass(frozen=True)
class Sequence:
    """What the tables say of one sequence. It `is_sound` if none of its entries is bad."""

    row: Int32
    """Its row of the cache, or of the page table."""
    old_length: Int32
    first_token: Int32
    tokens: Int32
    is_sound: Boolean


def configure(spec: Spec) -> Config:
    return Config(spec, tile_q=0, tile_k=0)


@cute.jit
def launch(cfg: Config, problem: Problem, stream: CUstream) -> None:
    ctas = cutlass.max(problem.batch, problem.tokens)
    kernel(problem).launch(grid=ctas, block=32 * WARPS, stream=stream)


@cute.kernel
def kernel(problem: Problem) -> None:
    index, results = cute.arch.block_idx()[0], problem.results
    if (index < problem.batch) & (cute.arch.warp_idx() == WARPS - 1):
        sequence = look_up(problem, index)
        length = sequence.old_length + sequence.tokens
        results[0, index] = length if sequence.is_sound else Int32(REJECTED)
        results[1, index] = sequence.row if sequence.is_sound else Int32(0)
    if index < problem.tokens:
        append(problem, index)


@cute.jit
def look_up(problem: Problem, index: Int32) -> Sequence:
    """One warp: read a sequence's entries in the tables, and report those that are bad."""
    log, capacity = problem.log, problem.pages * problem.caches[0].shape[0]
    tokens = problem.tokens // problem.batch
    first_token, is_sound = index * tokens, Boolean(True)
    if problem.cu_seqlens_k_new != 0:
        offsets = Offsets(problem.cu_seqlens_k_new, problem.batch, problem.tokens)
        first_token, start_is_trusted = offsets.settle(index)
        end, end_is_trusted = offsets.settle(index + 1)
        tokens, is_sound = end - first_token, start_is_trusted & end_is_trusted
        offsets.report_if_bad(index, "cu_seqlens_k_new", log)

    old_length = capacity
    if problem.cache_seqlens != 0:
        old_length = global_array(Int32, problem.cache_seqlens)[index]
    if is_sound & ~is_below(old_length, capacity - tokens + 1):
        log.report("cache_seqlens", index, old_length)
        is_sound = Boolean(False)

    row = index
    if problem.cache_batch_idx != 0:
        row = global_array(Int32, problem.cache_batch_idx)[index]
    if ~is_below(row, problem.cache_rows):
        log.report("cache_batch_idx", index, row)
        is_sound = Boolean(False)
    return Sequence(row, old_length, first_token, tokens, is_sound)


@cute.jit
def append(problem: Problem, token: Int32) -> None:
    """Write one new token's K and V. Tokens past the last offset are padding, and are skipped."""
    per_entry, (page_size, _, heads, entries) = problem.new[0].shape[0], problem.caches[0].shape
    index = token // per_entry
    if problem.cu_seqlens_k_new != 0:
        index = Offsets(problem.cu_seqlens_k_new, problem.batch, problem.tokens).owner(token)
    sequence = look_up(problem, index)

    if sequence.is_sound & is_below(token - sequence.first_token, sequence.tokens):
        entry, key = sequence.row, sequence.old_length + token - sequence.first_token
        if problem.page_table != 0:
            place = Int64(sequence.row) * problem.pages + key // page_size
            entry, key = global_array(Int32, problem.page_table)[place], key % page_size
        if is_below(entry, entries):
            for head in cutlass.range(cute.arch.warp_idx(), heads, WARPS):
                for i in cutlass.range_constexpr(2):
                    source = problem.new[i][token % per_entry, None, head, token // per_entry]
                    copy_row(source, problem.caches[i][key, None, head, entry])
        else:
            problem.log.report("page_table", index, entry)


@cute.jit
def copy_row(source: cute.Tensor, target: cute.Tensor) -> None:
    """One warp: copy a row element by element, so that any strides will do."""
    held = cute.make_rmem_tensor(AT_ONCE, source.element_type)
    for first in cutlass.range(cute.arch.lane_idx(), cute.size(source), 32 * AT_ONCE):
        for i in cutlass.range_constexpr(AT_ONCE):
            if first + 32 * i < cute.size(source):
                held[i] = source[first + 32 * i]
        for i in cutlass.range_constexpr(AT_ONCE):
            if first + 32 * i < cute.size(source):
                target[first + 32 * i] = held[i]
