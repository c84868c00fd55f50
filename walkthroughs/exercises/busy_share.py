"""Waves: how much of the card a launch of equal CTAs keeps at work."""

import heapq
import math

from course.grading import Attempt

HINT = """The card has `sms * per_sm` places, and a wave fills as many of them as it can. The launch
lasts a whole number of waves. How many places is that in all, and how many of them hold a CTA?"""
RESULTS = ("the share",)

_LAUNCHES = (
    (128, 132, 1),
    (132, 132, 1),
    (136, 132, 1),
    (2048, 132, 1),
    (300, 132, 2),
    (8, 108, 3),
)


def busy_share(ctas: int, sms: int, per_sm: int) -> float:
    places = sms * per_sm
    return ctas / (places * math.ceil(ctas / places))


def check(attempt: Attempt) -> str | None:
    for ctas, sms, per_sm in _LAUNCHES:
        free_at = [0] * (sms * per_sm)
        for _ in range(ctas):  # each takes one unit of time, in the first place that is free
            heapq.heapreplace(free_at, free_at[0] + 1)
        played, given = ctas / (len(free_at) * max(free_at)), attempt(ctas, sms, per_sm)
        if not math.isclose(given, played):
            return (
                f"{ctas} CTAs on {sms} SMs, with {per_sm} to an SM, last {max(free_at)} times as "
                f"long as one and keep {played:.1%} of the places busy, but you give {given:.1%}"
            )
    return None
