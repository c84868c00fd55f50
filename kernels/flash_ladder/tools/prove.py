"""`flash-ladder prove`: check the kernels' PTX statically, for races and against formulas.

Each proof has a process of its own. Some change the kernel's source while it compiles.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from flash_ladder import ladder
from flash_ladder.compiling import cache
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import results
from flash_ladder.tools.workload import Workload

NOT_INSTALLED = "proofs need SentryWard and the CuTe DSL: install the `prove` extra"

_LEGEND = (
    "SentryWard is a verifier that reads a kernel's PTX and runs nothing. race_free: no schedule "
    "of that launch races or hangs. verified: that, and for any data the results equal a formula "
    "in real arithmetic. Sizes are queries x keys, for one head."
)
TIMEOUT = 1800
JOBS = min(4, os.cpu_count() or 1)  # the largest proof takes several GB

Proof = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all that have proofs")
    parser.add_argument("--quick", action="store_true", help="only those that take seconds")
    parser.add_argument("--only", default="", metavar="REGEX", help="a choice of proofs, by name")
    parser.add_argument("--list", action="store_true", help="name them, and prove nothing")
    parser.add_argument("--jobs", type=int, default=JOBS, help="proofs to run at once")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds for each")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/proofs.json")


def main(args: argparse.Namespace) -> int:
    if args.record and (args.only or args.quick):
        raise ValueError("--record takes all of a stage's proofs: leave out --only and --quick")
    names = [name for name in choose(args.stages, args.quick) if re.search(args.only, name)]
    if not names:
        raise ValueError("--only and --quick leave no proof of these stages; see --list")
    if args.list:
        print("\n".join(names))
        return 0
    proofs = attempt_all(names, args.jobs, args.timeout)
    if args.json:
        print(json.dumps({"version": results.VERSION, "proofs": proofs}, indent=1))
    else:
        Console(highlight=False).print(table(proofs))
    if args.record:
        _record(args.record / results.PROOFS, proofs)
    return 0 if all(proof["holds"] for proof in proofs) else 1


def is_available() -> bool:
    return bool(cache.toolchain() and importlib.util.find_spec("sentryward"))


def reads(stage: ladder.Stage) -> bool:
    """Whether the verifier knows the stage's instructions."""
    return not stage.hardware.uses_wgmma


def why_none(stage: ladder.Stage) -> str:
    if reads(stage):
        return "`tools/proofs/claims.py` makes no claim about it"
    return "the verifier does not read WGMMA"


def choose(stages: Sequence[str], quick: bool = False) -> list[str]:
    """The names of those stages' proofs, or of all."""
    if not is_available():
        raise KernelUnavailableError(NOT_INSTALLED)
    from flash_ladder.tools.proofs.claims import CLAIMS

    wanted = {ladder.find(name).name for name in stages}
    if lacking := wanted - {claim.stage for claim in CLAIMS.values()}:
        raise ValueError(f"{min(lacking)} has no proofs: {why_none(ladder.find(min(lacking)))}")
    chosen = (c for c in CLAIMS.values() if c.stage in wanted or not wanted)
    return [claim.name for claim in chosen if claim.quick or not quick]


def attempt_all(
    names: Sequence[str], jobs: int = JOBS, timeout: float = TIMEOUT, call: Workload | None = None
) -> list[Proof]:
    """With a `call`, the names may also be those of the claims that `proofs.values` has for it."""
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
        pending = [pool.submit(attempt, name, timeout, call) for name in names]
        with console.status("proving"):
            for count, done in enumerate(as_completed(pending), 1):
                proof = done.result()
                console.print(
                    f"[{count}/{len(names)}] {proof['stage']}: {proof['about']}: {proof['result']}"
                )
    return [each.result() for each in pending]


def attempt(name: str, timeout: float = TIMEOUT, call: Workload | None = None) -> Proof:
    from flash_ladder.tools.proofs import claims, values

    fitted = values.of(ladder.STAGES[name.partition(":")[0]], call).claims if call else []
    claim, started = (claims.CLAIMS | {c.name: c for c in fitted})[name], time.monotonic()
    verdict = claim.attempt(timeout)
    return {
        "stage": claim.stage,
        "about": claim.about,
        "is_fault": bool(claim.caught_as),
        "result": verdict.result,
        "holds": verdict.result in claim.expected,
        "findings": sorted({str(found.get("code")) for found in verdict.diagnostics}),
        "seconds": round(time.monotonic() - started),
    }


def table(proofs: Sequence[Proof]) -> Table:
    shown = Table("stage", "claim", "verdict", "s", "", box=box.SIMPLE, title_justify="left")
    shown.title = "Static proofs about the kernel"
    shown.caption, shown.caption_justify = _LEGEND, "left"
    for column in (0, 2, 4):
        shown.columns[column].no_wrap = True
    for p in proofs:
        good = "[green]caught[/]" if p["is_fault"] else "[green]holds[/]"
        about = p["about"] if p["holds"] else f"{p['about']} ({', '.join(p['findings'])})"
        outcome = good if p["holds"] else "[bold red]FAILS[/]"
        shown.add_row(p["stage"], escape(about), p["result"], str(p["seconds"]), outcome)
    return shown


def _record(path: Path, proofs: Sequence[Proof]) -> None:
    records: dict[ladder.Stage, results.Record] = {}
    for proof in proofs:
        record = records.setdefault(ladder.STAGES[proof["stage"]], {"proofs": []})
        record["proofs"].append({key: value for key, value in proof.items() if key != "stage"})
    results.update(path, records, here=versions())


def versions() -> results.Record:
    """What a static result rests on, in place of a machine."""
    return {"sentryward": importlib.metadata.version("sentryward")} | (cache.toolchain() or {})
