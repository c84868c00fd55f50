"""`flash-ladder breaks`: break the SM100 stages on purpose, and see which static check objects.

`proofs.breaks` has the breaks and the checks. A break changes the kernel only while it compiles, so
they compile here, one at a time, while the verifier's processes run beside that.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from flash_ladder import ladder
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import prove, results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all SM100 stages")
    parser.add_argument("--only", default="", metavar="REGEX", help="a choice of breaks, by name")
    parser.add_argument("--list", action="store_true", help="name them, and check nothing")
    parser.add_argument("--jobs", type=int, default=prove.JOBS, help="breaks to check at once")
    parser.add_argument("--timeout", type=float, default=prove.TIMEOUT, help="seconds for each")
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/breaks.json")


def main(args: argparse.Namespace) -> int:
    if not prove.is_available():
        raise KernelUnavailableError(prove.NOT_INSTALLED)
    if args.record and args.only:
        raise ValueError("--record takes all of a stage's breaks: leave out --only")
    from flash_ladder.tools.proofs import breaks

    stages = list(dict.fromkeys(ladder.find(name).name for name in args.stages)) or breaks.STAGES
    if others := [name for name in stages if name not in breaks.STAGES]:
        raise ValueError(f"{others[0]} has no breaks: choose {ladder.either(breaks.STAGES)}")
    chosen = [
        (s, each) for s in stages for each in breaks.of(s) if re.search(args.only, each.about)
    ]
    if not chosen:
        raise ValueError("--only leaves no break of these stages; see --list")
    if args.list:
        print("\n".join(f"{stage}: {each.about}" for stage, each in chosen))
        return 0

    records: dict[ladder.Stage, results.Record] = {}
    with ThreadPoolExecutor(args.jobs) as pool:
        pending = [(stage, pool.submit(attempt, each, args.timeout)) for stage, each in chosen]
        for stage, future in pending:
            found = future.result()
            print(f"{stage}: {found['about']}: {in_words(found)}", flush=True)
            records.setdefault(ladder.STAGES[stage], {"breaks": []})["breaks"].append(found)
    if args.record:
        results.update(args.record / results.BREAKS, records, here=prove.versions())
    return 0 if all(each["holds"] for r in records.values() for each in r["breaks"]) else 1


def attempt(broken: Any, timeout: float) -> dict[str, Any]:
    """A break holds if a check catches it. One that is no fault holds if the verifier agrees."""
    started = time.monotonic()
    check, finding = broken.attempt(timeout)
    return {
        "about": broken.about,
        "check": check,
        "finding": finding,
        "harmless": broken.harmless,
        "holds": finding == "race_free" if broken.harmless else check is not None,
        "seconds": round(time.monotonic() - started),
    }


def in_words(found: dict[str, Any]) -> str:
    if not found["holds"]:
        return f"{'NOT HARMLESS' if found['harmless'] else 'NOT CAUGHT'} ({found['finding']})"
    if found["harmless"]:
        return f"no fault, since {found['harmless']}"
    return f"caught by {found['check']} ({found['finding']})"
