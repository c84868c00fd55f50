"""Time one stage beside the peers as `bench` does, but outlive a peer that fails.

A worker process goes through the cases, and prints an event at each step. A peer that raises or
disagrees is left out of that case. If one hangs or ruins the CUDA context, a new worker carries on
without it.
"""

import json
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import ladder
from flash_ladder.errors import UnsupportedError
from flash_ladder.tools import bench, fa3, fa4, grid, peers, timing
from flash_ladder.tools.reporting import child, file
from flash_ladder.tools.results import Record
from flash_ladder.tools.timing import Contender, Declined
from flash_ladder.tools.workload import Inputs, Workload

_EVENT = "event "
_SHORT = 400  # characters of a peer's error, which may recur at every case


def missing_peers() -> list[str]:
    """The optional peers that are not installed. The others come with torch."""
    return [name for name, here in (("fa4", fa4.version()), ("fa3", fa3.module_name())) if not here]


def run(stage: ladder.Stage, limits: child.Limits) -> Record:
    """The report's part named "speed".

    `tflops` has the rates by case and contender, and `cases_left_out` why a case has none.
    `peers_left_out` has, by peer and cause, the cases that went without that peer.
    """
    part: Record = {"tflops": {}, "cases_left_out": {}, "peers_left_out": {}}
    part |= {"peers_not_installed": missing_peers(), "flash-attn-4": fa4.version()}
    to_do, barred = [case.name for case in cases_for(stage)], list(part["peers_not_installed"])
    for case in grid.GRID:
        if case.name not in to_do:
            refused = not case.accepted_by(stage)
            part["cases_left_out"][case.name] = "refused" if refused else "not meant for this stage"

    deadline, cause = time.monotonic() + limits.total, None
    while to_do and not cause:
        time_left = replace(limits, total=deadline - time.monotonic())
        outcome = child.run(command_for(stage, barred, to_do), time_left)
        running, output = _take_events(outcome.log, part)
        to_do = [name for name in to_do if name not in part["tflops"] | part["cases_left_out"]]
        if not to_do:
            break
        ending = f"{outcome.failure or 'ended early'}, at {to_do[0]}\n{output}"
        if running and running not in barred and time.monotonic() < deadline:
            barred.append(running)
            why = file.excerpt(f"dropped from here on: {ending}")
            part["peers_left_out"].setdefault(running, {})[why] = list(to_do)
        else:
            cause = file.excerpt(ending)

    if cause:
        verdict = {"state": file.FAILED, "cause": cause}
    elif part["tflops"]:
        verdict = {"state": file.PASSED}
    else:
        verdict = {"state": file.SKIPPED, "cause": "it could run none of the benchmark's cases"}
    return verdict | {"cases": len(part["tflops"])} | part


def cases_for(stage: ladder.Stage) -> list[Workload]:
    return [case for case in grid.GRID if grid.is_timed_on(stage, case)]


def command_for(stage: ladder.Stage, barred: Sequence[str], cases: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", __name__, stage.name, ",".join(barred), *cases]


def _take_events(log: str, part: Record) -> tuple[str | None, str]:
    """Add them to the part. Returns the peer that was running at the end, and the other output."""
    running = None
    others: list[str] = []
    for line in log.splitlines():
        try:
            event = json.loads(line.removeprefix(_EVENT)) if line.startswith(_EVENT) else None
        except ValueError:  # the worker was killed within the line
            event = None
        match event:
            case {"running": peer}:
                running, others = peer, []
            case {"case": case, "peer": peer, "left_out": why}:
                causes = part["peers_left_out"].setdefault(peer, {})
                if case not in (noted := causes.setdefault(file.excerpt(why, _SHORT), [])):
                    noted.append(case)
            case {"case": case, "left_out": why}:
                part["cases_left_out"][case] = file.excerpt(why, _SHORT)
            case {"case": case, "tflops": rates}:
                part["tflops"][case] = rates
            case _:
                others.append(line)
    return running, "\n".join(others)


def _tell(**event: Any) -> None:
    print(f"\n{_EVENT}{json.dumps(event)}", flush=True)  # a peer may have left a line unfinished


def work(stage: ladder.Stage, barred: Collection[str], cases: Sequence[str]) -> None:
    for case in map(grid.named, cases):
        _tell(running=None)
        try:
            rates = bench.to_rates(case, stage.is_backward, _measure(stage, case, barred))
            _tell(case=case.name, tflops={name: float(f"{r:.4g}") for name, r in rates.items()})
        except UnsupportedError as error:
            _tell(case=case.name, left_out=f"refused: {error}")
        except torch.OutOfMemoryError:
            _tell(case=case.name, left_out="out of memory")
        torch.cuda.empty_cache()


def _measure(stage: ladder.Stage, case: Workload, barred: Collection[str]) -> dict[str, float]:
    def surviving(workload: Workload, inputs: Inputs, backward: bool) -> dict[str, Contender]:
        torch.cuda.synchronize()  # so that a fault of the stage's is not laid at a peer's door
        makers = peers.makers(workload, inputs, backward)
        tried = {name: _try(case, name, makers[name]) for name in makers if name not in barred}
        return {name: contender for name, contender in tried.items() if contender}

    everyone = bench.entrants(case, [stage], surviving)
    for peer in _dissenters(case, bench.comparable(everyone, [stage])):
        _tell(case=case.name, peer=peer, left_out="its results differ from ours and another peer's")
        del everyone[peer]
    return timing.median_ms({name: contender.run for name, contender in everyone.items()})


def _try(case: Workload, peer: str, make: peers.Maker) -> Contender | None:
    _tell(running=peer)
    contender, why = None, "it does not take this call on this card"
    try:
        contender = make()
    except Declined as error:
        why = f"it declines: {error}"
    except Exception as error:
        why = f"it failed: {type(error).__name__}: {error}"
    torch.cuda.synchronize()  # raises, and ends the worker, if the peer ruined the context
    if contender is None:
        _tell(case=case.name, peer=peer, left_out=why)
    _tell(running=None)
    return contender


def _dissenters(case: Workload, checked: dict[str, Contender]) -> list[str]:
    """The peers that are outvoted. Raises if our results differ and no peer sides with them."""
    drops = "dropout" in case.options
    ours = {name: each for name, each in checked.items() if name not in peers.ALL_NAMES}
    peers.check_agreement(case.name, ours, drops)
    theirs, wrong = [name for name in checked if name not in ours], []
    for peer in theirs:
        try:
            peers.check_agreement(case.name, ours | {peer: checked[peer]}, drops)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            wrong.append(peer)
            if wrong == theirs:
                raise
    return wrong


if __name__ == "__main__":
    work(ladder.STAGES[sys.argv[1]], sys.argv[2].split(","), sys.argv[3:])
