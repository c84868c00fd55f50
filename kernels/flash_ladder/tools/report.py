"""`flash-ladder report`: run parity, the benchmark and the sanitizer, and write one file to send.

Each part has a process of its own and a time limit. The file is rewritten after each, and the same
command carries on from it.
"""

import argparse
import contextlib
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from flash_ladder import cards, ladder
from flash_ladder.compiling import bundle, cache
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import machine, parity, peers, results
from flash_ladder.tools.reporting import child, file, race
from flash_ladder.tools.reporting.file import FAILED, PARITY, PASSED, SKIPPED, SPEED, UNFINISHED
from flash_ladder.tools.results import Record

INTERRUPTED = 130
"""The exit status after Ctrl-C, SIGTERM or SIGHUP."""
_NO_SANITIZER = "compute-sanitizer, from the CUDA toolkit, was not found"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: those written for this card")
    default = Path("flash-ladder-report.json")
    add("--output", type=Path, default=default, metavar="FILE", help="default: %(default)s")
    add("--racecheck", action="store_true", help="add the sanitizer's racecheck, which is slow")
    add("--retry", action="store_true", help="run the parts that failed before again")
    add("--timeout", type=_seconds, default=3600, help="seconds for each part of each stage")
    add("--case-timeout", type=_seconds, default=300, help="seconds that a part may be silent for")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def main(args: argparse.Namespace) -> int:
    stages = list(dict.fromkeys(machine.stages(args.stages, stand_in=True)))
    stages = stages if args.stages else native(stages, torch.cuda.get_device_capability())
    if not (bundle.in_use() or cache.toolchain()):
        raise KernelUnavailableError("the CuTe DSL is not installed: install flash-ladder[kernels]")
    names = PARITY, SPEED, *file.SANITIZERS[: 1 + args.racecheck]
    limits = child.Limits(args.timeout, args.case_timeout)
    path = Path(os.path.realpath(os.path.expanduser(args.output)))

    with file.claimed(path) as records:
        _renew(records, stages, path)
        # What is worth most comes first, in case the card is taken away.
        to_do = [(s, n) for n in names for s in stages if _is_due(records[s.name], n, args.retry)]
        for stage, name in to_do:
            records[stage.name]["parts"].setdefault(name, _not_run(UNFINISHED, "not run yet"))
        file.write(path, records)
        _announce(stages, path)
        try:
            with _signals_interrupt():
                for number, (stage, name) in enumerate(to_do, 1):
                    print(f"[{number}/{len(to_do)}] {stage.name}, {name}: ", end="", flush=True)
                    record, started = records[stage.name], time.monotonic()
                    part = _run_part(stage, name, record, limits)
                    record["parts"][name] = part | {"seconds": round(time.monotonic() - started)}
                    file.write(path, records)
                    print(_in_words(part), flush=True)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):  # after a hang-up there is no terminal
                print(f"\nStopped. The same command carries on from {path}.", file=sys.stderr)
            return INTERRUPTED
    return _conclude({stage.name: records[stage.name] for stage in stages}, path)


def native(stages: Sequence[ladder.Stage], capability: cards.Capability) -> list[ladder.Stage]:
    """Those written for this card's generation or, if it has none, all that it can run."""
    able = [stage for stage in stages if stage.runs_on(capability)]
    return [stage for stage in able if cards.capability_of(stage.arch)[0] == capability[0]] or able


def _renew(records: dict[str, Record], stages: Sequence[ladder.Stage], path: Path) -> None:
    """A stage starts afresh if its source or the software under it has changed."""
    here = machine.describe()
    if others := {record["machine"]["card"] for record in records.values()} - {here["card"]}:
        raise ValueError(
            f"{path} is the report of an {min(others)}, and this is an {here['card']}: "
            "choose another --output"
        )
    blank = {stage: {"stand_in": machine.stands_in(stage), "parts": {}} for stage in stages}
    for name, new in results.stamped(blank, here).items():
        old = records.get(name, new)
        same_software = old["machine"] | {"date": here["date"]} == here
        records[name] = old if same_software and not results.is_stale(name, old) else new


def _is_due(record: Record, name: str, retry: bool) -> bool:
    """What was skipped is due, since the cause may be gone. So is a race that lacked a peer."""
    part = record["parts"].get(name, {})
    if part.get("state") == PASSED:
        return not set(part.get("peers_not_installed", ())) <= set(race.missing_peers())
    return part.get("state") != FAILED or retry


def _run_part(stage: ladder.Stage, name: str, record: Record, limits: child.Limits) -> Record:
    if name == PARITY:
        part = _verdict(child.run(parity.command_for(stage, "compare"), limits))
        if part["state"] == PASSED:
            with contextlib.suppress(OSError):  # it only saves a check later
                parity.note_pass(stage)
        return part
    compared = record["parts"][PARITY]
    if name == SPEED:
        if record["stand_in"]:
            return _not_run(SKIPPED, "a stand-in is never timed")
        if compared["state"] != PASSED:
            return _not_run(SKIPPED, "a stage that failed parity is never timed")
        return race.run(stage, limits)
    if compared.get("timed_out"):
        return _not_run(SKIPPED, "parity ran out of time, and the sanitizer is slower")
    if not (sanitizer := find_sanitizer()):
        return _not_run(SKIPPED, _NO_SANITIZER)
    command = parity.command_for(stage, name, sanitizer=sanitizer)
    return _verdict(child.run(command, limits, parity.FOR_SANITIZER))


def find_sanitizer() -> str | None:
    """Rented machines often have the toolkit, but not on the PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _verdict(outcome: child.Outcome) -> Record:
    cases = parity.cases_done(outcome.log)
    if cases and not outcome.failure:
        return {"state": PASSED, "cases": cases}
    cause = file.excerpt(f"{outcome.failure or 'no case ran'}\n{parity.trouble_in(outcome.log)}")
    return {"state": FAILED, "cases": cases, "cause": cause, "timed_out": outcome.timed_out}


def _not_run(state: str, cause: str) -> Record:
    return {"state": state, "cases": 0, "cause": cause}


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """A kill or a lost connection acts as Ctrl-C does, so that no worker is left on the card."""
    # Under `nohup`, SIGHUP is ignored, and stays so.
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _announce(stages: Sequence[ladder.Stage], path: Path) -> None:
    names = ", ".join(stage.name + " (stand-in)" * machine.stands_in(stage) for stage in stages)
    print(f"On {machine.describe()['card']}, into {path}: {names}.")
    for peer in race.missing_peers():
        print(f"{peers.NAMES[peer]} is not installed, so it is left out.")
    if not find_sanitizer():
        print(f"{_NO_SANITIZER}, so it is left out.")


def _in_words(part: Record) -> str:
    if part["state"] == PASSED:
        return f"passed, {part['cases']} cases"
    return f"{part['state']}: {part.get('cause', '')}".partition("\n")[0]


def _conclude(records: dict[str, Record], path: Path) -> int:
    parts = {f"{s}, {n}": part for s, r in records.items() for n, part in r["parts"].items()}
    failed = {title: part for title, part in parts.items() if part["state"] == FAILED}
    for title, part in failed.items():
        print(f"{title} {_in_words(part)}")
    if failed:
        print("The file has the causes. --retry runs those parts again.")
    print(f"Please send {path}, whatever it says.")
    return int(bool(failed))
