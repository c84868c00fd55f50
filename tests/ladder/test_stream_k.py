"""The serving stages' scheduler, compiled for the host and run as each CTA, on random batches.

Only its sums across a warp are stood in for, by plain loops.
"""

import itertools
import random
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import cutlass
import pytest
import torch
from cutlass import Int32, cute
from cutlass.cute.runtime import from_dlpack

from flash_ladder import abi
from flash_ladder.abi import CacheScalars, Scalars, Spec
from flash_ladder.common.problem import Forward
from flash_ladder.compiling import compiler, entry, fake_tensors
from flash_ladder.features.split_kv import Cut
from flash_ladder.features.split_tile import NOWHERE, Posted
from flash_ladder.features.stream_k import Sequence, StreamKScheduler, unit_of
from flash_ladder.runtime import serving
from flash_ladder.runtime.options import UNBOUNDED
from lanes import FLAGS

pytestmark = pytest.mark.usefixtures("dsl")

Note = namedtuple("Note", ("cta", *Posted._fields))
NOW = SimpleNamespace(cta=None, tickets=None)


@dataclass(frozen=True)
class SerialBatch:
    sequences: Int32

    @cute.jit
    def total_work(self, cfg, problem):
        work = Int32(0)
        for index in cutlass.range(self.sequences):
            work += Sequence.of(cfg, problem, index).work(problem)
        return work

    @cute.jit
    def count(self, rule):
        line, queue = Int32(0), Int32(0)
        for index in cutlass.range(self.sequences):
            length, tiles = rule.sizes(index)
            line, queue = line + length, queue + tiles
        return line, queue

    @cute.jit
    def find(self, rule, where, position):
        index = Int32(0)
        while position >= rule.sizes(index)[where]:
            index, position = index + 1, position - rule.sizes(index)[where]
        return index, position


@dataclass(frozen=True)
class Notebook:
    """Takes the place of the ring. Row 0 counts the notes, and the tickets of this CTA."""

    notes: cute.Tensor

    def wait_until_wanted(self, t):
        pass

    def post(self, t, tile):
        self.notes[0, 0] += 1
        for i, number in enumerate((NOW.cta, *tile)):
            self.notes[self.notes[0, 0], i] = number


def next_ticket(scheduler):
    """The CTAs take the queue's tiles in turn."""
    NOW.tickets[0, 1] += 1
    return NOW.cta + (NOW.tickets[0, 1] - 1) * scheduler.problem.grid.ctas


def run_as(cta, cfg, notes, scalars, cache, sizes):
    rows, heads, heads_kv = sizes
    Q, K = (cute.make_layout((rows, 1, each, 1)) for each in (heads, heads_kv))
    forward = Forward(entry.shape_of(cfg, scalars, Q, K), None, Q, *[None] * 6)
    NOW.cta, NOW.tickets, notes[0, 1] = cta, notes, Int32(0)
    problem = entry.serving_problem(forward, cache, scalars)
    StreamKScheduler.plan(cfg, problem, SerialBatch(scalars.batch)).post_all(Notebook(notes))


@cute.jit
def walk(cfg: cutlass.Constexpr, notes, scalars: Scalars, cache: CacheScalars, sizes: tuple):
    for cta in cutlass.range(cache.ctas):
        run_as(cta, cfg, notes, scalars, cache, sizes)


@pytest.fixture(scope="module", params=[(), ("batch_invariant",)], ids=["default", "invariant"])
def schedule(request):
    """A function from a batch to its work tiles, each CTA's cut, and the host's layout."""
    spec = Spec("sm90_fwd_serving", "sm_90a", "bfloat16", 128, 128, request.param)
    cfg, compiled = compiler.configure(spec), []
    notes = torch.empty(100_000, len(Note._fields), dtype=torch.int32)

    def run(q, k, heads_kv, group, ctas, window=(UNBOUNDED, 0, 1), may_split=True):
        most = max(q) if len(set(q)) == 1 else sum(q)
        rows = most * group, sum(q) * group, len(set(q)) == 1
        call = serving.Serving(0, 1, max(k), len(q), heads_kv, *rows, may_split)
        layout = serving.for_tiles(call, spec, cfg.tile_q, cfg.tile_k, ctas)
        offsets = torch.tensor([0, *itertools.accumulate(q)], dtype=torch.int32)
        used, cuts = offsets.new_tensor(k), offsets.new_full((ctas, abi.CUT_WORDS), -1)
        tables = {"cu_seqlens_q": offsets.data_ptr(), "seqused_k": used.data_ptr()}
        arguments = (
            from_dlpack(notes.zero_()),
            fake_tensors.numbers(Scalars, Scalars(1.0, 0.0, *window, len(q), **tables)),
            fake_tensors.numbers(CacheScalars, layout.scalars._replace(cuts=cuts.data_ptr())),
            tuple(map(Int32, (sum(q), heads_kv * group, heads_kv))),
        )
        if not compiled:
            compiled.append(cute.compile(walk, cfg, *arguments, options=FLAGS))
        compiled[0](*arguments)
        tiles = [Note(*each) for each in notes[1 : 1 + notes[0, 0]].tolist() if each[1]]
        return tiles, [Cut(*each[: len(Cut._fields)]) for each in cuts.tolist()], layout

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cute.arch, "block_idx", lambda: (NOW.cta,))
        patch.setattr(cute.arch, "lane_idx", lambda: Int32(0))
        patch.setattr(cute.arch, "sync_threads", lambda: None)
        patch.setattr(StreamKScheduler, "_ticket", next_ticket)
        run.cfg = cfg
        yield run


