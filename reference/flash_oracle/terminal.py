"""Make text from a checked function or a user's file safe to print."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str, keep: str = "") -> str:
    """Drop colour codes, and spell out every other control character that is not in `keep`."""
    plain = _COLOUR.sub("", text)
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in plain)


@contextlib.contextmanager
def printable_output() -> Iterator[None]:
    """Pass whatever is written to `sys.stdout` and `sys.stderr` through `printable`."""
    with (
        contextlib.redirect_stdout(_PrintableStream(sys.stdout)),
        contextlib.redirect_stderr(_PrintableStream(sys.stderr)),
    ):
        yield


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text, keep="\n\t"))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
