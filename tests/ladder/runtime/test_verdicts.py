"""On a card other than Hopper, `stage=None` picks only kernels that pass a check there."""

import functools
import warnings

import pytest
import torch

from flash_ladder import KernelUnavailableError, cards, ladder
from flash_ladder.compiling import fingerprint
from flash_ladder.runtime import plan, verdicts
from flash_ladder.runtime.options import parse
from flash_ladder.tools import bundling, machine, parity, self_check
from flash_ladder.tools.workload import Workload

PASSES, FAILS, CANNOT_START = (True, None), (True, "out is wrong"), (False, "out of memory")


def new_process():
    plan._to_run.cache_clear()
    verdicts._objection.cache_clear()


@pytest.fixture
def own_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "_folder", lambda: tmp_path)
    new_process()
    yield
    new_process()


@pytest.fixture
def pick(own_verdicts, monkeypatch):
    """Plans a call on a card whose checks end as told. Gives the stages, checks and warnings."""

    def call(card=(10, 0), stage=None, **outcomes):
        checked = []

        def check(spec, device):
            checked.append(spec.kernel)
            return outcomes.get(spec.kernel, PASSES)

        monkeypatch.setattr(plan, "capability_of", lambda device: card)
        monkeypatch.setattr(verdicts, "_check", check)
        new_process()
        qkv = Workload("").inputs("meta").qkv
        with warnings.catch_warnings(record=True, action="always") as caught:
            planned = plan.get(*qkv, *parse(stage, {}), backward=True)
        said = [str(warning.message) for warning in caught]
        return [planned.forward.kernel, planned.backward.kernel], checked, said

    return call


def test_a_pass_is_remembered(pick):
    both = ["sm100_fwd", "sm100_bwd"]
    assert pick() == (both, both, [])
    assert pick() == (both, [], [])


@pytest.mark.parametrize(("card", "stage"), [((9, 0), None), ((10, 0), "sm100_fwd")])
def test_hopper_and_a_named_stage_are_not_checked(pick, card, stage):
    assert pick(card, stage)[1:] == ([], [])


def test_a_failure_is_said_remembered_and_passed_over(pick):
    for checks in (["sm100_fwd", "sm100_bwd", "sm80_bwd"], []):
        stages, checked, (said,) = pick(sm100_bwd=FAILS)
        assert (stages, checked) == (["sm100_fwd", "sm80_bwd"], checks)
        assert "failed its check on this card (out is wrong)" in said


def test_with_nothing_to_fall_back_on_the_call_is_refused(pick):
    with pytest.raises(KernelUnavailableError, match=r"sm80_fwd-sm_86.*out is wrong"):
        pick((8, 6), sm80_fwd=FAILS, sm120_fwd=FAILS)


def test_a_check_that_cannot_start_is_no_verdict(pick):
    stages, _, said = pick(sm100_fwd=CANNOT_START, sm80_fwd=CANNOT_START)
    assert stages[0] == "sm80_fwd"
    assert ["It is used unchecked" in each for each in said] == [False, True]
    assert pick()[:2] == (["sm100_fwd", "sm100_bwd"], ["sm100_fwd"])


def test_the_parity_suite_stands_for_the_check_until_the_source_changes(pick, monkeypatch):
    verdicts.note_parity_pass(ladder.STAGES["sm100_fwd"], "sm_100a")
    verdicts.note_parity_pass(ladder.STAGES["sm100_bwd"], "sm_103a")
    assert pick()[1] == ["sm100_bwd"]
    monkeypatch.setattr(fingerprint, "of_kernel", lambda name: "changed")
    assert pick()[1] == ["sm100_fwd", "sm100_bwd"]


@pytest.mark.parametrize(
    "name",
    [
        "sm80_fwd",
        "sm80_bwd_split",
        "sm100_fwd",
        "sm100_bwd",
        "sm100_bwd_ordered",
        "sm120_fwd_fp8",
        "sm90_fwd_serving",
    ],
)
def test_the_check_runs_the_very_kernel_that_it_is_asked_about(name):
    stage = ladder.STAGES[name]
    card = cards.capability_of(stage.arch)
    for spec in bundling.needed([stage], card):
        if spec.kernel == name and not spec.mods:
            assert {each.specs(stage, card)[-1] for each in self_check.workloads(spec)} == {spec}


class TestOnTheCard:
    @pytest.fixture(params=["sm80_fwd", "sm80_bwd", "sm120_fwd"])
    def spec(self, request, gpu):
        stage = ladder.STAGES[request.param]
        if reason := machine.why_not(stage):
            pytest.skip(reason)
        return Workload("").specs(stage, torch.cuda.get_device_capability())[-1]

    def test_a_right_kernel_passes(self, spec):
        assert verdicts._check(spec, torch.device("cuda", 0)) == PASSES

    def test_a_wrong_result_is_named(self, spec, monkeypatch):
        def against_other_values(judge, stage, result, grads, inputs):
            return judge(stage, result, grads, inputs.map(torch.neg))

        monkeypatch.setattr(parity, "judge", functools.partial(against_other_values, parity.judge))
        assert "came out wrong on the full problem" in self_check.main("cuda", spec.fields())


def test_the_time_limit_ends_a_check(monkeypatch):
    monkeypatch.setattr(verdicts.loader, "entry", lambda spec: None)
    monkeypatch.setattr(verdicts, "SECONDS", 0.01)
    spec = Workload("").specs(ladder.STAGES["sm80_fwd"], (8, 0))[-1]
    assert verdicts._check(spec, torch.device("cuda", 0)) == (False, "no answer in 0.01 s")
