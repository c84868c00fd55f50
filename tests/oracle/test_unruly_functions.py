"""A checked function that exits, crashes or prints escape codes cannot pass by doing so."""

import asyncio
import json
import sys

import pytest

from flash_oracle import check, tiled
from flash_oracle.cli import main

CLEAR = "\x1b[2J\x1b]0;title\x07\x9b1A\u202e\x1b[31m[/red][link=x]"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b1A\u202e[/red][link=x]"


def check_file(tmp_path, capfd, source):
    (tmp_path / "theirs.py").write_text(source)
    status = main(["check", f"{tmp_path / 'theirs.py'}:attention", "--family", "bias", "--json"])
    return status, *capfd.readouterr()


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(0),
        GeneratorExit(),
        asyncio.CancelledError(),
        BaseExceptionGroup("", [SystemExit()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exit_fails_its_case(error):
    def leaves(q, k, v, **options):
        raise error

    report = check(leaves, families="bias")
    assert [result.reason.split(":")[0] for result in report.failures] == [type(error).__name__] * 3


def test_ctrl_c_still_stops_the_run():
    def interrupted(q, k, v):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(interrupted, families="bias")


def test_the_command_outlives_a_function_that_ends_its_process(tmp_path, capfd):
    source = f"""
import os
from flash_oracle import tiled

def attention(q, k, v):
    os.write(1, {CLEAR.encode()!r} + b"\\n")
    return tiled.attention(q, k, v) if k.shape[1] == 200 else os._exit(0)
"""
    status, out, err = check_file(tmp_path, capfd, source)
    results = json.loads(out)["results"]
    assert (status, [r["status"] for r in results]) == (1, ["passed", "failed", "skipped"])
    assert results[1]["reason"] == "the call ended the process with status 0"
    assert set(err.splitlines()) == {SHOWN}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"import sys; sys.exit({CLEAR!r})", f"SystemExit: {SHOWN}"),
        ("import os; os._exit(0)", "importing it ended the process with status 0"),
    ],
    ids=["sys.exit", "os._exit"],
)
def test_an_exit_on_import_is_bad_usage(tmp_path, capfd, source, message):
    status, out, err = check_file(tmp_path, capfd, source)
    assert (status, out, message in err) == (2, "", True), err


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError])
@pytest.mark.parametrize("progress", [False, True])
def test_its_text_is_shown_and_not_obeyed(kind, progress, capsys, monkeypatch):
    def noisy(q, k, v, **options):
        print(CLEAR, end="", flush=True)
        print(CLEAR, file=sys.stderr)
        raise kind(CLEAR)

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    report = check(noisy, families="bias", level="quick", progress=progress)
    for text in (str(report), "".join(capsys.readouterr())):
        assert SHOWN in text
        assert not any(code in text for code in ("\x1b[2J", "\x07", "\x9b", "\u202e"))


def test_the_reason_for_no_backward_is_shown_and_not_obeyed():
    def forward_only(q, k, v):
        if q.requires_grad:
            raise NotImplementedError(CLEAR)
        return tiled.attention(q, k, v)

    result = check(forward_only, families="bias").results[0]
    assert result.comparison.skipped == [f"backward: {SHOWN}"]
