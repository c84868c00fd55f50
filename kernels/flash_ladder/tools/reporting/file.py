"""The file that `flash-ladder report` writes, and that the docs' table of cards is made from.

It has `format`, `version`, and under `stages` a record for each: its `fingerprint`, the `machine`,
whether it ran as a `stand_in`, and its `parts`. A part has a `state`, a count of `cases`, and
unless it passed a `cause`. `race.run` says what else the part named "speed" has.
"""

import contextlib
import fcntl
import getpass
import json
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flash_ladder.tools.results import Record

FORMAT, VERSION = "flash-ladder report", 1

PARITY, SPEED = "parity", "speed"
SANITIZERS = "memcheck", "racecheck"

PASSED, FAILED, SKIPPED, UNFINISHED = STATES = "passed", "failed", "skipped", "unfinished"

_LARGEST = 2**26  # bytes; a report of every stage is a hundredth of this
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/\"':]+/)+")


def read(path: Path) -> dict[str, Record]:
    """The records by stage name. JSON's decoder finds a BOM, UTF-16 and UTF-32 by itself."""
    if not path.is_file():
        raise ValueError(f"{path} is not a report: it is not a plain file")
    if not 0 < (size := path.stat().st_size) <= _LARGEST:
        raise ValueError(f"{path} is not a report: it is {'too large' if size else 'empty'}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report: `flash-ladder report` did not write it")
    if (version := content.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version}, and this checkout reads {VERSION}")
    try:
        records = _field(content, "stages", dict)
        for name in records:
            _check(_field(records, name, dict))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return records


def _check(record: Record) -> None:
    _field(record, "fingerprint", str)
    _field(record, "stand_in", bool)
    for name in ("card", "arch", "date"):
        _field(_field(record, "machine", dict), name, str)
    for name in _field(record, "parts", dict):
        part = _field(record["parts"], name, dict)
        _field(part, "cases", int)
        if _field(part, "state", str) not in STATES:
            raise ValueError(f"{name!r} has the unknown state {part['state']!r}")
        if name == SPEED and part["state"] == PASSED:
            for case in _field(part, "tflops", dict):
                for rate in _field(part["tflops"], case, dict).values():
                    if not (isinstance(rate, int | float) and 0 < rate < math.inf):
                        raise ValueError(f"{case!r} has the speed {rate!r}")


def _field(holder: Record, name: str, kind: type) -> Any:
    if not isinstance(holder.get(name), kind):
        raise ValueError(f"{name!r} is missing, or is not a {kind.__name__}")
    return holder[name]


def write(path: Path, records: dict[str, Record]) -> None:
    """At any moment, the path holds either the old report or the new one, whole."""
    text = json.dumps({"format": FORMAT, "version": VERSION, "stages": records}, indent=1)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[dict[str, Record]]:
    """The records so far. Raises if the path has something else, cannot be written or is in use."""
    if path.exists():
        try:
            read(path)
        except ValueError as error:
            raise ValueError(f"{error}. It is left as it is: choose another --output") from error
        if not os.access(path, os.W_OK):
            raise PermissionError(f"cannot write {path}: it is read-only")
    lock = path.with_name(f".{path.name}.lock")
    try:
        held = lock.open("a")
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    with held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another `flash-ladder report` is still writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            yield read(path) if path.exists() else {}
        finally:
            lock.unlink(missing_ok=True)


def excerpt(text: str, most: int = 6000) -> str:
    """A program's output, fit to send: no folders, no user or host name, and not too long."""
    with contextlib.suppress(RuntimeError):  # a container's user may have no home
        if (home := Path.home()).name:
            text = re.sub(re.escape(str(home)) + r"(?![\w-])", "~", text)
    text = _FOLDERS.sub(".../", text)
    names = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # or no name
        names[getpass.getuser()] = "USER"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    text = text.strip()
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