def replay(tiles, cuts, layout, cfg):
    """Follow every result through the scratch. Returns each tile's work tiles, in merging order."""
    numbers, scratch, merged = layout.scalars, {}, {}
    floats = layout.scratch_floats - layout.partials_offset // 4
    for tile in tiles:
        parts = [*(scratch.pop(tile.source) if tile.source != NOWHERE else ()), tile]
        if tile.target == NOWHERE:
            assert merged.setdefault((tile.sequence, tile.head_kv, tile.row), parts) is parts
        else:
            assert scratch.setdefault(tile.target, parts) is parts, "a slot is written twice"
            end = (tile.target + numbers.slot_rows) * (cfg.spec.head_dim_v + abi.PARTIAL_STATE)
            assert end <= floats
    helpers = defaultdict(list)
    for cut in (each for each in cuts if each.splits):
        helpers[cut._replace(helper=0)].append(cut.helper)
    for cut, numbered in helpers.items():
        assert numbered == list(range(cut.helpers))
        assert cut.rows <= numbers.slot_rows
        apart = numbers.gang * numbers.slot_rows
        later = [scratch.pop(cut.second + i * apart) for i in range(cut.splits - 1)]
        assert all(len(each) == 1 for each in later)  # or the order of merging would differ
        parts = [*scratch.pop(cut.first), *itertools.chain(*later)]
        assert merged.setdefault((cut.sequence, cut.head_kv, cut.row), parts) is parts
    assert not scratch, "a result is never merged"
    return merged


def test_every_visible_key_is_merged_once_and_in_order(schedule, monkeypatch):
    cfg, rng, cut_tiles = schedule.cfg, random.Random(0), 0
    for _ in range(200):
        monkeypatch.setattr(serving, "_MOST_INVARIANT_BYTES", rng.choice((1 << 20, 1 << 27)))
        batch, heads_kv, group = rng.randint(1, 9), rng.choice((1, 2, 3, 8)), rng.choice((1, 4, 7))
        q = rng.choices(rng.choice(((1,), (70,), (1, 1, 1, 0, 4, 33, 500))), k=batch)
        k = rng.choices((0, 1, 127, 128, 700, 1024, 1025, 5000, 20000), k=batch)
        if not (sum(q) and sum(k)):
            continue
        left, right = rng.choices((0, 100, 1500, UNBOUNDED, UNBOUNDED), k=2)
        window, may_split = (left, right, rng.randint(0, 1)), rng.random() < 0.9
        found = schedule(q, k, heads_kv, group, rng.choice((1, 7, 12, 132)), window, may_split)
        cut_tiles += sum(cut.splits > 0 for cut in found[1])
        assert may_split or not any(cut.splits for cut in found[1])

        merged = replay(*found, cfg)
        rows = [(i, row) for i, n in enumerate(q) for row in range(0, n * group, cfg.tile_q)]
        assert merged.keys() == {(i, head, row) for i, row in rows for head in range(heads_kv)}
        for (i, head, row), parts in merged.items():
            assert {(p.sequence, p.head_kv, p.row, p.q_length, p.k_length) for p in parts} == {
                (i, head, row, q[i], k[i])
            }
            blocks = [p.last_block - step for p in parts for step in range(p.blocks)]
            assert blocks == sorted(set(blocks), reverse=True)
            diagonal, last_row = (k[i] - q[i]) * window[2], min(row + cfg.tile_q, q[i] * group) - 1
            first = max(row // group + diagonal - left, 0)
            last = min(last_row // group + diagonal + right, k[i] - 1)
            assert {key // cfg.tile_k for key in range(first, last + 1, 64)} <= set(blocks)
            assert last < first or last // cfg.tile_k in blocks
            if cfg.has("batch_invariant"):
                per_unit = unit_of(cfg) // cfg.tile_k
                units = [
                    (p.last_block // per_unit, (p.last_block - p.blocks + 1) // per_unit)
                    for p in parts
                ]
                assert all(a == b for a, b in units)
                assert len(set(units)) == len(units)
    assert cut_tiles > 400


@pytest.mark.parametrize(
    ("q", "k", "heads_kv"),
    [
        ([1] * 32, [100_000] + [700] * 31, 8),
        ([512], [60_000], 1),
        ([1024] + [1] * 63, [9000] + [2500] * 63, 8),
    ],
    ids=["one long among short", "a chunk on a long prefix", "a prompt among decodes"],
)
def test_no_cta_has_much_more_than_its_share(schedule, q, k, heads_kv):
    """All of these go on the line. The queue's balance comes from timing, which is not modelled."""
    steps = [0] * 132
    for tile in schedule(q, k, heads_kv, 4, len(steps))[0]:
        steps[tile.cta] += tile.blocks
    assert max(steps) <= (1.25 if schedule.cfg.has("batch_invariant") else 1.05) * sum(steps) / 132
