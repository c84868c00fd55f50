"""Compiled kernels on disk: one folder for each, named by its spec and its source's fingerprint.

An entry is built in a scratch folder and renamed into place, so no reader sees half of one.
`entry.json` holds a checksum of each file. An entry that fails them is treated as missing.

Several users may share a cache. Each reads every entry, but locks, replaces and clears away only
files of their own.
"""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flash_ladder.abi import Spec
from flash_ladder.compiling import fingerprint
from flash_ladder.errors import KernelUnavailableError

VERSION = 1

_log = logging.getLogger("flash_ladder")
_unshared: list[Path] = []  # holds `_unshared_directory()`, once that is made


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, int]
    """`tile_q`, `tile_k` and `shared_bytes`."""

    def file(self, suffix: str) -> Path:
        return self.folder / f"kernel.{suffix}"


def directory() -> Path:
    if chosen := os.environ.get("FLASH_LADDER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flash-ladder"


def key(spec: Spec) -> str:
    source = f"{fingerprint.of_kernel(spec.kernel)}-{fingerprint.of_compiler()}"
    return f"{spec}-{platform.machine()}-{source}"


@functools.cache
def toolchain() -> dict[str, str] | None:
    """The versions of what compiles kernels here, or None if it is not installed."""
    try:
        return {n: importlib.metadata.version(n) for n in ("nvidia-cutlass-dsl", "apache-tvm-ffi")}
    except importlib.metadata.PackageNotFoundError:
        return None


def find(spec: Spec, root: Path, built_by: dict[str, str] | None) -> Entry | None:
    """The entry under `root`, if it is whole and that toolchain built it."""
    return _open(root / key(spec), built_by)


def _open(folder: Path, built_by: dict[str, str] | None) -> Entry | None:
    try:
        record = json.loads((folder / "entry.json").read_text())
        current = record["version"] == VERSION and record["toolchain"] == built_by
        if current and "kernel.so" in record["files"] and record["files"] == _checksums(folder):
            return Entry(folder, record["facts"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def get(spec: Spec) -> Entry:
    """The cached entry, compiled now if it is missing, damaged or outdated."""
    if toolchain() is None:
        raise KernelUnavailableError(
            f"compiling {spec} needs the CuTe DSL: install this package with its `kernels` extra, "
            "or set FLASH_LADDER_BUNDLE to a folder made by `flash-ladder bundle`"
        )
    root, name = directory(), key(spec)
    found = (_open(place / name, toolchain()) for place in (root, _users_own(root), *_unshared))
    return next(filter(None, found), None) or _build(spec, root)


def _build(spec: Spec, root: Path) -> Entry:
    from flash_ladder.compiling import compiler

    _log.info("compiling %s", spec)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        facts = compiler.build(compiler.configure(spec), folder)
        entry = Entry(folder.rename(folder.with_name(key(spec))), facts)
        if not fingerprint.matches_the_files(spec.kernel):
            # Tools such as IPython's autoreload patch an edit into the imported functions, unseen
            # by the fingerprint. So no other process gets a kernel that was built after an edit.
            return put(spec, entry, _unshared_directory())
        try:
            return put(spec, entry, root)
        except OSError as error:
            raise KernelUnavailableError(
                f"cannot write the kernel cache at {root} ({error}): set FLASH_LADDER_CACHE"
            ) from error


def put(
    spec: Spec, entry: Entry, root: Path, suffixes: tuple[str, ...] = ("so", "ptx", "cubin")
) -> Entry:
    """Copy an entry's files under `root`, by the same name, unless a good entry is there."""
    target = root / entry.folder.name
    with _writing(root) as scratch:
        new = scratch / "new"
        new.mkdir()
        for suffix in suffixes:
            shutil.copy(entry.file(suffix), new)
        record = {"version": VERSION, "spec": spec.fields(), "toolchain": toolchain()}
        record |= {"facts": entry.facts, "files": _checksums(new)}
        (new / "entry.json").write_text(json.dumps(record, indent=1))

        if _is_ours(target) and not _open(target, toolchain()):
            target.rename(scratch / "old")
        try:
            new.rename(target)
        except OSError:  # a rename never replaces an entry, so whichever lands first is kept
            if not target.exists():
                raise
    return _open(target, toolchain()) or _put_aside(spec, entry, root, suffixes)


def _put_aside(spec: Spec, entry: Entry, root: Path, suffixes: tuple[str, ...]) -> Entry:
    """Store an entry elsewhere, since another user's unusable entry has taken its name.

    That one is damaged, unreadable or from another toolchain.
    """
    if root == _users_own(root.parent):
        raise PermissionError(f"{root / entry.folder.name} cannot be used or replaced")
    return put(spec, entry, _users_own(root), suffixes)


@contextlib.contextmanager
def _writing(root: Path) -> Iterator[Path]:
    """A scratch folder under `root`, which only one process of each user has at a time."""
    root.mkdir(parents=True, exist_ok=True)
    with (root / f".lock-{os.geteuid()}").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A live writer would hold the lock, so these were left by processes that were killed.
        for leftover in filter(_is_ours, root.glob(".writing-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".writing-") as scratch:
            yield Path(scratch)


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except FileNotFoundError:
        return False


def _users_own(root: Path) -> Path:
    return root / f"user-{os.geteuid()}"


def _unshared_directory() -> Path:
    """A cache that lasts as long as this process."""
    if not _unshared:
        _unshared.append(Path(tempfile.mkdtemp(prefix="flash-ladder-")))
        atexit.register(shutil.rmtree, _unshared[-1], ignore_errors=True)
    return _unshared[0]


def _checksums(folder: Path) -> dict[str, str]:
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.glob("kernel.*")}
