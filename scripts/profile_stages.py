"""Read the hardware counters that show each stage's lesson, with Nsight Compute (`ncu`)."""

import argparse
import csv
import shutil
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import torch

from flash_ladder import ladder
from flash_ladder.tools import bench, grid, machine, results
from flash_ladder.tools.timing import Contender
from flash_ladder.tools.workload import Workload

CASE = "dense-b4-q4096-k4096-h16x16-d128-full"

WITH_A_PRE_PASS = ("sm90_fwd_fp8",)
"""Such a stage first launches another kernel, whose name holds its config too."""

_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
METRICS = {
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    "shared_read_passes": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "stall_global_memory": _STALL.format("long_scoreboard"),
    "stall_shared_memory": _STALL.format("short_scoreboard"),
    "stall_barrier": _STALL.format("barrier"),
    "tensor_core_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "memory_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}


def case_of(stage: ladder.Stage) -> Workload:
    """The decoding and e4m3 stages get a case of their own."""
    own = grid.first_for(stage)
    return grid.named(CASE) if grid.is_headline(own.name) else own


def launch_each(stages: list[ladder.Stage]) -> None:
    """The child process. Only the run between `start` and `stop` is profiled."""
    for stage in stages:
        inputs = case_of(stage).inputs("cuda")
        contender = Contender.of(
            bench.attend_with(stage, inputs.options), inputs, stage.is_backward
        )
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            contender.run()
            torch.cuda.synchronize()


def profile(stages: list[ladder.Stage]) -> dict[ladder.Stage, results.Record]:
    command = ["ncu", "--csv", "--page", "raw", "--print-units", "base", "--clock-control", "none"]
    command += ["--profile-from-start", "off", "--metrics", ",".join(METRICS.values())]
    # A stage's own kernel has its config in its name, and a helper's has the helper's.
    command += ["--kernel-name", "regex:kernel_Config.*sm[0-9]+_[fb]wd"]
    command += [sys.executable, __file__, "--child", *(stage.name for stage in stages)]
    done = subprocess.run(command, capture_output=True, text=True)
    table = [line for line in done.stdout.splitlines() if line.startswith('"')]
    rows = [row for row in csv.DictReader(table) if row["ID"]]
    ends = list(accumulate(1 + (stage.name in WITH_A_PRE_PASS) for stage in stages))
    if done.returncode or len(rows) != ends[-1]:
        sys.exit(f"ncu gave {len(rows)} rows for {ends[-1]} kernels:\n{done.stdout}{done.stderr}")
    return {
        stage: {"case": case_of(stage).name, "counters": _counters(rows[end - 1])}
        for stage, end in zip(stages, ends, strict=True)
    }


def _counters(row: dict[str, str]) -> dict[str, float]:
    return {name: float(row[metric].replace(",", "")) for name, metric in METRICS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="default: all that have one kernel"
    )
    parser.add_argument("--record", type=Path, metavar="DIR", help="update DIR/profile.json")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    stages = [stage for stage in machine.stages(args.stages) if not stage.is_split]
    if args.child:
        return launch_each(stages)
    if not shutil.which("ncu"):
        parser.error("ncu, from the CUDA toolkit, is not on the PATH")
    records = profile(stages)
    for stage, record in records.items():
        print(
            f"{stage.name:22}",
            *(f"{name}={value:.4g}" for name, value in record["counters"].items()),
        )
    if args.record:
        results.update(args.record / "profile.json", records)


if __name__ == "__main__":
    main()
