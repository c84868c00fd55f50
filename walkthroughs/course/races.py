"""Put a learner's function into a real stage, and ask the static verifier about races."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

from course import progress
from flash_ladder import ladder
from flash_ladder.tools.grading import building
from flash_ladder.tools.proofs import baking, changes, findings, launches, verifier
from flash_ladder.tools.workload import Workload

_TIMEOUT = 300


def ask_verifier(
    stage: str, owner: object, attempt: Callable[..., Any], workload: Workload
) -> str | None:
    """What is wrong, with `attempt` in place of the owner's function of the same name."""
    found = ladder.find(stage)
    home = building.home(attempt)
    files = [home, inspect.getfile(importlib.import_module(found.module))]
    progress.say(f"compiling {stage}")
    with (
        mock.patch.object(owner, attempt.__name__, attempt),
        _quicker(found)(),
        changes.for_any_proof(found)(),
    ):
        baked = baking.bake(launches.of_stage(found, workload), lines_of=files)
    progress.say("looking for races")
    verdict = verifier.verify(baked, None, _TIMEOUT)
    if verdict.result == "race_free":
        return None
    said = findings.Findings(baked, verdict, home)
    words = (
        str(said) if said.is_a_fault else "\n".join(["Not checked.", *findings.reasons(verdict)])
    )
    return f"In {stage}, at {workload.seqlen_q} queries by {workload.seqlen_k} keys:\n{words}"


def _quicker(stage: ladder.Stage) -> changes.Change:
    """Leave out what is slow to verify, and has no bearing on a race."""
    if stage.hardware.uses_tmem:
        softmax = [] if stage.is_backward else [changes.SIMPLER_SOFTMAX]
        return changes.together(changes.FIRST_COLUMNS, *softmax)
    # The guard for huge scores touches only registers.
    return changes.together() if stage.is_backward else changes.NO_HUGE_ROWS


def one_head(queries: int, keys: int, dim: int = 64) -> Workload:
    return Workload("", 1, queries, keys, heads=1, heads_kv=1, head_dim=dim)
