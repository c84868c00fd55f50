"""Write new tokens into a KV cache, after those that each sequence has there already.

On the way, K gets its rotary embedding, and K and V are divided by their descales and rounded to
the cache's dtype. Q is rotated in the same launch, into a tensor of its own. Along the grid's x:

    one CTA for each sequence    its new length, and its row of the cache
    then for each new token      its K and V, unless it is padding
    then for each query          its rotated Q, or zeros if it is padding

A decoding step has too few tokens to fill a card, so there several CTAs, along y, share a token.

Every table that says where a token goes is checked first. A sequence with a bad entry writes
nothing, and its new length is `REJECTED`, which makes attention give it NaN.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash_ladder.abi import REJECTED, Spec
from flash_ladder.common.config import Config
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.features.check_seqlens import Offsets
from flash_ladder.features.rotary import Angles, Rotary
from flash_ladder.features.strided import VECTOR, Row, Strided
from flash_ladder.hardware.scalars import global_array, is_below, quotient

THREADS = 64
ENOUGH_CTAS = 2048  # about as many as a large card holds at once


@dataclass(frozen=True)
class Span:
    """Which tokens are one sequence's. It `is_sound` if the tables that say so can be trusted."""

    first: Int32
    room: Int32
    length: Int32
    """The rest of its room is padding."""
    is_sound: Boolean


@dataclass(frozen=True)
class Tokens:
    """How the new tokens, or the queries, divide into sequences. All lanes of a warp must ask."""

    batch: Int32
    count: Int32
    """Over all sequences, and with the padding."""
    cu_seqlens: Int64
    seqused: Int64

    @property
    def offsets(self) -> Offsets:
        return Offsets(self.cu_seqlens, self.batch, self.count)

    @cute.jit
    def owner(self, token: Int32) -> tuple[Int32, Int32]:
        """The token's sequence, and its row in that entry of the tensor."""
        index, row = Int32(0), token
        if self.cu_seqlens != 0:
            index = self.offsets.owner(token)
        else:
            each = quotient(self.count, self.batch)
            index = quotient(token, each)
            row = token - index * each
        return index, row

    @cute.jit
    def span(self, index: Int32) -> Span:
        room = quotient(self.count, self.batch)
        first, is_sound = index * room, Boolean(True)
        if self.cu_seqlens != 0:
            first, start_is_trusted = self.offsets.settle(index)
            end, end_is_trusted = self.offsets.settle(index + 1)
            room, is_sound = end - first, start_is_trusted & end_is_trusted
        return Span(first, room, entry_or(room, self.seqused, index), is_sound)


@dataclass(frozen=True)
class Move:
    """Where one of Q, K and V comes from and goes. A packed tensor's entry stride is 0."""

    source: Strided
    target: Strided
    descale: Strided
    """An entry for each sequence, with one column for each head."""
    heads: Int32
    dim: Int32

    def is_aligned(self) -> Boolean:
        return self.source.is_aligned() & self.target.is_aligned() & (self.dim % VECTOR == 0)


@dataclass(frozen=True)
class Problem:
    """The kernel's arguments. A table's address, or a tensor's, is 0 if there is none."""

    Q: Move
    K: Move
    V: Move
    queries: Tokens
    new: Tokens
    rotary: Rotary
    rotary_seqlens: Int64
    """The position of each sequence's first new token, if that is not its old length."""
    query_step: Int32
    """How many positions a sequence's queries are apart: 1, or 0."""
    cache_seqlens: Int64
    cache_batch_idx: Int64
    cache_rows: Int32
    """How many sequences the cache, or its page table, has room for."""
    page_table: Int64
    pages: Int32
    """How many pages each row of the page table lists, or 1 with no table."""
    page_size: Int32
    cache_pages: Int32
    """How many pages the cache has. With no table, each of its rows is one page."""
    lengths: cute.Tensor
    """Gets each sequence's new length."""
    checked_rows: Int64
    """Gets a row for each sequence that is safe to read: its own, unless it is rejected."""
    log: ErrorLog


@dataclass(frozen=True)
class Sequence:
    """What the tables say of one sequence. It `is_sound` if none of its entries is bad."""

    row: Int32
    """Its row of the cache, or of the page table."""
    old_length: Int32
    first_position: Int32
    new: Span
    is_sound: Boolean


def configure(spec: Spec) -> Config:
    return Config(spec, tile_q=0, tile_k=0)


