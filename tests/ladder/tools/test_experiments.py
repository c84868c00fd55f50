"""`run` with `--set`, `--profile` and `--trace`."""

import json
import pickle
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from flash_ladder import ladder
from flash_ladder.abi import Spec
from flash_ladder.compiling import cache, compiler
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import cli, inspection, machine
from flash_ladder.tools.workload import Workload

pytest.importorskip("cutlass")

from flash_ladder.tools.experiments import counters, probes, sweep, timeline
from flash_ladder.tools.experiments.trial import Trial

STAGE = ladder.find("sm90_fwd_overlap")
TRIAL = Trial(STAGE, Workload("small", head_dim=128))


def run(capsys, words):
    status = cli.main(["run", *words.split()])
    return status, *capsys.readouterr()


def test_several_values_make_every_combination():
    found = sweep.tunings(["Tile-K=64, 128,64", "resident_in_registers=True", "tile_k=32"])
    assert found == [(("tile_k", k), ("resident_in_registers", True)) for k in (64, 128, 32)]


def test_a_trial_of_any_stage_can_be_sent_to_another_process():
    trials = [replace(TRIAL, stage=stage) for stage in ladder.STAGES.values()]
    assert pickle.loads(pickle.dumps(trials)) == trials


def test_a_tuned_kernel_has_a_place_of_its_own_in_the_cache():
    tuned = replace(TRIAL, tuning=(("slots", 3),)).spec
    assert compiler.configure(tuned).slots == 3
    assert cache.key(tuned) != cache.key(TRIAL.spec)
    assert Spec.from_fields(json.loads(json.dumps(tuned.fields()))) == tuned
    assert "tuning" not in TRIAL.spec.fields()


@pytest.mark.usefixtures("dsl", "no_gpu")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sm90_fwd --set tile=64", "no 'tile': choose tile_q, tile_k"),
        ("sm90_fwd --set slots=0", "slots takes a whole number from 1 up, not '0'"),
        ("sm90_fwd --set slots", "slots takes a whole number"),
        ("sm90_fwd --set resident_in_registers=yes", "true or false"),
        ("sm90_fwd --set slots=2 --prove", "do not go with"),
        ("sm90_fwd --set slots=2,3 --trace t.json", "one value"),
        ("sm90_fwd --trace no/such/t.json", "a folder that exists"),
        ("sm90_fwd --profile", "torch sees no CUDA GPU"),
        ("sm90_bwd --dim 256 --set slots=2", "over to sm90_bwd_split"),
        ("sm90_bwd_split --trace t.json", "has two kernels"),
        ("mine.py --profile", "for a stage, not a file"),
    ],
)
def test_bad_usage_names_its_cause(capsys, words, message):
    status, _, err = run(capsys, words)
    assert (status, message in err) == (2, True), err


@pytest.mark.usefixtures("dsl", "no_gpu")
def test_with_no_gpu_a_sweep_gives_what_compiling_can(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, out, _ = run(capsys, "sm90_fwd_overlap --set slots=2,4 --set tile_k=128,100 --json")
    report = json.loads(out)
    default, same, odd, large, _ = report["kernels"]
    assert (status, report["kernel_values"], report["defaults"]["slots"]) == (1, "not checked", 2)
    assert default["state"] == same["state"] == "not checked"
    assert (same["same_code"], large["same_code"]) == (True, False)
    assert odd["why"] == "does not compile: an MMA contracts over 16 at a time"
    assert default["shared_bytes"] >= 5 * 128 * 128 * 2  # Q, and two slots each of K and V
    assert re.fullmatch(r"does not compile: Allocated smem .* capacity \d+", large["why"])
    assert not any("ms" in row for row in report["kernels"])


def ncu_prints(monkeypatch, *kernels):
    """A line of names, one of units, and one for each `(trial, value of every counter)`."""
    lines = [["ID", "Push/Pop_Range", *counters.COUNTERS], [""] * (2 + len(counters.COUNTERS))]
    for index, (trial, value) in enumerate(kernels):
        lines.append([index, f":{counters.range_name(trial)}:", *[value] * len(counters.COUNTERS)])
    text = "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)
    done = subprocess.CompletedProcess([], 0, "==PROF== Connected\n" + text, "")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: done)


