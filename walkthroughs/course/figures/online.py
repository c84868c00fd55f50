"""Step through the tiled model, and watch one query's state."""

import itertools
from typing import Any

import torch
from torch import Tensor

import flash_oracle
from course.figures.canvas import BLUE, GREY, ORANGE, PALE, SKY, Picture, Stepper, panels
from flash_oracle.tiled import ForwardStep

_COLUMNS = 24  # of the accumulator, to draw


def stepper(
    q: Tensor, k: Tensor, v: Tensor, head: int, row: int, tile_k: int, **options: Any
) -> Stepper:
    """One frame for each tile of keys in this query's block range."""
    q, k, v = (tensor[:1, :, head : head + 1] for tensor in (q, k, v))
    everyone = flash_oracle.tiled.forward_steps(q, k, v, tile_q=1, tile_k=tile_k, **options)
    steps = [step for step in everyone if step.rows[0] == row]
    right = flash_oracle.attention(q, k, v, **options)[0][0, row, 0]
    return Stepper([_frame(steps, now, right) for now in range(len(steps))])


def _frame(steps: list[ForwardStep], now: int, right: Tensor) -> Picture:
    figure, (scores, total, acc, out) = panels(5.2, rows=4, height_ratios=[3, 1.6, 1.6, 1.6])
    step, sums = steps[now], [float(step.row_sum) for step in steps]

    for i, each in enumerate(steps):
        colour = ORANGE if i == now else BLUE if i < now else "#cccccc"
        scores.plot(each.cols, each.S.flatten(), "o", color=colour, markersize=3.5)
        if i <= now:
            first, last = float(each.cols[0]) - 0.5, float(each.cols[-1]) + 0.5
            scores.hlines(float(each.row_max), first, last, color="k", linewidth=1.2)
            total.bar((first + last) / 2, sums[i], last - first - 0.6, color=colour)
    scores.axvspan(float(step.cols[0]) - 0.5, float(step.cols[-1]) + 0.5, color=PALE, zorder=0)
    keys = (-1, max(int(each.cols[-1]) for each in steps) + 1)
    state = f"row_max = {float(step.row_max):.2f}, rescale = {float(step.rescale):.3f}"
    scores.set(title=f"Step {now}: {state}", ylabel="S, in log2", xlim=keys)
    total.set(
        title=f"row_sum = {sums[now]:.2f}", xlim=keys, ylim=(0, 1.1 * max(sums)), xlabel="key"
    )

    columns, values = torch.arange(_COLUMNS), step.acc.flatten()[:_COLUMNS]
    reach = 1.1 * max(float(each.acc[..., :_COLUMNS].abs().max()) for each in steps)
    acc.bar(columns, values, color=SKY)
    acc.set(title=f"acc, its first {_COLUMNS} columns", ylim=(-reach, reach), xticks=[])

    so_far = itertools.chain([right], (each.acc.flatten() / float(each.row_sum) for each in steps))
    reach = 1.1 * max(float(each[:_COLUMNS].abs().max()) for each in so_far)
    out.bar(columns, values / sums[now], color=SKY)
    out.plot(columns, right[:_COLUMNS], "_", color=GREY, markersize=14, markeredgewidth=2)
    out.set(title="acc / row_sum, and in grey the right answer", ylim=(-reach, reach), xticks=[])
    return Picture.of(figure, f"Step {now}: {state}, row_sum = {sums[now]:.2f}")