@cute.jit
def launch(cfg: Config, problem: Problem, stream: CUstream) -> None:
    Q, K, V = problem.Q, problem.K, problem.V
    is_aligned = Q.is_aligned() & K.is_aligned() & V.is_aligned() & problem.rotary.is_aligned()
    ctas = problem.new.batch + problem.new.count + problem.queries.count
    widest = cutlass.max(Q.heads * Q.dim, K.heads * cutlass.max(K.dim, V.dim))
    sharers = cutlass.max(cutlass.min(widest // (THREADS * VECTOR), ENOUGH_CTAS // ctas), 1)
    kernel(problem, Int32(is_aligned)).launch(grid=(ctas, sharers, 1), block=THREADS, stream=stream)


@cute.kernel
def kernel(problem: Problem, is_aligned: Int32) -> None:
    index = cute.arch.block_idx()[0]
    token = index - problem.new.batch
    if token < 0:
        if (cute.arch.block_idx()[1] == 0) & (cute.arch.thread_idx()[0] < 32):
            write_length(problem, index)
    elif token < problem.new.count:
        append(problem, token, is_aligned != 0)
    else:
        rotate_query(problem, token - problem.new.count, is_aligned != 0)


@cute.jit
def write_length(problem: Problem, index: Int32) -> None:
    sequence = look_up(problem, index)
    length = sequence.old_length + sequence.new.length
    if cute.arch.lane_idx() == 0:
        problem.lengths[index] = length if sequence.is_sound else Int32(REJECTED)
        if problem.checked_rows != 0:
            row = sequence.row if sequence.is_sound else Int32(0)
            global_array(Int32, problem.checked_rows)[index] = row


@cute.jit
def append(problem: Problem, token: Int32, is_aligned: Boolean) -> None:
    index, row = problem.new.owner(token)
    sequence = look_up(problem, index)
    place = token - sequence.new.first

    if sequence.is_sound & is_below(place, sequence.new.length):
        page, key = sequence.row, sequence.old_length + place
        if problem.page_table != 0:
            listed = quotient(key, problem.page_size)
            table = problem.page_table + 4 * Int64(sequence.row) * Int64(problem.pages)
            page, key = global_array(Int32, table)[listed], key - listed * problem.page_size
        if is_below(page, problem.cache_pages):
            angles = problem.rotary.at(sequence.first_position + place)
            move_token(problem.K, (index, row), (page, key), angles, is_aligned)
            move_token(problem.V, (index, row), (page, key), None, is_aligned)
        else:
            problem.log.report("page_table", index, page)


@cute.jit
def rotate_query(problem: Problem, token: Int32, is_aligned: Boolean) -> None:
    index, row = problem.queries.owner(token)
    sequence, queries = look_up(problem, index), problem.queries.span(index)
    place = token - queries.first
    position = sequence.first_position + place * problem.query_step

    is_sound, is_padding = sequence.is_sound & queries.is_sound, ~is_below(place, queries.length)
    if is_sound & ~is_padding & ~is_below(position, problem.rotary.positions):
        problem.log.report("rotary_cos", index, position)
        is_sound = Boolean(False)
    if is_sound & ~is_padding:
        move_token(problem.Q, (index, row), (index, row), problem.rotary.at(position), is_aligned)
    else:
        value = Float32(0) if is_sound else Float32(Float32.nan)
        fill(problem.Q, problem.Q.target.row(index, row), value)


@cute.jit
def look_up(problem: Problem, index: Int32) -> Sequence:
    """One warp: read a sequence's entries in the tables, and report those that are bad."""
    log, capacity = problem.log, problem.pages * problem.page_size
    new = problem.new.span(index)
    is_sound = new.is_sound
    if problem.new.cu_seqlens != 0:
        problem.new.offsets.report_if_bad(index, "cu_seqlens_k_new", log)
    if is_sound & ~is_below(new.length, new.room + 1):
        log.report("seqused_k_new", index, new.length)
        is_sound = Boolean(False)

    old_length = entry_or(capacity, problem.cache_seqlens, index)
    row = entry_or(index, problem.cache_batch_idx, index)
    position = entry_or(old_length, problem.rotary_seqlens, index)
    if is_sound & ~is_below(old_length, capacity - new.length + 1):
        log.report("cache_seqlens", index, old_length)
        is_sound = Boolean(False)

    positions = problem.rotary.positions
    is_rotated = (positions > 0) & (new.length > 0)
    if is_sound & is_rotated & ~is_below(position, positions - new.length + 1):
        first_missing = positions if is_below(position, positions) else position
        log.report("rotary_cos", index, first_missing)
        is_sound = Boolean(False)

    if ~is_below(row, problem.cache_rows):
        log.report("cache_batch_idx", index, row)
        is_sound = Boolean(False)
    return Sequence(row, old_length, position, new, is_sound)


@cute.jit
def entry_or(default: Int32, table: Int64, index: Int32) -> Int32:
    entry = default
    if table != 0:
        entry = global_array(Int32, table)[index]
    return entry


@cute.jit
def move_token(
    move: Move, start: tuple, end: tuple, angles: Angles | None, is_aligned: Boolean
) -> None:
    """Move a token from `start`, which is `(sequence, row)`, to `end`, which is `(entry, row)`."""
    rows = move.source.row(*start), move.target.row(*end), move.descale.row(start[0], 0)
    if is_aligned:
        move_columns(move, rows, angles, VECTOR)
    else:
        move_columns(move, rows, angles, 1)


@cute.jit
def move_columns(move: Move, rows: tuple, angles: Angles | None, width: Constexpr[int]) -> None:
    """Each thread takes `width` neighbouring columns of a head at a time."""
    source, target, descales = rows
    first, step = my_share()
    for element in cutlass.range(first * width, move.heads * move.dim, step * width, unroll=1):
        head = quotient(element, move.dim)
        column = element - head * move.dim
        x = source.load(head, column, width)
        if cutlass.const_expr(angles is not None):
            angles.turn(x, source, head, column)  # type: ignore[union-attr]
        if move.descale.address != 0:
            descale = descales.load(head, Int32(0), 1)[0]
            for i in cutlass.range_constexpr(width):
                x[i] = x[i] / descale
        target.store(head, column, x)


@cute.jit
def fill(move: Move, target: Row, value: Float32) -> None:
    x = cute.make_rmem_tensor(1, Float32)
    x[0] = value
    first, step = my_share()
    for element in cutlass.range(first, move.heads * move.dim, step, unroll=1):
        head = quotient(element, move.dim)
        target.store(head, element - head * move.dim, x)


def my_share() -> tuple[Int32, Int32]:
    """This thread's number among those that share its token, and how many they are."""
    first = cute.arch.block_idx()[1] * THREADS + cute.arch.thread_idx()[0]
    return first, cute.arch.grid_dim()[1] * THREADS
