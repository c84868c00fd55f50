"""Which CTA of a pair holds which half of a matrix. They are narrow enough for a phone."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from course.figures.canvas import BLUE, ORANGE, Picture, panels

_CTAS = {"leader": BLUE, "follower": ORANGE}
_WIDTH, _GAP = 3.7, 36


class Gemm(NamedTuple):
    """`D = A @ B`, where D is `m` by `n`, and the sum has `k` terms."""

    names: tuple[str, str, str]
    """Of A, B and D."""
    m: int
    n: int
    k: int
    cuts: tuple[str, str]
    """What A's rows are, and B's columns."""


def halves(*gemms: Gemm) -> Picture:
    """Each GEMM to scale. A and D are cut across, and B down."""
    span = max(gemm.k + 2 * gemm.n for gemm in gemms) + 2 * _GAP
    heights = [max(gemm.m, gemm.k) + _GAP for gemm in gemms]
    figure, ax = panels(_WIDTH * sum(heights) / span + 0.3, width=_WIDTH)
    top = 0
    for (names, m, n, k, (rows, columns)), height in zip(gemms, heights, strict=True):
        middle, left = top + (height + _GAP) / 2, (span - k - 2 * n - 2 * _GAP) / 2
        for name, tall, wide, sign in zip(names, (m, k, m), (k, n, n), "@= ", strict=True):
            y = middle - tall / 2
            ax.text(left + wide / 2, y - 4, name, ha="center", va="bottom", weight="bold")
            for cta in range(2):
                if sign == "=":
                    box = left + cta * n / 2, y, n / 2, k
                    _box(ax, box, f"{n // 2} {columns}", cta, turned=True)
                else:
                    _box(ax, (left, y + cta * m / 2, wide, m / 2), f"{m // 2} {rows}", cta)
            ax.text(left + wide + _GAP / 2, middle, sign, ha="center", va="center")
            left += wide + _GAP
        top += height
    _finish(ax, span, top)
    results = ", ".join(gemm.names[2] for gemm in gemms)
    return Picture.of(
        figure, f"The halves that each CTA of a pair holds, in the GEMMs for {results}"
    )


def swap(keys: int, queries: int) -> Picture:
    """A pair's dS, by who makes each quarter and by who needs it for dQ."""
    figure, ax = panels(2.9, width=_WIDTH)
    tall, wide = keys // 2, queries
    for left, title, by_keys in (0, "Who makes it", True), (2.3 * wide, "Who needs it", False):
        ax.text(left + wide, -6, title, ha="center", va="bottom", weight="bold")
        for down in range(2):
            for across in range(2):
                label = f"keys\n{_span(down, tall)}\nqueries\n{_span(across, queries // 2)}\n" + (
                    "stays" if down == across else "SWAPPED"
                )
                box = left + across * wide, down * tall, wide, tall
                _box(ax, box, label, down if by_keys else across)
    _finish(ax, 4.3 * wide, keys, to_scale=False)
    return Picture.of(figure, "The four quarters of a pair's dS, of which two change CTA")


def fold(queries: int, dim: int) -> Picture:
    """Where each quarter of a pair's dQ lies in TMEM."""
    figure, ax = panels(2.2, width=_WIDTH)
    for cta, name in enumerate(_CTAS):
        left = 0.62 + 1.1 * cta
        ax.text(left + 0.5, -0.05, f"{name}'s TMEM", ha="center", va="bottom", weight="bold")
        for half in range(2):
            label = f"queries {_span(cta, queries // 2)}\ncolumns {_span(half, dim // 2)}"
            _box(ax, (left, half, 1, 1), label, cta)
    for half in range(2):
        ax.text(0, half + 0.5, f"lanes\n{_span(half, 64)}", va="center")
    _finish(ax, 2.72, 2, to_scale=False)
    return Picture.of(figure, "Each CTA's half of dQ, with its right columns beneath its left")


def _span(index: int, size: int) -> str:
    return f"{index * size} to {(index + 1) * size - 1}"


def _box(ax: Axes, box: Sequence[float], label: str, cta: int, turned: bool = False) -> None:
    x, y, wide, tall = box
    colour = list(_CTAS.values())[cta]
    ax.add_patch(Rectangle((x, y), wide, tall, facecolor=colour, alpha=0.4, edgecolor="w", lw=2))
    ax.text(x + wide / 2, y + tall / 2, label, ha="center", va="center", rotation=90 * turned)


def _finish(ax: Axes, width: float, height: float, to_scale: bool = True) -> None:
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal" if to_scale else "auto")
    ax.set_axis_off()
    key = [Patch(facecolor=colour, alpha=0.4, label=name) for name, colour in _CTAS.items()]
    ax.legend(handles=key, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)
