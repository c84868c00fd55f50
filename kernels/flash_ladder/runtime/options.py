"""The keyword options of `attention`, each declared once: in `Tables`, or in `Options`.

The operators' schemas, the accepted names and the numbers that kernels get all derive from those
two. `torch.compile` traces `parse`, so it is written in plain Python.
"""

import difflib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.ladder import MODS, either
from flash_ladder.mods import tracing

UNBOUNDED = 2**29
"""A side of the window that is further than any two rows are apart."""

MOST_SPLITS = 128  # as in FlashAttention

_LARGEST = 1e38  # kernels hold scale * log2(e) in fp32


def _flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    number = float(value)
    if not -_LARGEST <= number <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return number


def _positive_or_off(name: str, value: Any) -> float:
    if (number := _number(name, value)) < 0:
        raise ValueError(f"{name} must be positive, or 0 or None for off, not {number}")
    return number


def _rate(name: str, value: Any) -> float:
    if not 0 <= (rate := _number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, not {value}")
    return rate


def _splits(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not 1 <= int(value) <= MOST_SPLITS:
        raise ValueError(f"{name} must be from 1 to {MOST_SPLITS}, or None, not {value}")
    return int(value)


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
    key_indices: Tensor | None = None
    seed: Tensor | None = None
    captured: Sequence[Tensor] = ()
    """The tensors that the mods read, and then a block mask's. See `abi.Spec.captured`."""


class Options(NamedTuple):
    """The options that are not tensors.

    A field that is annotated with a function is a keyword of the same name, which that function
    checks. Leaving it out, or giving None, gives its default. `parse` works the others out.
    """

    forward: str | None
    backward: str | None
    left: int
    right: int
    """The window, with `causal` folded in."""
    bottom_right: bool
    mods: str
    """The text of a `mods.program`, or nothing."""
    scale: Annotated[float | None, _number] = None
    softcap: Annotated[float, _positive_or_off] = 0.0
    deterministic: Annotated[bool, _flag] = False
    stand_in: Annotated[bool, _flag] = False
    num_splits: Annotated[int, _splits] = 0
    """1 forbids splits. Any other number leaves them to the kernel."""
    batch_invariant: Annotated[bool, _flag] = False
    quantize_q: Annotated[bool, _flag] = False
    dropout: Annotated[float, _rate] = 0.0
    return_max_logit: Annotated[bool, _flag] = False
    learned: int = 0
    """Bit `i` is set if the backward is to give the mods' table `i` a gradient."""

    def in_use(self) -> set[str]:
        """The names of the options in use that a stage must list among what it accepts."""
        names = {name for name in _CHECKS if getattr(self, name) != self._field_defaults[name]}
        if self.left != UNBOUNDED or self.right not in (0, UNBOUNDED):
            names.add("window")
        # Every stage takes a scale, and any that cannot split honours `num_splits=1`.
        return names - {"scale", "stand_in", *["num_splits"] * (self.num_splits == 1)}


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    name: hint.__metadata__[0]
    for name, hint in Options.__annotations__.items()
    if hasattr(hint, "__metadata__")
}

NO_TABLES = Tables()
TABLES = Tables._fields[:-1]

PLAIN = frozenset({"causal", "align", "window", *_CHECKS})
"""The keywords that are plain Python values, and so can key a remembered call."""
AS_MODS = ("bias", "chunk")
"""The keywords that `as_mods` has turned into mods before they are parsed."""
_OTHERS = ("check_tables", "mods", *MODS, "max_seqlen_q", "max_seqlen_k")  # no kernel needs a max
_ORACLE_ONLY = ("dropout_mask",)

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    str | None: "str?",
    str: "str",
    float | None: "float?",
    float: "float",
    int: "SymInt",
    bool: "bool",
}
SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[hint.__origin__ if name in _CHECKS else hint]} {name}"
    for name, hint in (Tables.__annotations__ | Options.__annotations__).items()
)
"""The options as an operator's last parameters, which `flatten` and `unflatten` fill and read."""


def flatten(tables: Tables, options: Options) -> tuple[Any, ...]:
    return *tables[:-1], list(tables.captured), *options


def unflatten(flat: Sequence[Any]) -> tuple[Tables, Options]:
    tensors, captured = flat[: len(TABLES)], flat[len(TABLES)]
    is_used = captured or any(tensor is not None for tensor in tensors)
    tables = Tables(*flat[: len(NO_TABLES)]) if is_used else NO_TABLES
    return tables, Options(*flat[len(NO_TABLES) :])


def parse(
    stage: Any, given: Mapping[str, Any], device: torch.device | None = None
) -> tuple[Tables, Options]:
    """Check and sort `attention`'s keywords. `device` is q's, where the mods' tensors must be."""
    mods, captured = mods_of(given, device)
    tables = Tables(captured=captured) if captured else NO_TABLES
    checked: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    for name, value in given.items():
        if name not in PLAIN:
            tables = _with(tables, name, value)
        elif name in _CHECKS and value is not None:
            checked[name] = _CHECKS[name](name, value)

    align = given.get("align", "bottom_right")
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align must be 'bottom_right' or 'top_left', not {align!r}")
    left, right = window_of(given.get("window"))
    if given.get("causal") is not None and _flag("causal", given["causal"]):
        right = 0
    return tables, Options(*_stages(stage), left, right, align == "bottom_right", mods, **checked)


def mods_of(given: Mapping[str, Any], device: torch.device | None) -> tracing.TracedMods:
    """The call's mods, traced if they have not been."""
    traced, functions = given.get("mods"), [given.get(name) for name in MODS]
    if all(each is None for each in functions):
        if traced is None:
            return tracing.TracedMods("", [])
        if not isinstance(traced, tracing.TracedMods):
            raise TypeError(f"mods must come from flash_ladder.mods.trace, not be {traced!r}")
        return traced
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
    if name in _ORACLE_ONLY:
        if value is not None:
            raise UnsupportedError(f"no stage takes {name}; flash_oracle.attention does")
    elif name not in _OTHERS:
        names = (*sorted(PLAIN), *TABLES, *AS_MODS, *_OTHERS)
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


def window_of(window: Any) -> tuple[int, int]:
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
