"""What a run found: as text, as a rich table and as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..comparison import FORMAT_VERSION
from ..measures import BACKWARD
from .case import Case
from .result import CaseResult

_STATUSES = ("passed", "failed", "skipped", "advice")
_EXAMPLES = 4


@dataclass(frozen=True, eq=False)
class Report:
    """The report of `check`. It is true if it passed, and prints its diagnosis."""

    results: list[CaseResult[Case]]
    dtype: torch.dtype
    device: str
    level: str
    seed: int

    @property
    def passed(self) -> bool:
        """Nothing failed, and something ran."""
        return not self.failures and bool(self._with("passed"))

    @property
    def failures(self) -> list[CaseResult[Case]]:
        return self._with("failed")

    @property
    def skipped(self) -> list[CaseResult[Case]]:
        return self._with("skipped")

    @property
    def advice(self) -> list[CaseResult[Case]]:
        return self._with("advice")

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each known mistake that fits, and how many failures it explains; likeliest first."""
        diagnoses = [result.diagnosis for result in self.failures if result.diagnosis]
        return Counter(cause for found in diagnoses for cause in found.causes).most_common()

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "passed": self.passed,
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device,
            "level": self.level,
            "seed": self.seed,
            "torch": str(torch.__version__),
            "counts": {status: len(self._with(status)) for status in _STATUSES},
            "causes": [{"cause": cause, "failures": count} for cause, count in self.causes],
            "results": [result.to_dict() for result in self.results],
        }

    def __repr__(self) -> str:
        console = Console(width=100, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self, soft_wrap=True)
        return capture.get().rstrip()

    def __rich__(self) -> Group:
        return Group(self._table(), *self._examples(), Text(), *self._summary())

    def _with(self, status: str) -> list[CaseResult[Case]]:
        return [result for result in self.results if result.status == status]

    def _table(self) -> Table:
        table = Table("family", "passed", "failed", "skipped", "worst error / bound")
        for family in dict.fromkeys(result.case.family for result in self.results):
            results = [result for result in self.results if result.case.family == family]
            counts: Counter[str] = Counter(result.status for result in results)
            judged = [r.comparison for r in results if r.status != "advice"]
            ratios = [m.ratio for found in judged if found is not None for m in found.measures]
            worst = f"{max(ratios):.3g}" if ratios else ""
            cells = (str(counts[status] or "") for status in _STATUSES[:3])
            table.add_row(Text(family), *cells, worst, style="red" if counts["failed"] else None)
        return table

    def _examples(self) -> Iterator[RenderableType]:
        """The first failure of each kind, commonest kind first."""
        for headline, count in Counter(r.headline for r in self.failures).most_common(_EXAMPLES):
            example = next(result for result in self.failures if result.headline == headline)
            yield Text(f"\n{headline} ({_cases(count)}), such as", "bold red")
            yield Text(repr(example))

    def _summary(self) -> Iterator[Text]:
        for status in ("skipped", "advice"):
            reasons = Counter(result.reason for result in self._with(status)).most_common(6)
            for reason, count in reasons:
                yield Text(f"{status}: {reason} ({_cases(count)})", "dim")
        judged = [result.comparison for result in self.results if result.comparison is not None]
        names = [{measure.name for measure in found.measures} for found in judged]
        with_lse = sum("lse" in found for found in names)
        with_grads = sum(not found.isdisjoint(BACKWARD) for found in names)
        yield Text(f"LSE was checked in {_cases(with_lse)}, and gradients in {with_grads}.")
        if self.causes:
            cause, count = self.causes[0]
            yield Text(f"Likeliest cause: {cause} (fits {count} of {len(self.failures)} failures).")
        counts = ", ".join(f"{len(self._with(status))} {status}" for status in _STATUSES)
        verdict = "passed" if self.passed else "FAILED" if self.failures else "FAILED, nothing ran"
        yield Text(f"{verdict}: {counts}", "bold green" if self.passed else "bold red")


def _cases(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"
