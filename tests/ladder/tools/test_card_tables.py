"""The manual's table of the reports that people send. Every figure here is made up."""

import pytest

import card_tables
from flash_ladder import ladder
from flash_ladder.compiling import fingerprint
from flash_ladder.tools import grid
from flash_ladder.tools.reporting import file
from markdown_tables import refreshed

STAGE = "sm100_fwd"
FAILED = {"state": "failed", "cases": 0, "cause": "a cause"}
EMPTY_PAGE = "<!-- reports: cards -->\n<!-- end -->\n<!-- table: other -->\nkept\n<!-- end -->\n"


def record(parts=(), **changes):
    tflops = {
        grid.GRID[0].name: {STAGE: 1.0, "fa4": 2.0, "cudnn": 1.0},
        grid.GRID[1].name: {STAGE: 16.0, "cudnn": 2.0},
        "train-vit": {STAGE: 1.0, "fa2": 999.0},
    }
    passed = {
        "parity": {"state": "passed", "cases": 7},
        "speed": {"state": "passed", "cases": 3, "tflops": tflops},
        "memcheck": {"state": "passed", "cases": 6},
    }
    return {
        "fingerprint": fingerprint.of_stage(ladder.STAGES[STAGE]),
        "machine": {"card": "NVIDIA Test Card", "arch": "sm_100a", "date": "2000-01-01"},
        "stand_in": False,
        "parts": passed | dict(parts),
    } | changes


def rows():
    return [line[2:-2].split(" | ") for line in card_tables.cards().splitlines()[2:]]


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The path of the one report in the folder."""
    monkeypatch.setattr(card_tables, "FOLDER", tmp_path / "cards")
    monkeypatch.setattr(card_tables, "PAGE", tmp_path / "page.md")
    card_tables.PAGE.write_text(EMPTY_PAGE)
    card_tables.FOLDER.mkdir()
    (card_tables.FOLDER / ".gitkeep").touch()
    file.write(path := card_tables.FOLDER / "report.json", {STAGE: record()})
    return path


def test_the_manuals_table_is_generated():
    text = card_tables.PAGE.read_text(encoding="utf-8")
    assert card_tables.cards() in text
    assert text == refreshed(card_tables.PAGE, [card_tables.cards], card_tables.MARKER)


def test_with_no_report(sent):
    sent.unlink()
    assert card_tables.main() == 0
    assert card_tables.PAGE.read_text() == EMPTY_PAGE.replace(
        "cards -->\n", "cards -->\n\nNo report has come in.\n\n"
    )


def test_a_row(sent):
    checks = ["passed 7 cases", "memcheck passed 6 cases"]
    speed = ["4 TFLOP/s, 2 cases", "2.00x (FA4, cuDNN)"]
    assert rows() == [["Test Card", "2000-01-01", f"`{STAGE}`", *checks, *speed, "current"]]


@pytest.mark.parametrize(
    ("changes", "cells"),
    [
        ({"fingerprint": "older"}, {7: "stale"}),
        ({"stand_in": True}, {2: f"`{STAGE}` (stand-in)", 5: "not timed", 6: ""}),
        ({"parts": {"parity": FAILED}}, {3: "**failed**", 5: "not timed", 6: ""}),
        ({"parts": {"parity": FAILED | {"timed_out": True}}}, {3: "**timed out**"}),
        ({"parts": {"speed": FAILED}}, {5: "**failed**", 6: ""}),
        ({"parts": {"speed": {"state": "unfinished", "cases": 0}}}, {5: "unfinished"}),
        ({"parts": {"racecheck": FAILED}}, {4: "memcheck passed 6 cases; racecheck **failed**"}),
        ({"machine": {"card": "a\n<b>", "arch": "", "date": ""}}, {0: "a &lt;b&gt;"}),
    ],
)
def test_what_falls_short_shows(sent, changes, cells):
    file.write(sent, {STAGE: record(**changes)})
    (row,) = rows()
    assert {column: row[column] for column in cells} == cells


def test_a_stage_that_this_checkout_lacks(sent):
    file.write(sent, {"sm999_fwd": record()})
    assert rows()[0][5:] == ["", "", "not in this checkout"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_went_through_windows_and_mail(sent, encoding):
    before = rows()
    sent.with_name("Report (1).json.txt").write_text(sent.read_text(), encoding, newline="\r\n")
    assert rows() == before
    sent.unlink()
    assert rows() == before


def test_a_pass_does_not_hide_a_failure_on_the_same_card(sent):
    file.write(sent.with_name("second.json"), {STAGE: record({"parity": FAILED})})
    assert [row[3] for row in rows()] == ["passed 7 cases", "**failed**"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda raw: raw[:200], "cut short"),
        (lambda raw: raw.decode().encode("utf-16")[:201], "cut short"),
        (lambda raw: b"", "empty"),
        (lambda raw: b"[]", "not a report"),
        (lambda raw: raw.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        (lambda raw: raw.replace(b'"fingerprint"', b'"other"'), "'fingerprint' is missing"),
        (lambda raw: raw.replace(b'"passed"', b'"fine"'), "unknown state"),
        (lambda raw: raw.replace(b"16.0", b"NaN"), "the speed nan"),
        (lambda raw: raw.replace(b"16.0", b'"16"'), "the speed '16'"),
    ],
)
def test_each_bad_file_is_named_with_its_cause(sent, damage, cause, capsys):
    paths = [sent.with_name(name) for name in ("a.json", "b.json")]
    for path in paths:
        path.write_bytes(damage(sent.read_bytes()))
    assert card_tables.main() == 1
    for path, line in zip(paths, capsys.readouterr().err.splitlines(), strict=True):
        assert cause in line.removeprefix(str(path))
        assert line.startswith(str(path))
    assert card_tables.PAGE.read_text() == EMPTY_PAGE
