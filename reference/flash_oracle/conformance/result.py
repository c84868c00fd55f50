"""What came of one case."""

import textwrap
from dataclasses import dataclass
from typing import Any, Generic, Literal

from ..comparison import Comparison
from ..diagnosis import Diagnosis
from ..terminal import printable
from .recipe import AnyRecipe


@dataclass(frozen=True, eq=False)
class CaseResult(Generic[AnyRecipe]):
    case: AnyRecipe
    status: Literal["passed", "failed", "skipped", "advice"]
    reason: str = ""  # the exception, the reason for declining, or the advice
    comparison: Comparison | None = None
    smallest: AnyRecipe | None = None  # the smallest case found that fails in the same way
    reproduction: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", printable(self.reason))  # it may quote the function

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def diagnosis(self) -> Diagnosis | None:
        return None if self.comparison is None else self.comparison.diagnosis

    @property
    def headline(self) -> str:
        """One line, which is the same for failures that have the same cause."""
        if self.diagnosis is None:
            return self.reason
        return (*self.diagnosis.causes, f"{self.diagnosis.quantity} is wrong")[0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "family": self.case.family,
            "case": repr(self.case),
            "status": self.status,
            "reason": self.reason,
            "comparison": None if self.comparison is None else self.comparison.to_dict(),
            "smallest": None if self.smallest is None else repr(self.smallest),
            "reproduction": self.reproduction,
        }

    def __repr__(self) -> str:
        details = [str(self.diagnosis or self.reason)]
        if self.reproduction:
            details += ["to reproduce, with your function as fn:"]
            details += [textwrap.indent(self.reproduction, "    ")]
        return f"{self.name}: {self.status}\n{textwrap.indent(chr(10).join(details), '  ')}".strip()
