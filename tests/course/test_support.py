"""The code behind the chapters' listings, pictures and tables."""

import argparse
import json
import re
import subprocess

import cutlass
import pytest
import torch
from cutlass import Float32, cute

import flash_oracle
from course import (
    WALKTHROUGHS,
    blackwell,
    dsl,
    grading,
    measured,
    schedule,
    source,
    timing_model,
    traces,
)
from course.figures import tiles
from course.timing_model import Signal, Start, Wait
from flash_ladder.tools import run


def test_a_diff_holds_only_what_changed():
    lines = source.diff("sm80_fwd_swizzle").markdown.splitlines()
    added = [line for line in lines if line.startswith("+")]
    assert added
    assert all("swizzled" in line or "ldmatrix" in line for line in added)
    with pytest.raises(ValueError, match="no parent"):
        source.diff("sm80_fwd_tiled")


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (20, 3)}])
def test_the_drawn_tiles_are_those_that_the_model_takes(options):
    q, k = torch.zeros(1, 64, 1, 8), torch.zeros(1, 100, 1, 8)
    steps = flash_oracle.tiled.forward_steps(q, k, k, 16, 8, **options)
    mask = tiles.kernel_mask(64, 100, **options)
    drawn = [(row, key) for row in range(0, 64, 16) for key in tiles.block_starts(mask, row, 16, 8)]
    assert drawn == [(int(step.rows[0]), int(step.cols[0])) for step in steps]


def a_role(ring, count, gemm):
    last = count - 1
    for step in range(count):
        if step < last:
            ring.load(step + 1)
        gemm("S", ring.wait(step))


def test_a_schedule_is_read_in_order():
    calls = [(call.name, call.arguments[0]) for call in schedule.calls(a_role, count=2)]
    once = [("ring.wait", 0), ("gemm", "'S'")]
    assert calls == [("ring.load", 1), *once, ("ring.wait", 1), once[1]]


def test_roles_share_a_unit_and_wait_for_each_other():
    jobs = timing_model.play(
        {
            "a": [Start("TMA", "a", 64, "a done")],
            "b": [Start("TMA", "b", 32, "b done"), Wait("a done"), Start("TMA", "c", 16, None)],
        }
    )
    times = {job.request.label: (job.began, job.ended) for job in jobs}
    assert times == {"b": (0, 64), "a": (0, 96), "c": (96, 112)}
    with pytest.raises(timing_model.Deadlock, match="a is stuck"):
        timing_model.play({"a": [Wait(1), Signal(2)], "b": [Wait(2), Signal(1)]})


def test_a_trace_says_how_far_two_softmaxes_meet():
    def steps(first):
        starts = range(first, 500, 100)
        return [traces.Span("softmax", "softmax.step(S)", start, start + 40) for start in starts]

    producer = [traces.Span("load", "K.load(0)", 0, 5)]
    for lag, share in ((0, 1), (30, 0.25), (50, 0)):
        trace = traces.Trace("", {0: producer, 4: steps(0), 8: steps(lag)})
        assert (trace.consumers, trace.cycles_per_step) == ([4, 8], 100)
        assert trace.share_in_softmax_together == share


@pytest.mark.parametrize("stage", ["sm100_fwd_tcgen05", "sm100_fwd", "sm100_bwd"])
def test_a_blackwell_timeline_has_every_gemm(stage):
    jobs = timing_model.play(blackwell.roles(stage, tiles=3))
    gemms = {job.request.label for job in jobs if job.request.unit == "tensor cores"} - {""}
    assert len(gemms) == 3 * {"sm100_fwd_tcgen05": 2, "sm100_fwd": 4, "sm100_bwd": 5}[stage]


def test_a_persistent_cta_starts_its_next_work_tile_under_its_stores():
    jobs = timing_model.play(blackwell.roles("sm100_fwd", tiles=2, work_tiles=2))
    stored = max(job.ended for job in jobs if job.request.label == "store 0")
    assert next(job.ended for job in jobs if job.request.label == "Sa 2") < stored


@pytest.mark.parametrize(
    "name", ["softmax.renamed_step", "shared.renamed.wait", "shared.no_giver.wait", "renamed.load"]
)
def test_a_blackwell_timeline_refuses_an_unknown_call(monkeypatch, name):
    monkeypatch.setattr(blackwell, "_calls", lambda *_: {"MMA": [schedule.Call(name, (0,))]})
    with pytest.raises(LookupError, match=name):
        blackwell.roles("sm100_fwd", tiles=1)


