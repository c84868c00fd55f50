"""`flash-ladder report`, with small Python programs in place of the workers that need a card."""

import fcntl
import functools
import getpass
import json
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from flash_ladder import cards, ladder
from flash_ladder.compiling import cache, fingerprint
from flash_ladder.tools import cases, cli, machine, parity, report
from flash_ladder.tools.reporting import child, file, race

FORWARD, BACKWARD = "sm100_fwd", "sm100_bwd"
PASSES = "print('case a\\nPASS a\\ncase b\\nPASS b')"
LAUNCHES = "print('case a\\nLAUNCHED')"
FAILS = "print('case a\\nPASS a\\ncase b\\nout is wrong'); raise SystemExit(1)"
HANGS = "import time; print('case a', flush=True); time.sleep(60)"


class Card:
    """A pretend B200. `programs` says what a stage's part does, and `ran` which parts started."""

    def __init__(self, monkeypatch, path):
        self.path, self.programs, self.ran, self.noted = path, {}, [], []
        self.capability, self.sanitizer, self.missing = (10, 0), "a-sanitizer", ["fa4", "fa3"]
        self.machine = {"card": "NVIDIA B200", "arch": "sm_100a", "date": "2000-01-01"}
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: self.capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: self.machine["card"])
        monkeypatch.setattr(machine, "describe", lambda: dict(self.machine))
        monkeypatch.setattr(cache, "toolchain", lambda: {"a compiler": "1"})
        monkeypatch.delenv("FLASH_LADDER_BUNDLE", raising=False)
        monkeypatch.setattr(parity, "command_for", self._command)
        monkeypatch.setattr(parity, "note_pass", lambda stage: self.noted.append(stage.name))
        monkeypatch.setattr(report, "find_sanitizer", lambda: self.sanitizer)
        monkeypatch.setattr(race, "missing_peers", lambda: self.missing)
        monkeypatch.setattr(race, "run", self._race)

    def _command(self, stage, mode, **_):
        self.ran.append(key := (stage.name, "parity" if mode == "compare" else mode))
        usual = PASSES if mode == "compare" else LAUNCHES
        return [sys.executable, "-S", "-c", self.programs.get(key, usual)]

    def _race(self, stage, limits):
        self.ran.append((stage.name, "speed"))
        return {"state": "passed", "cases": 0, "tflops": {}, "peers_not_installed": self.missing}

    def report(self, *arguments):
        self.ran.clear()
        return cli.main(["report", "--output", str(self.path), *arguments])

    def parts(self, stage):
        return file.read(self.path)[stage]["parts"]

    def states(self, stage):
        return [part["state"] for part in self.parts(stage).values()]


@pytest.fixture
def card(monkeypatch, tmp_path):
    return Card(monkeypatch, tmp_path / "report.json")


@pytest.mark.parametrize(
    ("capability", "family"),
    [
        ((8, 0), "sm80"),
        ((8, 9), "sm80"),
        ((9, 0), "sm90"),
        ((10, 0), "sm100"),
        ((10, 3), "sm100"),
        ((12, 1), "sm120"),
    ],
)
def test_a_card_gets_the_stages_written_for_it(capability, family):
    stages = list(ladder.STAGES.values())
    assert report.native(stages, capability) == [s for s in stages if s.family == family]


def test_a_card_with_no_stages_of_its_own_gets_those_that_it_runs():
    chosen = report.native(list(ladder.STAGES.values()), (11, 0))
    assert {stage.family for stage in chosen} == {"sm80", "sm120"}


def test_a_whole_run(card):
    assert card.report() == 0
    names = [name for name, stage in ladder.STAGES.items() if stage.family == "sm100"]
    assert card.ran == [(n, part) for part in ("parity", "speed", "memcheck") for n in names]
    assert card.noted == names
    content = json.loads(card.path.read_text())
    assert (content["version"], list(content["stages"])) == (1, names)
    for name, record in content["stages"].items():
        assert record["fingerprint"] == fingerprint.of_stage(ladder.STAGES[name])
        assert [part["cases"] for part in record["parts"].values()] == [2, 0, 1]
        assert card.states(name) == ["passed"] * 3
    assert list(card.path.parent.iterdir()) == [card.path]


