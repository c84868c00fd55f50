"""Recorded timelines: what each warpgroup of one CTA did, cycle by cycle."""

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from course.figures.canvas import BLUE, GREEN, ORANGE, PINK, SKY, Picture, panels
from course.traces import Span, Trace

_WAITING = "#cccccc"
_LOOKS = {
    "GEMM": (BLUE, "issues a GEMM"),
    "wait for a GEMM": (SKY, "waits for one"),
    "softmax": (ORANGE, "softmax"),
    "load": (GREEN, "asks for a tile"),
    "store": (PINK, "stores"),
    "wait": (_WAITING, "waits at a barrier"),
    "barrier": (_WAITING, "waits at a barrier"),
}


def of(*stages: str, step: int = 10, before: int = 1000, cycles: int = 11_000) -> Picture:
    """One chart for each stage, from a little `before` the softmax of that step."""
    traces = list(map(Trace.of, stages))
    rows = [len(trace.by_warp) for trace in traces]
    height = 0.34 * sum(rows) + 0.45 * len(rows) + 0.75
    figure, axes = panels(height, len(traces), sharex=True, squeeze=False, height_ratios=rows)
    kinds = set()
    for ax, trace in zip(axes[:, 0], traces, strict=True):
        first = max(trace.start_of(step) - before, 0)
        for y, spans in enumerate(trace.by_warp.values()):
            shown = [span for span in spans if span.end > first and span.start < first + cycles]
            kinds |= {span.kind for span in shown}
            _draw(ax, y, shown, first)
        names = [_name(trace, warp) for warp in trace.by_warp]
        ax.set_yticks(range(len(names)), names, size=8)
        ax.set(title=trace.stage, xlim=(0, cycles), ylim=(len(names) - 0.4, -0.6))
        ax.tick_params(axis="y", length=0)
    axes[-1, 0].set_xlabel("cycles, as recorded")
    looks = dict.fromkeys(look for kind, look in _LOOKS.items() if kind in kinds)
    patches = [Patch(color=colour, label=label) for colour, label in looks]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), fontsize=8)
    return Picture.of(figure, f"Recorded timelines of {', '.join(stages)}")


def _name(trace: Trace, warp: int) -> str:
    if warp in trace.consumers:
        return f"warpgroup {trace.consumers.index(warp)}"
    return "producer"


def _draw(ax: Axes, y: int, spans: list[Span], first: int) -> None:
    bars = [(span.start - first, span.end - span.start) for span in spans]
    ax.broken_barh(bars, (y - 0.4, 0.8), facecolors=[_LOOKS[span.kind][0] for span in spans])
