"""Every stage against the oracle, on every case that it accepts."""

import contextlib

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import cards, ladder
from flash_ladder.runtime import plan
from flash_ladder.tools import cases, machine, parity, results
from flash_oracle import conformance, tiled


def suite():
    for stage in ladder.STAGES.values():
        obstacle = machine.why_not(stage, stand_in=True)
        name = stage.name + "-stand-in" * machine.stands_in(stage)
        if obstacle:
            yield pytest.param(stage, None, id=name, marks=pytest.mark.skip(f"not run: {obstacle}"))
            continue
        for case in cases.for_stage(stage, torch.cuda.get_device_capability()):
            yield pytest.param(stage, case, id=f"{name}-{case.name}")


@pytest.mark.parametrize(("stage", "case"), list(suite()))
def test_parity(stage, case):
    wrong = parity.fault(stage, case, "cuda")
    assert wrong is None, wrong


def test_the_conformance_suite(gpu):
    report = flash_oracle.check(flash_ladder.attention, device="cuda")
    assert report.passed, str(report)


def test_hopper_declines_nothing_of_that_suite_but_latent_wide_and_listed_keys():
    refusals = set()

    def explain(q, k, v, **options):
        try:
            flash_ladder.explain(q, k, v, arch="sm_90a", **options)
        except Exception as error:
            refusals.add(str(error).partition(",")[0])
        raise NotImplementedError

    for case in conformance.cases():
        if not {"dim", "key_indices", "latent"} & set(case.extensions):
            case.run(explain)
    assert not refusals


def test_case_names_are_unique():
    assert len({case.name for case in cases.CASES}) == len(cases.CASES)


def test_some_stage_takes_each_case():
    taken = {case.name for stage in ladder.STAGES.values() for case in cases.for_stage(stage)}
    assert taken >= {case.name for case in cases.FOR_KERNELS}


def test_fresh_tensors_are_poisoned():
    with parity.poisoned():
        assert torch.zeros(3).new_empty(1000).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def a_case_of_each_kind():
    """The first case of each layout, view and source of mods, in each pair of dtypes."""
    kinds = {}
    for case in cases.CASES:
        r = case.recipe
        if "far_apart" not in (r.view or "") and case.workload.batch < 100:
            mods = (
                bool(case.mods),
                bool(r.score_mod or r.mask_mod),
                bool(r.block_mask),
                r.bias,
                r.learned,
            )
            kinds.setdefault((r.layout, r.view, mods, case.dtype, r.e4m3_cache), case)
    return list(kinds.values())


@pytest.mark.parametrize("case", a_case_of_each_kind(), ids=lambda case: case.name)
def test_a_case_is_planned_as_its_real_tensors_are(case):
    inputs = case.inputs("cpu").traced()

    def from_tensors(stage, card):
        with contextlib.suppress(flash_ladder.UnsupportedError):
            return plan.make(*inputs.qkv, *inputs.parsed(stage), stage.is_backward, card).specs

    for stage in ladder.STAGES.values():
        card = cards.capability_of(stage.arch)
        planned = case.specs(stage, card) if case.accepted_by(stage) else None
        assert planned == from_tensors(stage, card)


def named(name):
    return next(case for case in cases.CASES if case.name == name)


@pytest.mark.parametrize(
    "name",
    [
        "packed-seqused-causal",
        "packed-q-alone",
        "packed-k-alone",
        "equal_1000-fp16",
        "lengths/3x17-heads=2-sunken",
        "call_order/51x141-loss=out-refilled",
    ],
)
def test_the_model_passes_and_a_wrong_one_fails(name, model_for_kernels, monkeypatch):
    stage, right = ladder.STAGES["sm90_bwd"], tiled.attention
    assert parity.fault(stage, named(name), "cpu") is None

    def scaled(*qkv, **given):
        out, lse = right(*qkv, **given)
        return 1.1 * out, lse

    monkeypatch.setattr(tiled, "attention", scaled)
    assert "out is wrong" in parity.fault(stage, named(name), "cpu")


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
