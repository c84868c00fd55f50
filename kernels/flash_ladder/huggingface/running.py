"""What the text model that is running in this thread was told about packed sequences.

transformers tells its mask functions nothing of it, and many models do not tell their layers.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

PACKING_ARGUMENTS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")

Given = dict[str, Any]
Result = TypeVar("Result")


class _State(threading.local):  # dynamo traces this, but not a ContextVar
    def __init__(self) -> None:  # with defaults on the class, torch 2.11 would read only those
        self.given: Given | None = None
        self.latest: tuple[tuple[int, ...], Any, Any] | None = None


_state = _State()


def packing_among(arguments: Mapping[str, Any]) -> Given:
    """Pick out the arguments that can show packed sequences."""
    return {name: arguments[name] for name in PACKING_ARGUMENTS if arguments.get(name) is not None}


def note(given: Given | None) -> None:
    """Note that a model starts its forward with these packing arguments, or with None, ends it."""
    _state.given, _state.latest = given, None


def given() -> Given | None:
    """Return the running model's packing arguments, or None if no text model is running."""
    return _state.given


def shared(
    compute: Callable[[], Result], shape: tuple[int, ...], inputs: tuple[Any, ...]
) -> Result:
    """Return `compute()`, or its result in the layer before if that had these very inputs."""
    if torch.compiler.is_compiling() or _state.given is None:
        return compute()
    key = *shape, *map(id, inputs)
    if _state.latest is None or _state.latest[0] != key:
        _state.latest = key, compute(), inputs  # they are held so that no others get their ids
    return _state.latest[1]