@pytest.mark.parametrize(
    ("stage", "advice"), [("sm80_fwd", "sm80_fwd --prove"), ("sm90_fwd", "it has no proofs")]
)
def test_with_no_gpu_nothing_is_run_and_nothing_is_said_to_pass(monkeypatch, stage, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(measured, "report", lambda _: pytest.fail("that runs slow proofs"))
    here = measured.measure(stage).markdown.splitlines()[-1]
    assert here.startswith("| **Not run** here")
    assert "its values were **not checked** here" in here
    assert advice in here


@pytest.mark.parametrize(
    ("caught", "words"), [(True, "none of values, and 1 of races"), (False, "**a proof fails**")]
)
def test_a_race_check_is_not_shown_as_a_proof_of_values(monkeypatch, caught, words):
    proofs = [
        {"result": "race_free", "is_fault": False, "holds": True},
        {"result": "potential_race" if caught else "verified", "is_fault": True, "holds": caught},
    ]
    files = {"proofs.json": {"sm80_fwd": {"fingerprint": "", "proofs": proofs}}}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(measured.results, "read", lambda path: files.get(path.name, {}))
    assert words in measured.measure("sm80_fwd").markdown


def test_a_fresh_measurement_is_labelled_and_a_wrong_one_has_no_speed(monkeypatch):
    report = {
        "stage": "sm90_fwd",
        "kernel_values": "compared",
        "stand_in": False,
        "machine": {"card": "NVIDIA H100"},
        "comparison": {"passed": True, "measures": [{"name": "out", "ratio": 0.5}]},
        "speed": {"tflops": {"sm90_fwd": 123.4}, "to_parent": 1.5, "to_best_peer": None},
    }
    monkeypatch.setattr(measured.machine, "why_not", lambda *_, **__: None)
    monkeypatch.setattr(measured, "report", lambda stage: report)
    recorded, fresh = measured.measure("sm90_fwd").markdown.splitlines()[2:]
    assert "**Recorded**" in recorded
    assert "**Measured now** on an NVIDIA H100: one case | 123 TFLOP/s | 1.50x |  | " in fresh
    assert "its values match the reference" in fresh

    del report["speed"]
    report["comparison"] = {"passed": False, "measures": [{"name": "out", "ratio": "inf"}]}
    assert "|  |  |  | its values are **wrong**" in measured.measure("sm90_fwd").markdown


@pytest.mark.parametrize("stage", ["sm120_fwd", "sm120_fwd_fp8"])
def test_a_serving_stage_is_measured_on_decoding_as_its_record_is(monkeypatch, stage):
    def run_in_a_millisecond(command, **_):
        parser = argparse.ArgumentParser()
        run.add_arguments(parser)
        asked = parser.parse_args(command[command.index("run") + 1 :])
        assert (asked.batch, asked.seqlen_q, asked.page_size) == (1, 1, 128)
        flops = 4 * asked.heads * asked.seqlen_k * asked.head_dim
        report = {
            "stage": stage,
            "kernel_values": "compared",
            "stand_in": False,
            "machine": {"card": "NVIDIA H100"},
            "comparison": {"passed": True, "measures": []},
            "speed": {"tflops": {stage: flops / 1e9}, "to_parent": None, "to_best_peer": None},
        }
        return subprocess.CompletedProcess(command, 0, json.dumps(report))

    monkeypatch.setattr(measured.machine, "why_not", lambda *_, **__: None)
    monkeypatch.setattr(subprocess, "run", run_in_a_millisecond)
    # 131,072 keys and values, of 8 heads of 128 two-byte numbers, are 537 MB.
    assert "one case | 537 GB/s |" in measured.measure(stage).markdown


def test_a_servers_batch_is_shown_as_a_time_or_as_not_recorded(monkeypatch):
    case, stage = "serve-single-user", "sm90_fwd_serving"
    in_a_microsecond = 4 * 32 * 2000 * 128 / 1e6  # TFLOP/s, for 32 heads of 128 on 2,000 keys
    times = {stage: 10, f"{stage}, batch_invariant": 12, "fa4": 20, "cudnn": 16}
    rates = {name: in_a_microsecond / time for name, time in times.items()}
    record = {"fingerprint": "", "machine": {"card": "NVIDIA H200"}, "tflops": {case: rates}}
    monkeypatch.setattr(measured.results, "read", lambda path: {stage: record})

    found = measured.serving(["single-user"], stage, invariant=True).markdown
    assert "| `single-user` | 10.0 | 12.0 | 16.0 |" in found
    assert f"No time of `{stage}`" in measured.serving(["mixed-batch"], stage).markdown
    assert "No time of `sm120_fwd`" in measured.serving(["single-user"], "sm120_fwd").markdown


def test_a_renamed_exercise_is_explained():
    with pytest.raises(ValueError, match="keep the starter's name"):
        grading.grade(a_role)


@pytest.mark.parametrize(
    ("name", "attempt", "fault"),
    [
        ("ring_place", lambda n, slots: (n % slots, n // slots & 1, n // slots & 1), "hangs"),
        ("ring_place", lambda n, slots: (n % slots, 1, 0), "before"),
        ("ring_place", lambda n, slots: (0, n & 1 ^ 1, n & 1), "all of them"),
        ("narrow_swizzle", lambda row, piece: row // 2 % 4, "each place once"),
        ("needed_tiles", lambda row, *_: range(1), "is wrong"),
        ("delayed_dQ", lambda n, dS, add: [add(dS(i), i) for i in range(n)], "no longer a step"),
    ],
)
def test_a_checker_refuses_other_wrong_answers(name, attempt, fault):
    assert fault in grading.exercise(name).check(attempt)


def positive(value):
    return 1.0 if value > 0 else 0.0


@cute.kernel
def branches_in_python(x):
    x[0] = positive(x[0])


@cute.kernel
def indexes_a_list(x):
    for i in range(2):
        x[i] = [1.0, 2.0][i]


@cute.kernel
def unrolls_a_length(x):
    for i in cutlass.range_constexpr(cute.size(x)):
        x[i] = 0.0


@cute.kernel
def defines_in_a_branch(x):
    if x[0] > 0:
        y = Float32(1)
    x[0] = y


@cute.kernel
def changes_type(x):
    total = 0
    for i in range(cute.size(x)):
        total = total + x[i]
    x[0] = total


@cute.kernel
def returns_early(x):
    if x[0] > 0:
        return
    x[0] = 1.0


@cute.kernel
def clears(x):
    for i in range(cute.size(x)):
        x[i] = 0.0


def test_a_listing_is_the_same_after_compiling():
    before = source.code_of(clears)
    assert before.startswith("@cute.kernel\ndef clears")
    dsl.ptx(clears)
    assert source.code_of(clears) == before


def test_the_manual_quotes_the_dsl_s_errors():
    page = (WALKTHROUGHS / "manual/debugging.md").read_text(encoding="utf-8")
    section = page.partition("## Errors from the DSL")[2].partition("\n## ")[0]
    kernels = (branches_in_python, indexes_a_list, unrolls_a_length)
    kernels += (defines_in_a_branch, changes_type, returns_early)
    for words, kernel in zip(re.findall(r"\n\| `(.+?)`", section), kernels, strict=True):
        assert words in dsl.refusal(kernel).markdown


def test_the_tables_of_speeds_give_the_recorded_figures():
    def figures(text, row):
        (line,) = (line for line in text.markdown.splitlines() if line.startswith(f"| `{row}`"))
        return [int(cell.replace(",", "")) for cell in line.split("|")[2:-1]]

    cases = "dense-b4-q4096-k4096-h32x32-d64-full", "dense-b4-q4096-k4096-h16x16-d128-full"
    by_dim = measured.by_dim("sm80_fwd", "sm90_fwd")
    assert figures(by_dim, "sm90_fwd") == [round(measured.tflops("sm90_fwd", c)) for c in cases]

    for case, rates in measured.recorded("speed.json", "sm90_fwd_fp8")["tflops"].items():
        wanted = rates["sm90_fwd"], rates["sm90_fwd_fp8"], max(rates["fa3"], rates["fa4"])
        assert figures(measured.by_case("sm90_fwd_fp8"), case) == list(map(round, wanted))
