"""Check a function in a process of its own, as `flash-oracle check` does.

The function may call `os._exit(0)`, crash, or print from C. The verdict and the terminal belong to
the parent, which believes only the results that it is sent.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import IO, Any

import torch

from .conformance.case import Case
from .conformance.report import Report
from .conformance.result import CaseResult
from .conformance.runner import Runner
from .conformance.suite import chosen_cases, with_progress
from .loading import load
from .terminal import printable


@dataclass(frozen=True)
class Job:
    """The arguments of `check`, as values that JSON can carry."""

    target: str
    adapter: str | None
    dtype_name: str
    device: str
    level: str
    families: list[str] | None
    seed: int
    backward: bool

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def cases(self) -> list[Case]:
        return chosen_cases(self.dtype, self.level, self.families, self.backward)


def check_in_worker(job: Job) -> Report:
    """Raises `ValueError` if the function cannot be loaded."""
    cases = job.cases()
    command = [sys.executable, "-u", "-m", "flash_oracle.worker", json.dumps(asdict(job))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment)
    relay = threading.Thread(target=_relay, args=(worker.stderr,), daemon=True)
    relay.start()
    try:
        results = list(_results(worker, job, cases))
        worker.wait()
    finally:
        worker.kill()
        relay.join(timeout=1)  # a process that the function started may hold the pipe open
    return Report(results, job.dtype, job.device, job.level, job.seed)


def _results(worker: subprocess.Popen, job: Job, cases: list[Case]) -> Iterator[CaseResult[Case]]:
    messages = _messages(worker)
    refusal = next(messages, None)
    if refusal is None:
        raise ValueError(f"cannot load {job.target}: importing it {_ending(worker)}")
    if refusal:
        raise ValueError(refusal)
    remaining = iter(with_progress(cases, None))
    for case in remaining:
        if (result := next(messages, None)) is None:
            yield CaseResult(case, "failed", f"the call {_ending(worker)}")
            break
        yield result
    for case in remaining:
        yield CaseResult(case, "skipped", "not run: an earlier case ended the process")


def _messages(worker: subprocess.Popen) -> Iterator[Any]:
    assert worker.stdout is not None
    with worker.stdout as pipe:
        while pipe.peek(1):  # type: ignore[attr-defined]
            yield pickle.load(pipe)


def _ending(worker: subprocess.Popen) -> str:
    status = worker.wait()
    return f"ended the process with {f'signal {-status}' if status < 0 else f'status {status}'}"


def _relay(output: IO[bytes]) -> None:
    """Copy the worker's output to our stderr, where it cannot land in the JSON."""
    with output:
        for line in output:
            sys.stderr.write(printable(line.decode(errors="replace"), keep="\n\t"))


def _work(job: Job) -> None:
    """Send the reason why the job cannot run, or an empty string and then each case's result."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # from here on, all that the function prints goes to stderr

        def send(message: object) -> None:
            pipe.write(pickle.dumps(message))
            pipe.flush()

        try:
            fn = load(job.target, job.adapter)
            runner = Runner(fn, job.dtype, torch.device(job.device), job.seed)
        except (TypeError, ValueError) as error:
            send(str(error))
            return
        send("")
        for case in job.cases():
            send(runner.run(case))


if __name__ == "__main__":
    _work(Job(**json.loads(sys.argv[1])))
