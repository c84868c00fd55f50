"""A few of the deliberate breaks, one for each check. `make breaks` runs them all."""

import pytest

from flash_ladder import ladder
from flash_ladder.tools import break_suite, cli, results
from flash_ladder.tools.speeds import RESULTS

pytest.importorskip("cutlass")
pytest.importorskip("sentryward")


def named(stage, words):
    from flash_ladder.tools.proofs import breaks

    (found,) = (each for each in breaks.of(stage) if words in each.about)
    return found


@pytest.mark.parametrize(
    ("stage", "words", "check"),
    [
        ("sm100_fwd_tcgen05", "8 columns early", "TMEM map"),
        ("sm100_fwd_tcgen05", "no fence in fwd_tcgen05.kernel", "fence order"),
        ("sm100_fwd", "no fence in tcgen05.Tcgen05.gemm", "fence order"),
        ("sm100_fwd_tcgen05", "the fence comes before a store to TMEM", "fence order"),
        ("sm100_fwd_tcgen05", "S_ready.wait", "races"),
        ("sm100_fwd", "half the stride", "values"),
    ],
)
def test_a_break_is_caught(stage, words, check):
    assert named(stage, words).attempt(timeout=300).check == check


def test_the_kernel_that_is_broken_passes_when_it_is_not():
    from flash_ladder.tools.proofs import breaks, sm100_claims

    whole = breaks.Break("nothing", sm100_claims.schedule("sm100_fwd_tcgen05", steps=1))
    found = break_suite.attempt(whole, timeout=300)
    assert (found["check"], found["finding"], found["holds"]) == (None, "race_free", False)


@pytest.mark.parametrize("stage", ["sm100_fwd", "sm100_bwd_ordered", "sm100_bwd_2cta"])
def test_so_do_the_fences_of_the_launches_in_which_they_are_moved(stage):
    from flash_ladder.tools.proofs import breaks, fences

    assert fences.sm100_faults(breaks._whole(stage).bake().ptx) == []


def test_running_out_of_time_catches_nothing(capsys):
    words = ["breaks", "sm100_fwd_tcgen05", "--only", "S_ready", "--timeout", "0.01"]
    assert cli.main(words) == 1
    assert "NOT CAUGHT (timeout)" in capsys.readouterr().out


def test_every_sm100_stage_has_a_record_in_which_every_break_holds():
    records = results.read(RESULTS / results.BREAKS)
    assert records.keys() == {n for n, stage in ladder.STAGES.items() if stage.family == "sm100"}
    assert [b["about"] for r in records.values() for b in r["breaks"] if not b["holds"]] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("breaks sm90_fwd", "sm90_fwd has no breaks"),
        ("breaks sm100_fwd_tcgen05 --only nothing-is-called-this", "leaves no break"),
        ("breaks --only wait --record somewhere", "all of a stage's breaks"),
    ],
)
def test_bad_usage(capsys, words, message):
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err
