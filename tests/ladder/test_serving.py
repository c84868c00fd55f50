"""The host's half of a serving call, and on a GPU the calls that only these stages take."""

import itertools
from dataclasses import replace

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import abi, ladder
from flash_ladder.compiling import loader
from flash_ladder.runtime import bad_tables, launch, plan, serving, shortcuts, splitting
from flash_ladder.tools import cases, machine, parity
from flash_ladder.tools.workload import Workload

SERVING = [stage for stage in ladder.STAGES.values() if stage.serves and not stage.accepts.leaves]
HOPPER, _, SM120, SM120_FP8, MXFP8 = SERVING


def layout_of(workload):
    planned = workload.plan(HOPPER, (9, 0))
    return serving.for_tiles(planned.serving, planned.forward, tile_q=128, tile_k=128, ctas=132)


@pytest.mark.parametrize(
    ("heads_kv", "queries", "options", "gang"),
    [
        (8, 1, {}, 4),
        (2, 1, {}, 2),
        (1, 1, {}, 1),
        (1, 64, {}, 4),  # four tiles of one head
        (1, 64, {"seqused_q": [64, 3]}, 1),  # the host cannot count the tiles
    ],
)
def test_a_gang_divides_every_sequences_tiles(heads_kv, queries, options, gang):
    workload = Workload("", 2, queries, 512, 8 * heads_kv, heads_kv, options=options, page_size=16)
    assert layout_of(workload).scalars.gang == gang


def test_scratch_does_not_grow_with_the_batch_or_the_cache():
    def megabytes(batch, queries, keys, **options):
        workload = Workload("", batch, queries, keys, 32, 8, 128, options=options, page_size=256)
        return 4 * layout_of(workload).scratch_floats / 2**20

    assert megabytes(1, 1, 256) == megabytes(512, 1, 131072) < 1
    assert megabytes(1, 32, 256) == megabytes(8, 8192, 131072) < 20
    assert megabytes(8, 8192, 131072, num_splits=1) < 0.01
    assert megabytes(8, 8192, 131072, batch_invariant=True) < 150


def test_lengths_and_most_page_sizes_share_one_kernel():
    def spec(arch, **more):
        return Workload("", 2, 1, 240, 6, 1, **more).specs(SM120, arch)[-1]

    assert spec((12, 0), options={"seqused_k": [5, 6]}, page_size=48) == spec((12, 0))
    assert spec((12, 0), page_size=1) == replace(spec((12, 0)), traits=("gather",))
    assert spec((8, 6), page_size=16).traits == ("gather",)


@pytest.mark.parametrize("page_size", [1, 7, 48])
@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        *((arch, SM120) for arch in ("sm_80", "sm_89", "sm_100a", "sm_120a")),
        ("sm_90a", HOPPER),
    ],
)
def test_every_card_takes_every_page_size(arch, expected, page_size):
    for queries in (1, 3000):
        x = Workload("", 2, queries, 3360, page_size=page_size).inputs("meta")
        assert flash_ladder.explain(*x.qkv, arch=arch, **x.options).forward == expected.name


def test_what_the_kernel_is_handed(monkeypatch):
    handed, facts = [], {"tile_q": 64, "tile_k": 32, "shared_bytes": 66 * 1024}
    monkeypatch.setattr(splitting, "facts_of", lambda spec: facts)
    monkeypatch.setattr(plan, "capability_of", lambda device: (12, 0))
    monkeypatch.setattr(launch, "_card", lambda device, traced: (170, torch.zeros(1)))
    monkeypatch.setattr(bad_tables, "log_address", lambda: 0)
    monkeypatch.setattr(loader, "kernel", lambda spec: lambda *given: handed.append(given))
    inputs = Workload("", 2, 1, 1024, 8, 2, page_size=32, e4m3=True).inputs("cpu")
    flash_ladder.attention(*inputs.qkv, SM120_FP8.name, **inputs.options | {"k_descale": 0.5})
    plan._to_run.cache_clear()
    serving.layout.cache_clear()

    ((_, k, _, _, _, cache, _),) = handed
    assert (k.data_ptr(), k.dtype) == (inputs.k.data_ptr(), inputs.q.dtype)
    assert k.shape == (64, 32, 2, 32)
    assert cache.page_table == inputs.options["page_table"].data_ptr()
    assert (cache.pages, cache.page_size, cache.capacity, cache.ctas) == (32, 32, 1024, 170)
    assert cache.partials - cache.cuts == 4 * abi.CUT_WORDS * 170


@pytest.mark.parametrize("name", ["d64-paged-packed", "e4m3-q-d64-pages-of-16"])
def test_the_cases_of_caches_are_fair_to_a_right_kernel(name):
    """They are full of NaN and wild page numbers, which must be just where no row looks."""
    (case,) = (case for case in cases.CASES if case.name == name)
    inputs, stage = case.inputs("cpu"), MXFP8 if case.recipe.e4m3_cache else SM120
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


def dtypes(stage):
    dtype = torch.bfloat16 if "bfloat16" in stage.accepts.dtypes else torch.float8_e4m3fn
    return {"dtype": dtype, "e4m3": stage.accepts.e4m3_cache}


