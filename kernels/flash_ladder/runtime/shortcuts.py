"""A warm call's shortcut past parsing, checking and planning.

Those cost more host time than a small kernel runs for. So a forward or a backward that has been
launched once is remembered by everything that they looked at, and the next one like it is a
`replay`, which only allocates and launches. Whatever has no shortcut goes the long way, and gives
the same result.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from flash_ladder import torch_internals as internals
from flash_ladder.runtime import tensors
from flash_ladder.runtime.launch import Launcher, Results
from flash_ladder.runtime.options import PLAIN, TABLES, Options
from flash_ladder.runtime.replay import Recorder, Replay

_MOST = 1024
_TABLES = frozenset(TABLES)
_UNUSED = frozenset({"max_seqlen_q", "max_seqlen_k"})


class Shortcut(NamedTuple):
    replay: Replay
    options: Options


Found = tuple[Hashable, list[Tensor], Shortcut | None]
"""A call's key, or None if it can have no shortcut; the tensors for its replay; its shortcut."""

_NO_KEY: Found = None, [], None

_known: dict[Hashable, Shortcut | None] = {}
"""None says that the call turned out to have no replay."""


def find_forward(
    q: Tensor, k: Tensor, v: Tensor, stage: Any, given: dict[str, Any], backward: bool
) -> Found:
    """Look up a call whose keywords have not been parsed."""
    inputs, values = [q, k, v], [stage, backward]
    if given.keys() <= PLAIN:
        values += given.items()
    else:
        for name, value in given.items():
            if name in PLAIN or value is None:
                values.append((name, value))
            elif name in _TABLES:
                values.append(name)
                inputs.append(value)
            elif name not in _UNUSED:
                return _NO_KEY
    return _find(inputs, values)


def find_backward(given: Sequence[Tensor | None], options: Options) -> Found:
    inputs = [each for each in given if each is not None]
    return _find(inputs, [options, *[each is None for each in given]])


def _find(inputs: list[Tensor], values: list[Any]) -> Found:
    """The key adds to `values` each input's layout and alignment, and which of them coincide."""
    if not inputs[0].is_cuda or internals.wants_determinism() or internals.is_capturing():
        return _NO_KEY
    device, starts = internals.current_device(), []
    try:
        for each in inputs:
            starts.append(start := each.data_ptr())
            values += each.shape, each.stride(), each.dtype, each.get_device()
            values += start & 15, starts.index(start)
        key = device, internals.current_stream(device), *values
        return key, inputs, _known.get(key)
    except (TypeError, RuntimeError, AttributeError):  # the long way will say what is wrong
        return _NO_KEY


def record(found: Found, call: Launcher, launch: Callable[[Launcher], Results]) -> Results:
    """Launch a call the long way, and keep its shortcut if it is new."""
    key, inputs, _ = found
    if key is None or key in _known or not _is_repeatable(call, inputs):
        return launch(call)
    call.recorder = Recorder(inputs, call.lasting, internals.empty_strided_cuda)
    results = launch(call)
    if len(_known) >= _MOST:
        _known.clear()
    replay = call.recorder.replay(results)
    _known[key] = replay and Shortcut(replay, call.plan.options)
    return results


def _is_repeatable(call: Launcher, inputs: Sequence[Tensor]) -> bool:
    plan = call.plan
    if not (plan.has_queries and plan.has_keys):
        return False  # torch fills the results
    if plan.needs_room and any(tensors.span(t) < tensors.ROOM for t in inputs if t.ndim > 2):
        return False  # the next call's tensors may have less room after them than these had
    return call.device == internals.current_device()
