"""Record the traces, the profiler's reports and the sweep that the course shows with no GPU."""

import argparse
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flash_ladder import ladder
from flash_ladder.tools import grid, machine, results
from flash_ladder.tools.experiments import counters, sweep, timeline
from flash_ladder.tools.experiments.trial import Trial
from flash_ladder.tools.workload import Workload

Records = dict[ladder.Stage, results.Record]

D64, D128 = (grid.named(f"dense-b4-q4096-k4096-{s}-full") for s in ("h32x32-d64", "h16x16-d128"))
DECODE = grid.named("decode-b128-q1-k4096-h32x8-d128-full")
CROSS = Workload("cross", 1, 1024, 8192, 17, 17, 128)


def trial(stage: str, workload: Workload, **tuning: float) -> Trial:
    return Trial(ladder.find(stage), workload, tuple(tuning.items()))


TRACED = (
    *(f"sm90_fwd_{idea}" for idea in ("wgmma", "specialized", "pingpong", "overlap")),
    *("sm90_fwd_lpt", "sm90_fwd_persistent", "sm90_fwd"),
    *("sm90_bwd_basic", "sm90_bwd_reduce", "sm90_bwd_overlap", "sm90_bwd"),
)
KEPT_CYCLES = 130_000  # enough for a persistent CTA to start its second work tile

REPORTED = {
    "usual": trial("sm90_fwd_overlap", D128),
    "17 heads": trial("sm90_fwd_overlap", CROSS),
    "16 heads": trial("sm90_fwd_overlap", replace(CROSS, heads=16, heads_kv=16)),
    "long tiles": trial("sm80_fwd", D128, tile_k=128),
    "short tiles": trial("sm80_fwd", D128),
    "decoding": trial("sm90_fwd_serving", DECODE),
    "dim 32": trial("sm90_fwd", replace(D64, head_dim=32)),
    "dim 128": trial("sm90_fwd", D128),
}
SECTIONS = ("SpeedOfLight", "SchedulerStats", "LaunchStats", "Occupancy")

SWEPT = {
    "sm90_fwd_overlap": ("tile_q=128,192,256", "tile_k=64,128"),
    "sm90_fwd_wgmma": ("tile_q=128",),
    "sm90_fwd_specialized": ("tile_q=128",),
}


def traces(stages: Sequence[str]) -> Records:
    """Of the warps that load, and of the first of each warpgroup, whose four move together."""
    records: Records = {}
    for name in stages:
        spans, slowdown = timeline.record(trial(name, D128))
        warps = {
            warp
            for warp, site, *_ in spans
            if site.kind == "load" or (site.kind == "GEMM" and warp % 4 == 0)
        }
        kept = [span for span in spans if span.warp in warps and span.start < KEPT_CYCLES]
        sites = list(dict.fromkeys(span.site for span in kept))
        by_warp = defaultdict(list)
        for warp, site, start, end in kept:
            by_warp[warp].append(f"{sites.index(site)},{start},{end}")
        records[ladder.find(name)] = {
            "case": D128.name,
            "slowdown": round(slowdown, 3),
            "sites": [[site.kind, site.call] for site in sites],
            "spans": {warp: " ".join(each) for warp, each in by_warp.items()},
        }
    return records


def reports() -> Records:
    """Each kernel's counters, and its details page as `ncu` prints it."""
    trials = list(REPORTED.values())
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/report.ncu-rep"
        options = "--export", saved, "--apply-rules", "no", *(f"--section={s}" for s in SECTIONS)
        found = counters.read(trials, *options)
        details = subprocess.check_output(["ncu", "--import", saved], text=True)
    records: Records = defaultdict(lambda: {"reports": {}})
    for index, (name, each) in enumerate(REPORTED.items()):
        page = details[details.index(counters.range_name(index)) :]
        sections = re.findall(r"^ *Section: .*?\n\n", page + "\n\n", re.DOTALL | re.MULTILINE)
        own = [section for section in sections if "Command line" not in section][: len(SECTIONS)]
        lines = [line.removeprefix("    ") for section in own for line in section.splitlines()]
        records[each.stage]["reports"][name] = {"counters": found[index], "details": lines}
    return records


def sweeps() -> Records:
    records: Records = {}
    for name, settings in SWEPT.items():
        plain = trial(name, D64)
        trials = [plain, *(replace(plain, tuning=each) for each in sweep.tunings(settings))]
        records[plain.stage] = {"case": D64.name, "kernels": sweep.compare(trials)}
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("traces", "reports", "sweeps"))
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="to trace; default: the course's"
    )
    parser.add_argument("--record", type=Path, metavar="DIR", required=True, help="for WHAT.json")
    args = parser.parse_args()
    machine.stages(TRACED)
    makers = {
        "traces": lambda: traces(args.stages or TRACED),
        "reports": reports,
        "sweeps": sweeps,
    }
    results.update(args.record / f"{args.what}.json", makers[args.what]())


if __name__ == "__main__":
    main()
