"""Check a kernel against the oracle before `stage=None` first uses it on an untested card.

Every stage has passed the parity suite on Hopper. On any other card its machine code is new, so it
first runs a small problem (`tools.self_check`). That has a process of its own and a time limit,
since a wrong barrier hangs and a wrong address ruins the CUDA context. Verdicts are kept beside the
compiled kernels, and lapse when the source changes.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from flash_ladder.abi import Spec
from flash_ladder.compiling import cache, fingerprint, loader
from flash_ladder.ladder import STAGES, Stage

TESTED_ARCH = "sm_90a"
SECONDS = 180
STARTED = "launching"
"""What the check prints once it has the card. Up to then, a failure says nothing of the kernel."""


def objection(spec: Spec, device: torch.device) -> str | None:
    """Why that kernel must not be picked, if it must not. Its mods are left out of the check."""
    return None if spec.arch == TESTED_ARCH else _objection(replace(spec, mods=""), device)


@functools.cache
def _objection(spec: Spec, device: torch.device) -> str | None:
    stage, path = STAGES[spec.kernel], _folder() / cache.key(spec)
    if _parity_pass(stage, spec.arch).exists():
        return None
    try:
        failure = json.loads(path.read_bytes())["failure"]
    except (OSError, ValueError, KeyError, TypeError):
        started, failure = _check(spec, device)
        if not started:
            return _unchecked(stage, f"{spec} could not be checked on this card ({failure})")
        with contextlib.suppress(OSError):  # the check is then made again by the next process
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"version": 1, "failure": failure}))
    if failure is None:
        return None
    said = f"{spec} failed its check on this card ({failure}); delete {path} to check it again"
    warnings.warn(f"{said}. Another stage takes its calls, if one can.", stacklevel=1)
    return said


def _unchecked(stage: Stage, said: str) -> str | None:
    """A stage whose source has at least run on Hopper is used even so."""
    action = "It is used unchecked" if stage.hardware.has_run else "Another stage takes its calls"
    warnings.warn(f"{said}. {action}; `flash-ladder parity {stage.name}` tests it.", stacklevel=1)
    return None if stage.hardware.has_run else said


def _check(spec: Spec, device: torch.device) -> tuple[bool, str | None]:
    """Whether the check got as far as a launch, and what went wrong, if anything."""
    loader.entry(spec)  # compiled here, so that it does not count against the time limit
    command = [sys.executable, "-m", "flash_ladder.tools.self_check", str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [*command, json.dumps(spec.fields())],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        return STARTED.encode() in (late.stdout or b""), f"no answer in {SECONDS} s"
    lines = done.stdout.decode(errors="replace").strip().splitlines()
    causes = [line for line in lines if "Error" in line] or lines or [""]
    return STARTED in lines, f"status {done.returncode}: {causes[-1]}" if done.returncode else None


def note_parity_pass(stage: Stage, arch: str) -> None:
    """Remember that this source passed the whole parity suite, which covers all of its kernels."""
    marker = _parity_pass(stage, arch)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _parity_pass(stage: Stage, arch: str) -> Path:
    return _folder() / f"{stage.name}-{arch}-{fingerprint.of_stage(stage)}"


def _folder() -> Path:
    return cache.directory() / "passed"
