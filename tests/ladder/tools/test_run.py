import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_ladder
import flash_oracle
from flash_ladder import ladder
from flash_ladder.tools import cli, evidence, machine, prove
from flash_ladder.tools.workload import Workload


def run(capsys, *words):
    status = cli.main(["run", *words])
    return status, *capsys.readouterr()


@pytest.fixture
def attempted(monkeypatch):
    """The names of the proofs that were asked for. None is run, and each is said to hold."""
    pytest.importorskip("sentryward")
    names = []

    def attempt_all(wanted, **_):
        names.extend(wanted)
        return [{"about": name.partition(": ")[2], "holds": True} for name in wanted]

    monkeypatch.setattr(prove, "attempt_all", attempt_all)
    return names


def test_the_script_lists_the_ladder(request):
    script = request.config.rootpath / "scripts/run_stage.py"
    listing = json.loads(subprocess.check_output([sys.executable, script, "--list", "--json"]))
    assert [row["stage"] for row in listing["stages"]] == list(ladder.STAGES)


@pytest.mark.usefixtures("dsl", "no_gpu")
class TestWithoutGpu:
    def test_says_that_the_kernel_did_not_run(self, capsys):
        status, out, err = run(capsys, "SM90-FWD", "--dtype", "BFloat16", "--seqlen", "100")
        assert status == 0
        assert "compiling" in err
        for words in ("registers", "shared memory", "tensor cores", "tiled torch model", "not run"):
            assert words in out
        assert "TFLOP" not in out
        assert out.index("NOT CHECKED") < out.index("WGMMA") < out.index("registers")
        assert "NOT CHECKED" in out.splitlines()[-1]
        assert "ok" not in out.split()
        assert "gain: " in out

    def test_json_and_dump(self, capsys, tmp_path):
        flags = "--seqlen-q 70 --seqlen-k 200 --heads 4 --heads-kv 2 --window 30 none --causal"
        status, out, _ = run(capsys, "sm90_fwd", *flags.split(), "--json", "--dump", str(tmp_path))
        report = json.loads(out)
        assert status == 0
        assert (report["kernel_ran"], report["kernel_values"]) == (False, "not checked")
        assert report["problem"]["window"] == [30, None]
        assert report["comparison"]["passed"]
        assert ".target sm_90a" in (tmp_path / "sm90_fwd.ptx").read_text()

    def test_a_backward_reports_each_gradient(self, capsys):
        status, out, _ = run(capsys, "sm90_bwd", "--seqlen", "100", "--causal", "--json")
        measured = {measure["name"] for measure in json.loads(out)["comparison"]["measures"]}
        assert status == 0
        assert {"sum_odo", "dq", "dk", "dv"} <= measured

    def test_a_wrong_answer_fails(self, capsys, monkeypatch):
        right = flash_oracle.tiled.attention
        monkeypatch.setattr(flash_oracle.tiled, "attention", lambda *a: right(*a, causal=True))
        status, out, _ = run(capsys, "sm90_fwd", "--seqlen", "64")
        assert status == 1
        assert "WRONG" in out


@pytest.mark.usefixtures("dsl", "no_gpu")
class TestWrongKernels:
    """Each edits a copy of the package, and runs the command from that copy."""

    @pytest.fixture
    def run_edited(self, tmp_path):
        pytest.importorskip("sentryward")
        package = shutil.copytree(Path(flash_ladder.__file__).parent, tmp_path / "flash_ladder")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
            "FLASH_LADDER_CACHE": str(tmp_path / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
        }

        def run_edited(file, right, wrong, words):
            source = (package / file).read_text()
            assert right in source
            (package / file).write_text(source.replace(right, wrong))
            command = [sys.executable, "-m", "flash_ladder", "run", *words.split()]
            command += ["--json", "--seqlen", "64", "--head-dim", "64"]
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
            return done.returncode, json.loads(done.stdout)

        return run_edited

    def test_one_that_writes_42_fails(self, run_edited):
        store = "copy.store_rows(O,"
        status, report = run_edited(
            "common/epilogue.py", store, f"O.fill(42.0); {store}", "sm80_fwd"
        )
        assert (status, report["kernel_values"]) == (1, "not checked")
        assert {proof["result"] for proof in report["proofs"]} == {"equivalence_not_proven"}

    def test_one_without_a_mask_fails_under_causal(self, run_edited):
        status, report = run_edited(
            "common/softmax.py", "mask.apply(S, row, key)", "pass", "sm80_fwd --causal"
        )
        assert (status, report["kernel_values"]) == (1, "not checked")
        results = {"causal" in proof["about"]: proof["result"] for proof in report["proofs"]}
        assert results == {True: "equivalence_not_proven", False: "verified"}

    def test_one_that_the_verifier_cannot_read_is_not_checked(self, run_edited):
        _, report = run_edited("sm90/fwd.py", "softmax.rescale(O)", "pass", "sm90_fwd")
        assert report["kernel_values"] == "not checked"
        assert "WGMMA" in report["why_not_checked"]


