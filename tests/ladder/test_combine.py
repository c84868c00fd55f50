"""The combine kernel's arithmetic and addresses, compiled for the host and run as each thread."""

import math
from dataclasses import replace
from types import SimpleNamespace

import cutlass
import pytest
import torch
from cutlass import Int32, cute
from cutlass.cute.runtime import from_dlpack

from flash_ladder.abi import PARTIAL_STATE, CacheScalars, Scalars, Spec
from flash_ladder.common.softmax import NO_MAX
from flash_ladder.compiling import compiler, entry, fake_tensors
from flash_ladder.features import split_kv
from flash_ladder.features.split_kv import Cut
from lanes import FLAGS

DIM, GROUP, ROWS, SLOT_ROWS, GANG = 24, 3, 7, 8, 2
CUT = Cut(11, first=5, second=40, helper=0, helpers=1, sequence=1, head_kv=1, row=2, rows=ROWS)
GIVEN = SimpleNamespace(cfg=None)


def as_thread(thread, out, lse, scalars, cache):
    forward = entry.forward_problem(GIVEN.cfg, out, out, out, out, lse, scalars)
    forward = replace(forward, shape=replace(forward.shape, heads_kv=Int32(2)))
    problem, cut = entry.serving_problem(forward, cache, scalars), Cut(*map(Int32, CUT))
    split_kv.combine(GIVEN.cfg, problem, cut, thread, team=Int32(1))


@cute.jit
def each_thread(out, lse, scalars: Scalars, cache: CacheScalars):
    for thread in cutlass.range(ROWS * DIM // split_kv.columns_of(GIVEN.cfg) + 5):
        as_thread(thread, out, lse, scalars, cache)


@pytest.mark.usefixtures("dsl")
def test_merges_the_splits_of_each_row_and_adds_its_sink(monkeypatch):
    exp2, log2 = cute.math.exp2, cute.math.log2  # the host has none of the GPU's own forms
    monkeypatch.setattr(cute.math, "exp2", lambda x, **_: exp2(x))
    monkeypatch.setattr(cute.math, "log2", lambda x, **_: log2(x))
    monkeypatch.setattr(cute.arch, "rcp_approx", lambda x: 1.0 / x)
    monkeypatch.setattr(cute.arch, "fmax", cutlass.max)
    monkeypatch.setattr(split_kv, "rounded_product", lambda a, b: a * b)
    monkeypatch.setattr(split_kv, "_merge_team", lambda mine, team: None)  # a team of one
    spec = Spec("sm90_fwd_serving", "sm_90a", "float16", DIM, DIM, ("sink",))
    GIVEN.cfg = compiler.configure(spec)

    torch.manual_seed(0)
    O, most, total = torch.randn(CUT.splits, ROWS, DIM), *(5 * torch.rand(2, CUT.splits, ROWS))
    O[3], most[3], total[3] = 0, NO_MAX, 0  # a split that saw no key
    scratch = torch.full((400, DIM + PARTIAL_STATE), math.nan)
    slots = [CUT.first, *range(CUT.second, 400, GANG * SLOT_ROWS)]
    for slot, *parts in zip(slots, O, most[..., None], total[..., None], strict=False):
        scratch[slot : slot + ROWS, : DIM + 2] = torch.cat(parts, -1)
    out, lse = torch.zeros(2, 4, 2 * GROUP, DIM, dtype=torch.float16), torch.zeros(2, 2 * GROUP, 4)
    sink = torch.randn(2 * GROUP)

    scalars = Scalars(1.0, 0.0, 0, 0, 0, batch=2, sink=sink.data_ptr())
    cache = CacheScalars(0, 1, 0, 0, GANG, 0, 0, 0, 0, SLOT_ROWS, partials=scratch.data_ptr())
    arguments = (
        *(from_dlpack(each, assumed_align=16) for each in (out, lse)),
        *(fake_tensors.numbers(type(each), each) for each in (scalars, cache)),
    )
    cute.compile(each_thread, *arguments, options=FLAGS)(*arguments)

    packed = CUT.row + torch.arange(ROWS)
    token, head = packed // GROUP, CUT.head_kv * GROUP + packed % GROUP
    whole = (most.exp2() * total).sum(0) + sink[head].exp()
    right, right_lse = torch.zeros_like(out), torch.zeros_like(lse)
    right[1, token, head] = ((most.exp2()[..., None] * O).sum(0) / whole[:, None]).half()
    right_lse[1, head, token] = whole.log()
    torch.testing.assert_close((out, lse), (right, right_lse))
