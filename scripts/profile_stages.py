"""Read the hardware counters that show each stage's lesson, with Nsight Compute (`ncu`)."""

import argparse
from pathlib import Path

from flash_ladder import ladder
from flash_ladder.tools import grid, machine, results
from flash_ladder.tools.experiments import counters
from flash_ladder.tools.experiments.trial import Trial
from flash_ladder.tools.workload import Workload

CASE = "dense-b4-q4096-k4096-h16x16-d128-full"

METRICS = {
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    "shared_read_passes": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "stall_global_memory": counters.STALL.format("long_scoreboard"),
    "stall_shared_memory": counters.STALL.format("short_scoreboard"),
    "stall_barrier": counters.STALL.format("barrier"),
    "tensor_core_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "memory_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}
"""The keys of `profile.json`, each with the counter that it holds."""


def case_of(stage: ladder.Stage) -> Workload:
    """The decoding, same-bits and e4m3 stages get a case of their own."""
    own = grid.first_for(stage)
    return grid.named(CASE) if grid.is_headline(own.name) else own


def profile(stages: list[ladder.Stage]) -> dict[ladder.Stage, results.Record]:
    found = counters.read([Trial(stage, case_of(stage)) for stage in stages])
    return {
        stage: {"case": case_of(stage).name, "counters": {k: row[n] for k, n in METRICS.items()}}
        for stage, row in zip(stages, found, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="default: all that have one kernel"
    )
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/profile.json")
    args = parser.parse_args()
    records = profile([stage for stage in machine.stages(args.stages) if not stage.is_split])
    for stage, record in records.items():
        print(
            f"{stage.name:22}",
            *(f"{name}={value:.4g}" for name, value in record["counters"].items()),
        )
    if args.record:
        results.update(args.record / "profile.json", records)


if __name__ == "__main__":
    main()
