"""The recorded speeds: the ladder beside its peers, case by case, and under a roofline."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from course.figures.canvas import BLUE, COLOURS, GREY, ORANGE, SKY, Picture, panels
from flash_ladder.ladder import Stage
from flash_ladder.tools import grid, peers, results
from flash_ladder.tools.results import Record
from flash_ladder.tools.speeds import card, staleness
from stage_tables import LADDER_CASES, recorded

# An H100's published peaks: dense 16-bit FLOPs, and bytes of its memory, each second.
PEAK_FLOPS, PEAK_BYTES = 989e12, 3.35e12


def ladder() -> Picture:
    """Every stage for training that has been timed, on one problem for each head dim."""
    timed = recorded(results.SPEED).items()
    records = {s: record for s, record in timed if grid.groups_for(s) == grid.HEADLINE_GROUPS}
    figure, axes = panels(7.5, 2, columns=2, sharex=True, sharey="row")
    for row, backward in zip(axes, (False, True), strict=True):
        its = {s: record for s, record in records.items() if s.is_backward == backward}
        for ax, dim in zip(row, LADDER_CASES, strict=True):
            _bars(ax, its, LADDER_CASES[dim])
            ax.set(title=f"{'Backward' if backward else 'Forward'}, dim {dim}")
        row[0].invert_yaxis()
    cards = " and ".join(sorted({card(record) for record in records.values()}))
    method = "bf16, 4 causal sequences of 4,096 tokens. SM80 stages as Hopper builds"
    figure.supxlabel(f"TFLOP/s, recorded on an {cards}: {method}.", size=8)
    return Picture.of(figure, "The speed of each stage, beside FlashAttention and cuDNN")


def _bars(ax: Axes, records: dict[Stage, Record], case: str) -> None:
    bars = [
        (
            stage.name + staleness(stage, record),
            record["tflops"][case][stage.name],
            BLUE if stage.top else SKY,
        )
        for stage, record in records.items()
    ]
    rates = list(records.values())[-1]["tflops"][case]
    bars += [(peers.NAMES[p], rates[p], "#aaaaaa") for p in reversed(peers.NAMES) if p in rates]
    names, speeds, colours = zip(*bars, strict=True)
    ax.bar_label(ax.barh(names, speeds, color=colours), fmt="%.0f", padding=2, size=8)
    ax.margins(x=0.12)
    ax.tick_params(axis="y", length=0)


def by_case(
    stages: Sequence[str], dims: Sequence[int] = (64, 128), mask: str = "causal"
) -> Picture:
    """Speed against length, for some stages and the best peer of the last one's run."""
    records = {stage.name: record for stage, record in recorded(results.SPEED).items()}
    figure, axes = panels(2.8, columns=len(dims), sharey=True)
    for ax, dim in zip(axes, dims, strict=True):
        dense = [case for case in grid.GRID if case.name.startswith("dense")]
        cases = [case for case in dense if case.head_dim == dim and case.name.endswith(mask)]
        lengths = [f"{case.seqlen_k:,}" for case in cases]
        for stage, colour in zip(stages, COLOURS, strict=False):
            speeds = [records[stage]["tflops"].get(c.name, {}).get(stage, np.nan) for c in cases]
            ax.plot(lengths, speeds, "o-", color=colour, markersize=4, label=stage)
        rates = [records[stages[-1]]["tflops"][case.name] for case in cases]
        best = [max(rate.get(peer, 0) for peer in peers.NAMES) for rate in rates]
        ax.plot(lengths, best, "--", color=GREY, label="best peer")
        ax.set(title=f"dim {dim}, {mask}", xlabel="length")
        ax.grid(alpha=0.25)
    axes[0].set(ylabel=f"TFLOP/s, recorded on an {card(records[stages[-1]])}", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    return Picture.of(figure, f"Speed against length for {', '.join(stages)}")


def roofline(
    intensities: Mapping[str, float], achieved: Mapping[str, tuple[float, float]]
) -> Picture:
    """Marks on the roof at some intensities, and stages' `(intensity, TFLOP/s)` below it."""

    def roof(intensity: float) -> float:
        return min(PEAK_FLOPS, PEAK_BYTES * intensity) / 1e12

    figure, ax = panels(3.6)
    corners = (0.5, PEAK_FLOPS / PEAK_BYTES, 3e4)
    ax.loglog(corners, [roof(x) for x in corners], color="k", label="an H100's published peaks")
    for name, x in intensities.items():
        ax.plot(x, roof(x), "o", color="w", markeredgecolor=ORANGE, markeredgewidth=2)
        ax.annotate(name, (x, roof(x)), (-5, 7), textcoords="offset points", ha="right", size=8)
    cards = {card(r) for stage, r in recorded(results.SPEED).items() if stage.name in achieved}
    label = f"recorded on an {' and '.join(sorted(cards))}"
    for i, (name, point) in enumerate(achieved.items()):
        ax.plot(*point, "o", color=BLUE, markersize=5, label="" if i else label)
        ax.annotate(name, point, (7, -3), textcoords="offset points", size=8)
    ax.set(xlabel="FLOPs for each byte of global memory", ylabel="TFLOP/s", ylim=(2, 2500))
    ax.set_xlim(0.2, corners[-1])
    ax.grid(alpha=0.25)
    ax.legend(loc="lower right")
    return Picture.of(figure, "A roofline: memory bounds the left, and the tensor cores the right")