@pytest.mark.parametrize(
    ("program", "cause", "memcheck"),
    [
        (FAILS, "exit status 1\ncase b\nout is wrong", "passed"),
        (HANGS, "no output (--case-timeout)\ncase a", "skipped"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9", "passed"),
        ("import os; os.write(1, b'\\xff bytes'); os._exit(3)", "bytes", "passed"),
        ("pass", "no case ran", "passed"),
    ],
)
def test_a_stage_that_fails_parity_is_not_timed_and_the_rest_go_on(card, program, cause, memcheck):
    card.programs[BACKWARD, "parity"] = program
    assert card.report(BACKWARD, FORWARD, "--case-timeout", "2") == 1
    assert card.states(BACKWARD) == ["failed", "skipped", memcheck]
    assert cause in card.parts(BACKWARD)["parity"]["cause"]
    assert (BACKWARD, "speed") not in card.ran
    assert card.states(FORWARD) == ["passed"] * 3
    assert card.noted == [FORWARD]


def test_a_stand_in_is_not_timed(card):
    card.capability = (9, 0)
    assert card.report(FORWARD) == 0
    assert card.ran == [(FORWARD, "parity"), (FORWARD, "memcheck")]
    assert file.read(card.path)[FORWARD]["stand_in"]
    assert "stand-in" in card.parts(FORWARD)["speed"]["cause"]


def test_what_the_sanitizer_finds_fails_the_run(card):
    card.programs[FORWARD, "racecheck"] = f"{LAUNCHES}; print('==== a hazard'); raise SystemExit(1)"
    assert card.report(FORWARD, "--racecheck") == 1
    assert card.states(FORWARD) == ["passed", "passed", "passed", "failed"]
    assert "a hazard" in card.parts(FORWARD)["racecheck"]["cause"]


def test_a_rerun_uses_a_sanitizer_and_a_peer_that_were_missing(card):
    card.sanitizer = None
    assert card.report(FORWARD) == 0
    assert "compute-sanitizer" in card.parts(FORWARD)["memcheck"]["cause"]
    card.sanitizer, card.missing = "a-sanitizer", ["fa3"]
    assert card.report(FORWARD) == 0
    assert card.ran == [(FORWARD, "speed"), (FORWARD, "memcheck")]


def test_the_sanitizer_is_found_in_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert report.find_sanitizer() is None
    (tmp_path / "bin").mkdir()
    (tool := tmp_path / "bin/compute-sanitizer").touch(0o755)
    assert report.find_sanitizer() == str(tool)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupted_run_keeps_its_parts_and_carries_on(card, name, capsys):
    number = getattr(signal, name)
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    card.programs[BACKWARD, "parity"] = f"import os; os.kill({os.getpid()}, {number:d}); {HANGS}"
    before = signal.signal(number, usual)  # a test run in the background may have it ignored
    try:
        assert card.report(FORWARD, BACKWARD) == 130
        assert signal.getsignal(number) == usual
    finally:
        signal.signal(number, before)
    assert "carries on" in capsys.readouterr().err
    assert card.states(FORWARD) == ["passed", "unfinished", "unfinished"]
    card.programs.clear()
    assert card.report(FORWARD, BACKWARD) == 0
    assert card.ran[0] == (BACKWARD, "parity")
    assert card.states(FORWARD) == card.states(BACKWARD) == ["passed"] * 3


def test_a_failure_stays_until_it_is_retried(card):
    card.programs[FORWARD, "parity"] = FAILS
    card.report(FORWARD)
    card.programs.clear()
    assert (card.report(FORWARD), card.ran) == (1, [])
    assert card.report(FORWARD, "--retry") == 0
    assert card.ran == [(FORWARD, "parity"), (FORWARD, "speed")]


def test_only_changed_source_or_software_starts_a_stage_afresh(card, monkeypatch):
    card.report(FORWARD, BACKWARD)
    card.machine["date"] = "2000-01-02"
    assert (card.report(FORWARD, BACKWARD), card.ran) == (0, [])
    real = fingerprint.of_stage
    monkeypatch.setattr(fingerprint, "of_stage", lambda s: real(s) + "new" * s.is_backward)
    card.report(FORWARD, BACKWARD)
    assert [stage for stage, _ in card.ran] == [BACKWARD] * 3
    card.machine["torch"] = "another"
    card.report(FORWARD)
    assert [stage for stage, _ in card.ran] == [FORWARD] * 3
    assert card.states(BACKWARD) == ["passed"] * 3


def test_another_cards_report_is_left_alone(card, capsys):
    card.report(FORWARD)
    before, card.machine["card"] = card.path.read_bytes(), "NVIDIA B300"
    assert card.report(FORWARD) == 2
    assert "report of an NVIDIA B200" in capsys.readouterr().err
    assert card.path.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        "",
        "my notes",
        '{"version": 1, "stages": {}}',
        '{"format": "flash-ladder report", "version": 2, "stages": {}}',
    ],
)
def test_any_other_file_is_left_alone(card, text, capsys):
    card.path.write_text(text)
    assert (card.report(), card.ran) == (2, [])
    assert str(card.path) in capsys.readouterr().err
    assert card.path.read_text() == text


