"""A broken kernel: two tiles of queries share one S in TMEM."""

from course import races
from course.grading import Attempt
from flash_ladder.sm100 import fwd

HINT = """There is only one S. Who had it last, when tile 1 is about to overwrite it?
And when tile 0 is? In which step?"""

issue_S = fwd.issue_S


def check(attempt: Attempt) -> str | None:
    """One step is quick, and shows most faults. The rest need a second step."""
    faults = (
        races.ask_verifier("sm100_fwd", fwd, attempt, races.one_head(16, n)) for n in (16, 144)
    )
    return next(filter(None, faults), None)
