"""Find each line at which an SM100 stage waits or fences, and compile it with one left out."""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from cutlass import cute

from flash_ladder import sm100
from flash_ladder.hardware import cluster, semaphore, tcgen05, tma
from flash_ladder.sm100.pair import PairSignal
from flash_ladder.tools.proofs.changes import Change, NotAppliedError

_WAITS = (
    (cute.arch, "mbarrier_wait"),
    (PairSignal, "wait"),
    (cute.arch, "sync_threads"),
    (cluster, "sync"),
    (semaphore, "wait"),
    (tma, "wait_for_stores"),
    (tma, "wait_until_landed"),
    (cute.arch, "fence_view_async_tmem_load"),
    (cute.arch, "fence_view_async_tmem_store"),
)
_FENCES = (
    (tcgen05, "_fence"),
    (cute.arch, "fence_view_async_shared"),
    (cute.arch, "fence_proxy"),
    (cute.arch, "mbarrier_init_fence"),
)
_STAGES = Path(sm100.__file__).parent
_WRAPPERS = ("Signal.wait", "sync")  # a wait is named after the line that calls these


class Site(NamedTuple):
    kind: str
    """`wait` or `fence`."""
    file: str
    line: int

    @property
    def function(self) -> str:
        return _function_at(self.file, self.line)

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).partition("  #")[0].strip()

    def __str__(self) -> str:
        return f"{self.kind} in {Path(self.file).stem}.{self.function}: {self.code}"


@contextlib.contextmanager
def noting(found: list[Site], skipped: Site | None = None) -> Iterator[None]:
    """While a kernel is traced, add each of its sites to `found`, and leave out the `skipped`."""

    def noted(kind: str, right: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            site = _caller(kind)
            found.extend(filter(None, [site]))
            if site is None or site != skipped:
                right(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for kind, functions in (("wait", _WAITS), ("fence", _FENCES)):
            for owner, name in functions:
                stack.enter_context(
                    mock.patch.object(owner, name, noted(kind, getattr(owner, name)))
                )
        yield


def dropped(site: Site) -> Change:
    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        found: list[Site] = []
        with noting(found, skipped=site):
            yield
        if site not in found:
            raise NotAppliedError(f"the kernel has no {site}")

    return apply


def _caller(kind: str) -> Site | None:
    """The innermost running line that belongs to the SM100 stages or to `hardware.tcgen05`.

    It is None within `features`, whose waits are those that Hopper's stages run.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        site = Site(kind, frame.f_code.co_filename, frame.f_lineno)
        if Path(site.file).parent.name == "features":
            return None
        is_ours = site.file == tcgen05.__file__ or Path(site.file).parent == _STAGES
        if is_ours and site.function not in _WRAPPERS:
            return site
    raise LookupError(f"a {kind} was not called from an SM100 stage")


@functools.cache
def _function_at(file: str, line: int) -> str:
    """The DSL renames the functions that it traces, so their names come from the source."""
    names, body = [], ast.parse(Path(file).read_text(encoding="utf-8")).body
    while inside := [node for node in body if _is_definition_round(node, line)]:
        names.append(inside[0].name)  # type: ignore[attr-defined]
        body = inside[0].body  # type: ignore[attr-defined]
    return ".".join(names)


def _is_definition_round(node: ast.stmt, line: int) -> bool:
    is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
    return is_definition and node.lineno <= line <= (node.end_lineno or line)