@pytest.mark.parametrize("place", ["no folder/report.json", "a file/report.json", "."])
def test_a_path_that_cannot_be_written_fails_at_once(card, tmp_path, place, capsys):
    (tmp_path / "a file").touch()
    card.path = tmp_path / place
    assert (card.report(), card.ran) == (2, [])
    assert str(card.path) in capsys.readouterr().err


def test_two_runs_do_not_share_a_file(card, capsys):
    with file.claimed(card.path):
        assert (card.report(), card.ran) == (2, [])
    assert "still writing" in capsys.readouterr().err


def test_a_write_that_fails_leaves_the_last_report(card, monkeypatch):
    def full(descriptor):
        raise OSError("no space left")

    card.report(FORWARD)
    before = card.path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    assert card.report(BACKWARD) == 2
    assert card.path.read_bytes() == before
    assert list(card.path.parent.iterdir()) == [card.path]


def test_without_a_gpu(no_gpu, tmp_path, capsys):
    assert cli.main(["report", "--output", str(tmp_path / "report.json")]) == 2
    assert "no CUDA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_without_the_dsl(card, monkeypatch, capsys):
    monkeypatch.setattr(cache, "toolchain", lambda: None)
    assert (card.report(), card.ran) == (2, [])
    assert "flash-ladder[kernels]" in capsys.readouterr().err


def test_the_file_names_no_user_host_or_folder(card, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/homes/Ada King"))
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "b200.lab.example")
    said = [
        'File "/homes/Ada King/secret/parity.py", line 3',
        "/scratch/secret/x.so: torchinductor_ada on b200.lab.example",
        "ada@b200 adapts case masks/causal",
    ]
    card.programs[FORWARD, "parity"] = f"print(*{said}, sep='\\n')"
    card.report(FORWARD)
    assert card.parts(FORWARD)["parity"]["cause"].splitlines()[1:] == [
        'File ".../parity.py", line 3',
        ".../x.so: torchinductor_USER on HOST",
        "USER@HOST adapts case masks/causal",
    ]
    assert file.read(card.path)[FORWARD]["machine"]["card"] == "NVIDIA B200"


def test_a_long_log_keeps_its_start_and_its_end():
    assert file.excerpt("first" + " x" * 10**5 + "last", 10) == "first\n[...]\nxlast"


def test_a_part_that_keeps_printing_meets_the_time_limit():
    program = "import time\nwhile True: print('busy', flush=True); time.sleep(0.05)"
    outcome = child.run([sys.executable, "-S", "-c", program], child.Limits(1, 60))
    assert outcome.timed_out
    assert "--timeout" in outcome.failure


def test_a_program_that_cannot_start(tmp_path):
    assert "could not start" in child.run([str(tmp_path / "none")], child.Limits(9, 9)).failure


@pytest.mark.parametrize("start", ["call", "Popen"])
def test_a_grandchild_is_not_left_on_the_card(tmp_path, start):
    """It holds a lock for as long as it lives. Its parent waits for it, or ends first."""
    lock = tmp_path / "lock"
    lock.touch()
    program = (
        f"import fcntl, subprocess; held = open({str(lock)!r}); fcntl.flock(held, fcntl.LOCK_EX)\n"
        f"print('locked', flush=True); subprocess.{start}(['sleep', '60'], stdin=held)"
    )
    started = time.monotonic()
    outcome = child.run([sys.executable, "-S", "-c", program], child.Limits(60, 2))
    assert (outcome.log, outcome.timed_out) == ("locked\n", start == "call")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
    assert time.monotonic() - started < 30


def test_on_a_card(gpu, tmp_path, monkeypatch):
    """The real workers, on one case each of the card's first stage."""
    stage = report.native(machine.stages([]), capability := torch.cuda.get_device_capability())[0]
    first = race.cases_for(stage)[:1]
    only = f"^{re.escape(cases.for_stage(stage, capability)[0].name)}$"
    monkeypatch.setattr(parity, "command_for", functools.partial(parity.command_for, only=only))
    monkeypatch.setattr(parity, "note_pass", lambda stage: None)
    monkeypatch.setattr(race, "cases_for", lambda stage: first)
    assert cli.main(["report", stage.name, "--output", str(tmp_path / "report.json")]) == 0
    record = file.read(tmp_path / "report.json")[stage.name]
    assert record["machine"]["arch"] == cards.arch_of(capability)
    assert record["parts"]["parity"]["state"] == "passed"
    assert record["parts"]["speed"]["tflops"][first[0].name][stage.name] > 0
