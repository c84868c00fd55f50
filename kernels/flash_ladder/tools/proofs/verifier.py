"""Hand a baked launch to SentryWard, and read its verdict."""

import functools
import inspect
import json
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sentryward._reference import extract
from sentryward._reference_binding import derive_reference_input
from sentryward.frontend.ptx_native import native_executable
from sentryward.results import failure, normalize

from flash_ladder.tools.proofs.baking import Baked

_CAPTURING = threading.Lock()  # torch traces one function at a time


@dataclass(frozen=True)
class Formula:
    """What the kernel should compute, in real arithmetic."""

    function: Callable[..., Any]
    """Its parameters name buffers or `numbers`."""
    outputs: tuple[str, ...]
    numbers: dict[str, float] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    """Buffers that the kernel reads, and the function does not take."""


@dataclass(frozen=True)
class Verdict:
    result: str
    """Only `race_free` and `verified` are passes."""
    diagnostics: list[dict[str, Any]]
    report: dict[str, Any] = field(default_factory=dict, repr=False)
    """All that the verifier said, witnesses included. Its places are lines of the PTX."""


def verify(
    baked: Baked,
    formula: Formula | None,
    timeout: float,
    votes: bool = True,
    matching: float | None = None,
    every_race: bool = False,
) -> Verdict:
    """Check for races and deadlock and then, given a formula, the values.

    With `votes`, a branch on a warp's vote is settled as `_decisions` says. `matching` limits the
    seconds for the last step, which matches expressions; the report keeps those that it got to.
    `every_race` counts all the races, where the search would stop at the first.
    """
    ptx = _respelled(baked.ptx)
    # Without its line info, the verifier gives places as lines of the PTX, which say more.
    files = {"ptx": re.sub(r"^\t\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)}
    files["config"] = json.dumps(baked.description | (_decisions(files["ptx"]) if votes else {}))
    options = ["--wellsync-timeout-seconds", f"{timeout:g}"]
    options += ["--exhaustive-memory-search"] * every_race
    expression = ""
    if formula:
        binding = _binding(baked, formula)
        files["equivalence-mapping"] = json.dumps(binding)
        expression = _capture(formula.function, json.dumps(derive_reference_input({}, binding)))
        options += ["--analyze-scalar-fold", "--require-equivalence", "--reference-stdin"]
        options += ["--equivalence-timeout-seconds", f"{matching or timeout:g}"]
    report = _run(files, options, expression, timeout)
    return Verdict(report["result"], report["diagnostics"], report)


def _run(files: dict[str, str], options: list[str], given: str, timeout: float) -> dict[str, Any]:
    """Run the verifier's own program, with each file under the option of its name.

    `sentryward.verify` would also start Python and import torch to capture each formula, which
    takes longer than most small proofs. These are its internals, so its version is pinned.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = [str(native_executable()), *options]
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
            command += [f"--{name}", str(Path(folder, name))]
        try:
            done = subprocess.run(
                command, input=given, capture_output=True, text=True, timeout=timeout
            )
            return normalize(json.loads(done.stdout), operation="kernel_verification")
        except subprocess.TimeoutExpired:
            return failure("timeout", "time_budget", f"no verdict after {timeout:g} s")
        except json.JSONDecodeError:
            return failure("tool_failure", "no_report", done.stderr[-500:] or "it was killed")


def _respelled(ptx: str) -> str:
    """The same program, line for line, without the few forms that the verifier does not follow."""
    # This suffix is PTX's default. The DSL writes it out, and the verifier does not know it.
    ptx = ptx.replace(".collector::a::discard", "")
    # `min.relu` is a minimum and then a maximum with 0.
    ptx = re.sub(r"min\.relu\.s32\s+(%r\d+)(.*;)", r"min.s32 \1\2 max.s32 \1, \1, 0;", ptx)
    # It takes a descriptor whose top bit is set for a negative number.
    ptx = re.sub(r"(?<=, )-\d{19}(?=;)", lambda found: f"{int(found[0]) % 2**64:#x}", ptx)
    # It can lose a tensor map's address between two uses, so each copy works that out afresh.
    for convert, address in re.findall(r"(cvta\.param\.u64\s+(%rd\d+), %rd\d+;)", ptx):
        copy = rf"^(?=.*bulk\.tensor.*\[{address},)"
        ptx = re.sub(copy, f"\t{convert}", ptx, flags=re.MULTILINE)
    return ptx


@functools.lru_cache(maxsize=16)
def _capture(function: Callable[..., Any], arguments: str) -> str:
    """The formula as the verifier's expression."""
    with _CAPTURING:
        expression, _ = extract(function, json.loads(arguments))
    return json.dumps(expression, separators=(",", ":"))


def _decisions(ptx: str) -> dict[str, Any]:
    """Settle the branches that depend on the data: softmax's votes, such as whether to rescale O.

    They always pass, here. Failing would drop some accesses and no barrier, so it can add no race.
    """
    vote = r"vote\.sync\.any\.pred\s+(%p\d+),.*\n\s*not\.pred\s+(%p\d+), \1;\n"
    jump = vote + r"(?:(?!.*bra).*\n)*?\s*@\2 bra"  # the next branch, if the vote decides it
    lines = (ptx.count("\n", 0, found.end()) + 1 for found in re.finditer(jump, ptx))
    return {"branch_decisions": [{"line": line, "taken": False} for line in lines]}


def _binding(baked: Baked, formula: Formula) -> dict[str, Any]:
    """The formula, on the left, and the kernel, on the right, share buffers and their layouts."""
    parameters = list(inspect.signature(formula.function).parameters)
    read = {*parameters, *formula.unused}
    inputs = [name for name, buffer in baked.buffers.items() if name in read or buffer.values]

    def identity(name: str) -> str:
        return f"6:global{len(name)}:{name}"

    def layout(name: str, offsets: dict[str, int], **keys: str) -> dict[str, Any]:
        buffer = baked.buffers[name]
        size = buffer.dtype.itemsize
        found: dict[str, Any] = {"element_bytes": size, "shape": buffer.shape}
        for side, offset in offsets.items():
            found[f"{side}_offset"] = offset
            found[f"{side}_strides_bytes"] = [size * stride for stride in buffer.strides]
        return found | keys

    def side(offsets: dict[str, int]) -> dict[str, Any]:
        layouts = {
            identity(name): layout(name, {"source": offsets.get(name, 0), "target": 0})
            for name in inputs
        }
        allocations = {identity(name): name for name in inputs}
        return {"allocations": allocations, "parameters": {}, "layouts": layouts}

    def argument(name: str) -> dict[str, Any]:
        if name in formula.numbers:
            return {"name": name, "value": formula.numbers[name]}
        dtype = str(baked.buffers[name].dtype).removeprefix("torch.")
        return {"name": name, "allocation": identity(name), "dtype": dtype}

    outputs = [
        layout(
            name,
            {"left": 0, "right": baked.offsets[name]},
            kind="dense_tensor",
            left_allocation=identity(name),
            right_allocation=identity(name),
        )
        for name in formula.outputs
    ]
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": side({}),
        "right_inputs": side(baked.offsets),
        "outputs": {"kind": "dense_tensors", "tensors": outputs},
        "output_value_semantics": "ideal_real",
        "reference": {"arguments": list(map(argument, parameters))},
    }
