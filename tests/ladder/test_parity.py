"""Every stage against the oracle, on every case that it accepts."""

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import ladder
from flash_ladder.tools import cases, machine, parity, results


def suite():
    for stage in ladder.STAGES.values():
        obstacle = machine.why_not(stage, stand_in=True)
        skip = pytest.mark.skipif(obstacle is not None, reason=f"not run: {obstacle}")
        name = stage.name + "-stand-in" * machine.stands_in(stage)
        card = None if obstacle else torch.cuda.get_device_capability()
        for case in cases.for_stage(stage, card):
            yield pytest.param(stage, case, id=f"{name}-{case.name}", marks=skip)


@pytest.mark.parametrize(("stage", "case"), list(suite()))
def test_parity(stage, case):
    report = parity.check(stage, case.inputs("cuda"))
    assert report.passed, str(report)
    needed = {"out", "lse", *(("dq", "dk", "dv") if stage.is_backward else ())}
    assert needed <= {measure.name for measure in report.measures}


def test_the_conformance_suite(gpu):
    report = flash_oracle.check(flash_ladder.attention, device="cuda")
    assert report.passed, str(report)


def test_hopper_declines_nothing_of_that_suite_but_odd_page_sizes():
    refusals = set()

    def explain(q, k, v, **options):
        try:
            flash_ladder.explain(q, k, v, arch="sm_90a", **options)
        except Exception as error:
            refusals.add(str(error).partition(",")[0])
        raise NotImplementedError

    flash_oracle.check(explain)
    assert refusals == {"k has pages of 1 keys", "k has pages of 48 keys"}


def test_case_names_are_unique():
    assert len({case.name for case in cases.CASES}) == len(cases.CASES)


def test_some_stage_takes_each_case():
    taken = {case.name for stage in ladder.STAGES.values() for case in cases.for_stage(stage)}
    assert taken == {case.name for case in cases.CASES}


def test_fresh_tensors_are_poisoned():
    with parity.poisoned():
        assert torch.zeros(3).new_empty(1000).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_ramp_has_its_closed_form():
    (case,) = (case for case in cases.CASES if case.name == "ramp-5x2")
    inputs = case.inputs("cpu")
    out, _ = flash_oracle.attention(*inputs.qkv, **inputs.options)
    assert out[0, :, 0, 0].tolist() == [0, 0, 0, 1, 1.5]


def test_racecheck_sees_every_kernel_of_a_stage():
    stage = ladder.STAGES["sm80_bwd"]
    checked, everything = (
        {case.specs(stage, (8, 0))[-1] for case in chosen}
        for chosen in (cases.to_racecheck(stage), cases.for_stage(stage))
    )
    assert checked == everything


@pytest.mark.parametrize(("card", "kept"), [("one card", ["memcheck"]), ("another", [])])
def test_recording_keeps_other_sanitizers_from_the_same_card(tmp_path, monkeypatch, card, kept):
    stage, path = ladder.STAGES["sm80_fwd"], tmp_path / results.PARITY
    for name, tool in (("one card", "memcheck"), (card, "racecheck")):
        monkeypatch.setattr(machine, "describe", lambda name=name: {"card": name})
        parity._record(path, {stage: {"sanitized": {tool: {"clean": True}}}})
    assert list(results.read(path)[stage.name]["sanitized"]) == [*kept, "racecheck"]
