"""A stage's counters, speed and accuracy: as recorded, and from a GPU here if there is one."""

import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from course.text import Text, table
from flash_ladder import ladder
from flash_ladder.tools import grid, machine, prove, results
from flash_ladder.tools.bench import INVARIANT, best_peer, ratio
from flash_ladder.tools.results import Record
from flash_ladder.tools.speeds import RESULTS, card, headline, in_own_unit, own_speeds, staleness
from profile_stages import METRICS
from stage_tables import how_run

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


def gains(stage: str) -> Text:
    """The recorded speed over the parent's, at 4,096 tokens with no mask, for two head dims."""
    found, record = ladder.find(stage), recorded(results.SPEED, stage)
    rows = []
    for dim, case in grid.one_for_each_dim("full").items():
        rates = record["tflops"][case]
        rows.append([dim, ratio(rates[stage] / rates[found.parent])])
    header = ["Dim", f"`{stage}` to `{found.parent}`{staleness(found, record)}"]
    caption = f"*Recorded on an {card(record)}, at 4,096 tokens with no mask.*"
    return replace(table(header, rows, caption), quoted=True)


def by_dim(*stages: str, mask: str = "full") -> Text:
    """The recorded speeds on one problem for each head dim, which a mean would blur together."""
    records = {stage: recorded(results.SPEED, stage) for stage in stages}
    cases = grid.one_for_each_dim(mask)
    rows = (
        [heading(stage, record), *(f"{tflops(stage, case):.0f}" for case in cases.values())]
        for stage, record in records.items()
    )
    cards = " and ".join(sorted(set(map(card, records.values()))))
    masked = "no mask" if mask == "full" else f"a {mask} mask"
    caption = f"*TFLOP/s, recorded on an {cards}, at 4,096 tokens with {masked}.*"
    header = ["Stage", *(f"Dim {dim}" for dim in cases)]
    return replace(table(header, rows, caption), quoted=True)


def by_case(stage: str) -> Text:
    """Each recorded case of a stage, beside its parent and the best peer of the same run."""
    parent, record = ladder.find(stage).parent, recorded(results.SPEED, stage)
    rows = (
        [f"`{case}`", *(f"{rates[name]:,.0f}" for name in (parent, stage, best_peer(rates)))]
        for case, rates in record["tflops"].items()
    )
    header = ["Case", f"`{parent}`", heading(stage, record), "Best peer"]
    return replace(table(header, rows, f"*TFLOP/s, recorded on an {card(record)}.*"), quoted=True)


def on_models(names: Sequence[str], *stages: str) -> Text:
    """The recorded speeds on those of the models' cases whose names hold one of `names`."""
    records = [recorded(results.MODELS, stage) for stage in stages]
    rows = [
        [
            f"`{case}`",
            *(
                f"{record['tflops'][case][stage]:,.0f}"
                for stage, record in zip(stages, records, strict=True)
            ),
            f"{rates[best_peer(rates)]:,.0f}",
        ]
        for case, rates in records[0]["tflops"].items()
        if any(name in case for name in names)
    ]
    header = ["Case", *map(heading, stages, records), "Best peer"]
    return replace(
        table(header, rows, f"*TFLOP/s, recorded on an {card(records[0])}.*"), quoted=True
    )


def profile(*stages: str) -> Text:
    """Nsight Compute's counters, side by side."""
    records = [recorded("profile.json", stage) for stage in stages]
    header = map(heading, stages, records)
    shown = DECODING_COUNTERS if ladder.find(stages[-1]).serves else COUNTERS
    rows = (
        [label, *(count(record["counters"][name]) for record in records), wrapped(METRICS[name])]
        for name, label in shown.items()
    )
    cases = " and ".join(dict.fromkeys(f"`{record['case']}`" for record in records))
    caption = f"*Recorded on an {card(records[0])}, on {cases}.*"
    return replace(table(["Counter", *header, "Its name in `ncu`"], rows, caption), quoted=True)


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
    header = map(heading, stages, records)
    caption = f"*GB/s of a 16-bit cache, recorded on an {card(records[-1])}.*"
    return replace(table(["Sequences x keys", *header, "Best peer"], rows, caption), quoted=True)


def serving(names: Sequence[str], *stages: str, invariant: bool = False) -> Text:
    """The recorded times of a server's batches, beside the best peer of the last stage's run.

    With `invariant`, the last stage has a second column, for `batch_invariant=True`.
    """
    cases = [grid.named(f"serve-{name}") for name in names]
    records, last = results.read(RESULTS / results.MODELS), stages[-1]
    for stage in stages:
        if any(case.name not in records.get(stage, {}).get("tflops", {}) for case in cases):
            return Text(f"*No time of `{stage}` on these batches has been recorded.*", quoted=True)
    rows = []
    for name, case in zip(names, cases, strict=True):
        rates = records[last]["tflops"][case.name]
        figures = [records[stage]["tflops"][case.name][stage] for stage in stages]
        figures += [rates[last + INVARIANT]] if invariant else []
        figures.append(rates[str(best_peer(rates))])
        rows.append([f"`{name}`", *(f"{case.flops() / rate / 1e6:,.1f}" for rate in figures)])
    header = [heading(stage, records[stage]) for stage in stages]
    header += ["with `batch_invariant`"] if invariant else []
    caption = f"*Microseconds, so less is better. Recorded on an {card(records[last])}.*"
    return replace(table(["Batch", *header, "Best peer"], rows, caption), quoted=True)


