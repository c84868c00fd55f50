"""A warm call launches what the long way would. `test_calls.py` runs such calls on a GPU."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_ladder
from flash_ladder import ladder, torch_internals
from flash_ladder.compiling import loader, sources
from flash_ladder.runtime import launch, replay, serving, shortcuts, splitting
from flash_ladder.tools import cases
from flash_ladder.tools.workload import FOR_CHECKING, Workload, stage_argument

pytestmark = pytest.mark.skipif(
    torch.empty(1).data_ptr() < replay.LEAST_ADDRESS, reason="this heap lies where no GPU's does"
)

OFFSETS = [0, 100, 128]
PACKED = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}


class Trace(TorchDispatchMode):
    """All that a step does, with each address as a place in an input or in its nth allocation."""

    def __init__(self, inputs):
        super().__init__()
        self.events, self.tensors, self.inputs = [], list(inputs), len(inputs)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if "empty" in str(operator):
            self.tensors.append(result)
        elif not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            self.events.append(str(operator))
        return result

    def described(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.described, value))
        if torch.is_tensor(value):
            return self.described(value.data_ptr()), value.shape, value.stride(), value.dtype
        if type(value) is not int or value < replay.LEAST_ADDRESS:
            return value
        for number, each in enumerate(self.tensors):
            if 0 <= value - each.data_ptr() < (1 if number < self.inputs else each.nbytes):
                return number, value - each.data_ptr()
        return "elsewhere"


@pytest.fixture
def launches(as_if_on_hopper, monkeypatch):
    """Each launch goes to the function that was last put in this list, and not to a kernel."""
    receivers, counter = [lambda *_: None], torch.zeros(1)
    on_a_cpu = {
        "current_device": lambda: -1,
        "current_stream": lambda device: 0,
        "is_capturing": lambda: False,
        "empty_strided_cuda": lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]),
    }
    for name, function in on_a_cpu.items():
        monkeypatch.setattr(torch_internals, name, function, raising=False)
    monkeypatch.setattr(torch_internals, "is_intercepted", lambda: False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(loader, "kernel", lambda spec: lambda *given: receivers[-1](spec, given))
    monkeypatch.setattr(launch, "_card", lambda device, traced: (132, counter))
    facts = {"tile_q": 64, "tile_k": 128, "shared_bytes": 200_000}
    monkeypatch.setattr(splitting, "facts_of", lambda spec: facts)
    monkeypatch.setattr(shortcuts, "_known", {})
    yield receivers
    serving.layout.cache_clear()
    splitting.choose.cache_clear()


def step(x, stage=None, backward=True):
    qkv = [each.detach().requires_grad_(backward) for each in x.qkv]
    results = flash_ladder.attention(*qkv, stage, **FOR_CHECKING | x.options)
    return *results, *(torch.autograd.grad(results[0], qkv, x.dout) if backward else ())


def traced(launches, x, *arguments):
    with Trace([*x.qkv, x.dout, *filter(torch.is_tensor, x.options.values())]) as trace:
        launches.append(lambda spec, given: trace.events.append((spec, trace.described(given))))
        results = step(x, *arguments)
        launches.pop()
    return trace.events, trace.described(results), [each._is_view() for each in results]


def goes_the_long_way(monkeypatch, *arguments):
    calls, begin = [], launch.Launcher.__init__
    with monkeypatch.context() as patch:
        patch.setattr(launch.Launcher, "__init__", lambda *a: calls.append(a) or begin(*a))
        step(*arguments)
    return bool(calls)


@pytest.mark.parametrize(
    "name",
    ["sm80_bwd", "sm90_bwd", "sm90_bwd_ordered", "sm90_bwd_split", "sm90_bwd_sparse",
     "sm90_fwd_fp8", "sm90_fwd_serving", "sm90_fwd_fp8_serving", "sm90_fwd_wide", "sm100_bwd"],
)  # fmt: skip
def test_a_warm_call_does_all_that_the_first_did(launches, name):
    stage = ladder.STAGES[name]
    for case in cases.for_stage(stage, (9, 0)):
        sizes = case.workload
        rows = sizes.batch * sizes.heads * max(sizes.seqlen_q, sizes.seqlen_k)
        if rows > 2**13 or "far_apart" in (case.recipe.view or "") or "window-" in case.name:
            continue
        shortcuts._known.clear()
        both = case.inputs("cpu"), case.inputs("cpu")
        first, warm = (traced(launches, x, stage_argument(stage), stage.is_backward) for x in both)
        assert warm == first, case.name


@pytest.mark.parametrize(
    ("sizes", "backward"),
    [
        ({}, True),
        ({"options": PACKED}, True),
        ({"options": {"seqused_k": [9, 128], "causal": True}}, True),
        ({"options": {"dropout": 0.1}}, True),
        ({"seqlen_q": 1, "options": {"seqused_k": [9, 128]}, "page_size": 16}, False),
    ],
    ids=["dense", "packed", "padded", "dropout", "decoding"],
)
def test_usual_calls_have_a_shortcut(launches, monkeypatch, sizes, backward):
    workload = replace(Workload("", 2, 128, 128, 8, 2), **sizes)
    assert goes_the_long_way(monkeypatch, workload.inputs("cpu"), None, backward)
    step(workload.inputs("cpu"), None, backward)
    assert not goes_the_long_way(monkeypatch, workload.inputs("cpu"), None, backward)


def test_tensors_that_coincided_once_need_not_again(launches):
    apart = Workload("", 2, 128, 128, 2, 2, options=PACKED).inputs("cpu")
    offsets = apart.options["cu_seqlens_q"]
    expected = traced(launches, apart)
    for alike in ({"k": apart.q, "v": apart.q}, {"options": dict.fromkeys(PACKED, offsets)}):
        shortcuts._known.clear()
        step(replace(apart, **alike))
        assert traced(launches, apart) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"options": {name: table.long() for name, table in x.options.items()}},
        lambda x: {"q": x.q.new_empty(x.q.numel() + 1)[1:].view_as(x.q)},
        lambda x: {"dout": x.dout.new_ones(()).expand_as(x.dout)},
    ],
    ids=["int64 offsets", "unaligned q", "broadcast dO"],
)
def test_a_call_that_copies_an_input_has_none(launches, monkeypatch, change):
    x = Workload("", 2, 128, 128, 2, 2, options=PACKED).inputs("cpu")
    x = replace(x, **change(x))
    assert all(goes_the_long_way(monkeypatch, x) for _ in range(3))


def test_a_shortcut_holds_no_tensor(launches):
    x = Workload("", 2, 128, 128, 2, 2, options=PACKED).inputs("cpu")
    seen = [weakref.ref(t.untyped_storage()) for t in (*x.qkv, *x.options.values(), *step(x))]
    del x
    gc.collect()
    assert any(shortcuts._known.values())
    assert [each() for each in seen] == [None] * len(seen)


def test_a_replay_frees_its_scratch_before_it_allocates_dq(launches, monkeypatch):
    x = Workload("", 2, 1024, 1024, 2, 2).inputs("cpu")
    step(x, ("sm90_fwd", "sm90_bwd"))
    statistics, alive = [], []

    def watch(spec, given):
        if spec.kernel == sources.PREPROCESS:
            statistics.append(weakref.ref(given[4].untyped_storage()))
        alive.append(any(each() is not None for each in statistics))

    launches.append(watch)
    assert not goes_the_long_way(monkeypatch, x, ("sm90_fwd", "sm90_bwd"))
    assert alive == [False, True, True, False]
