"""`run STAGE --set`: compile a stage with other settings, check each kernel, and time them."""

import itertools
import multiprocessing
import os
import re
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, get_type_hints

from flash_ladder import cards, ladder
from flash_ladder.common.config import Config
from flash_ladder.compiling import cache, compiler
from flash_ladder.tools import inspection, machine, timing
from flash_ladder.tools.experiments.trial import Trial, Tuning

Row = dict[str, Any]
"""What was found of one kernel. Its `state` is "passed", "not checked" or "failed"."""

SETTINGS = {name: kind for name, kind in get_type_hints(Config).items() if name != "spec"}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_MOST_JOBS = 8
TIMEOUT = 60
"""Seconds for checking one kernel."""


def tunings(assignments: Sequence[str]) -> list[Tuning]:
    """Every combination of the values in arguments such as `tile_k=64,128`."""
    choices: dict[str, list[float]] = {}
    for assignment in assignments:
        name, _, values = assignment.partition("=")
        name = name.strip().lower().replace("-", "_")
        if name not in SETTINGS:
            raise ValueError(f"--set has no {name!r}: choose {ladder.either(SETTINGS)}")
        choices.setdefault(name, []).extend(_value(name, each) for each in values.split(","))
    columns = ([(name, v) for v in dict.fromkeys(values)] for name, values in choices.items())
    return list(itertools.product(*columns)) if choices else []


def _value(name: str, word: str) -> float:
    kind, word = SETTINGS[name], word.strip().lower()
    if kind is bool and word in _TRUTHS:
        return _TRUTHS[word]
    if kind is int and word.isdecimal() and int(word) > 0:
        return int(word)
    if kind is float and re.fullmatch(r"\d+\.?\d*", word):
        return float(word)
    wanted = {bool: "true or false", int: "a whole number from 1 up", float: "a number from 0 up"}
    raise ValueError(f"--set {name} takes {wanted[kind]}, not {word!r}")


def defaults(trial: Trial) -> dict[str, float]:
    cfg = compiler.configure(trial.spec)
    return {name: getattr(cfg, name) for name in SETTINGS}


def compare(trials: Sequence[Trial], timeout: int = TIMEOUT) -> list[Row]:
    """Compile each, and if it can run here, check it and time it. The first is the default."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_JOBS)) as threads:
        rows = list(threads.map(lambda trial: _in_a_process(trial, timeout), trials))
    first, *others = (row.pop("code", None) for row in rows)
    for row, code in zip(rows[1:], others, strict=True):
        row["same_code"] = code is not None and code == first

    right = [(t, row) for t, row in zip(trials, rows, strict=True) if row["state"] == "passed"]
    if right and not machine.stands_in(trials[0].stage):
        times = timing.median_ms({trial.label: trial.ready() for trial, _ in right})
        for trial, row in right:
            flops, ms = trial.workload.flops(trial.stage.is_backward), times[trial.label]
            row |= {"ms": ms, "tflops": flops / ms / 1e9}
    return rows


def _in_a_process(trial: Trial, timeout: int) -> Row:
    """A setting that the stage was not written for may hang, or ruin the CUDA context."""
    row: Row = {"label": trial.label, "tuning": dict(trial.tuning)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            row |= process.submit(_compile, trial).result()
            if row["state"] != "failed" and not machine.why_not(trial.stage, stand_in=True):
                row |= process.submit(_check, trial, timeout).result()
        except BrokenProcessPool:
            what = f"ran for over {timeout} s, or crashed" if "state" in row else "does not compile"
            row |= _failed(what)
    return row


def _compile(trial: Trial) -> Row:
    try:
        entry = cache.get(trial.spec)
    except OSError:
        raise
    except Exception as error:  # the DSL raises many kinds, and so does a stage's own code
        if not trial.tuning:
            raise
        return _failed(f"does not compile: {_cause(error)}")
    compiled = inspection.Compiled.of(entry)
    return {
        "state": "not checked",
        "registers": max(compiled.registers_by_role, default=compiled.registers),
        "stack_bytes": compiled.stack_bytes,
        "shared_bytes": compiled.shared_bytes,
        "code": re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;`]*)", compiled.sass),  # with no names
    }


def _check(trial: Trial, timeout: int) -> Row:
    for spec in trial.workload.specs(trial.stage, cards.capability_of(trial.spec.arch))[:-1]:
        cache.get(spec)
    signal.alarm(timeout)  # this ends the process, even inside a wait for the GPU
    try:
        measures = [measure for each in trial.compare() for measure in each.measures]
    except RuntimeError as error:
        return _failed(f"does not run: {_cause(error)}")
    if wrong := dict.fromkeys(measure.name for measure in measures if not measure.passed):
        return _failed(f"gives a wrong {', '.join(wrong)}")
    return {"state": "passed"}


def _failed(words: str) -> Row:
    return {"state": "failed", "why": words}


def _cause(error: BaseException) -> str:
    """The innermost error in one line, without the DSL's colours and the compiler's places."""
    while error.__cause__:
        error = error.__cause__
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip() or repr(error)
    of_a_pass = re.search(r"^error: .*' op (.*)", text, re.MULTILINE)
    return of_a_pass[1] if of_a_pass else text.splitlines()[0]
