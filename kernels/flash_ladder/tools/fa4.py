"""FlashAttention-4 as a peer: called directly where it is installed, or replayed from a bundle.

It compiles with the DSL on first use, which a bare GPU host cannot do. So `flash-ladder bundle`
runs it on fake tensors, keeps the kernels that it compiles, and writes its launches to a *tape*.
"""

import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flash_ladder.compiling import bundle, loader
from flash_ladder.tools.timing import Contender, Run
from flash_ladder.tools.workload import Inputs, Workload

TAPE_VERSION = 1
TAPE, LIBRARY = "fa4.json", "fa4.so"

Tensors = dict[str, Tensor]


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return None


def version() -> str | None:
    """Of the FlashAttention-4 that `contender` uses."""
    source = bundle.in_use()
    return read_tape(source.folder).get("flash-attn-4") if source else installed_version()


def contender(workload: Workload, inputs: Inputs, is_backward: bool) -> Contender | None:
    """FlashAttention-4 on these inputs, or None if it is not here or cannot take them."""
    names = ("dq", "dk", "dv") if is_backward else ("out",)
    if source := bundle.in_use():
        calls = read_tape(source.folder).get("calls", {}).get(signature(workload))
        if calls is None:
            return None
        run, results = _replay(source.folder, calls["forward"], tensors_of(inputs))
        if is_backward:
            run, results = _replay(source.folder, calls["backward"], results)
        return Contender(run, tuple(results[name] for name in names))
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    plain = workload.mask.bottom_right and workload.dim_v == workload.head_dim in (64, 96, 128, 256)
    if not (installed_version() and on_hopper and plain):
        return None
    call = (
        functools.partial(backward, inputs, forward(inputs))
        if is_backward
        else functools.partial(forward, inputs)
    )
    results = call()
    return Contender(call, tuple(results[name] for name in names))


def forward(inputs: Inputs) -> Tensors:
    from flash_attn.cute.interface import _flash_attn_fwd

    out, lse, *_ = _flash_attn_fwd(*inputs.qkv, **_arguments(inputs), return_lse=True)
    return {"out": out, "lse": lse}


def backward(inputs: Inputs, saved: Tensors) -> Tensors:
    from flash_attn.cute.interface import _flash_attn_bwd

    dq, dk, dv, *_ = _flash_attn_bwd(*inputs.qkv, dout=inputs.dout, **saved, **_arguments(inputs))
    return {"dq": dq, "dk": dk, "dv": dv}


def _arguments(inputs: Inputs) -> dict[str, Any]:
    arguments = {k: v for k, v in inputs.options.items() if k not in ("align", "window", "scale")}
    if window := inputs.options.get("window"):
        right = 0 if arguments.pop("causal", False) else window[1]
        arguments |= {"window_size_left": window[0], "window_size_right": right}
    return arguments | {"softmax_scale": inputs.options.get("scale")}


def tensors_of(inputs: Inputs) -> Tensors:
    named = {"q": inputs.q, "k": inputs.k, "v": inputs.v, "dout": inputs.dout, **inputs.options}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def signature(workload: Workload) -> str:
    """Equal for workloads that make the same launches."""
    return repr(
        dataclasses.replace(workload, name="", options=dict(sorted(workload.options.items())))
    )


def read_tape(folder: Path) -> dict[str, Any]:
    tape = json.loads((folder / TAPE).read_text()) if (folder / TAPE).exists() else {}
    return tape if tape.get("version") == TAPE_VERSION else {}


def tape_is_current(folder: Path, workloads: Iterable[Workload]) -> bool:
    tape = read_tape(folder)
    same_calls = tape.get("calls", {}).keys() == set(map(signature, workloads))
    return same_calls and tape["flash-attn-4"] == installed_version()


def _replay(folder: Path, call: dict[str, Any], given: Tensors) -> tuple[Run, Tensors]:
    """Lay out the call's memory again, copy `given` into it, and run it once."""
    memory = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in call["sizes"]]

    def revive(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(revive(item) for item in value)
        if isinstance(value, dict):
            typed = memory[value["block"]].view(getattr(torch, value["dtype"]))
            return typed.as_strided(value["shape"], value["strides"], value["offset"])
        return value

    named = {name: revive(value) for name, value in call["named"].items()}
    for name, tensor in given.items():
        named[name].copy_(tensor)
    library = loader.library(folder / LIBRARY)
    steps: list[Callable[[], object]] = [
        functools.partial(Tensor.zero_ if name == "zero" else library[name], *revive(arguments))
        for name, arguments in call["steps"]
    ]

    def run() -> None:
        for step in steps:
            step()

    run()
    return run, named
