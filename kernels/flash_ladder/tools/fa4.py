"""FlashAttention-4 as a peer of the benchmark, where it is installed."""

import functools
import importlib.metadata
from typing import Any

import torch
from torch import Tensor

from flash_ladder.tools.timing import Contender, Declined
from flash_ladder.tools.workload import Inputs, Workload

Tensors = dict[str, Tensor]

_CARDS = (9, 10)
"""Major compute capabilities: Hopper, and Blackwell in the data centre."""
_THEIR_NAMES = {"scale": "softmax_scale", "sink": "learnable_sink"}


def version() -> str | None:
    """The installed version of FlashAttention-4, or None."""
    try:
        return importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return None


def contender(workload: Workload, inputs: Inputs, is_backward: bool) -> Contender | None:
    """FlashAttention-4 on these inputs, or None if it is not here or cannot take them."""
    names = ("dq", "dk", "dv") if is_backward else ("out",)
    has_card = torch.cuda.get_device_capability()[0] in _CARDS
    if not (version() and has_card and workload.mask.bottom_right) or "dropout" in inputs.options:
        return None
    try:
        call = (
            functools.partial(backward, inputs, forward(inputs))
            if is_backward
            else functools.partial(forward, inputs)
        )
        results = call()
    except (AssertionError, NotImplementedError) as error:  # how it refuses a call
        if torch.cuda.get_device_capability() == (9, 0):
            raise  # there it takes the whole grid, so a ratio must not go without it
        raise Declined(str(error)) from error
    return Contender(call, tuple(results[name] for name in names))


def forward(inputs: Inputs) -> Tensors:
    from flash_attn.cute.interface import _flash_attn_fwd

    out, lse, *_ = _flash_attn_fwd(*inputs.qkv, **_arguments(inputs), return_lse=True)
    return {"out": out, "lse": lse}


def backward(inputs: Inputs, saved: Tensors) -> Tensors:
    from flash_attn.cute.interface import _flash_attn_bwd

    arguments = _arguments(inputs) | {"deterministic": inputs.options.get("deterministic", False)}
    dq, dk, dv, *_ = _flash_attn_bwd(*inputs.qkv, dout=inputs.dout, **saved, **arguments)
    return {"dq": dq, "dk": dk, "dv": dv}


def _arguments(inputs: Inputs) -> dict[str, Any]:
    arguments = {
        _THEIR_NAMES.get(name, name): value
        for name, value in inputs.options.items()
        if name not in ("align", "window", "deterministic")
    }
    if window := inputs.options.get("window"):
        right = 0 if arguments.pop("causal", False) else window[1]
        arguments |= {"window_size_left": window[0], "window_size_right": right}
    return arguments
