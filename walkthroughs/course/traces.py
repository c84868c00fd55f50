"""What the warps of a Hopper stage really did, as `scripts/record_experiments.py` recorded it."""

import statistics
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from course.measured import heading, recorded
from course.text import Text, table
from flash_ladder.tools.speeds import card

SOFTMAX = ("softmax.step", "gradients.probabilities")
"""The calls that take the exponentials. A consumer makes one in each step."""


class Span(NamedTuple):
    kind: str
    call: str
    start: int
    end: int


@dataclass(frozen=True)
class Trace:
    stage: str
    by_warp: dict[int, list[Span]]
    """For each warp that loads, and the first of each warpgroup that computes."""

    @staticmethod
    def of(stage: str) -> "Trace":
        record = recorded("traces.json", stage)

        def span(words: str) -> Span:
            site, start, end = map(int, words.split(","))
            kind, call = record["sites"][site]
            return Span(kind, call, start, end)

        spans = record["spans"].items()
        return Trace(stage, {int(warp): list(map(span, each.split())) for warp, each in spans})

    @property
    def consumers(self) -> list[int]:
        return [warp for warp in self.by_warp if self.softmaxes(warp)]

    def softmaxes(self, warp: int) -> list[Span]:
        return [span for span in self.by_warp[warp] if span.call.startswith(SOFTMAX)]

    def start_of(self, step: int) -> int:
        """The cycle at which the first consumer starts that step's softmax."""
        return self.softmaxes(self.consumers[0])[step].start

    @property
    def cycles_per_step(self) -> float:
        starts = (span.start for span in self.softmaxes(self.consumers[0]))
        return statistics.median(later - earlier for earlier, later in pairwise(starts))

    @property
    def share_in_softmax_together(self) -> float:
        """Of the first consumer's time in its exponentials: when the second is in its own too."""
        mine, theirs = (self.softmaxes(warp) for warp in self.consumers[:2])
        both = (min(a.end, b.end) - max(a.start, b.start) for a in mine for b in theirs)
        return sum(max(cycles, 0) for cycles in both) / sum(a.end - a.start for a in mine)


def summary(*stages: str) -> Text:
    records = [recorded("traces.json", stage) for stage in stages]
    found = list(map(Trace.of, stages))
    softmaxes = ([s.end - s.start for s in t.softmaxes(t.consumers[0])] for t in found)
    rows = [
        ["Cycles in a step", *(f"{trace.cycles_per_step:,.0f}" for trace in found)],
        [
            "of them, in a warpgroup's `softmax.step`",
            *(f"{statistics.median(s):,.0f}" for s in softmaxes),
        ],
        ["of those, while the other is in its own"]
        + [f"{trace.share_in_softmax_together:.0%}" for trace in found],
        ["Time that the probes add", *(f"{record['slowdown'] - 1:.0%}" for record in records)],
    ]
    caption = f"*Recorded on an {card(records[0])}, on `{records[0]['case']}`.*"
    return replace(table(["", *map(heading, stages, records)], rows, caption), quoted=True)
