"""A broken kernel: dP and dQ share the same columns of TMEM."""

from course import races
from course.grading import Attempt
from flash_ladder.sm100 import bwd

HINT = """`dQ_read` says that dQ's columns are free. Look at the map:
which GEMM is the first to write to them again?"""

mma_warp = bwd.mma_warp


def check(attempt: Attempt) -> str | None:
    return races.ask_verifier("sm100_bwd", bwd, attempt, races.one_head(144, 16))
