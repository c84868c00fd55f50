"""`run STAGE --profile`: read a kernel's hardware counters with Nsight Compute (`ncu`)."""

import csv
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools.experiments.trial import Trial

STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"

COUNTERS = {
    "gpu__time_duration.sum": "the kernel's time, in ns",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores busy, %",
    "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed": "SFUs busy, %",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "memory bandwidth used, %",
    "sm__cycles_active.avg.pct_of_peak_sustained_elapsed": "time that an SM has work, %",
    "launch__waves_per_multiprocessor": "waves of CTAs",
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum": "passes to read shared memory",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum": "of those, bank conflicts",
    "smsp__inst_executed_op_local_ld.sum": "reads of spilled registers",
    STALL.format("long_scoreboard"): "warps stalled on global memory, or on an mbarrier",
    STALL.format("short_scoreboard"): "warps stalled on shared memory, or on the SFUs",
    STALL.format("barrier"): "warps stalled on other barriers",
}
"""Nsight Compute's own names, each with what it means."""

_NO_PERMISSION = "ERR_NVGPUCTRPERM"


def read(trials: Sequence[Trial], *options: str) -> list[dict[str, float]]:
    """For each trial, the counters of its stage's own kernel: the longest, if it has several."""
    as_table = "--csv", "--page", "raw", "--print-units", "base"
    return parse(_run_under_ncu(trials, *as_table, *options), len(trials))


def _run_under_ncu(trials: Sequence[Trial], *options: str) -> str:
    """Launch each trial once in a profiled process, and return what `ncu` printed."""
    if not shutil.which("ncu"):
        raise KernelUnavailableError("profiling needs ncu, from the CUDA toolkit, on the PATH")
    command = ["ncu", "--metrics", ",".join(COUNTERS), "--clock-control", "none", *options]
    # A stage's own kernel has its config in its name, and a helper's has the helper's.
    command += ["--kernel-name", "regex:kernel_Config.*sm[0-9]+_[fb]wd"]
    command += ["--profile-from-start", "off", "--nvtx"]
    with tempfile.NamedTemporaryFile() as orders:
        Path(orders.name).write_bytes(pickle.dumps(list(trials)))
        child = [sys.executable, "-m", __name__, orders.name]
        done = subprocess.run([*command, *child], capture_output=True, text=True)
    if _NO_PERMISSION in done.stdout:
        raise KernelUnavailableError(
            f"the driver lets only root read this GPU's counters ({_NO_PERMISSION}): run as root, "
            "or load it with NVreg_RestrictProfilingToAdminUsers=0"
        )
    if done.returncode:
        raise KernelUnavailableError(f"ncu failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def parse(printed: str, trials: int) -> list[dict[str, float]]:
    """Read the CSV of `ncu`'s raw page. An NVTX range says which trial launched each kernel."""
    table = csv.DictReader(line for line in printed.splitlines() if line.startswith('"'))
    rows, found = [row for row in table if row["ID"]], []
    for index in range(trials):
        own = [row for row in rows if any(range_name(index) in cell for cell in row.values())]
        if not own:
            raise KernelUnavailableError(f"ncu saw no kernel of trial {index}:\n{printed}")
        kernels = [{name: float(row[name].replace(",", "")) for name in COUNTERS} for row in own]
        found.append(max(kernels, key=lambda each: each["gpu__time_duration.sum"]))
    return found


def range_name(index: int) -> str:
    return f"trial_{index}_"


def _launch_each(trials: Sequence[Trial]) -> None:
    for index, trial in enumerate(trials):
        run = trial.ready()
        run()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(range_name(index)):
            run()
            torch.cuda.synchronize()


if __name__ == "__main__":
    _launch_each(pickle.loads(Path(sys.argv[1]).read_bytes()))
