"""Whether strided tensors have a byte in common. Slices of one fused tensor interleave, but do not.

Two elements collide if their addresses differ by less than their size. Each address is a sum of
indices times strides, so the question is whether a sum of that kind can reach a given number.
"""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from flash_ladder.runtime.tensors import span


def refuse(name: str, result: Tensor, others: Iterable[tuple[str, Tensor | None]]) -> None:
    """Raise unless a kernel can write `result` without changing any of the others."""
    if overlaps_itself(result):
        raise ValueError(f"{name} is broadcast or overlaps itself, so it cannot be written to")
    for other_name, other in others:
        if other is not None and overlaps(result, other):
            raise ValueError(f"{name} shares its memory with {other_name}")


def overlaps(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel() and a.device == b.device):
        return False
    if b.data_ptr() >= a.data_ptr() + span(a) or a.data_ptr() >= b.data_ptr() + span(b):
        return False
    # Count b's indices down from its last byte, and the two tensors' terms have the same sign.
    distance = b.data_ptr() + span(b) - 1 - a.data_ptr()
    return _reaches(sorted((_terms(a) + _terms(b)).items(), reverse=True), distance)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices give the same element, as in a broadcast tensor."""
    modes = [(s, n - 1) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    modes.sort(reverse=True)
    for i, (stride, most) in enumerate(modes if tensor.numel() else ()):
        # Take the first mode in which the two differ. Each later one may differ either way.
        later = [(step, 2 * count) for step, count in modes[i + 1 :] if step]
        middle = sum(step * count for step, count in modes[i + 1 :])
        if stride == 0 or _reaches([(stride, most - 1), *later], middle - stride):
            return True
    return False


def _terms(tensor: Tensor) -> Counter[int]:
    """For each step in bytes, how many times it can be taken."""
    terms = Counter({1: tensor.itemsize - 1})
    for stride, size in zip(tensor.stride(), tensor.shape, strict=True):
        terms[stride * tensor.itemsize] += (size - 1) * (stride > 0)
    return terms


def _reaches(terms: list[tuple[int, int]], total: int) -> bool:
    """Whether some sum of these `(step, most times)`, largest step first, is `total`."""
    if not terms:
        return total == 0
    (step, most), *rest = terms
    least = max(0, -((sum(s * n for s, n in rest) - total) // step))
    return any(_reaches(rest, total - step * n) for n in range(least, min(most, total // step) + 1))
