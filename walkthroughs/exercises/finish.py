"""A broken kernel: the wait for `cp.async` and the barrier are in the wrong order."""

from course import races
from course.grading import Attempt
from flash_ladder.hardware.loads import Loader

HINT = """`cp_async_wait_group` waits for this thread's own copies. When a thread leaves the
barrier, what does it know about the copies of the others?"""

finish = Loader.finish


def check(attempt: Attempt) -> str | None:
    return races.ask_verifier("sm80_fwd", Loader, attempt, races.one_head(20, 100, dim=32))
