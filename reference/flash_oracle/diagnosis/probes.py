"""Choose the few rows on which a guess is tried, so that trying it costs far less than a pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..blocks import Block, split
from ..problem import Problem
from .evidence import Evidence

_PROBES, _ROWS, _WORST_ROWS = 8, 16, 4
_CHEAP = 2**16  # scores; this few cost no more than the Python around them


@dataclass(frozen=True, eq=False)
class Probe:
    """Some rows of the wrong quantity, in one head of one sequence, with the worst row first.

    For dK and dV, the head is a KV head and the rows are keys.
    """

    sequence: int
    head: int
    rows: Tensor

    def worst_rows(self) -> "Probe":
        return replace(self, rows=self.rows[:_WORST_ROWS])


def choose_probes(evidence: Evidence) -> list[Probe]:
    """Probes that range from the worst head to the best: a true guess explains right rows too."""
    problem, worst = evidence.problem, evidence.worst_of_head
    ranked = worst.flatten().argsort(descending=True, stable=True)[: int((worst >= 0).sum())]
    scores = problem.queries.longest * problem.keys.longest
    is_dear = scores > _CHEAP and (evidence.of_keys or problem.queries.longest < _ROWS * _PROBES)
    # Where a probe costs about as much as its whole head, take only a share of the heads.
    count = min(max(len(ranked) // 8, 1), _PROBES) if is_dear else _PROBES
    places = (divmod(index, worst.shape[1]) for index in _spread(ranked, count).tolist())
    return [Probe(sequence, head, _rows(evidence, sequence, head)) for sequence, head in places]


def blocks_of_queries(evidence: Evidence, problem: Problem, probe: Probe) -> Iterator[Block]:
    """The probe's query rows, as blocks of the `problem` that a guess computes."""
    sequence, rows = probe.sequence, probe.rows.sort().values
    if problem.batch != evidence.problem.batch:  # the guess joins all packed sequences into one
        sequence, (rows,) = 0, evidence.problem.queries.locate(rows.new_tensor(sequence), rows)
    return split(replace(_one_sequence(problem, sequence, probe.head, 1), rows=rows))


def block_of_keys(problem: Problem, probe: Probe) -> Block:
    """All that adds into the probe's KV head: every query row, of every head in its group."""
    return _one_sequence(problem, probe.sequence, probe.head * problem.group, problem.group)


def _one_sequence(problem: Problem, sequence: int, first_head: int, heads: int) -> Block:
    len_q, len_k = (int(side.lengths[sequence]) for side in (problem.queries, problem.keys))
    ranges = (sequence, sequence + 1), (first_head, first_head + heads), (0, len_q), (0, len_k)
    indices = [torch.arange(start, stop, device=problem.device) for start, stop in ranges]
    return Block(problem, len_q, len_k, indices[0], indices[1], indices[2], indices[3])


def _rows(evidence: Evidence, sequence: int, head: int) -> Tensor:
    """The head's checked rows, worst first. Of many, the worst and a spread of the others."""
    layout, problem = evidence.layout, evidence.problem
    rows = torch.arange(int(layout.lengths[sequence]), device=problem.device)
    ratio = evidence.worst_of_row[..., head][layout.locate(rows.new_tensor(sequence), rows)]
    ranked = ratio.argsort(descending=True, stable=True)[: int((ratio >= 0).sum())]
    if len(ranked) * problem.keys.longest <= _CHEAP:
        return ranked
    return torch.cat([ranked[:_WORST_ROWS], _spread(ranked[_WORST_ROWS:], _ROWS - _WORST_ROWS)])


def _spread(values: Tensor, count: int) -> Tensor:
    """At most `count` of the values, evenly spaced from the first to the last."""
    count = min(count, len(values))
    steps = torch.arange(count, device=values.device)
    return values[steps * (len(values) - 1) // max(count - 1, 1)]
