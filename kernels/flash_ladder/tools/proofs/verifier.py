"""Hand a baked launch to SentryWard, and read its verdict."""

import inspect
import json
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sentryward

from flash_ladder.tools.proofs.baking import Baked


@dataclass(frozen=True)
class Formula:
    """What the kernel should compute, in real arithmetic."""

    function: Callable[..., Any]
    """Its parameters name buffers or `numbers`."""
    outputs: tuple[str, ...]
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    result: str
    """Only `race_free` and `verified` are passes."""
    diagnostics: list[dict[str, Any]]


def verify(baked: Baked, formula: Formula | None, timeout: float) -> Verdict:
    # This suffix is PTX's default. The DSL writes it out, and the verifier does not know it.
    ptx = baked.ptx.replace(".collector::a::discard", "")
    # Nor can it follow a value through `min.relu`, which is a minimum and then a maximum with 0.
    ptx = re.sub(r"min\.relu\.s32\s+(%r\d+)(.*;)", r"min.s32 \1\2\n\tmax.s32 \1, \1, 0;", ptx)
    files = {"ptx": ptx, "input": json.dumps(baked.description | _decisions(ptx))}
    if formula:
        files["reference"] = _source(formula.function)
        files["reference_binding"] = json.dumps(_binding(baked, formula))
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name + ".py" * (name == "reference")) for name in files}
        for name, text in files.items():
            paths[name].write_text(text)
        report = sentryward.verify(paths.pop("ptx"), **paths, timeout_seconds=timeout)
    return Verdict(report["result"], report["diagnostics"])


def _decisions(ptx: str) -> dict[str, Any]:
    """Settle the branches that depend on the data: softmax's votes, such as whether to rescale O.

    They always pass, here. Failing would drop some accesses and no barrier, so it can add no race.
    """
    vote = r"vote\.sync\.any\.pred\s+(%p\d+),.*\n\s*not\.pred\s+(%p\d+), \1;\n"
    jump = vote + r"(?:(?!.*bra).*\n)*?\s*@\2 bra"  # the next branch, if the vote decides it
    lines = (ptx.count("\n", 0, found.end()) + 1 for found in re.finditer(jump, ptx))
    return {"branch_decisions": [{"line": line, "taken": False} for line in lines]}


def _source(function: Callable[..., Any]) -> str:
    """A file that imports it. The verifier's tracer cannot follow globals in the file itself."""
    found = f"from {function.__module__} import {function.__name__} as reference"
    return f"import sys\nsys.path[:] = {sys.path!r}\n{found}\n"


def _binding(baked: Baked, formula: Formula) -> dict[str, Any]:
    """The formula, on the left, and the kernel, on the right, share buffers and their layouts."""
    parameters = list(inspect.signature(formula.function).parameters)
    inputs = [name for name, buffer in baked.buffers.items() if name in parameters or buffer.values]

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
