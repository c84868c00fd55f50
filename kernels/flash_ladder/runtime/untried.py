"""Warn when `stage=None` picks a kernel that has never run on a card with its instructions."""

import functools
import warnings
from pathlib import Path

from flash_ladder.ladder import Stage
from flash_ladder.runtime import cache, fingerprint


@functools.cache
def warn_once(stage: Stage, arch: str) -> None:
    if not _marker(stage, arch).exists():
        warnings.warn(
            f"{stage.name} is not known to have run on {arch}. `flash-ladder parity "
            f"{stage.name}` tests it on this card, and a pass ends this warning.",
            stacklevel=1,
        )


def note_pass(stage: Stage, arch: str) -> None:
    """Remember, beside the compiled kernels, that this source passed the whole parity suite."""
    marker = _marker(stage, arch)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _marker(stage: Stage, arch: str) -> Path:
    return cache.directory() / "passed" / f"{stage.name}-{arch}-{fingerprint.of_stage(stage)}"