def test_one_graph_serves_a_growing_cache(stage):
    workload = Workload("", 2, 1, 8192, 8, 2, 128, page_size=64, **dtypes(stage))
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
    workload = Workload("", 2, 16, 4096, 8, 2, 128, **dtypes(stage))
    inputs = workload.inputs("cuda")
    right = flash_oracle.attention(*inputs.qkv, **inputs.options)[0].flatten()
    options = inputs.options | {"quantize_q": stage.block_scaled, "stand_in": True}
    out = flash_ladder.attention(*inputs.qkv, stage.name, **options)[0].flatten()
    least = 0.9978 if stage.block_scaled else 0.9995 if stage.rounds_P_to_e4m3 else 0.9999
    assert torch.cosine_similarity(out.double(), right, 0) >= least


def test_flat_scores_do_not_shift_out(stage):
    if ladder.E4M3 in stage.accepts.dtypes:
        pytest.skip("its P rounds up by as much as 1%, which the parity suite bounds")
    name = "e4m3-" * stage.accepts.e4m3_cache + "d128-long-flat"
    inputs = next(case for case in cases.CASES if case.name == name).inputs("cuda")
    right = flash_oracle.attention(*inputs.qkv, **inputs.options)[0]
    torch.testing.assert_close(
        parity.launch(stage, inputs)[0][0].double(), right, rtol=2**-7, atol=0
    )


def test_one_graph_serves_any_mix_of_prompts_and_decodes(stage):
    options = {"causal": True, "cu_seqlens_q": [0, 1, 2, 3], "seqused_k": [1, 1, 1]}
    workload = Workload("", 3, 600, 4096, 8, 2, 128, options=options, page_size=16)
    inputs = replace(workload, **dtypes(stage)).inputs("cuda")
    parity.launch(stage, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = flash_ladder.attention(*inputs.qkv, stage.name, stand_in=True, **inputs.options)
    for queries, keys in (([1, 598, 1], [4096, 598, 7]), ([4, 0, 90], [33, 0, 4000])):
        inputs.options["cu_seqlens_q"][1:] = torch.tensor(list(itertools.accumulate(queries)))
        inputs.options["seqused_k"].copy_(torch.tensor(keys))
        graph.replay()
        report = parity.judge(stage, result, None, inputs)
        assert report.passed, report


@pytest.mark.parametrize("window", [None, (1500, 0)])
def test_a_token_has_the_same_bits_however_it_is_served(stage, window, monkeypatch):
    """As one prompt, in chunks and one token at a time, alone or beside other sequences."""
    torch.manual_seed(0)
    length, dtype = 5008, torch.float8_e4m3fn if stage.accepts.e4m3_cache else torch.bfloat16
    q = (3 * torch.randn(1, length, 8, 128, device="cuda")).to(dtypes(stage)["dtype"])
    k, v = torch.randn(2, 1, length, 2, 128, device="cuda").to(dtype)

    def attend(*qkv, **options):
        options |= {"causal": True, "window": window, "batch_invariant": True, "stand_in": True}
        return flash_ladder.attention(*qkv, stage.name, **options)

    def served(chunks, page_size):
        """Each chunk `(start, end)` of the queries is a sequence, and all share the same pages."""
        pages = torch.arange(length // page_size, dtype=torch.int32, device="cuda")
        offsets = [0, *itertools.accumulate(end - start for start, end in chunks)]
        return attend(
            torch.cat([q[0, start:end] for start, end in chunks]),
            *(cache.view(-1, page_size, 2, 128) for cache in (k, v)),
            page_table=pages.repeat(len(chunks), 1),
            cu_seqlens_q=pages.new_tensor(offsets),
            seqused_k=pages.new_tensor([end for _, end in chunks]),
        )

    def check(chunks, page_size):
        rows = torch.cat([torch.arange(*chunk) for chunk in chunks])
        out, lse = served(chunks, page_size)
        assert torch.equal(out, whole[0, rows]), chunks
        assert torch.equal(lse, whole_lse[0][:, rows]), chunks

    whole, whole_lse = attend(q, k, v)
    decodes = [(i, i + 1) for i in range(0, length, 7)]
    mixed = [(1000, 3333), (4999, 5000), (1020, 1030), (4000, 4100)]
    for chunks, page_size in itertools.product(([(5007, 5008)], decodes, mixed), (16, 1)):
        check(chunks, page_size)

    monkeypatch.setattr(serving, "_MOST_INVARIANT_BYTES", 1 << 20)  # too few slots for the line
    serving.layout.cache_clear()
    check(decodes, 16)
    serving.layout.cache_clear()


def test_a_warm_decoding_step_follows_its_tables(stage):
    workload = Workload("", 2, 1, 4096, 8, 2, 128, page_size=16, **dtypes(stage))
    for seed, lengths in enumerate(([4096, 9], [70, 3000], [1, 4095])):
        x = replace(workload, options={"seqused_k": lengths}).inputs("cuda", seed)
        options = x.options | {"stand_in": True}
        may_be_copied = parity.planned(stage, x)[0].needs_room
        assert (
            seed == 0
            or may_be_copied
            or shortcuts.find_forward(*x.qkv, stage.name, options, backward=False)[2]
        )
        report = parity.judge(stage, flash_ladder.attention(*x.qkv, stage.name, **options), None, x)
        assert report.passed, report
