"""Run the cases against someone's attention."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from rich.console import Console
from rich.progress import track

from .calling import Attention
from .case import Case
from .families import cases
from .report import Report
from .runner import Runner


def check(
    fn: Attention,
    dtype: torch.dtype = torch.bfloat16,
    device: str | torch.device = "cpu",
    *,
    level: str = "default",
    families: str | Iterable[str] | None = None,
    seed: int = 0,
    backward: bool = True,
    progress: bool | None = None,
) -> Report:
    """Run the conformance suite on `fn(q, k, v, **options)`, and say what is wrong with it.

    `fn` is passed only the options that a case sets. It returns `out` or `(out, lse)`, or raises
    `NotImplementedError` to decline the case. Gradients are checked when `out` has them.
    `level` is "quick", "default" or "thorough". The progress bar shows on a terminal.
    """
    chosen = chosen_cases(dtype, level, families, backward)
    runner = Runner(fn, dtype, torch.device(device), seed)
    results = [runner.run(case) for case in with_progress(chosen, progress)]
    return Report(results, dtype, str(runner.device), level, seed)


def chosen_cases(
    dtype: torch.dtype, level: str, families: str | Iterable[str] | None, backward: bool
) -> list[Case]:
    chosen = cases(dtype, level, families)
    return chosen if backward else [replace(case, loss=None) for case in chosen]


def with_progress(chosen: list[Case], shown: bool | None) -> Iterable[Case]:
    """Yield the cases under a progress bar, which by default shows only on a terminal."""
    # While the bar shows, what the function prints goes through this console: it is not markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    shown = console.is_terminal if shown is None else shown
    return track(chosen, "checking", console=console, transient=True, disable=not shown)
