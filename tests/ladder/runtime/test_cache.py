import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flash_ladder import KernelUnavailableError
from flash_ladder.compiling import cache, fingerprint, loader

NOBODY = 65534


def test_compiles_once(builds, spec):
    assert cache.get(spec) == cache.get(spec)
    assert builds == [spec]


@pytest.mark.parametrize("name", ["kernel.so", "kernel.cubin", "entry.json"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff\x00"])
def test_a_damaged_entry_is_rebuilt(builds, spec, name, content):
    path = cache.get(spec).folder / name
    whole = path.read_bytes()
    path.unlink() if content is None else path.write_bytes(content)
    cache.get(spec)
    assert len(builds) == 2
    assert len(path.read_bytes()) == len(whole)


def test_another_toolchain_rebuilds(builds, spec, monkeypatch):
    cache.get(spec)
    monkeypatch.setattr(cache, "toolchain", lambda: {"nvidia-cutlass-dsl": "5.0"})
    cache.get(spec)
    assert len(builds) == 2


def test_other_source_rebuilds(builds, spec, monkeypatch):
    cache.get(spec)
    monkeypatch.setattr(fingerprint, "of_kernel", lambda name: "changed")
    cache.get(spec)
    assert len(builds) == 2


def test_an_interrupted_write_leaves_nothing(builds, spec, monkeypatch):
    def interrupt(folder):
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "_checksums", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.get(spec)
    assert not any(path.is_dir() for path in cache.directory().iterdir())


def test_what_a_killed_writer_left_is_cleared(builds, spec):
    leftover = cache.directory() / ".writing-killed/new"
    leftover.mkdir(parents=True)
    (leftover / "kernel.so").write_bytes(b"half")
    entry = cache.get(spec)
    assert [path for path in cache.directory().iterdir() if path.is_dir()] == [entry.folder]


class TestASecondUser:
    @pytest.fixture
    def first(self, builds, spec, monkeypatch):
        """The first user's entry, in a folder that all may write. The test runs as another."""
        if os.geteuid() != 0:
            pytest.skip("only root can act as two users")
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o1777)
            monkeypatch.setenv("FLASH_LADDER_CACHE", folder)
            entry = cache.get(spec)
            (cache.directory() / ".writing-live").mkdir(0o777)
            yield entry

    @staticmethod
    def put_as_another(spec, entry, name):
        with tempfile.TemporaryDirectory() as scratch:
            os.chmod(scratch, 0o755)
            copy = Path(shutil.copytree(entry.folder, Path(scratch, name)))
            cache.toolchain()
            os.seteuid(NOBODY)
            try:
                return cache.put(spec, cache.Entry(copy, entry.facts), cache.directory())
            finally:
                os.seteuid(0)

    def test_adds_entries_and_leaves_the_first_users_files(self, first, spec):
        added = self.put_as_another(spec, first, "another-kernel")
        assert added.folder == cache.directory() / "another-kernel"
        assert added.folder.stat().st_uid == NOBODY
        assert (cache.directory() / ".writing-live").exists()

    def test_uses_the_first_users_entry(self, first, spec):
        assert self.put_as_another(spec, first, first.folder.name) == first

    def test_works_round_an_entry_that_it_cannot_replace(self, first, builds, spec, monkeypatch):
        (first.folder / "entry.json").write_text("damaged")
        own = self.put_as_another(spec, first, first.folder.name)
        assert own.folder.stat().st_uid == NOBODY
        monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
        assert cache.get(spec) == own
        assert builds == [spec]


@pytest.mark.parametrize("command", ["cc -pthread", " cc ", ""])
def test_cc_may_hold_options(dsl, tmp_path, monkeypatch, command):
    from flash_ladder.compiling import compiler

    (tmp_path / "one.c").write_text("int one(void) { return 1; }")
    monkeypatch.setenv("CC", command)
    compiler.link([tmp_path / "one.c"], tmp_path / "one.so")
    assert ctypes.CDLL(str(tmp_path / "one.so")).one() == 1


@pytest.mark.parametrize("command", ["no-such-cc -pthread", "cc --no-such-option"])
def test_a_bad_cc_is_named(dsl, tmp_path, monkeypatch, command):
    from flash_ladder.compiling import compiler

    monkeypatch.setenv("CC", command)
    with pytest.raises(KernelUnavailableError, match="no-such-"):
        compiler.link([], tmp_path / "one.so")


def test_racing_writers_leave_one_good_entry(builds, spec):
    with ThreadPoolExecutor(8) as pool:
        (folder,) = {entry.folder for entry in pool.map(cache.get, [spec] * 8)}
    assert [path for path in cache.directory().iterdir() if path.is_dir()] == [folder]
    assert cache.find(spec, cache.directory(), cache.toolchain())


def test_an_unwritable_cache_is_named(builds, spec):
    cache.directory().write_text("a file is in the way")
    with pytest.raises(KernelUnavailableError, match="set FLASH_LADDER_CACHE"):
        cache.get(spec)


def test_a_cached_kernel_loads(dsl, spec):
    with pytest.raises(TypeError, match=r"Expects|argument|parameter"):
        loader.kernel(spec)()


def test_the_host_side_needs_no_dsl(spec):
    script = f"""
import sys
sys.modules["cutlass"] = sys.modules["tvm_ffi"] = None
import flash_ladder.tools.cli
from flash_ladder.compiling import cache
from flash_ladder.abi import Spec
print(cache.key({spec!r}))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == cache.key(spec)
