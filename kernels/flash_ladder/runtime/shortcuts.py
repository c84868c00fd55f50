"""A warm call's shortcut past parsing, checking and planning.

Those cost more host time than a small kernel runs for. So a dense call, or a decoding step, that
has been launched once is remembered by everything that they looked at, and the next one like it
only allocates and launches. Whatever has no shortcut goes the long way, and gives the same result.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flash_ladder import torch_internals as internals
from flash_ladder.abi import DESCALES, CacheScalars, Scalars
from flash_ladder.compiling import loader
from flash_ladder.runtime import serving, tensors
from flash_ladder.runtime.launch import Launcher
from flash_ladder.runtime.options import NO_TABLES, PLAIN, Options

_MOST = 1024
_READ_IN_PLACE = frozenset({"page_table", "seqused_k", "sink", *DESCALES})
_UNUSED = frozenset({"max_seqlen_q", "max_seqlen_k"})
_KNOWN = PLAIN | _READ_IN_PLACE | _UNUSED
_CUTS, _PARTIALS = map(CacheScalars._fields.index, ("cuts", "partials"))

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""Shape, strides and dtype."""


@dataclass(frozen=True, slots=True)
class Shortcut:
    options: Options
    kernel: loader.Kernel
    out: Layout
    lse: Layout
    scalars: tuple[float | int, ...]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, given: Any = None) -> tuple[Tensor, Tensor]:
        out, lse = internals.empty_strided_cuda(*self.out), internals.empty_strided_cuda(*self.lse)
        self.kernel(q, k, v, out, lse, self.scalars)
        return out, lse


@dataclass(frozen=True, slots=True)
class ServingShortcut(Shortcut):
    """The same for a serving stage, which also takes scratch, and this call's tables."""

    cache: tuple[int, ...]
    scratch: Layout
    partials_offset: int
    in_scalars: tuple[tuple[str, int], ...]
    in_cache: tuple[tuple[str, int], ...]
    """Each table's name, and the place of its address."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, given: Any = None) -> tuple[Tensor, Tensor]:
        out, lse = internals.empty_strided_cuda(*self.out), internals.empty_strided_cuda(*self.lse)
        scratch = internals.empty_strided_cuda(*self.scratch)
        scalars, cache = list(self.scalars), list(self.cache)
        for name, place in self.in_scalars:
            scalars[place] = given[name].data_ptr()
        for name, place in self.in_cache:
            cache[place] = given[name].data_ptr()
        cache[_CUTS] = scratch.data_ptr()
        cache[_PARTIALS] = cache[_CUTS] + self.partials_offset
        last: tuple[Any, ...] = tuple(scalars)
        if q.itemsize == 1:
            q, last = q.view(torch.uint8), (last, tuple(given[name] for name in DESCALES))
        if k.itemsize == 1:
            k, v = k.view(q.dtype), v.view(q.dtype)
        self.kernel(q, k, v, out, lse, tuple(cache), last)
        return out, lse


_known: dict[Hashable, Shortcut] = {}


def find(
    q: Tensor, k: Tensor, v: Tensor, stage: Any, given: dict[str, Any], backward: bool
) -> tuple[Hashable, Shortcut | None]:
    """The call's key, or None if it cannot have a shortcut; and its shortcut, if it has one."""
    is_plain = given.keys() <= PLAIN
    has_only_tables = not (is_plain or backward) and given.keys() <= _KNOWN
    if not (q.is_cuda and (is_plain or has_only_tables)) or internals.wants_determinism():
        return None, None
    device = internals.current_device()
    try:
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15 or internals.is_capturing():
            return None, None
        is_latent = k.data_ptr() == v.data_ptr()
        key = (
            (q.shape, q.stride(), q.dtype, q.get_device()),
            (k.shape, k.stride(), k.dtype, k.get_device()),
            (v.shape, v.stride(), v.dtype, v.get_device()),
            (device, internals.current_stream(device), stage, backward, is_latent),
            *(given.items() if is_plain else _described(given)),
        )
        return key, _known.get(key)
    except (TypeError, RuntimeError, AttributeError):  # the long way will say what is wrong
        return None, None


def _described(given: dict[str, Any]) -> list[Hashable]:
    return [
        (name, each.shape, each.stride(), each.dtype, each.get_device())
        if name in _READ_IN_PLACE and each is not None
        else (name, each)
        for name, each in given.items()
        if name not in _UNUSED
    ]


def remember(
    key: Hashable,
    call: Launcher,
    options: Options,
    given: dict[str, Any],
    qkv: tuple[Tensor, ...],
    results: tuple[Tensor, ...],
) -> None:
    """Keep a call that launched one stage on the caller's own tensors."""
    plan = call.plan
    uncopied = all(a is b for a, b in zip(qkv, (call.q, call.k, call.v), strict=True))
    if key is None or not (uncopied and plan.has_queries and plan.has_keys):
        return
    if call.device != torch.cuda.current_device():
        return
    descales = {name for name in DESCALES if plan.serving and given.get(name) is not None}
    if plan.forward.extras.keys() - descales:
        return  # such as a descale of ones, or room for each row's maximum
    if plan.tmem_slabs:
        return  # the stand-in's TMEM is allocated for each call
    if plan.needs_room and min(map(tensors.span, qkv)) < tensors.ROOM:
        return  # the next call's tensors may have less room after them than these had
    if len(_known) >= _MOST:
        _known.clear()
    out, lse = ((tuple(t.shape), t.stride(), t.dtype) for t in results)
    common = options, loader.kernel(plan.forward), out, lse, tuple(call.scalars)
    if plan.serving is None:
        if call.tables is NO_TABLES:
            _known[key] = Shortcut(*common)
    elif (names := _read_in_place(call, given)) is not None:
        layout = serving.layout(plan.serving, plan.forward, call.sm_count)
        scratch = (layout.scratch_floats,), (1,), torch.float32
        in_scalars, in_cache = (
            tuple((name, kind._fields.index(name)) for name in names if name in kind._fields)
            for kind in (Scalars, CacheScalars)
        )
        rest = tuple(layout.scalars), scratch, layout.partials_offset, in_scalars, in_cache
        _known[key] = ServingShortcut(*common, *rest)


def _read_in_place(call: Launcher, given: dict[str, Any]) -> list[str] | None:
    """The names of the call's tables, or None if the kernel got a copy of any."""
    tables = {name: given[name] for name in _READ_IN_PLACE if given.get(name) is not None}
    for name, table in tables.items():
        passed = getattr(call.tables, name)
        if (call.descale(passed) if name in DESCALES else passed) is not table:
            return None
    return list(tables)
