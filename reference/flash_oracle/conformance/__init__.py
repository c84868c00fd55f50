"""The conformance suite: cases built to show faults, and a run that says which fault it saw."""

from ..call import Call
from .case import Case
from .families import FAMILIES, cases
from .report import Report
from .result import CaseResult
from .suite import check

__all__ = ["FAMILIES", "Call", "Case", "CaseResult", "Report", "cases", "check"]
