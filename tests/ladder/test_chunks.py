"""The chunks of `quantize`, compiled for the host, on random tables, right and wrong.

Only the two scans across a warp are stood in for, by plain loops.
"""

import random
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch

cutlass = pytest.importorskip("cutlass")
from cutlass import Int32, Int64, cute  # noqa: E402
from cutlass.cute.runtime import from_dlpack  # noqa: E402

from flash_ladder.abi import REJECTED, REPORTED_TABLES  # noqa: E402
from flash_ladder.features import quantize_abi  # noqa: E402
from flash_ladder.features.bad_tables import ErrorLog  # noqa: E402
from flash_ladder.features.check_seqlens import Offsets  # noqa: E402
from flash_ladder.features.chunks import Chunks  # noqa: E402
from lanes import FLAGS  # noqa: E402

DIM, HEADS_KV, MEMBERS = 256, 2, 3
ROWS = quantize_abi.chunk_rows(DIM)
Note = namedtuple("Note", "index first chunks length is_sound entry row head used room")


class SerialOffsets(Offsets):
    @cute.jit
    def settle(self, index):
        before, least = Int32(0), self.rows if index > 0 else Int32(0)
        for other in cutlass.range(self.batch + 1):
            if self.is_in_range(other) & (other < index):
                before = cutlass.max(before, self[other])
            elif self.is_in_range(other):
                least = cutlass.min(least, self[other])
        return least, self.is_in_range(index) & (before <= self[index]) & (self[index] == least)


@dataclass(frozen=True)
class SerialChunks(Chunks):
    @property
    def offsets(self):
        return SerialOffsets(self.cu_seqlens, self.batch, self.rows)

    @cute.jit
    def owner(self, slot):
        last = cutlass.max(self.latest(slot, self.batch - 1, self.rows), 0)
        for index in cutlass.range(self.batch + 1):
            if self.offsets.is_in_range(index):
                last = cutlass.max(last, self.latest(slot, index, self.offsets[index]))
        return last


def write(notes, number, chunk):
    for i, name in enumerate(Note._fields):
        notes[number, i] = Int32((vars(chunk.group) | vars(chunk))[name])


@cute.jit
def locate_all(notes, sizes: tuple, tables: tuple, log: Int64):
    chunks = SerialChunks("k", ROWS, *sizes, *tables)
    for number in cutlass.range(chunks.count):
        write(notes, number, chunks.locate(number, ErrorLog(log)))


@pytest.fixture(scope="module")
def locate():
    notes = torch.zeros(4096, len(Note._fields), dtype=torch.int32)
    blank = (Int32(0),) * 6, (Int64(0),) * 2, Int64(0)
    compiled = cute.compile(locate_all, from_dlpack(notes), *blank, options=FLAGS)

    def run(batch, rows, offsets, used):
        """Every chunk, and the names of the tables that were reported."""
        entries, packed = (batch, None) if offsets is None else (1, batch)
        slots = quantize_abi.slots(rows, DIM, packed)
        tables = [t if t is None else torch.tensor(t, dtype=torch.int32) for t in (offsets, used)]
        log = torch.zeros(len(REPORTED_TABLES), dtype=torch.int64)
        sizes = tuple(map(Int32, (batch, entries, rows, HEADS_KV, MEMBERS, slots)))
        addresses = tuple(Int64(0 if t is None else t.data_ptr()) for t in tables)
        compiled(from_dlpack(notes), sizes, addresses, Int64(log.data_ptr()))
        found = [Note(*note) for note in notes[: entries * HEADS_KV * MEMBERS * slots].tolist()]
        return found, {name for name, note in zip(REPORTED_TABLES, log, strict=True) if note}

    return run


def rows_read(notes, batch, entries, rows):
    """Check what must hold whatever the tables say. Returns how often each sequence reads a row."""
    groups = defaultdict(list)
    written = torch.zeros(entries, HEADS_KV * MEMBERS, rows, dtype=torch.int32)
    read = torch.zeros(batch, *written.shape, dtype=torch.int32)
    for number, note in enumerate(notes):
        groups[note.index].append(number)
        used, room = (max(min(count, ROWS), 0) for count in (note.used, note.room))
        assert used <= room
        assert room == 0 or 0 <= note.row <= rows - room
        assert note.head // MEMBERS == note.index % HEADS_KV
        written[note.entry, note.head, note.row : note.row + room] += 1
        read[note.index // HEADS_KV, note.entry, note.head, note.row : note.row + used] += 1
    assert (written == 1).all()

    assert sorted(groups) == list(range(batch * HEADS_KV))  # so every descale is written
    for numbers in groups.values():  # and every semaphore gets to its count
        ((first, chunks),) = {(notes[n].first, notes[n].chunks) for n in numbers}
        assert numbers == list(range(first, first + chunks))
        assert chunks <= len(notes) // (entries * HEADS_KV)  # which the lag counts on
    return read


def some_length(rng):
    return rng.choice([0, 1, ROWS - 1, ROWS, ROWS + 1, 2 * ROWS, rng.randrange(4 * ROWS)])


@pytest.mark.parametrize("packed", [False, True])
def test_right_tables(locate, packed):
    rng = random.Random(0)
    for _ in range(150):
        batch, rows = rng.randint(1, 6), some_length(rng)
        rooms = [some_length(rng) if packed else rows for _ in range(batch)]
        offsets = [sum(rooms[:i]) for i in range(batch + 1)] if packed else None
        rows += sum(rooms) * packed
        used = rng.choice([None, [rng.randint(0, room) for room in rooms]])
        notes, reported = locate(batch, rows, offsets, used)

        read = rows_read(notes, batch, 1 if packed else batch, rows)
        right, lengths = torch.zeros_like(read), used or rooms
        for i, length in enumerate(lengths):
            entry, start = (0, offsets[i]) if packed else (i, 0)
            right[i, entry, :, start : start + length] = 1
        assert torch.equal(read, right)
        assert all(n.is_sound and n.length == lengths[n.index // HEADS_KV] for n in notes)
        assert not reported


def test_any_offsets(locate):
    rng = random.Random(0)
    for _ in range(400):
        batch, rows = rng.randint(1, 6), rng.randrange(6 * ROWS)
        offsets = [0, *sorted(rng.randint(0, rows) for _ in range(batch))]
        for place in rng.sample(range(batch + 1), rng.randint(1, 2)):
            offsets[place] = rng.choice([-1, rows + 1, -(2**31), 2**31 - 1, rng.randint(0, rows)])
        notes, reported = locate(batch, rows, offsets, None)

        read = rows_read(notes, batch, 1, rows)
        is_right = offsets[0] == 0 and offsets == sorted(offsets) and offsets[-1] <= rows
        assert reported == (set() if is_right else {"cu_seqlens_k"})
        for note in notes:
            i = note.index // HEADS_KV
            own = list(range(offsets[i], offsets[i + 1])) if note.is_sound else []
            assert read[i, 0, note.head].nonzero()[:, 0].tolist() == own


@pytest.mark.parametrize("length", [-1, 101, 2**31 - 1, REJECTED])
def test_a_bad_length_rejects_its_own_sequence(locate, length):
    notes, reported = locate(3, 100, None, [100, length, 7])
    assert rows_read(notes, 3, 3, 100)[:, :, 0].sum((1, 2)).tolist() == [100, 0, 7]
    assert {note.entry for note in notes if not note.is_sound} == {1}
    assert reported == (set() if length == REJECTED else {"seqused_k"})
