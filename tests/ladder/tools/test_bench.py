from dataclasses import replace

import pytest
import torch

import flash_oracle
from flash_ladder import ladder
from flash_ladder.tools import bench, grid, machine, modded, peers, results
from flash_ladder.tools.timing import Contender
from flash_ladder.tools.workload import Workload


@pytest.mark.parametrize("lengths", [(9, 9), (4, 13), (13, 4)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "align": "top_left"}, {"window": (2, 3)}]
)
def test_flops_count_the_oracles_visible_pairs(lengths, options):
    workload = Workload("", 2, *lengths, options=options)
    steps = flash_oracle.trace(*workload.inputs("cpu").qkv, **options)
    assert workload.flops() == 4 * 64 * int((steps.p > 0).sum())


def test_flops_count_only_the_pairs_within_documents():
    changes = {"mods": modded.documents, "documents": (1, 130, 69)}
    workload = Workload("", 2, 200, 200, options={"causal": True}, **changes)
    x = workload.inputs("cpu")
    assert workload.flops() == 4 * 64 * int((flash_oracle.trace(*x.qkv, **x.options).p > 0).sum())


@pytest.mark.parametrize("changes", [{"page_size": 16}, {"dtype": torch.float8_e4m3fn}], ids=str)
def test_widened_inputs_are_the_same_problem(changes):
    workload = Workload("", 3, 5, 64, e4m3=True, **changes)
    narrow = workload.inputs("cpu")
    twin, wide = workload.widened(narrow)
    assert twin == Workload("", 3, 5, 64, page_size=workload.page_size)
    a, b = (flash_oracle.attention(*x.qkv, **x.options)[0] for x in (narrow, wide))
    assert (a - b).norm() < 0.01 * a.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["alibi", "documents"])
def test_flex_attention_gets_the_grids_problem(monkeypatch, name):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = next(case for case in grid.GRID if grid.group_of(case.name) == name)
    small = replace(case, batch=1, seqlen_q=200, seqlen_k=200, documents=(70, 130))
    x = small.inputs("cpu")
    (out,) = peers.contenders(small, x, backward=False)["flex"].results
    right = flash_oracle.attention(*x.qkv, **x.options)[0]
    assert (out - right).norm() < 0.01 * right.norm()


def test_the_grid():
    names = [case.name for case in grid.GRID]
    assert sum(map(grid.is_headline, names)) == 19
    assert "varlen-b32-q4990-k4990-h32x8-d128-causal" in names


def test_the_summary_takes_the_best_peer_of_each_headline_case():
    summary = bench.Summary.of(
        ladder.STAGES["sm90_fwd"],
        {
            "dense-a": {"sm90_fwd": 100, "fa4": 200, "cudnn": 50, "sm90_fwd_persistent": 80},
            "gqa-b": {"sm90_fwd": 400, "fa4": 10, "cudnn": 50},
            "window-c": {"sm90_fwd": 1, "fa4": 1000},
        },
    )
    assert summary == bench.Summary(2, pytest.approx(200), 1.25, pytest.approx(2), 0.5, None)


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_contenders_that_disagree_get_no_figure(wrong):
    everyone = {
        name: Contender(print, (torch.ones(9) * x,)) for name, x in (("a", 1), ("b", wrong))
    }
    with pytest.raises(RuntimeError, match="a and b disagree"):
        peers.check_agreement("a case", everyone)


def test_recording_one_stage_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda: {"card": "a card"})
    path = tmp_path / "results" / results.SPEED
    for name in ("sm90_fwd", "sm90_fwd_wgmma"):
        results.update(path, {ladder.STAGES[name]: {"tflops": {}}})
    records = results.read(path)
    assert list(records) == ["sm90_fwd", "sm90_fwd_wgmma"]
    assert not results.is_stale("sm90_fwd", records["sm90_fwd"])
    assert results.is_stale("sm90_fwd", records["sm90_fwd_wgmma"])


def test_the_models_cases_are_recorded_without_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda: {"card": "a card"})
    stages, dense = [ladder.STAGES[n] for n in ("sm90_fwd", "sm90_fwd_wgmma")], grid.GRID[0].name
    bench.save(tmp_path, stages, {dense: {"sm90_fwd": 1.0, "sm90_fwd_wgmma": 2.0}})
    bench.save(tmp_path, stages, {"train-vit": {"sm90_fwd": 3.0}})
    found = {
        file: {
            stage: list(record["tflops"]) for stage, record in results.read(tmp_path / file).items()
        }
        for file in (results.SPEED, results.MODELS)
    }
    assert found[results.SPEED] == {"sm90_fwd": [dense], "sm90_fwd_wgmma": [dense]}
    assert found[results.MODELS] == {"sm90_fwd": ["train-vit"]}


def test_a_damaged_file_of_results_is_not_overwritten(tmp_path):
    (tmp_path / "speed.json").write_text("{")
    with pytest.raises(ValueError, match="not a file of results"):
        results.update(tmp_path / "speed.json", {})
    assert (tmp_path / "speed.json").read_text() == "{"
