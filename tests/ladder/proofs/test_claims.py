"""The quick proofs. `make prove` runs them all."""

import json
from dataclasses import replace

import pytest

from flash_ladder import ladder
from flash_ladder.tools import cli, prove

pytest.importorskip("cutlass")
pytest.importorskip("sentryward")


@pytest.mark.parametrize("name", prove.choose([], quick=True))
def test_quick(name):
    (proof,) = prove.attempt_all([name])  # in a process of its own, since it patches the kernels
    assert proof["holds"], proof


def test_every_stage_without_wgmma_has_a_race_check():
    checked = {name.partition(":")[0] for name in prove.choose([]) if "no races" in name}
    assert checked == {name for name, stage in ladder.STAGES.items() if stage.family != "sm90"}


def test_a_stage_without_claims_is_given_the_true_reason(monkeypatch):
    from flash_ladder.tools.proofs import claims

    monkeypatch.setattr(claims, "CLAIMS", {})
    with pytest.raises(ValueError, match="makes no claim"):
        prove.choose(["sm80_fwd"])


def test_a_change_that_the_kernel_never_meets_fails_the_claim():
    from flash_ladder.tools.proofs import changes, claims

    right = claims.CLAIMS["sm80_fwd: no races at 20 x 100, dim 32, causal"]
    verdict = replace(right, change=changes.NO_ATOMICS).attempt(timeout=60)
    assert verdict.result == "not_attempted"
    assert "`red`" in verdict.diagnostics[0]["code"]


@pytest.mark.parametrize(
    ("stage", "threshold", "is_broken"),
    [("sm80_fwd_swizzle", 0, False), ("sm80_fwd_swizzle", 0, True), ("sm80_fwd", 8, False)],
)
def test_the_one_tile_formula_follows_the_shared_softmax(stage, threshold, is_broken):
    """SM100's claims on this formula are slow. One warp of SM80 compiles the same softmax."""
    from flash_ladder.tools.proofs import changes
    from flash_ladder.tools.proofs.claim import UNEQUAL, config_of, one_step

    claim = one_step(stage, queries=2, keys=16)
    assert claim.formula.numbers["rescale_threshold"] == threshold
    if is_broken:
        claim = claim.broken("unshared max", changes.UNSHARED_MAX, UNEQUAL)
    with changes.with_tiles(config_of(ladder.STAGES[stage]).warp_rows, 16)():
        assert claim.attempt(timeout=120).result in claim.expected


def test_a_change_to_an_unknown_name_fails():
    from flash_ladder.sm100 import tmem_map
    from flash_ladder.tools.proofs import changes

    with pytest.raises(AttributeError, match="renamed"), changes.instead(tmem_map, "renamed", id)():
        pass


def test_a_proof_that_runs_out_of_time_fails_the_command(capsys):
    words = ["prove", "sm120_fwd", "--quick", "--json", "--timeout", "0.01"]
    assert cli.main(words) == 1
    assert [p["result"] for p in json.loads(capsys.readouterr().out)["proofs"]] == ["timeout"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prove sm90_fwd", "does not read WGMMA"),
        ("run sm90_fwd --prove", "does not read WGMMA"),
        ("prove --only nothing-is-called-this", "leave no proof"),
        ("prove --quick --record somewhere", "all of a stage's proofs"),
    ],
)
def test_bad_usage(capsys, words, message):
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err
