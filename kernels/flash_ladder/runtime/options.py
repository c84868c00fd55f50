"""The keyword options of `attention`, checked and put in one form.

`torch.compile` traces `parse`, so it is written in plain Python.
"""

import difflib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder.ladder import MODS, either
from flash_ladder.runtime import torch_internals, tracing

UNBOUNDED = 2**29
"""A side of the window that is further than any two rows are apart."""

MOST_SPLITS = 128  # the kernels multiply this by a number of tiles, in int32

_LARGEST = 1e38  # kernels hold scale * log2(e) in fp32


class Tables(NamedTuple):
    """The options that are tensors."""

    sink: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    page_table: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    q_descale: Tensor | None = None
    captured: Sequence[Tensor] = ()
    """Those of the mods. The fields before this one are named in `TABLES`."""


class Options(NamedTuple):
    """The options that are not."""

    forward: str | None
    backward: str | None
    left: int
    right: int
    """The window, with `causal` folded in."""
    bottom_right: bool
    scale: float | None
    softcap: float
    deterministic: bool
    stand_in: bool
    num_splits: int
    """0 leaves it to the kernel."""
    quantize_q: bool
    mods: str
    """The text of a `program`, or nothing."""

    @property
    def windowed(self) -> bool:
        return self.left != UNBOUNDED or self.right not in (0, UNBOUNDED)


NO_TABLES = Tables()
TABLES = Tables._fields[:-1]
DESCALES = ("q_descale", "k_descale", "v_descale")

PLAIN = frozenset({"causal", "align", "window", "scale", "softcap", "deterministic"})
_RARER = ("stand_in", "num_splits", "quantize_q", "check_tables", "mods", *MODS)
_UNUSED = ("max_seqlen_q", "max_seqlen_k")  # hints that no kernel needs


def parse(
    stage: Any, given: Mapping[str, Any], device: torch.device | None = None
) -> tuple[Tables, Options]:
    """`device` is q's, where the mods' tensors must be."""
    mods, captured = _mods(given, device)
    tables = Tables(captured=captured) if captured else NO_TABLES
    for name, value in given.items():
        if name not in PLAIN:
            tables = _with(tables, name, value)

    align = given.get("align", "bottom_right")
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align must be 'bottom_right' or 'top_left', not {align!r}")
    left, right = _window(given.get("window"))
    softcap = _number("softcap", given.get("softcap")) or 0.0
    if softcap < 0:
        raise ValueError(f"softcap must be positive, or 0 or None for off, not {softcap}")
    deterministic = _flag("deterministic", given.get("deterministic"))
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    forward, backward = _stages(stage)
    if _flag("causal", given.get("causal")):
        right = 0
    scale = _number("scale", given.get("scale"))
    bottom_right = align == "bottom_right"
    return tables, Options(
        *(forward, backward, left, right, bottom_right, scale, softcap, deterministic),
        stand_in=bool(_flag("stand_in", given.get("stand_in"))),
        num_splits=_splits(given.get("num_splits")),
        quantize_q=bool(_flag("quantize_q", given.get("quantize_q"))),
        mods=mods,
    )


def _mods(given: Mapping[str, Any], device: torch.device | None) -> tuple[str, list[Tensor]]:
    traced, functions = given.get("mods"), [given.get(name) for name in MODS]
    if all(each is None for each in functions):
        if traced is None:
            return "", []
        if not isinstance(traced, tracing.TracedMods):
            raise TypeError(f"mods must come from flash_ladder.mods.trace, not be {traced!r}")
        return traced.program, traced.tensors
    if traced is not None:
        raise ValueError(f"give {either(MODS)} to flash_ladder.mods.trace, not beside its result")
    if torch.compiler.is_dynamo_compiling():
        torch_internals.graph_break(
            "pass mods=flash_ladder.mods.trace(...), made outside the graph"
        )
    assert device is not None
    return tracing.trace(device, *functions)


def _with(tables: Tables, name: str, value: Any) -> Tables:
    if name in TABLES:
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        pairs = zip(Tables._fields, tables, strict=True)
        changed: list[Any] = [value if name == field else old for field, old in pairs]
        return Tables(*changed)
    if name not in _RARER + _UNUSED:
        names = (*sorted(PLAIN), *TABLES, *_RARER, *_UNUSED)
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
        raise TypeError(f"unknown option {name!r}: {hint}")
    return tables


def _stages(stage: Any) -> tuple[str | None, str | None]:
    if stage is None or isinstance(stage, str):
        return stage, None
    if isinstance(stage, (tuple, list)) and len(stage) == 2:
        forward, backward = stage
        if all(name is None or isinstance(name, str) for name in stage):
            return forward, backward
    raise TypeError(f"stage must be a name such as 'sm90_fwd', or a pair of names, not {stage!r}")


def _window(window: Any) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, UNBOUNDED
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(
        side is None or isinstance(side, numbers.Integral) for side in window
    ):
        raise TypeError(f"window must be (left, right), each an int or None, not {window!r}")
    left, right = (UNBOUNDED if side is None else min(int(side), UNBOUNDED) for side in window)
    if left < 0 or right < 0:
        raise ValueError(f"window={window!r} has a negative side: write None for an unbounded one")
    return left, right


def _splits(value: Any) -> int:
    if value is None:
        return 0
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"num_splits must be an int, not {type(value).__name__}")
    if not 1 <= int(value) <= MOST_SPLITS:
        raise ValueError(f"num_splits must be from 1 to {MOST_SPLITS}, or None, not {value}")
    return int(value)


def _flag(name: str, value: Any) -> bool | None:
    if value is None:
        return None
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    number = float(value)
    if not -_LARGEST <= number <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return number
