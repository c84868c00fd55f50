"""Put a learner's function into a real stage, and ask the static verifier about races."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from flash_ladder import ladder
from flash_ladder.tools.proofs import baking, changes, launches, verifier
from flash_ladder.tools.workload import Workload

_TIMEOUT = 300


def ask_verifier(
    stage: str, owner: object, attempt: Callable[..., Any], workload: Workload
) -> str | None:
    """What is wrong, with `attempt` in place of the owner's function of the same name."""
    # The guard for huge scores touches only registers, and its branches are slow to verify.
    found = ladder.find(stage)
    simpler = contextlib.nullcontext if found.is_backward else changes.NO_HUGE_ROWS
    with mock.patch.object(owner, attempt.__name__, attempt), simpler():
        baked = baking.bake(launches.of_stage(found, workload))
    verdict = verifier.verify(baked, None, _TIMEOUT)
    if verdict.result == "race_free":
        return None
    problem = f"{stage} at {workload.seqlen_q} queries by {workload.seqlen_k} keys"
    findings = dict.fromkeys(found.get("message", found["code"]) for found in verdict.diagnostics)
    return "\n".join([f"{problem}: {verdict.result}", *findings])


def one_head(queries: int, keys: int, dim: int = 64) -> Workload:
    return Workload("", 1, queries, keys, heads=1, heads_kv=1, head_dim=dim)