@pytest.mark.usefixtures("dsl")
class TestWhatCountsAsProved:
    @staticmethod
    def gather(stage, everything=False, **fields):
        call = Workload("", **{"heads_kv": 4} | fields)
        return evidence.gather(ladder.STAGES[stage], call, False, everything)

    @pytest.mark.parametrize(
        ("stage", "options", "words"),
        [
            ("sm80_fwd", {}, "4 x 32, dim 64, tiles of"),
            ("sm80_fwd", {"causal": True}, "causal"),
            ("sm80_fwd_tiled", {"causal": True}, "3 x 31, dim 64, causal"),
            ("sm80_fwd", {"window": (1000, 0), "scale": 0.3}, "scale 0.3, window (20, 1)"),
        ],
    )
    def test_the_small_problem_has_the_options(self, attempted, stage, options, words):
        found = self.gather(stage, options=options)
        assert found["kernel_values"] == "proved"
        assert words in found["values_proved_on"][0]
        assert attempted == [f"{stage}: {about}" for about in found["values_proved_on"]]

    @pytest.mark.parametrize(
        ("stage", "fields", "words"),
        [
            ("sm80_fwd", {"options": {"softcap": 30.0}}, "softcap"),
            ("sm80_fwd", {"options": {"scale": -1.0}}, "scale"),
            ("sm80_fwd", {"heads_kv": 2}, "grouped heads"),
            ("sm80_fwd", {"head_dim": 40}, "head dims"),
            (
                "sm80_fwd",
                {"seqlen_q": 7, "options": {"causal": True, "align": "top_left"}},
                "align",
            ),
            ("sm80_bwd", {}, "no proof covers"),
            ("sm100_fwd", {"options": {"causal": True}}, "causal"),
            ("sm100_bwd", {"options": {"causal": True}}, "causal"),
            ("sm120_fwd", {}, "no proof covers"),
        ],
    )
    def test_what_a_proof_lacks_is_not_claimed(self, attempted, stage, fields, words):
        found = self.gather(stage, everything=True, **fields)
        assert (found["kernel_values"], found["values_proved_on"]) == ("not checked", ())
        assert words in found["why_not_checked"]

    def test_slow_proofs_count_only_if_they_were_run(self, attempted):
        assert "--prove" in self.gather("sm100_bwd")["why_not_checked"]
        assert self.gather("sm100_bwd", everything=True)["kernel_values"] == "proved"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run sm90_fwd --require-gpu", "no CUDA GPU"),
        ("run sm90_pingpong", "did you mean sm90_fwd_pingpong"),
        ("run", "--list"),
        ("run sm90_fwd_wgmma --head-dim 256", "Use sm90_fwd"),
        ("run sm90_fwd --heads 5 --heads-kv 2", "multiple"),
        ("bench", "no CUDA GPU"),
        ("parity", "no CUDA GPU"),
        ("bundle nowhere --arch sm_70", "no stage runs on sm_70"),
        ("bundle nowhere --arch hopper", "write it like sm_90a"),
    ],
)
def test_bad_usage(no_gpu, capsys, words, message):
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_on_a_gpu_it_checks_and_times(gpu, capsys, direction):
    top = ladder.STAGES[getattr(flash_ladder.explain(*Workload("").inputs("cuda").qkv), direction)]
    status, out, _ = run(capsys, top.name, "--seqlen", "512", "--json", "--require-gpu")
    report = json.loads(out)
    assert status == 0
    assert (report["kernel_ran"], report["kernel_values"]) == (True, "compared")
    assert {top.name, top.parent, report["speed"]["best_peer"]} <= report["speed"]["ms"].keys()


class TestStagesForBlackwell:
    def test_without_a_gpu_there_is_a_race_check_too(self, dsl, no_gpu, capsys, monkeypatch):
        attempted = []

        def attempt_all(names, **_):
            attempted.extend(names)
            return [{"holds": False}]

        monkeypatch.setattr(prove, "attempt_all", attempt_all)
        status, out, _ = run(capsys, "sm100_bwd", "--seqlen", "64", "--json")
        report = json.loads(out)
        assert (report["kernel_ran"], report["comparison"]["passed"], status) == (False, True, 1)
        assert report["compiled"]["instructions"]["TMEM"] > 0
        assert len(attempted) == 1
        assert attempted[0].startswith("sm100_bwd: no races")

        run(capsys, "sm100_bwd", "--seqlen", "64", "--json", "--prove")
        assert sorted(attempted[1:]) == sorted(prove.choose(["sm100_bwd"]))

    def test_without_the_verifier_it_says_so(self, dsl, no_gpu, capsys, monkeypatch):
        monkeypatch.setattr(prove, "is_available", lambda: False)
        status, out, _ = run(capsys, "sm120_fwd_mxfp8", "--seqlen", "64", "--page-size", "16")
        assert status == 0
        assert "NOT CHECKED" in out
        assert "SentryWard" in out
        assert "not run" in out
        assert cli.main(["run", "sm100_bwd", "--prove"]) == 2

    def test_on_hopper_the_stand_in_is_labelled_and_not_timed(self, capsys):
        if not machine.stands_in(ladder.STAGES["sm100_bwd"]):
            pytest.skip("not run: the stand-in needs a Hopper GPU")
        status, out, _ = run(capsys, "sm100_bwd")
        assert status == 0
        assert "A stand-in ran" in out
        assert "TFLOP" not in out
