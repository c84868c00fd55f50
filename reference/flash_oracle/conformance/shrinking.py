"""Make a failing case as small and plain as it can be while it fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .recipe import AnyRecipe, Recipe

_MAX_TRIES = 60
_PLAIN = Recipe(1, 1)
# Never reset alone: a kernel takes few head dims, and the others depend on other fields.
_KEPT = ("len_q", "len_k", "dim", "heads", "layout", "page_size", "sample_rows")


def shrink(case: AnyRecipe, still_fails: Callable[[AnyRecipe], bool]) -> AnyRecipe:
    tried = {case}
    while True:
        for smaller in _simpler(case):
            if smaller in tried:
                continue
            if len(tried) > _MAX_TRIES:
                return case
            tried.add(smaller)
            if still_fails(smaller):
                case = smaller
                break
        else:
            return case


def _simpler(case: AnyRecipe) -> Iterator[AnyRecipe]:
    """Yield cases that are simpler in one way, the largest simplifications first."""
    len_q, len_k = case.len_q, case.len_k
    if isinstance(len_q, tuple) or isinstance(len_k, tuple):
        each_q, each_k = case._lengths()
        for one_q, one_k in zip(each_q, each_k, strict=True):
            yield replace(case, len_q=one_q, len_k=one_k, batch=1)
        for keep in (slice(1, None), slice(-1)) if len(each_q) > 2 else ():
            yield replace(case, len_q=each_q[keep], len_k=each_k[keep])
        halved = [tuple((n + 1) // 2 for n in side) for side in (each_q, each_k)]
        yield replace(case, len_q=halved[0], len_k=halved[1])
    else:
        yield replace(case, layout="dense", page_size=_PLAIN.page_size, spare=0, unused="stale")
        for cut in (lambda n: min(n, 2), lambda n: (n + 3) // 4, lambda n: (n + 1) // 2):
            yield replace(case, len_q=cut(len_q), len_k=cut(len_k))
            if case.view not in ("fused", "far_apart") and case.inputs != "masked_nan":
                yield replace(case, len_q=cut(len_q))
                yield replace(case, len_k=cut(len_k))

    for heads, group in ((1, 1), (2, 1), (2, 2), (4, 2)):
        if heads <= case.heads and group <= case.group:
            yield replace(case, heads=heads, group=group)
    for name in case._changed():
        if name not in _KEPT:
            yield replace(case, **{name: getattr(_PLAIN, name)})

    if isinstance(len_q, int) and isinstance(len_k, int) and case.view is None:
        # A fault at the edge of a tile needs one row past that edge, and no more.
        for n in (len_k - 1).bit_length(), (len_q - 1).bit_length():
            edge = (1 << max(n - 1, 0)) + 1
            yield replace(case, len_q=min(len_q, edge), len_k=min(len_k, edge))
