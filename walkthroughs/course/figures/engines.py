"""What TMA and the tensor cores are told about a tile: tensor maps and matrix descriptors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import cute
from matplotlib.patches import Rectangle

from course import dsl
from course.descriptors import Field, packed
from course.figures.canvas import BLUE, GREY, PALE, RED, Picture, panels
from flash_ladder.hardware.smem import STRIP

_CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}
_TINTS = ("#cfe6f5", "#fbe8c0", "#c9ebe0", "#f3dbe8")


def boxes(make: Callable[[], cute.Tensor], box: tuple[int, int]) -> Picture:
    """A TMA atom's coordinate tensor cut into boxes, each with the coordinate that TMA is given."""

    def ask() -> tuple[tuple[int, int], dict[tuple[int, ...], Any]]:
        tensor = make()
        tiles = itertools.product(*map(range, cute.ceil_div(tensor.shape, box)))
        return tensor.shape, {tile: cute.local_tile(tensor, box, tile)[0] for tile in tiles}

    (rows, columns), corners = dsl.at_compile_time(ask, "sm_90a")
    figure, ax = panels(2.4, width=7)
    for tile, corner in corners.items():
        top, left = tile[0] * box[0], tile[1] * box[1]
        inside = min(box[1], columns - left), min(box[0], rows - top)
        ax.add_patch(Rectangle((left, top), *box[::-1], fill=False, hatch="////", ec=RED, lw=0))
        ax.add_patch(Rectangle((left, top), *inside, fc=PALE))
        ax.add_patch(Rectangle((left, top), *box[::-1], fill=False, ec=GREY))
        label = f"tile {tile}: TMA gets {corner}"
        ax.text(left + inside[0] / 2, top + inside[1] / 2, label, size=8, **_CENTRED)
    ax.add_patch(Rectangle((0, 0), columns, rows, fill=False, lw=1.5, clip_on=False))
    bottom, right = top + box[0], left + box[1]
    ax.set(xlim=(0, right), ylim=(bottom, 0), xlabel="column", ylabel="row")
    ax.set(xticks=range(0, right + 1, box[1]), yticks=sorted({*range(0, bottom + 1, box[0]), rows}))
    ax.spines[:].set_visible(False)
    return Picture.of(figure, "A matrix cut into TMA's boxes, with the coordinate of each")


def operands(rows: int, columns: int) -> Picture:
    """A tile in its strips, with what one MMA reads of it as K, and as V."""
    figure, axes = panels(2.9, columns=2, width=6)
    titles = "K: the sum runs along a row", "V: the sum runs down a column"
    for ax, title, is_mn_major in zip(axes, titles, (False, True), strict=True):
        for left in range(0, columns, STRIP):
            for top in range(0, rows, 8):
                ax.add_patch(Rectangle((left, top), STRIP, 8, fc=PALE, ec="w"))
            ax.add_patch(Rectangle((left, 0), STRIP, rows, fill=False, ec=GREY, zorder=3))
            ax.text(left + STRIP / 2, rows - 12, f"strip {left // STRIP}", **_CENTRED)
        read = (columns, 16) if is_mn_major else (16, rows)
        ax.add_patch(Rectangle((0, 0), *read, fc=BLUE, alpha=0.45))
        ax.set(title=title, xlim=(0, columns), ylim=(rows, 0), xlabel="column", ylabel="key")
        ax.set(xticks=[0, 16, *range(STRIP, columns + 1, STRIP)], yticks=[0, 16, rows // 2, rows])
        ax.spines[:].set_visible(False)
    return Picture.of(figure, "One MMA reads 16 columns of K, but 16 rows of V")


def slices(address: dsl.Layout, rows: int, columns: int, column: int) -> Picture:
    """A 16-bit tile as it lies in memory, with the 16 columns that one MMA reads picked out."""
    figure, ax = panels(0.2 * rows + 0.7, width=7)
    width = 2 * columns
    for row, first in itertools.product(range(rows), range(0, columns, 8)):
        y, x = divmod(address(row, first), width)
        read = column <= first < column + 16
        ax.add_patch(Rectangle((x, y), 16, 1, fc=BLUE if read else PALE, ec="w"))
        label = f"{first} to {first + 7}"
        ax.text(x + 8, y + 0.5, label, size=7, c="w" if read else "k", **_CENTRED)
    start, stride = address(0, column), address(8, 0) - address(0, 0)
    arrow = {"arrowstyle": "->", "color": RED, "shrinkA": 0, "shrinkB": 0}
    ax.annotate(f"start address: byte {start}", (start, 0), (start, -1.3), arrowprops=arrow, c=RED)
    ax.annotate("", (width + 3, stride / width), (width + 3, 0), arrowprops=arrow)
    ax.text(width + 5, 4, f"stride offset:\n{stride:,} bytes", va="center", c=RED)
    ax.set(xlim=(0, width + 26), ylim=(rows, -2), xticks=range(0, width + 1, 16))
    ax.set_yticks([row + 0.5 for row in range(0, rows, 4)], map(str, range(0, rows, 4)))
    ax.set(xlabel="byte within the row; each piece shows the columns that it holds", ylabel="row")
    ax.spines[:].set_visible(False)
    return Picture.of(figure, "The pieces of a swizzled tile that one MMA reads")


def bits(fields: Sequence[Field]) -> Picture:
    """A 64-bit descriptor, with its highest bit on the left. Bits outside the fields are zero."""
    figure, ax = panels(1.3)
    word = packed(list(fields))
    ax.barh(0, 64, 1, left=-0.5, color=PALE)
    for tint, field in zip(itertools.cycle(_TINTS), fields, strict=False):
        middle = field.first_bit + (field.bits - 1) / 2
        ax.barh(0, field.bits, 1, left=field.first_bit - 0.5, color=tint)
        ax.text(middle, 1.3, f"{field.name}\n{field.value}", size=7.5, **_CENTRED)
    for bit in range(64):
        ax.text(bit, 0, str(word >> bit & 1), size=7.5, **_CENTRED)
    ax.set(xlim=(63.5, -0.5), ylim=(-0.5, 2), yticks=[], xlabel="bit")
    ax.set_xticks([*(field.first_bit for field in fields), 63])
    ax.spines[:].set_visible(False)
    return Picture.of(figure, f"The fields of the descriptor {word:#018x}")