def test_each_trial_gets_the_counters_of_its_longest_kernel(monkeypatch):
    ncu_prints(monkeypatch, (0, "5"), (0, "1,700"), (1, "90"), (1, "3"))
    assert [set(row.values()) for row in counters.read([TRIAL] * 2)] == [{1700}, {90}]
    with pytest.raises(KernelUnavailableError, match="no kernel of trial 2"):
        counters.read([TRIAL] * 3)


@pytest.mark.usefixtures("dsl")
def test_only_a_kernel_that_passed_is_profiled(capsys, monkeypatch):
    sizes = {"registers": 240, "stack_bytes": 0, "shared_bytes": 2048}
    rows = [
        {"label": "default", "state": "passed", "ms": 1.0, "tflops": 500.0, **sizes},
        {"label": "tile_k=64", "state": "failed", "why": "gives a wrong out", **sizes},
    ]
    monkeypatch.setattr(sweep, "compare", lambda *_: rows)
    monkeypatch.setattr(machine, "why_not", lambda *_, **__: None)
    monkeypatch.setattr(machine, "describe", lambda: {"card": "H100"})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    ncu_prints(monkeypatch, (0, "1,234.5"))
    status, out, _ = run(capsys, f"{STAGE.name} --set tile_k=64 --profile")
    assert status == 1
    assert out.count("1,234.50") == len(counters.COUNTERS)
    for words in ("gpu__time_duration.sum", "tile_k=64 gives a wrong out.", "1 of 2 kernels FAIL"):
        assert words in out


@pytest.mark.usefixtures("dsl")
@pytest.mark.parametrize("name", ["sm80_fwd", "sm90_fwd_overlap"])
def test_probes_bracket_the_softmax_and_leave_nothing_behind(name, tmp_path):
    spec = replace(TRIAL, stage=ladder.find(name)).spec
    (probed := tmp_path / "probed").mkdir(), (plain := tmp_path / "plain").mkdir()
    sites = probes.build(spec, 2**40, probed)
    assert {"barrier", "GEMM", "softmax", "load", "store"} <= {site.kind for site in sites}
    assert any(site.call.startswith("softmax.step(S") for site in sites)
    between_clocks = inspection.sass_of(probed / "kernel.cubin").split("SR_CLOCKLO")
    assert not any("MUFU.EX2" in part and re.search("HG?MMA", part) for part in between_clocks)
    assert len(between_clocks) > len(sites)

    compiler.build(compiler.configure(spec), plain)
    assert (plain / "kernel.cubin").read_bytes() == cache.get(spec).file("cubin").read_bytes()


def test_spans_survive_the_clock_wrapping_round_and_drop_earlier_laps():
    sites = [probes.Site("wait", "K.wait(0)", "a.py:1"), probes.Site("GEMM", "gemm()", "a.py:2")]
    ring, top = torch.zeros(8, 4, 4, dtype=torch.int32), 2**31
    ring[4, 0, :3] = torch.tensor([2, -top + 10, -top + 70])
    ring[4, 3, :3] = torch.tensor([1, top - 30, -top + 5])
    ring[1, 2, :3] = torch.tensor([1, top - probes.LAP - 9, top - probes.LAP])
    spans = timeline.spans_in(ring, sites)
    assert spans == [(4, sites[0], 0, 35), (4, sites[1], 40, 100)]
    assert timeline.shares(spans)[4]["GEMM"] == 0.6
    sites[0] = probes.Site("barrier", "pingpong.wait()", "a.py:1")
    assert timeline.spans_in(ring, sites)[0].end == 40
    last = timeline.for_perfetto(spans, "title")["traceEvents"][-1]
    assert (last["name"], last["ts"], last["dur"]) == ("gemm()", 0.04, 0.06)


@pytest.mark.skipif(bool(machine.why_not(STAGE)), reason="needs Hopper")
def test_on_a_gpu_a_tuned_kernel_is_checked_timed_and_traced(capsys, tmp_path):
    path = tmp_path / "trace.json"
    status, out, _ = run(capsys, f"{STAGE.name} --seqlen 512 --set tile_k=64 --trace {path} --json")
    assert status == 0
    assert all(row["state"] == "passed" and row["ms"] > 0 for row in json.loads(out)["kernels"])
    events = json.loads(path.read_text())["traceEvents"]
    steps = [event for event in events if event["name"].startswith("softmax.step")]
    assert len(steps) == 8 * 512 // 64  # for each consumer warp and key tile
