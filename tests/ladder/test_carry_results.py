"""A result is carried to new source only if every recorded call compiles to the same bytes."""

import pytest

import carry_results
from flash_ladder.tools import results

OLD = {"a case": "1", "another": "2"}


@pytest.mark.parametrize(
    ("recorded_on", "new", "is_carried"),
    [
        ("then", OLD, True),
        ("then", OLD | {"a new case": "3"}, True),
        ("then", OLD | {"another": "changed"}, False),
        ("then", {"a case": "1"}, False),
        ("earlier", OLD, False),
    ],
)
def test_carrying(tmp_path, monkeypatch, recorded_on, new, is_carried):
    path, record = (
        tmp_path / results.SPEED,
        {"fingerprint": recorded_on, "machine": {}, "tflops": {"a case": 7}},
    )
    results.write(path, {"sm90_fwd": record})
    monkeypatch.setattr(carry_results, "RESULTS", tmp_path)
    monkeypatch.setattr(carry_results, "at", lambda source, name, arch, timed: ("then", OLD))
    monkeypatch.setattr(carry_results, "digests", lambda name, arch, timed: new)

    assert carry_results.carry(tmp_path, []) == is_carried
    after = results.read(path)["sm90_fwd"]
    assert results.is_stale("sm90_fwd", after) != is_carried
    assert after["tflops"] == {"a case": 7}
    assert after.get("first_fingerprint", after["fingerprint"]) == recorded_on


def test_only_claims_about_other_ptx_are_proved_again(monkeypatch):
    def attempt_all(claims):
        return [{"stage": "s", "about": claim[3:], "holds": False} for claim in claims]

    monkeypatch.setattr(carry_results.prove, "attempt_all", attempt_all)
    record = {"proofs": [{"about": about, "holds": True} for about in ("same", "changed", "gone")]}
    old = {"s: same": "1", "s: changed": "2", "s: gone": "3"}
    carry_results.prove_again("s", record, old, {"s: same": "1", "s: changed": "4", "s: new": "5"})
    assert record["proofs"] == [
        {"about": "same", "holds": True},
        {"about": "changed", "holds": False},
        {"about": "new", "holds": False},
    ]


def test_a_proof_that_fails_is_an_obstacle():
    record = {"fingerprint": "then", "proofs": [{"about": "no races", "holds": False}]}
    assert "no races" in carry_results.obstacle(record, "then", OLD, OLD)


def test_a_profile_depends_on_one_kernel_of_one_case():
    record, old = {"fingerprint": "then", "case": "a"}, {"a": "helper own", "b": "own"}
    assert carry_results.obstacle(record, "then", old, {"a": "other own", "b": "other"}) is None
    assert carry_results.obstacle(record, "then", old, old | {"a": "helper other"})
