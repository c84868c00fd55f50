"""Chapter 19's tables of speeds, on made-up records, and its exercise's two faults."""

from pathlib import Path

import pytest

from course import grading, measured, source
from exercises.listed_backward import listed_backward
from flash_ladder import ladder
from flash_ladder.tools import peers, results
from flash_ladder.tools.grading import files

WIDE, WARP_MMA, E4M3 = "sm90_fwd_wide", "sm120_fwd_wide", "sm90_fwd_wide_fp8"
PEER, OTHER_PEER, *_ = peers.ALL_NAMES
MADE_UP = {
    WIDE: {"latent-16-heads": {WIDE: 1.0}},
    WARP_MMA: {
        "latent-16-heads": {WARP_MMA: 2.0, PEER: 3.0, OTHER_PEER: 4.0},
        "wide-vae": {WARP_MMA: 5.0},
    },
    E4M3: {"latent_e4m3-16-heads": {E4M3: 6.0, WIDE: 7.0}},
}


@pytest.fixture
def file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setattr(measured, "RESULTS", tmp_path)
    return tmp_path / results.WIDE


def record(file: Path, *stages: str) -> None:
    records = {ladder.find(stage): {"tflops": MADE_UP[stage]} for stage in stages}
    results.update(file, records, here={"card": "NVIDIA Imaginary"})


def rows(*stages: str) -> list[list[str]]:
    header, _, *lines = measured.wide(*stages).markdown.partition("\n\n")[0].splitlines()
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in (header, *lines)]


def test_a_stage_with_no_record_is_said_to_have_none(file: Path) -> None:
    words = f"*No speed of `{WARP_MMA}` has been recorded.*"
    assert measured.wide(WIDE, WARP_MMA).markdown == words
    record(file, WIDE)
    assert measured.wide(WIDE, WARP_MMA).markdown == words


def test_what_was_not_timed_is_left_out(file: Path) -> None:
    record(file, WARP_MMA)
    assert rows(WIDE, WARP_MMA)[0] == ["Case", WARP_MMA, "Best peer"]
    record(file, WIDE, E4M3)
    assert rows(WIDE, WARP_MMA)[1:] == [
        ["latent-16-heads", "1", "2", "4"],
        ["wide-vae", "", "5", ""],
    ]
    assert rows(WIDE, E4M3)[1:] == [["latent_e4m3-16-heads", "7", "6", ""]]
    assert "recorded on an Imaginary" in measured.wide(WIDE).markdown


@pytest.mark.parametrize(
    ("mended", "broken", "lists"),
    [
        ("listed[listed >= 0]", "listed % len(K)", "holes"),
        ("dV.index_add_(0, keys, P.T @ dO[t])", "dV[keys] += P.T @ dO[t]", "repeats"),
    ],
)
def test_each_fault_of_the_exercise_fails_alone(
    tmp_path: Path, mended: str, broken: str, lists: str
) -> None:
    code = source.with_imports(listed_backward).replace(mended, broken)
    (tmp_path / "half_mended.py").write_text(code, encoding="utf-8")
    with files.imported(tmp_path / "half_mended.py") as module:
        verdict = grading.grade(module.listed_backward).markdown.partition("<details>")[0]
    assert verdict.startswith("**Not yet.**")
    assert lists in verdict
