"""Each row that `ncu` prints goes into the right record."""

import subprocess

import pytest

import profile_stages
from flash_ladder import ladder

STAGES = [ladder.find("sm90_fwd_fp8"), ladder.find("sm90_bwd")]


def printing(monkeypatch, kernels):
    """A line of names, one of units, and then one for each kernel, whose counters are its ID."""
    names = ["ID", *profile_stages.METRICS.values()]
    lines = [names, [""] * len(names), *([i] * len(names) for i in range(kernels))]
    text = "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)
    done = subprocess.CompletedProcess([], 0, "==PROF== Connected\n" + text, "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: done)


def test_a_pre_pass_is_passed_over(monkeypatch):
    printing(monkeypatch, 3)
    records = profile_stages.profile(STAGES).values()
    assert [record["counters"]["tensor_core_percent"] for record in records] == [1, 2]


def test_a_missing_row_is_an_error(monkeypatch):
    printing(monkeypatch, 2)
    with pytest.raises(SystemExit, match="2 rows for 3 kernels"):
        profile_stages.profile(STAGES)
