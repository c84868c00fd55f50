"""One version of each of this package's source files, for the life of the process.

The compile cache names a kernel after its source, so three readers must see the same text: the
fingerprint, Python's import, and the DSL, which reads a `@cute.jit` function's source again when
it compiles. Left alone they read at different times, and the import may take a stale `.pyc`.
Here whichever comes first reads the file, and the others are given that copy.

Importing this module installs the import hook, so the package imports it before any other.
"""

import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType


@dataclass(frozen=True)
class Source:
    text: str
    code: CodeType
    reloads: int = 0
    """How often `importlib.reload` has changed it. Other modules may still use the older code."""


_sources: dict[Path, Source] = {}
_imported: set[Path] = set()


def exists(path: Path) -> bool:
    """A file that was read still counts after it is deleted."""
    return path in _sources or path.is_file()


def read(path: Path) -> Source:
    """The file as this process first read it, or as it was last reloaded."""
    return _sources.get(path) or _sources.setdefault(path, on_disk(path))


def on_disk(path: Path) -> Source:
    """The file as it is now. A syntax error raises here, so such a version is never kept."""
    text = decode_source(path.read_bytes())
    return Source(text, compile(text, path, "exec", dont_inherit=True))


def show_to_inspect() -> None:
    """Make `inspect`, through which the DSL reads source, return the text that was imported."""
    for path in list(_imported):
        _put_in_linecache(path)


def _put_in_linecache(path: Path) -> None:
    text = _sources[path].text
    lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
    # An entry with no modification time is never compared with the file.
    linecache.cache[str(path)] = len(text), None, lines, str(path)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str | None) -> CodeType:
        path = Path(self.path)
        first = read(path)
        if path in _imported and (now := on_disk(path)).text != first.text:
            _sources[path] = Source(now.text, now.code, first.reloads + 1)
        _imported.add(path)
        _put_in_linecache(path)
        return _sources[path].code


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("flash_ladder.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder)