def wide(*stages: str) -> Text:
    """The last stage's recorded cases, beside the other stages and the best peer of its run."""
    records, last = results.read(RESULTS / results.WIDE), stages[-1]
    if last not in records:
        return Text(f"*No speed of `{last}` has been recorded.*", quoted=True)
    timed, rows = [stage for stage in stages if stage in records], []
    for case, rates in records[last]["tflops"].items():
        figures = [rates.get(s) or records[s]["tflops"].get(case, {}).get(s) for s in timed]
        figures.append(rates.get(best_peer(rates)))
        rows.append([f"`{case}`", *(f"{figure:,.0f}" if figure else "" for figure in figures)])
    header = ["Case", *(heading(stage, records[stage]) for stage in timed), "Best peer"]
    caption = f"*TFLOP/s, recorded on an {card(records[last])}. An empty cell was not timed.*"
    return replace(table(header, rows, caption), quoted=True)


def heading(stage: str, record: Record) -> str:
    return f"`{stage}`{staleness(ladder.find(stage), record)}"


def wrapped(metric: str) -> str:
    """A counter's name in small type, with places at which a narrow page may break it."""
    return "<small>" + re.sub(r"(_+)", r"\1<wbr>", metric).replace("_", r"\_") + "</small>"


def count(value: float) -> str:
    return f"{value / 1e6:,.1f} million" if value > 1000 else f"{value:.2f}".removesuffix(".00")


def report(stage: str) -> dict[str, Any]:
    """What `flash-ladder run` finds, on a machine that can run the stage or its stand-in."""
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


def measure(stage: str) -> Text:
    """Speed beside accuracy: as recorded, and afresh if this machine runs the stage.

    If it does not, nothing is checked, and the last row says so. Proofs would take minutes, and
    the torch model says nothing about the kernel.
    """
    chosen = ladder.find(stage)
    obstacle = machine.why_not(chosen, stand_in=True)
    here = _not_run(chosen, obstacle) if obstacle else _as_found(report(stage))
    header = [f"`{stage}`", "Speed", "To parent", "To best peer", "What was checked of the kernel"]
    rows = [_as_recorded(chosen), *_as_proved(chosen), here]
    return replace(table(header, rows), quoted=obstacle is not None)


def _as_recorded(stage: ladder.Stage) -> list[str]:
    speed, parity = own_speeds().get(stage), results.read(RESULTS / results.PARITY).get(stage.name)
    if speed is None or (found := headline(stage, speed)) is None:
        return ["**Recorded:** no speed", "", "", "", _as_tested(stage, parity)]
    rate, mean = found
    where = f"**Recorded** on an {card(speed)}: mean of {mean.cases} cases{staleness(stage, speed)}"
    figures = rate, ratio(mean.to_parent), ratio(mean.to_best_peer)
    return [where, *figures, _as_tested(stage, parity)]


def _as_tested(stage: ladder.Stage, parity: Record | None) -> str:
    if parity is None:
        return how_run(stage, parity)
    verdict = "match" if parity["passed"] else "**do not all match**"
    where = f"on an {card(parity)}: {how_run(stage, parity)}"
    return f"{parity['cases']} cases {verdict} the reference, {where}"


def _as_proved(stage: ladder.Stage) -> list[list[str]]:
    """A row for the recorded proofs, if the stage has any. Those of planted faults do not count."""
    record = results.read(RESULTS / results.PROOFS).get(stage.name)
    if record is None:
        return []
    verdicts = Counter(proof["result"] for proof in record["proofs"] if not proof["is_fault"])
    values, races = verdicts["verified"] or "none", verdicts["race_free"] or "none"
    found = f"proofs on small problems: {values} of values, and {races} of races and hangs alone"
    if not all(proof["holds"] for proof in record["proofs"]):
        found = "**a proof fails**"
    return [[f"**Recorded** by the static verifier{staleness(stage, record)}", "", "", "", found]]


def _not_run(stage: ladder.Stage, obstacle: str) -> list[str]:
    found = "its values were **not checked** here"
    if prove.reads(stage):
        found += f"; `flash-ladder run {stage.name} --prove` runs its proofs"
    else:
        found += f", and it has no proofs: {prove.why_none(stage)}"
    return [f"**Not run** here: {obstacle}", "", "", "", found]


def _as_found(found: dict[str, Any]) -> list[str]:
    assert found["kernel_values"] == "compared", "otherwise the comparison is the torch model's"
    ratios = {m["name"]: float(m["ratio"]) for m in found["comparison"]["measures"]}
    errors = ", ".join(f"{name} {value:.2f}" for name, value in ratios.items())
    verdict = "match the reference" if found["comparison"]["passed"] else "are **wrong**"
    subject = "the stand-in's" if found["stand_in"] else "its"
    accuracy = f"{subject} values {verdict}; error over bound: {errors}"
    where = f"**Measured now** on an {found['machine']['card']}: one case"
    if found["stand_in"]:
        where = f"**Run now** over a slow stand-in, on an {found['machine']['card']}"
    if (speed := found.get("speed")) is None:  # neither a stand-in nor a wrong answer gets one
        return [where, "", "", "", accuracy]
    rate = in_own_unit(ladder.find(found["stage"]), speed["tflops"][found["stage"]])
    return [where, rate, ratio(speed["to_parent"]), ratio(speed["to_best_peer"]), accuracy]
