"""Keep recorded results current through a change that leaves the compiled kernels as they were.

A result goes stale with any edit to a stage's source, though most edits, such as a new option,
compile to the same bytes for the calls that were measured. This compiles every recorded call from
the source at a git revision and from today's. Where a result is that revision's and all the bytes
agree, it gets today's fingerprint. The library that is compared holds the launch code too.
A proof whose PTX differs is attempted again, since that needs no GPU.

    python scripts/carry_results.py REVISION [STAGE ...]
"""

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.compiling import cache, fingerprint
from flash_ladder.tools import cases, grid, prove, results

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "walkthroughs/results"
FILES = (
    results.PARITY,
    "speed.json",
    "models.json",
    "mods.json",
    "options.json",
    "wide.json",
    "traces.json",
    "profile.json",
    "costs.json",
    "fp8.json",
    "training.json",
    "transformers.json",
    "sweeps.json",
    "reports.json",
    results.PROOFS,
    results.BREAKS,
)

Digests = dict[str, str]
"""A hash of what was compiled, for each case or claim."""


def cases_of(file: str, record: results.Record) -> list[str] | None:
    """The benchmark's cases that a record rests on, or None for the parity suite's."""
    if file == results.PARITY:
        return None
    if file == results.BREAKS:
        return [results.BREAKS]
    if "tflops" in record:
        return list(record["tflops"])
    return [case.name for case in grid.GRID if not case.mods and "dropout" not in case.options]


def digests(name: str, arch: str | None, timed: list[str] | None) -> Digests:
    """Of a stage's libraries for that card, or with no card of its proofs' inputs."""
    if timed == [results.BREAKS]:
        return _of_breaks(name)
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        if arch is None:
            from flash_ladder.tools.proofs.claims import CLAIMS

            claims = [claim.name for claim in CLAIMS.values() if claim.stage == name]
            return dict(zip(claims, pool.map(_of_claim, claims), strict=True))
        stage, card = ladder.STAGES[name], cards.capability_of(arch)
        calls: Sequence[Any] = [case for case in grid.GRID if case.name in (timed or ())]
        calls = cases.CASES if timed is None else calls
        specs = {c.name: c.specs(stage, card) for c in calls if c.accepted_by(stage, card)}
        distinct = list({spec for each in specs.values() for spec in each})
        list(pool.map(cache.get, filter(_is_missing, distinct)))
        return {case: " ".join(map(_of_spec, each)) for case, each in specs.items()}


def _is_missing(spec: Spec) -> bool:
    return cache.find(spec, cache.directory(), cache.toolchain()) is None


@functools.cache
def _of_spec(spec: Spec) -> str:
    return hashlib.sha256(cache.get(spec).file("so").read_bytes()).hexdigest()


def _of_claim(name: str) -> str:
    from flash_ladder.tools.proofs import baking
    from flash_ladder.tools.proofs.claims import CLAIMS

    claim = CLAIMS[name]
    with claim.change():
        baked = baking.bake(claim.launch())
    return hashlib.sha256(repr((baked.ptx, baked.description)).encode()).hexdigest()


def _of_breaks(stage: str) -> Digests:
    from flash_ladder.sm100.tmem_map import OverlapError
    from flash_ladder.tools.proofs import breaks

    def checked(broken: breaks.Break) -> object:
        try:
            baked = broken.claim.bake()
        except OverlapError as error:
            return error
        return broken.edit(baked.ptx), baked.description

    return {
        each.about: hashlib.sha256(repr(checked(each)).encode()).hexdigest()
        for each in breaks.of(stage)
    }


def at(source: Path, name: str, arch: str | None, timed: list[str] | None) -> tuple[str, Digests]:
    """A stage's fingerprint and digests, from the packages under `source`."""
    path = os.pathsep.join(str(source / folder) for folder in ("kernels", "reference"))
    command = [sys.executable, __file__, "--describe", json.dumps([name, arch, timed])]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    return json.loads(printed.splitlines()[-1])


def obstacle(record: results.Record, then: str, old: Digests, new: Digests) -> str | None:
    """Why the record cannot be carried from the source whose fingerprint was `then`."""
    if record["fingerprint"] != then:
        return "it was not recorded from that revision"
    if failing := [proof["about"] for proof in record.get("proofs", ()) if not proof["holds"]]:
        return f"{len(failing)} proofs fail, such as {failing[0]}"
    if case := record.get("case"):  # a profile is of one call's last kernel, the stage's own
        old, new = ({case: each[case].split()[-1]} for each in (old, new))
    differing = [name for name, digest in old.items() if new.get(name) != digest]
    return f"{len(differing)} differ, such as {differing[0]}" if differing else None


def prove_again(name: str, record: results.Record, old: Digests, new: Digests) -> None:
    """Bring a stage's proofs up to today's claims, keeping those that are about the same PTX."""
    changed = [claim for claim in new if old.get(claim) != new[claim]]
    proofs = {f"{name}: {proof['about']}": proof for proof in record["proofs"]}
    for claim, proof in zip(changed, prove.attempt_all(changed), strict=True):
        proofs[claim] = {key: value for key, value in proof.items() if key != "stage"}
    record["proofs"] = [proofs[claim] for claim in new]


def carry(old_source: Path, stages: list[str]) -> bool:
    all_carried = True
    for file in FILES:
        records = results.read(RESULTS / file)
        for name, record in records.items():
            if (stages and name not in stages) or not results.is_stale(name, record):
                continue
            what = name, record["machine"].get("arch"), cases_of(file, record)
            (then, old), new = at(old_source, *what), digests(*what)
            if file == results.PROOFS and record["fingerprint"] == then:
                prove_again(name, record, old, new)
                old = new
            why_not = obstacle(record, then, old, new)
            print(f"{file}, {name}: {why_not or 'carried'}", flush=True)
            all_carried &= why_not is None
            if why_not is None:
                record.setdefault("first_fingerprint", record["fingerprint"])
                record["fingerprint"] = fingerprint.of_stage(ladder.STAGES[name])
                results.write(RESULTS / file, records)
    return all_carried


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", nargs="?", default="HEAD", help="where the results were fresh")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument("--describe", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.describe:
        name, arch, timed = args.describe
        print(json.dumps([fingerprint.of_stage(ladder.STAGES[name]), digests(name, arch, timed)]))
        return 0
    archive = subprocess.run(["git", "archive", args.revision], cwd=ROOT, capture_output=True)
    if archive.returncode:
        parser.error(f"git cannot read {args.revision}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return 0 if carry(Path(folder), [ladder.find(name).name for name in args.stages]) else 1


if __name__ == "__main__":
    sys.exit(main())
