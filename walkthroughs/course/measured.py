"""A stage's counters, speed and accuracy: as recorded, and from a GPU here if there is one."""

import json
import subprocess
import sys
from dataclasses import replace
from typing import Any

from course.text import Text, table
from flash_ladder import ladder
from flash_ladder.tools import grid, machine, results
from flash_ladder.tools.bench import best_peer, ratio
from flash_ladder.tools.results import Record
from stage_tables import RESULTS, card, evidence, headline, in_own_unit, staleness

COUNTERS = {
    "tensor_core_percent": "Tensor cores busy, %",
    "shared_read_passes": "Shared-memory read passes",
    "bank_conflicts": "of them, bank conflicts",
    "stall_shared_memory": "Warps stalled on shared memory",
    "stall_global_memory": "Warps stalled on global memory",
    "stall_barrier": "Warps stalled on barriers",
}
DECODING_COUNTERS = {"memory_percent": "Memory bandwidth used, %", **COUNTERS}


def recorded(file: str, stage: str) -> Record:
    records = results.read(RESULTS / file)
    if stage not in records:
        raise ValueError(f"results/{file} has no record of {stage}")
    return records[stage]


def counters(stage: str) -> dict[str, float]:
    return recorded("profile.json", stage)["counters"]


def tflops(stage: str, case: str) -> float:
    return recorded(results.SPEED, stage)["tflops"][case][stage]


def profile(*stages: str) -> Text:
    """Nsight Compute's counters, side by side."""
    records = [recorded("profile.json", stage) for stage in stages]
    header = [f"`{s}`{staleness(ladder.find(s), r)}" for s, r in zip(stages, records, strict=True)]
    shown = DECODING_COUNTERS if ladder.find(stages[-1]).serves else COUNTERS
    rows = (
        [label, *(_count(record["counters"][name]) for record in records)]
        for name, label in shown.items()
    )
    cases = " and ".join(dict.fromkeys(f"`{record['case']}`" for record in records))
    caption = f"*Recorded on an {card(records[0])}, on {cases}.*"
    return replace(table(["Counter", *header], rows, caption), quoted=True)


def decoding(*stages: str, group: str = "decode") -> Text:
    """How fast each reads a cache, case by case, beside the best peer of the last one's run."""
    records = [recorded(results.SPEED, stage) for stage in stages]
    rows = []
    for case, rates in records[-1]["tflops"].items():
        if grid.group_of(case) == group:
            w, speeds = grid.named(case), (rates.get(s) or tflops(s, case) for s in stages)
            figures = (*speeds, rates[str(best_peer(rates))])
            rows.append(
                [
                    f"{w.batch} x {w.seqlen_k:,}",
                    *(f"{f * grid.unit_of(case):,.0f}" for f in figures),
                ]
            )
    header = [f"`{s}`{staleness(ladder.find(s), r)}" for s, r in zip(stages, records, strict=True)]
    caption = f"*GB/s of a 16-bit cache, recorded on an {card(records[-1])}.*"
    return replace(table(["Sequences x keys", *header, "Best peer"], rows, caption), quoted=True)


def _count(value: float) -> str:
    return f"{value / 1e6:,.1f} million" if value > 1000 else f"{value:.2f}".removesuffix(".00")


def report(stage: str) -> dict[str, Any]:
    """What `flash-ladder run` finds. It runs and times the kernel if this machine can."""
    command = [sys.executable, "-m", "flash_ladder", "run", stage, "--json"]
    chosen = ladder.find(stage)
    if chosen.serves and not machine.why_not(chosen):  # time it on decoding, as its record is
        case = grid.first_for(chosen)
        sizes = "batch", "seqlen_q", "seqlen_k", "heads", "heads_kv", "head_dim", "page_size"
        command += [f"--{size.replace('_', '-')}={getattr(case, size)}" for size in sizes]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def measure(stage: str, without_gpu: bool = True) -> Text:
    """Speed beside accuracy: as recorded, and afresh if this machine runs the stage.

    If it does not, `without_gpu` says whether to check what can be checked, which takes a while.
    """
    rows = [_as_recorded(ladder.find(stage))]
    if without_gpu or machine.why_not(ladder.find(stage), stand_in=True) is None:
        found = report(stage)
        verdicts = (f"{proof['about']}: `{proof['result']}`" for proof in found.get("proofs", []))
        rows += [
            _as_found(found),
            *(["Here: the static verifier", "", "", "", v] for v in verdicts),
        ]
    return table([f"`{stage}`", "Speed", "To parent", "To best peer", "Accuracy"], rows)


def _as_recorded(stage: ladder.Stage) -> list[str]:
    speed, parity = (
        results.read(RESULTS / f).get(stage.name) for f in (results.SPEED, results.PARITY)
    )
    if speed is None or (found := headline(stage, speed)) is None:
        return ["**Recorded:** no speed", "", "", "", evidence(stage, parity)]
    rate, mean = found
    where = f"**Recorded** on an {card(speed)}: mean of {mean.cases} cases{staleness(stage, speed)}"
    figures = rate, ratio(mean.to_parent), ratio(mean.to_best_peer)
    return [where, *figures, evidence(stage, parity)]


def _as_found(found: dict[str, Any]) -> list[str]:
    ratios = {m["name"]: float(m["ratio"]) for m in found["comparison"]["measures"]}
    errors = ", ".join(f"{name} {value:.2f}" for name, value in ratios.items())
    verdict = "passes" if found["comparison"]["passed"] else "**fails**"
    accuracy = f"{verdict}; error over bound: {errors}"
    if not found["kernel_ran"]:
        return ["Here: the torch model, with this stage's tiles", "", "", "", accuracy]
    where = f"**Measured now** on an {found['machine']['card']}: one case"
    if found["stand_in"]:
        where = f"**Run now** over a slow stand-in, on an {found['machine']['card']}"
    if (speed := found.get("speed")) is None:  # neither a stand-in nor a wrong answer gets one
        return [where, "", "", "", accuracy]
    rate = in_own_unit(ladder.find(found["stage"]), speed["tflops"][found["stage"]])
    return [where, rate, ratio(speed["to_parent"]), ratio(speed["to_best_peer"]), accuracy]
