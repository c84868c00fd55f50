"""`flash-ladder parity`: hold each stage against the oracle on every case that it accepts.

Each stage runs in a process of its own, under a time limit: a wrong barrier hangs, and a wrong
address ruins the CUDA context.
"""

import argparse
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flash_oracle
from flash_ladder import api, cards, ladder
from flash_ladder.runtime import launch as launching
from flash_ladder.runtime import plan, verdicts
from flash_ladder.runtime.options import Tables
from flash_ladder.tools import cases, machine, results
from flash_ladder.tools.parity_case import ParityCase
from flash_ladder.tools.workload import FOR_CHECKING, Inputs, stage_argument
from flash_oracle.capturing import captured_by

FOR_SANITIZER = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
"""Without torch's cache each tensor is an allocation of its own, with edges to check."""


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Make `torch.empty` fill with NaN, so that an element which no kernel writes cannot pass."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # turns on `fill_uninitialized_memory`
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def launch(stage: ladder.Stage, inputs: Inputs) -> tuple[launching.Results, dict[str, Any] | None]:
    """`attention`'s results, and for a backward stage the gradients by name."""
    learned = {name: t for name in ("sink", "bias") if (t := inputs.options.get(name)) is not None}
    leaves = {
        f"d{name}": t.detach().requires_grad_(stage.is_backward)
        for name, t in (dict(zip("qkv", inputs.qkv, strict=True)) | learned).items()
    }
    options = FOR_CHECKING | inputs.options | {name: leaves[f"d{name}"] for name in learned}
    with poisoned(), torch.set_grad_enabled(stage.is_backward):
        qkv = leaves["dq"], leaves["dk"], leaves["dv"]
        result = api.attention(*qkv, stage_argument(stage), **options)
        if not stage.is_backward:
            return result, None
        seeds = [inputs.dout] if inputs.dlse is None else [inputs.dout, inputs.dlse]
        score_mod = inputs.options.get("score_mod")
        captured = captured_by(score_mod, inputs.q.device) if score_mod else []
        found = torch.autograd.grad(result[: len(seeds)], [*leaves.values(), *captured], seeds)
        grads = dict(zip(leaves, found, strict=False)) | {"dcaptured": found[len(leaves) :]}
        result = tuple(each.detach() for each in result)
        return result, grads | _sum_odo(stage, inputs, result[0], result[1])


def backward_call(stage: ladder.Stage, inputs: Inputs) -> launching.Launcher:
    """For running the backward's kernels one at a time."""
    made, tables = planned(stage, inputs)
    return launching.Launcher(made, *inputs.qkv, tables)


def planned(stage: ladder.Stage, inputs: Inputs) -> tuple[plan.Plan, Tables]:
    tables, options = inputs.parsed(stage)
    return plan.get(*inputs.qkv, tables, options, stage.is_backward), tables


def _sum_odo(stage: ladder.Stage, inputs: Inputs, out: Tensor, lse: Tensor) -> dict[str, Tensor]:
    """The first kernel's result, where it lies in the same rows as LSE."""
    call = backward_call(stage, inputs)
    if call.plan.varlen or not call.plan.has_queries:
        return {}
    statistics = launching.preprocess(call, out, lse, inputs.dout, None).statistics
    return {"sum_odo": statistics[:, :, 1, : lse.shape[-1]]}


def check(stage: ladder.Stage, inputs: Inputs) -> flash_oracle.Comparison:
    return judge(stage, *launch(stage, inputs), inputs)


def fault(stage: ladder.Stage, case: ParityCase, device: str) -> str | None:
    """Run the stage on the case, and say what is wrong with its results, if anything."""
    if not case.needs_runner:
        report = check(stage, case.inputs(device))
        needed = {"out", "lse", *(("dq", "dk", "dv") if stage.is_backward else ())}
        complete = needed <= {measure.name for measure in report.measures}
        return None if report.passed and complete else str(report)
    attend = functools.partial(api.attention, stage=stage_argument(stage), **FOR_CHECKING)
    recipe = replace(case.recipe, loss="out" if stage.is_backward else None)
    result = recipe.run(attend, case.dtype, device)
    # NaN behind the mask reaches other rows in any plain P @ V, so there advice is a pass.
    allowed = ("passed", "advice") if recipe.inputs == "masked_nan" else ("passed",)
    return None if result.status in allowed else str(result)


def judge(
    stage: ladder.Stage, result: launching.Results, grads: object, inputs: Inputs
) -> flash_oracle.Comparison:
    if stage.block_scaled:
        quantize_q = inputs.options.get("quantize_q", False)
        return flash_oracle.fp8.mx_compare(
            result, *inputs.qkv, quantize_q=quantize_q, **inputs.math_options
        )
    backward: dict[str, Any] = (
        {} if grads is None else {"dout": inputs.dout, "dlse": inputs.dlse, "grads": grads}
    )
    return flash_oracle.compare(result, *inputs.qkv, **(backward | inputs.math_options))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="default: all that the card runs"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="a choice of cases, by name")
    parser.add_argument(
        "--sanitize",
        action="append",
        default=[],
        choices=("memcheck", "racecheck"),
        help="run the cases again under this tool of compute-sanitizer",
    )
    parser.add_argument("--jobs", type=int, default=1, help="stages to run at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each stage")
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/parity.json")


