"""Run a command that may hang, crash or leave processes behind, and keep what it printed."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 30  # a process that is stuck in the driver may outlive SIGKILL


@dataclass(frozen=True)
class Limits:
    total: float
    silence: float
    """Seconds without output. The workers print at each case, so this finds a hang early."""


@dataclass(frozen=True)
class Outcome:
    log: str
    failure: str | None = None
    """How it ended, unless that was with status 0."""
    timed_out: bool = False


def run(
    command: Sequence[str], limits: Limits, environment: Mapping[str, str] | None = None
) -> Outcome:
    """However this returns or raises, the command's whole process group is killed.

    Under compute-sanitizer it is a grandchild that holds the card.
    """
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
    except OSError as error:
        return Outcome("", f"could not start: {error}")
    assert process.stdout
    try:
        printed, late = _follow(process, process.stdout.fileno(), limits)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_DIE)
        process.stdout.close()
    log = printed.decode(errors="replace")
    return Outcome(log, late or _in_words(process.returncode), timed_out=late is not None)


def _follow(
    process: subprocess.Popen[bytes], pipe: int, limits: Limits
) -> tuple[bytearray, str | None]:
    """The output up to the process's end, or up to a limit, which is then named."""
    printed, started = bytearray(), time.monotonic()
    heard = started
    while True:
        has_ended = process.poll() is not None
        is_ready = select.select([pipe], [], [], 0 if has_ended else _POLL_SECONDS)[0]
        if is_ready and (chunk := os.read(pipe, 2**16)):
            printed += chunk
            heard = time.monotonic()
        elif has_ended:
            return printed, None
        elif is_ready:  # it has closed its output, and is on its way out
            time.sleep(_POLL_SECONDS / 10)
        if time.monotonic() - started > limits.total:
            return printed, "stopped at the time limit (--timeout)"
        if time.monotonic() - heard > limits.silence:
            return printed, f"stopped after {limits.silence:g} s with no output (--case-timeout)"


def _in_words(status: int) -> str | None:
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}" if status else None
