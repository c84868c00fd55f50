"""How the order of work tiles decides when the last SM finishes."""

import heapq

from course.figures.canvas import COLOURS, Picture, panels
from course.figures.tiles import block_starts, kernel_mask

TILE = 128


def finish(length: int, heads: int, sms: int) -> Picture:
    """Causal tiles, each taken by the first SM that comes free."""
    mask = kernel_mask(length, length, causal=True)
    steps = [len(block_starts(mask, row, TILE, TILE)) for row in range(0, length, TILE)]
    in_order = [(head, cost) for head in range(heads) for cost in steps]
    longest_first = sorted(in_order, key=lambda tile: -tile[1])
    orders = {"In order": in_order, "Longest first (LPT)": longest_first}

    figure, axes = panels(3.6, rows=2, sharex=True)
    for ax, (title, tiles) in zip(axes, orders.items(), strict=True):
        free = [(0, sm) for sm in range(sms)]
        for head, cost in tiles:
            time, sm = heapq.heappop(free)
            ax.barh(sm, cost, 0.9, left=time, color=COLOURS[head % len(COLOURS)], edgecolor="w")
            heapq.heappush(free, (time + cost, sm))
        ax.set(title=f"{title}: done after {max(free)[0]} steps", ylabel="SM", yticks=[])
        ax.invert_yaxis()
    axes[-1].set_xlabel("steps, of one tile of keys each; a colour is a head")
    return Picture.of(figure, "Tiles dealt to SMs in order, and longest first")