def main(args: argparse.Namespace) -> int:
    stages = machine.stages(args.stages, stand_in=True)
    if args.record and args.only:
        raise ValueError("--record takes the whole suite, so it cannot go with --only")
    if args.sanitize and not shutil.which("compute-sanitizer"):
        raise ValueError("--sanitize needs compute-sanitizer, from the CUDA toolkit, on the PATH")
    if not any(re.search(args.only, case.name) for s in stages for case in cases.for_stage(s)):
        raise ValueError(f"--only {args.only!r} matches no case of these stages")
    with ThreadPoolExecutor(args.jobs) as pool:
        records = list(pool.map(lambda stage: _examine(stage, args), stages))
    if args.record:
        _record(args.record / results.PARITY, dict(zip(stages, records, strict=True)))
    for stage, record in zip(stages, records, strict=True):
        if record["passed"] and not args.only:
            note_pass(stage)
    clean = all(found["clean"] for record in records for found in record["sanitized"].values())
    return 0 if clean and all(record["passed"] for record in records) else 1


def note_pass(stage: ladder.Stage) -> None:
    """The stage passed the whole suite, so `stage=None` need not check its kernels on this card."""
    if (arch := cards.arch_of(torch.cuda.get_device_capability())) != verdicts.TESTED_ARCH:
        verdicts.note_parity_pass(stage, arch)


def _record(path: Path, records: dict[ladder.Stage, results.Record]) -> None:
    """A sanitizer that was not run this time keeps its finding for the same source and card."""
    earlier, here, merged = results.read(path), machine.describe()["card"], {}
    for stage, record in records.items():
        old = earlier.get(stage.name)
        same = old and not results.is_stale(stage.name, old) and old["machine"]["card"] == here
        kept = old["sanitized"] if old and same else {}
        merged[stage] = record | {"sanitized": kept | record["sanitized"]}
    results.update(path, merged)


def command_for(
    stage: ladder.Stage, mode: str, only: str = "", sanitizer: str = "compute-sanitizer"
) -> list[str]:
    """What runs a stage's cases. `mode` is "compare", or a tool of the sanitizer."""
    worker = [sys.executable, "-m", __name__, stage.name, only, mode]
    if mode == "compare":
        return worker
    ours = ["--kernel-name", "kns=kernel_cutlass", "--print-limit", "5"]
    return [sanitizer, "--tool", mode, "--error-exitcode", "1", *ours, *worker]


def cases_done(log: str) -> int:
    """How many cases that command passed or, under the sanitizer, launched."""
    return log.count("\nPASS ") + log.count("\nLAUNCHED")


def trouble_in(log: str) -> str:
    """What that command printed, less the cases that went well."""
    return re.sub(r"case .*\n(PASS|LAUNCHED).*\n", "", log)


def _examine(stage: ladder.Stage, args: argparse.Namespace) -> dict[str, Any]:
    name = stage.name + " (stand-in)" * machine.stands_in(stage)
    passed, log = _run(command_for(stage, "compare", args.only), args.timeout)
    record: dict[str, Any] = {"passed": passed, "cases": cases_done(log), "sanitized": {}}
    _report(f"{name}: {record['cases']} cases passed", passed, log)
    for tool in args.sanitize:
        clean, log = _run(command_for(stage, tool, args.only), args.timeout, **FOR_SANITIZER)
        count = cases_done(log)
        record["sanitized"][tool] = {"clean": clean, "cases": count}
        _report(f"{name}: {tool} on {count} cases", clean, log)
    return record


def _run(command: list[str], timeout: float, **environment: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            env=os.environ | environment,
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode()}\nstopped after {timeout:g} s"
    return done.returncode == 0, done.stdout.decode()


def _report(title: str, good: bool, log: str) -> None:
    print(f"{title}: ok" if good else f"{title}: FAILED\n{trouble_in(log)}", flush=True)


def _work(name: str, only: str, mode: str) -> int:
    stage, failed = ladder.STAGES[name], False
    choose = cases.to_racecheck if mode == "racecheck" else cases.for_stage
    for case in choose(stage, torch.cuda.get_device_capability()):
        if not re.search(only, case.name):
            continue
        print("case", case.name, flush=True)
        if mode != "compare":
            launch(stage, case.inputs("cuda"))
            torch.cuda.synchronize()
            print("LAUNCHED", flush=True)
        else:
            wrong = fault(stage, case, "cuda")
            print(wrong or f"PASS {case.name}", flush=True)
            failed |= wrong is not None
        torch.cuda.empty_cache()  # a few cases take gigabytes, and other jobs may share the card
    return int(failed)


if __name__ == "__main__":
    sys.exit(_work(*sys.argv[1:]))
