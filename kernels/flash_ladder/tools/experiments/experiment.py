"""Put `--set`, `--profile` and `--trace` together into one report."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from flash_ladder.errors import UnsupportedError
from flash_ladder.tools import machine
from flash_ladder.tools.experiments import counters, sweep, timeline
from flash_ladder.tools.experiments.trial import Trial


def conduct(default: Trial, args: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    """The report's fields. Only a kernel that has passed its check is timed, profiled or traced."""
    trials = [default, *(replace(default, tuning=each) for each in sweep.tunings(args.set))]
    _refuse_what_cannot_be_done(trials, args)
    say(f"trying {len(trials)} kernel{'s' * (len(trials) > 1)}")
    rows = sweep.compare(trials, args.timeout or sweep.TIMEOUT)
    obstacle = machine.why_not(default.stage, stand_in=True)
    report: dict[str, Any] = {
        "kernel_ran": obstacle is None,
        "stand_in": machine.stands_in(default.stage),
        "why_not": obstacle,
        "kernel_values": "not checked" if obstacle else "compared",
        "arch": default.spec.arch,
        "defaults": sweep.defaults(default),
        "kernels": rows,
    }
    if obstacle is None:
        report["machine"] = machine.describe()
    passed = [index for index, row in enumerate(rows) if row["state"] == "passed"]
    if args.profile and passed:
        say("profiling")
        for index, found in zip(passed, counters.read([trials[i] for i in passed]), strict=True):
            rows[index]["counters"] = found
    if args.trace and rows[-1]["state"] == "passed":
        say("compiling with probes, and tracing")
        report["trace"] = _trace(trials[-1], args.trace)
    return report


def _refuse_what_cannot_be_done(trials: list[Trial], args: argparse.Namespace) -> None:
    stage = trials[0].stage
    if args.trace and len(trials) > 2:
        raise ValueError("--trace records one kernel, so give each --set one value")
    if args.trace and (args.trace.is_dir() or not args.trace.parent.is_dir()):
        raise ValueError(f"--trace takes a file in a folder that exists, not {args.trace}")
    if (worker := trials[0].spec.kernel) != stage.name:
        raise ValueError(f"{stage.name} hands this problem over to {worker}: name that stage")
    if args.trace and stage.is_split:
        raise UnsupportedError(f"--trace follows one CTA, and {stage.name} has two kernels")
    if (args.profile or args.trace) and (obstacle := machine.why_not(stage)):
        raise UnsupportedError(f"--profile and --trace run the kernel, but {obstacle}")


def _trace(trial: Trial, path: Path) -> dict[str, Any]:
    spans, slowdown = timeline.record(trial)
    title = f"{trial.stage.name}, {trial.label}: the first CTA. Each ns here is one cycle."
    path.write_text(json.dumps(timeline.for_perfetto(spans, title)))
    return {
        "file": str(path),
        "spans": len(spans),
        "cycles": max(span.end for span in spans),
        "slowdown": slowdown,
        "shares": timeline.shares(spans),
    }
