"""The tests keep their compiled kernels between runs, in a cache apart from the user's own."""

import json
import os
import shutil
from pathlib import Path

import pytest

KERNELS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flash-ladder-tests"

_ENTRIES = pytest.StashKey[set[Path]]()


def pytest_configure(config):
    os.environ["FLASH_LADDER_CACHE"] = str(KERNELS)  # for the notebooks and other children too
    config.stash[_ENTRIES] = entries()


def pytest_sessionfinish(session):
    """A run that added kernels removes those that were compiled from other source."""
    is_xdist_worker = hasattr(session.config, "workerinput")
    if not is_xdist_worker and entries() - session.config.stash[_ENTRIES]:
        for folder in filter(is_outdated, entries()):
            shutil.rmtree(folder, ignore_errors=True)


def entries():
    return {record.parent for record in KERNELS.glob("[!.]*/entry.json")}


def is_outdated(folder):
    from flash_ladder.abi import Spec
    from flash_ladder.compiling import cache

    try:
        spec = Spec.from_fields(json.loads((folder / "entry.json").read_text())["spec"])
        return cache.key(spec) != folder.name
    except (OSError, ValueError, KeyError, TypeError):  # damaged, or of a kernel that is gone
        return True
