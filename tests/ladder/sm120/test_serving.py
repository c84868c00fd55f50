"""The host's half of a serving call, and on a GPU the calls that only these stages take."""

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import ladder
from flash_ladder.compiling import loader
from flash_ladder.runtime import bad_tables, launch, plan
from flash_ladder.tools import cases, machine, parity
from flash_ladder.tools.workload import Workload

SERVING = [stage for stage in ladder.STAGES.values() if stage.serves]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "options", "parts"),
    [
        (1, 1, 131072, {}, (33, 4)),  # 8 tiles, and room for 264 CTAs
        (8, 1, 16384, {}, (4, 4)),
        (128, 1, 4096, {}, (1, 4)),
        (1, 5, 1024, {}, (4, 2)),  # 20 rows; no split has fewer than 256 keys
        (1, 4096, 4096, {}, (1, 1)),
        (1, 1, 128, {}, (1, 1)),
        (128, 1, 4096, {"num_splits": 7}, (7, 4)),
    ],
)
def test_splits_and_teams(batch, queries, keys, options, parts):
    workload = Workload("", batch, queries, keys, 32, 8, 128, options=options, page_size=128)
    chosen = workload.plan(SERVING[0], (9, 0)).serving.parts("sm_90a", sm_count=132)
    assert (chosen.splits, chosen.teams) == parts


def test_pages_lengths_and_splits_share_one_kernel():
    options = {"seqused_k": [5, 6], "num_splits": 3}
    paged = Workload("", 2, 1, 64, 6, 1, options=options, page_size=32)
    assert paged.specs(SERVING[0], (12, 0))[-1] == Workload("").specs(SERVING[0], (12, 0))[-1]


def test_what_the_kernel_is_handed(monkeypatch):
    handed = []
    monkeypatch.setattr(plan, "capability_of", lambda device: (12, 0))
    monkeypatch.setattr(launch, "_card", lambda device, traced: (170, torch.zeros(1)))
    monkeypatch.setattr(bad_tables, "log_address", lambda: 0)
    monkeypatch.setattr(loader, "kernel", lambda spec: lambda *given: handed.append(given))
    inputs = Workload("", 2, 1, 1024, 8, 2, page_size=32, e4m3=True).inputs("cpu")
    options = inputs.options | {"k_descale": 0.5, "num_splits": 3}
    flash_ladder.attention(*inputs.qkv, "sm120_fwd_fp8", **options)
    plan._to_run.cache_clear()

    ((_, k, _, _, _, partial_out, partial_lse, cache, _),) = handed
    assert (k.data_ptr(), k.dtype, k.shape) == (
        inputs.k.data_ptr(),
        inputs.q.dtype,
        (64, 32, 2, 32),
    )
    assert (partial_out.shape, partial_lse.shape) == ((2, 1, 8 * 12, 64), (2, 8 * 12, 1))
    assert cache[0] == options["page_table"].data_ptr()
    assert cache[3:] == (32, 5, 1024, 3, 1, 4)


@pytest.mark.parametrize("name", ["d64-paged-packed", "e4m3-q-d64-pages-of-16"])
def test_the_cases_of_caches_are_fair_to_a_right_kernel(name):
    """They are full of NaN and wild page numbers, which must be just where no row looks."""
    (case,) = (case for case in cases.CASES if case.name == name)
    inputs, stage = case.inputs("cpu"), SERVING[2 * case.recipe.e4m3_cache]
    assert inputs.k.float().isnan().any()
    if case.recipe.e4m3_cache:
        result = flash_oracle.fp8.mx_attention(*inputs.qkv, **inputs.options)
    else:
        result = flash_oracle.tiled.attention(*inputs.qkv, **inputs.options)
    assert parity.judge(stage, result, None, inputs).passed


@pytest.fixture(params=SERVING, ids=lambda stage: stage.name)
def stage(request):
    if obstacle := machine.why_not(request.param, stand_in=True):
        pytest.skip(f"not run: {obstacle}")
    return request.param


def test_one_graph_serves_a_growing_cache(stage):
    workload = Workload("", 2, 1, 8192, 8, 2, 128, page_size=64, e4m3=stage.accepts.e4m3_cache)
    inputs = workload.inputs("cuda")
    parity.launch(stage, inputs)  # loads the kernel
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = flash_ladder.attention(*inputs.qkv, stage.name, stand_in=True, **inputs.options)
    for lengths in ([0, 1], [700, 65], [8192, 5000]):
        inputs.options["seqused_k"].copy_(torch.tensor(lengths))
        result[0].fill_(torch.nan)
        graph.replay()
        report = parity.judge(stage, result, None, inputs)
        assert report.passed, report


def test_cosine_on_gaussian_inputs(stage):
    workload = Workload("", 2, 16, 4096, 8, 2, 128, e4m3=stage.accepts.e4m3_cache)
    inputs = workload.inputs("cuda")
    right = flash_oracle.attention(*inputs.qkv, **inputs.options)[0].flatten()
    options = inputs.options | {"quantize_q": stage.block_scaled, "stand_in": True}
    out = flash_ladder.attention(*inputs.qkv, stage.name, **options)[0].flatten()
    assert torch.cosine_similarity(out.double(), right, 0) >= (
        0.9978 if stage.block_scaled else 0.9999
    )


def test_flat_scores_do_not_shift_out(stage):
    name = "e4m3-" * stage.accepts.e4m3_cache + "d128-long-flat"
    inputs = next(case for case in cases.CASES if case.name == name).inputs("cuda")
    right = flash_oracle.attention(*inputs.qkv, **inputs.options)[0]
    torch.testing.assert_close(
        parity.launch(stage, inputs)[0][0].double(), right, rtol=2**-7, atol=0
    )
