"""How a batch's keys are shared among the SMs, and how a server's steps among its requests."""

from collections import Counter
from collections.abc import Mapping, Sequence

from matplotlib.patches import Patch

from course.figures.canvas import COLOURS, Picture, panels

Shares = Sequence[Sequence[tuple[int, int]]]
"""For each SM, the splits that it reads in turn: the number of the tile, and how many keys."""


def shares(plans: Mapping[str, Shares]) -> Picture:
    """One chart for each plan, on the same axis of keys."""
    figure, axes = panels(3.4, columns=len(plans), sharex=True, sharey=True, squeeze=False)
    for ax, (title, plan) in zip(axes[0], plans.items(), strict=True):
        splits = Counter(tile for share in plan for tile, _ in share)
        for sm, share in enumerate(plan):
            done = 0
            for tile, keys in share:
                hatch = "///" if splits[tile] > 1 else None
                ax.barh(sm, keys, 0.85, left=done, color=COLOURS[tile], edgecolor="w", hatch=hatch)
                done += keys
        ax.axvline(max(sum(keys for _, keys in share) for share in plan), color="k", linestyle="--")
        ax.set(title=title, xlabel="keys read", yticks=range(len(plan)))
    axes[0, 0].set_ylabel("SM")
    axes[0, 0].invert_yaxis()
    key = [Patch(color=COLOURS[tile], label=f"sequence {tile}") for tile in sorted(splits)]
    figure.legend(handles=key, loc="outside right upper")
    return Picture.of(figure, f"The keys that each SM reads: {', and '.join(plans)}")


def steps(tokens: Sequence[Sequence[int]], arrivals: Sequence[int]) -> Picture:
    """How many tokens each request puts into each step, and the step at which it arrives."""
    figure, ax = panels(0.7 + 0.3 * len(tokens))
    for request, (counts, arrival) in enumerate(zip(tokens, arrivals, strict=True)):
        ax.plot(arrival - 0.6, request, "k>", markersize=4)
        for step, count in enumerate(counts):
            if count:
                style = {"color": COLOURS[request], "alpha": 0.3 if count == 1 else 0.7}
                ax.barh(request, 0.92, 0.85, left=step - 0.46, **style)
                ax.text(step, request, count, ha="center", va="center", size=8)
    ax.set(xlabel="step", ylabel="request", yticks=range(len(tokens)))
    ax.locator_params(axis="x", integer=True)
    ax.margins(x=0.01)
    ax.invert_yaxis()
    return Picture.of(figure, "The number of tokens that each request puts into each step")
