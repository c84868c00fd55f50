"""A kernel's key and its code come from the same source, whenever the files are edited."""

import importlib
import inspect
import linecache
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_ladder
from flash_ladder.abi import Spec
from flash_ladder.compiling import cache, fingerprint, snapshot

NAME = "flash_ladder.scratch_module"


class Module:
    """A module of the package, in a folder of its own, whose function returns a number."""

    def __init__(self, root):
        self.root, self.path = root, root / "flash_ladder/scratch_module.py"
        self.path.parent.mkdir()

    def write(self, number):
        """Every version has the same size and time, which is all that a .pyc goes by."""
        self.path.write_text(f"def number():\n    return {number}\n")
        os.utime(self.path, (1e9, 1e9))
        return self.fingerprint(read=snapshot.on_disk)

    def fingerprint(self, **how):
        return fingerprint.of_modules([NAME], self.root, **how)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(flash_ladder, "__path__", [str(tmp_path / "flash_ladder")])
    yield Module(tmp_path)
    sys.modules.pop(NAME, None)


def test_an_edit_after_the_import_changes_nothing(module):
    first = module.write(1)
    imported = importlib.import_module(NAME)
    module.write(2)
    linecache.clearcache()
    snapshot.show_to_inspect()
    assert module.fingerprint() == first
    assert "return 1" in inspect.getsource(imported.number)


def test_an_edit_between_the_fingerprint_and_the_import_changes_nothing(module):
    assert module.write(1) == module.fingerprint()
    module.write(2)
    assert importlib.import_module(NAME).number() == 1


def test_a_stale_pyc_is_not_imported(module):
    module.write(1)
    py_compile.compile(module.path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    assert module.write(2) == module.fingerprint()
    assert importlib.import_module(NAME).number() == 2


def test_a_reload_takes_the_edit_and_matches_neither_version(module):
    first = module.write(1)
    imported = importlib.import_module(NAME)
    second = module.write(2)
    assert importlib.reload(imported).number() == 2
    assert module.fingerprint() not in (first, second)


def test_a_syntax_error_can_be_mended(module):
    module.path.write_text("def")
    with pytest.raises(SyntaxError):
        importlib.import_module(NAME)
    assert module.write(1) == module.fingerprint()
    assert importlib.import_module(NAME).number() == 1


NOTEBOOK = """
import pathlib, re, sys
stage, barrier = pathlib.Path(sys.argv[1]), "cute.arch.sync_threads()"
clean = stage.read_text()
stage.write_text(clean.replace(barrier, "pass"))

import flash_ladder.sm80.fwd_tiled
from flash_ladder.compiling import cache
from flash_ladder.abi import Spec

stage.write_text(clean)
entry = cache.get(Spec("sm80_fwd_tiled", "sm_80", "bfloat16", 64, 64))
assert entry == cache.get(Spec("sm80_fwd_tiled", "sm_80", "bfloat16", 64, 64))
print(entry.folder.name, len(re.findall(r"bar(rier)?[.]sync", entry.file("ptx").read_text())))
"""


def test_a_reverted_edit_never_reaches_the_cache(dsl, tmp_path):
    package = shutil.copytree(Path(flash_ladder.__file__).parent, tmp_path / "flash_ladder")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "FLASH_LADDER_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", NOTEBOOK, package / "sm80/fwd_tiled.py"]
    name, barriers = subprocess.check_output(command, env=environment, text=True).split()
    assert barriers == "0"  # what was imported is what was compiled
    assert name != cache.key(Spec("sm80_fwd_tiled", "sm_80", "bfloat16", 64, 64))
    assert not (tmp_path / "cache").exists()
