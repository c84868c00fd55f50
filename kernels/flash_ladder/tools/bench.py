"""`flash-ladder bench`: time stages beside the peers, on the grid, in one process."""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from flash_ladder import api, ladder
from flash_ladder.tools import fa3, fa4, grid, machine, peers, results, timing
from flash_ladder.tools.timing import Contender
from flash_ladder.tools.workload import Inputs, Workload, stage_argument

Rates = dict[str, float]
"""TFLOP/s on one case, by stage or peer."""
Peers = Callable[[Workload, Inputs, bool], dict[str, Contender]]
"""Such as `peers.contenders`."""
INVARIANT = ", batch_invariant"
"""Follows a stage's name, for its rate with that option."""
FA3_E4M3 = "fa3, e4m3"
"""FlashAttention-3 on the e4m3 data themselves. The peers proper get them in 16 bits."""


def measure(workload: Workload, stages: Sequence[ladder.Stage], seed: int = 0) -> dict[str, float]:
    """Milliseconds, by stage or peer. Beside e4m3, the peers and a parent get it widened."""
    everyone = entrants(workload, stages, peers.contenders, seed)
    checked = comparable(everyone, stages)
    peers.check_agreement(workload.name, checked, drops="dropout" in workload.options)
    return timing.median_ms({name: contender.run for name, contender in everyone.items()})


def entrants(
    workload: Workload, stages: Sequence[ladder.Stage], peers_of: Peers, seed: int = 0
) -> dict[str, Contender]:
    """The stages and then the peers, each run once on the same inputs."""
    (backward,) = {stage.is_backward for stage in stages}
    inputs = workload.inputs("cuda", seed)

    def contender(stage: ladder.Stage, inputs: Inputs) -> Contender:
        # On a model's shapes, a top backward hands calls over as it does when it is not named.
        named = stage.partner if backward and stage.top and grid.is_model(workload) else stage
        return Contender.of(attend_with(named, inputs.traced().options), inputs, backward)

    everyone = {stage.name: contender(stage, inputs) for stage in stages}
    if grid.group_of(workload.name) == "serve":
        invariant = replace(inputs, options=inputs.options | {"batch_invariant": True})
        everyone |= {stage.name + INVARIANT: contender(stage, invariant) for stage in stages}
    if inputs.q.itemsize == 1 and (theirs := fa3.contender(peers.unpaged(inputs))):
        everyone[FA3_E4M3] = theirs
    if workload.e4m3:
        workload, inputs = workload.widened(inputs)
        parents = {ladder.STAGES[stage.parent] for stage in stages if stage.parent}
        everyone |= {p.name: contender(p, inputs) for p in parents if workload.accepted_by(p)}
    return everyone | peers_of(workload, inputs, backward)


def comparable(
    everyone: dict[str, Contender], stages: Sequence[ladder.Stage]
) -> dict[str, Contender]:
    """Those whose results must agree."""
    coarser = {stage.name for stage in stages if stage.rounds_P_to_e4m3}  # parity checks these
    return {name: each for name, each in everyone.items() if name not in {*coarser, FA3_E4M3}}


def attend_with(stage: ladder.Stage, options: dict[str, Any]) -> Callable[..., Tensor]:
    return lambda q, k, v: api.attention(q, k, v, stage_argument(stage), **options)[0]


def to_rates(workload: Workload, backward: bool, times: dict[str, float]) -> Rates:
    flops = workload.flops(backward)
    return {name: flops / ms / 1e9 for name, ms in times.items()}


def best_peer(rates: Rates) -> str | None:
    return max(rates.keys() & peers.ALL_NAMES, key=rates.__getitem__, default=None)


@dataclass(frozen=True)
class Summary:
    """Geometric means over the cases that a stage ran, of some groups."""

    cases: int
    tflops: float
    to_parent: float | None
    to_best_peer: float | None
    worst_to_best_peer: float | None
    to_fa2: float | None

    @staticmethod
    def of(
        stage: ladder.Stage, by_case: dict[str, Rates], groups: Sequence[str] = grid.HEADLINE_GROUPS
    ) -> "Summary | None":
        rows = [
            r for name, r in by_case.items() if grid.group_of(name) in groups and stage.name in r
        ]
        # On the models' cases a parent hands calls over, so its time may be this stage's own.
        beside_parent = [
            r for r in rows if stage.parent in r and groups[0] not in grid.MODEL_GROUPS
        ]
        to_parent = [r[stage.name] / r[str(stage.parent)] for r in beside_parent]
        to_peer = [r[stage.name] / r[peer] for r in rows if (peer := best_peer(r))]
        to_fa2 = [r[stage.name] / r["fa2"] for r in rows if "fa2" in r]
        if not rows:
            return None
        return Summary(
            cases=len(rows),
            tflops=statistics.geometric_mean(r[stage.name] for r in rows),
            to_parent=statistics.geometric_mean(to_parent) if to_parent else None,
            to_best_peer=statistics.geometric_mean(to_peer) if to_peer else None,
            worst_to_best_peer=min(to_peer, default=None),
            to_fa2=statistics.geometric_mean(to_fa2) if to_fa2 else None,
        )


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="default: all that the card runs"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="a choice of cases, by name")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--record", type=Path, metavar="DIR", help="update the speeds in DIR")


