"""Say in one line what is wrong with an attempt that crashes, or whose results have the wrong form.

An exercise's `RESULTS` names what its function returns. Each must have the type and the shape that
the solution gives for the same arguments.
"""

import itertools
import linecache
import numbers
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from flash_ladder.tools.grading import building

Attempt = Callable[..., Any]


class FormError(Exception):
    """A result is of a type or a shape that cannot be right."""


def held_to(
    solution: Attempt, attempt: Attempt, names: Sequence[str], order: Sequence[int] = ()
) -> Attempt:
    """The attempt, with the form of its results checked. `order` shuffles them first."""

    def checked(*arguments: Any) -> Any:
        right, given = solution(*arguments), attempt(*arguments)
        if len(names) == 1:
            return like(right, given, names[0])
        if not isinstance(given, tuple | list) or len(given) != len(names):
            raise FormError(f"it must return ({', '.join(names)}), but it returned {_kind(given)}")
        shuffled = [given[i] for i in order] or given
        return tuple(map(like, right, shuffled, names))

    return checked


def like(right: Any, given: Any, name: str) -> Any:
    """Return `given`, if it has the form of `right`."""
    if isinstance(right, Tensor) and isinstance(given, Tensor):
        if given.shape != right.shape:
            advice = ": it is transposed" * (given.shape == right.shape[::-1])
            shapes = f"{tuple(given.shape)}, and must have {tuple(right.shape)}"
            raise FormError(f"{name} has the shape {shapes}{advice}")
        if given.is_floating_point() and right.is_floating_point():
            return given.to(right.dtype)
        if given.dtype != right.dtype:
            raise FormError(f"{name} holds {given.dtype}, and must hold {right.dtype}")
        return given
    if isinstance(right, int) and _is_whole(given):
        return int(given)
    if isinstance(right, float) and isinstance(given, numbers.Real):
        return float(given)
    if isinstance(right, range) and isinstance(given, Iterable) and not _is_whole(given):
        return [like(0, each, f"each of {name}") for each in given]
    raise FormError(f"{name} must be {_kind(right)}, but it returned {_kind(given)}")


def other_orders(count: int) -> Iterator[tuple[int, ...]]:
    return itertools.islice(itertools.permutations(range(count)), 1, None)


def crash(error: Exception, attempt: Attempt) -> str:
    """The error's first line, at the last line of the learner's that it passed through."""
    message = (getattr(error, "message", None) or str(error)).strip().partition("\n")[0]
    words = f"{type(error).__name__}: {message}".removesuffix(": ")
    home = building.home(attempt)
    for raised in filter(None, (error, error.__cause__)):
        places = [(at.filename, at.lineno) for at in traceback.extract_tb(raised.__traceback__)]
        places.append((getattr(raised, "filename", ""), getattr(raised, "line", None)))
        if lines := [line for file, line in places if file == home and line]:
            return f"line {lines[-1]}, `{linecache.getline(home, lines[-1]).strip()}`: {words}"
    return f"the grader could not use it: {words}"


def _is_whole(value: Any) -> bool:
    if isinstance(value, Tensor):
        value = value.item() if value.ndim == 0 else None
    return isinstance(value, numbers.Integral)


def _kind(value: Any) -> str:
    if value is None:
        return "None. Is `return` missing?"
    if isinstance(value, tuple | list):
        return f"{len(value)} results"
    names = {Tensor: "a tensor", int: "an integer", range: "a range"}
    return names.get(type(value), f"a {type(value).__name__}")
