"""The race of `flash-ladder report`. Contenders, times and dying workers are all fakes."""

import contextlib
import io
from dataclasses import replace

import pytest
import torch

from flash_ladder import ladder
from flash_ladder.errors import UnsupportedError
from flash_ladder.tools import bench, fa4, grid, peers, timing
from flash_ladder.tools.reporting import child, race
from flash_ladder.tools.timing import Contender, Declined
from flash_ladder.tools.workload import Workload

STAGE = ladder.STAGES["sm100_fwd"]
CASES = grid.GRID[:3]
NAMES = [case.name for case in CASES]
SMALL = Workload("", 1, 8, 8)
LIMITS = child.Limits(600, 600)


class Dies(BaseException):
    """Stands for a hang or a crash, which no worker can catch."""


@pytest.mark.parametrize("capability", [(10, 0), (10, 3)])
@pytest.mark.parametrize("name", [n for n, s in ladder.STAGES.items() if s.family == "sm100"])
def test_blackwell_would_time_each_of_its_stages_on_the_cases_that_the_table_shows(
    name, capability
):
    stage = ladder.STAGES[name]
    timed = race.cases_for(stage)
    own = [case for case in timed if grid.group_of(case.name) in grid.groups_for(stage)]
    assert stage.runs_on(capability)
    assert all(case.accepted_by(stage, capability) for case in timed)
    assert {case.specs(stage, capability)[-1].kernel for case in own} == {name}


@pytest.fixture
def raced(monkeypatch):
    """Runs the race in this process. A plan says by case what a contender gives, or raises."""
    inputs, now = SMALL.inputs("cpu"), {}

    def result(name):
        planned = now["plans"].get(name, {}).get(now["case"], 1.0)
        if isinstance(planned, BaseException):
            raise planned
        return torch.full((4,), planned)

    def inputs_of(case, device, seed):
        now["case"] = NAMES.index(case.name)
        return inputs

    def makers(*_):
        return {n: lambda n=n: Contender(print, (result(n),)) for n in ("fa4", "cudnn", "fa2")}

    def run_here(command, limits):
        name, barred, *cases = command[3:]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                race.work(ladder.STAGES[name], barred.split(","), cases)
            except (Dies, RuntimeError) as error:
                return child.Outcome(f"{printed.getvalue()}{error}\nevent {{", "exit status 1")
        return child.Outcome(printed.getvalue())

    def run(missing=(), **plans):
        now["plans"] = plans
        monkeypatch.setattr(race, "missing_peers", lambda: list(missing))
        return race.run(STAGE, LIMITS)

    monkeypatch.setattr(grid, "GRID", (*CASES, grid.named("wide-vae")))
    assert race.cases_for(STAGE) == list(CASES)
    monkeypatch.setattr(Workload, "inputs", inputs_of)
    monkeypatch.setattr(bench, "attend_with", lambda *_: lambda q, k, v: result("ours"))
    monkeypatch.setattr(peers, "makers", makers)
    monkeypatch.setattr(timing, "median_ms", lambda runs: dict.fromkeys(runs, 2.0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(child, "run", run_here)
    return run


def cases_with(name, part):
    return [NAMES.index(case) for case, rates in part["tflops"].items() if name in rates]


def test_refused_cases_and_missing_peers_are_named(raced):
    part = raced(missing=["fa4"])
    assert (part["state"], part["cases"]) == ("passed", 3)
    rate = pytest.approx(CASES[0].flops() / 2e9, rel=1e-3)
    assert part["tflops"][NAMES[0]] == {STAGE.name: rate, "cudnn": rate, "fa2": rate}
    assert part["cases_left_out"] == {"wide-vae": "refused"}
    assert part["peers_not_installed"] == ["fa4"]


@pytest.mark.parametrize(
    ("planned", "cause"),
    [
        (ImportError("no /opt/theirs/lib.so"), "it failed: ImportError: no .../lib.so"),
        (Declined("not this dim"), "it declines: not this dim"),
        (2.0, "its results differ from ours and another peer's"),
    ],
)
def test_a_peer_that_fails_is_left_out_of_that_case(raced, planned, cause):
    part = raced(fa4={1: planned})
    assert (part["state"], cases_with("fa4", part)) == ("passed", [0, 2])
    assert cases_with(STAGE.name, part) == cases_with("cudnn", part) == [0, 1, 2]
    assert part["peers_left_out"] == {"fa4": {cause: [NAMES[1]]}}


def test_a_peer_that_takes_the_worker_down_is_dropped(raced):
    part = raced(cudnn={1: Dies("an illegal address")})
    assert (part["state"], cases_with("cudnn", part)) == ("passed", [0])
    assert cases_with(STAGE.name, part) == cases_with("fa4", part) == [0, 1, 2]
    ((cause, cases),) = part["peers_left_out"]["cudnn"].items()
    assert "an illegal address" in cause
    assert cases == NAMES[1:]


@pytest.mark.parametrize(("planned", "cause"), [(Dies("a fault"), "a fault"), (2.0, "disagree")])
def test_a_stage_that_crashes_or_that_no_peer_agrees_with_fails(raced, planned, cause):
    part = raced(ours={1: planned})
    assert (part["state"], cases_with(STAGE.name, part)) == ("failed", [0])
    assert cause in part["cause"]
    assert NAMES[1] in part["cause"]
    assert not part["peers_left_out"]


def test_a_case_that_this_card_cannot_run_is_left_out(raced):
    part = raced(ours={0: torch.OutOfMemoryError(), 1: UnsupportedError("too wide")})
    assert (part["state"], cases_with(STAGE.name, part)) == ("passed", [2])
    assert [part["cases_left_out"][n] for n in NAMES[:2]] == ["out of memory", "refused: too wide"]


def test_the_real_worker_starts_and_its_failure_is_kept(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(grid, "GRID", CASES)
    part = race.run(STAGE, LIMITS)
    assert (part["state"], part["tflops"]) == ("failed", {})
    assert 'File ".../bench.py"' in part["cause"]


def test_flash_attention_4_is_a_peer_on_blackwell(monkeypatch):
    def forward(inputs):
        assert inputs.q.shape[-1] == 64, "not this dim"
        return {"out": inputs.q}

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 3))
    monkeypatch.setattr(fa4, "version", lambda: "4")
    monkeypatch.setattr(fa4, "forward", forward)
    monkeypatch.setattr(peers, "BACK_ENDS", {})
    for dim, names in ((64, ["fa4"]), (72, [])):
        case = replace(SMALL, head_dim=dim)
        assert list(peers.contenders(case, case.inputs("cpu"), backward=False)) == names