def main(args: argparse.Namespace) -> int:
    stages = machine.stages(args.stages)
    chosen = [case for case in grid.GRID if re.search(args.only, case.name)]
    if not any(grid.is_timed_on(stage, case) for case in chosen for stage in stages):
        raise ValueError(f"--only {args.only!r} matches no case of these stages")
    files = {file_of(grid.group_of(case.name)) for case in chosen}
    if args.record and chosen != [c for c in grid.GRID if file_of(grid.group_of(c.name)) in files]:
        raise ValueError(
            "--record takes all the cases of a file of results, or none of them: "
            f"--only {args.only!r} picks just some"
        )
    errors = Console(stderr=True)
    for name, is_here in (("fa3", fa3.module_name()), ("fa4", fa4.version())):
        if not is_here:
            errors.print(f"{peers.NAMES[name]} is not installed, so it is left out.")

    records: dict[ladder.Stage, results.Record] = {}
    for backward in sorted({stage.is_backward for stage in stages}):
        group, by_case = [stage for stage in stages if stage.is_backward == backward], {}
        for case in track(chosen, "timing", console=errors, transient=True):
            if able := [stage for stage in group if grid.is_timed_on(stage, case)]:
                by_case[case.name] = to_rates(case, backward, measure(case, able))
        records |= {stage: _record(stage, by_case) for stage in group}
        if args.record:
            save(args.record, group, by_case)
        if not args.json:
            _print(group, by_case)
    if args.json:
        print(results.dumps(results.stamped(records)), end="")
    return 0


def file_of(group: str) -> str:
    """The file of results that holds that group of cases."""
    if group in grid.MOD_GROUPS:
        return results.MODS
    if group in grid.WIDE_GROUPS:
        return results.WIDE
    if group == "options":
        return results.OPTIONS
    return results.MODELS if group in grid.MODEL_GROUPS else results.SPEED


def save(folder: Path, stages: Sequence[ladder.Stage], by_case: dict[str, Rates]) -> None:
    for file in results.SPEEDS:
        its = {name: r for name, r in by_case.items() if file_of(grid.group_of(name)) == file}
        records = {stage: _record(stage, its) for stage in stages}
        if timed := {stage: record for stage, record in records.items() if record["tflops"]}:
            results.update(folder / file, timed)


def _record(stage: ladder.Stage, by_case: dict[str, Rates]) -> results.Record:
    """A stage's figures, with those of its parent and its peers from the same run."""
    kept = {stage.name, stage.name + INVARIANT, stage.parent, FA3_E4M3, *peers.ALL_NAMES}
    tflops = {
        case: {name: float(f"{rate:.4g}") for name, rate in rates.items() if name in kept}
        for case, rates in by_case.items()
        if stage.name in rates and grid.is_timed_on(stage, grid.named(case))  # not just as a parent
    }
    return {"flash-attn-4": fa4.version(), "tflops": tflops}


def _print(stages: Sequence[ladder.Stage], by_case: dict[str, Rates]) -> None:
    names = [*(stage.name for stage in stages), *peers.ALL_NAMES]
    headers = [name.replace("_", "\n", 2) for name in names]
    title = f"TFLOP/s, or for decoding GB/s of a 16-bit cache, on {machine.describe()['card']}"
    cases = Table("case", *headers, title=title, box=None)
    for case, rates in by_case.items():
        unit = grid.unit_of(case)
        cases.add_row(case, *(f"{rates[n] * unit:.0f}" if n in rates else "-" for n in names))

    headers = ["stage", "groups", "cases", "TFLOP/s", "to parent", "to best peer", "worst case"]
    means = Table(*headers, "to fa2", title="Geometric means", box=None)
    others = dict.fromkeys((grid.group_of(n),) for n in by_case if not grid.is_headline(n))
    for groups, stage in itertools.product((grid.HEADLINE_GROUPS, *others), stages):
        if s := Summary.of(stage, by_case, groups):
            ratios = map(ratio, (s.to_parent, s.to_best_peer, s.worst_to_best_peer, s.to_fa2))
            means.add_row(stage.name, ", ".join(groups), str(s.cases), f"{s.tflops:.0f}", *ratios)
    Console(width=200).print(cases, "", means)
