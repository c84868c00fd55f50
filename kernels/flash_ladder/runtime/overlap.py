"""Whether strided tensors have a byte in common. Slices of one fused tensor interleave, but do not.

Two elements collide if their addresses differ by less than their size. Each address is a sum of
indices times strides, so the question is whether a sum of that kind can reach a given number.
"""

import functools
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides, and the bytes of an element. What follows from these alone is worked out once."""

Place = tuple[int, int, Layout]
"""The address of a tensor's first byte, that of the byte after its last, and its layout."""


def refuse(name: str, result: Tensor, others: Iterable[tuple[str, Tensor | None]]) -> None:
    """Raise unless a kernel can write `result` without changing any of the others."""
    near = [(n, _place(t)) for n, t in others if t is not None and t.device == result.device]
    _refuse(name, _place(result), near)


def refuse_any(results: dict[str, Tensor], inputs: dict[str, Tensor | None]) -> None:
    """`refuse` for each result, against the inputs and the other results, all on one device."""
    others = [(name, _place(tensor)) for name, tensor in inputs.items() if tensor is not None]
    for name, result in results.items():
        _refuse(name, place := _place(result), others)
        others.append((name, place))


def overlaps(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and _collide(_place(a), _place(b))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices give the same element, as in a broadcast tensor."""
    return _repeats(_place(tensor)[2])


def _refuse(name: str, place: Place, others: list[tuple[str, Place]]) -> None:
    if _repeats(place[2]):
        raise ValueError(f"{name} is broadcast or overlaps itself, so it cannot be written to")
    for other_name, other in others:
        if _collide(place, other):
            raise ValueError(f"{name} shares its memory with {other_name}")


def _place(tensor: Tensor) -> Place:
    start, layout = tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.itemsize)
    return start, start + _span(layout), layout


def _collide(a: Place, b: Place) -> bool:
    (a_start, a_end, a_layout), (b_start, b_end, b_layout) = a, b
    if not (a_start < b_end and b_start < a_end and a_start < a_end and b_start < b_end):
        return False
    # Count b's indices down from its last byte, and the two tensors' terms have the same sign.
    return _meet(a_layout, b_layout, b_end - 1 - a_start)


@functools.lru_cache(maxsize=1024)
def _span(layout: Layout) -> int:
    return 0 if 0 in layout[0] else 1 + sum(step * most for step, most in _terms(layout).items())


@functools.lru_cache(maxsize=1024)
def _meet(a: Layout, b: Layout, distance: int) -> bool:
    return _reaches(sorted((_terms(a) + _terms(b)).items(), reverse=True), distance)


@functools.lru_cache(maxsize=1024)
def _repeats(layout: Layout) -> bool:
    shape, strides, _ = layout
    modes = sorted(((s, n - 1) for s, n in zip(strides, shape, strict=True) if n > 1), reverse=True)
    for i, (stride, most) in enumerate(() if 0 in shape else modes):
        # Take the first mode in which the two differ. Each later one may differ either way.
        later = [(step, 2 * count) for step, count in modes[i + 1 :] if step]
        middle = sum(step * count for step, count in modes[i + 1 :])
        if stride == 0 or _reaches([(stride, most - 1), *later], middle - stride):
            return True
    return False


def _terms(layout: Layout) -> Counter[int]:
    """For each step in bytes, how many times it can be taken."""
    shape, strides, itemsize = layout
    terms = Counter({1: itemsize - 1})
    for stride, size in zip(strides, shape, strict=True):
        terms[stride * itemsize] += (size - 1) * (stride > 0)
    return terms


def _reaches(terms: list[tuple[int, int]], total: int) -> bool:
    """Whether some sum of these `(step, most times)`, largest step first, is `total`."""
    if not terms:
        return total == 0
    (step, most), *rest = terms
    least = max(0, -((sum(s * n for s, n in rest) - total) // step))
    return any(_reaches(rest, total - step * n) for n in range(least, min(most, total // step) + 1))
