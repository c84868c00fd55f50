"""The block ranges that a kernel takes, according to the kernels' own `Mask`."""

from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

import flash_oracle
from course.figures.canvas import BLUE, ORANGE, PALE, SKY, Picture, panels
from flash_ladder.common.mask import Mask, Window
from flash_ladder.tools.workload import Workload

_KINDS = {"whole": SKY, "masked": ORANGE, "skipped": PALE}


def kernel_mask(len_q: int, len_k: int, **options: Any) -> Mask:
    parsed = Workload("", options=options).mask
    return Window(parsed.left, parsed.right, int(parsed.bottom_right)).over(len_q, len_k)


def block_starts(mask: Mask, row: int, tile_q: int, tile_k: int) -> list[int]:
    """The first key of each tile in the block range of the queries from `row` on, in order."""
    blocks = mask.block_range(row, tile_q, tile_k)
    return [blocks.start(step) for step in range(blocks.count)]


def block_ranges(length: int, tile: int, masks: Mapping[str, dict[str, Any]]) -> Picture:
    """For each mask, the tiles of S that are skipped, masked and taken whole."""
    figure, axes = panels(3.1, columns=len(masks), squeeze=False)
    for ax, (title, options) in zip(axes[0], masks.items(), strict=True):
        zeros = torch.zeros(1, length, 1, 1)
        seen = flash_oracle.trace(zeros, zeros, zeros, **options).mask[0, 0]
        count = _draw(ax, kernel_mask(length, length, **options), seen, tile)
        ax.set(title=f"{title}: {count} tiles", xlabel="key")
    axes[0, 0].set_ylabel("query")
    legend = [Patch(color=colour, label=kind) for kind, colour in _KINDS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=3)
    return Picture.of(figure, "Whole, masked and skipped tiles, numbered in the order of the loop")


def _draw(ax: Axes, mask: Mask, seen: Tensor, tile: int) -> int:
    length, count = len(seen), 0
    for row in range(0, length, tile):
        order = block_starts(mask, row, tile, tile)
        count += len(order)
        for key in range(0, length, tile):
            whole = bool(seen[row : row + tile, key : key + tile].all())
            kind = "skipped" if key not in order else "whole" if whole else "masked"
            ax.add_patch(Rectangle((key, row), tile, tile, facecolor=_KINDS[kind], edgecolor="w"))
            if key in order:
                step = str(order.index(key))
                ax.text(key + tile / 2, row + tile / 2, step, ha="center", va="center", size=7)
    if not seen.all():
        ax.contour(seen.float(), levels=[0.5], colors="k", linewidths=0.6, alpha=0.6)
    ax.set(xlim=(0, length), ylim=(length, 0), aspect=1)
    ax.set(xticks=range(0, length + 1, 2 * tile), yticks=range(0, length + 1, 2 * tile))
    return count


def owners(length: int, tile: int, index: int) -> Picture:
    """One CTA's work under a causal mask, in the forward and in the backward."""
    mask = kernel_mask(length, length, causal=True)
    start, starts = index * tile, range(0, length, tile)
    work = {
        "Forward: a CTA keeps queries": [(start, k) for k in block_starts(mask, start, tile, tile)],
        "Backward: a CTA keeps keys": [
            (row, start) for row in block_starts(mask.transposed(length), start, tile, tile)
        ],
    }
    sums = (
        "O sums along a row: one CTA",
        "dK, dV sum down a column: one CTA\ndQ along a row: many",
    )
    figure, axes = panels(3.3, columns=2, width=6.5)
    for ax, (title, mine), note in zip(axes, work.items(), sums, strict=True):
        for row in starts:
            for key in block_starts(mask, row, tile, tile):
                colour = BLUE if (row, key) in mine else PALE
                ax.add_patch(Rectangle((key, row), tile, tile, facecolor=colour, edgecolor="w"))
        ax.text(length, 0, note, ha="right", va="top", size=8)
        ax.set(xlim=(0, length), ylim=(length, 0), aspect=1, title=title)
        ax.set(xlabel="key", ylabel="query", xticks=[], yticks=[])
    return Picture.of(figure, "A forward CTA takes a row of tiles, and a backward CTA a column")
