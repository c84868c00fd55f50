"""Latent attention's cache, and how the stages for wide heads share out their work."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from course.figures.canvas import BLUE, COLOURS, GREEN, GREY, ORANGE, PALE, Picture, panels
from flash_ladder.hardware import cluster, wgmma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import STRIP
from flash_ladder.sm90 import wide
from flash_ladder.sm120.fwd_wide import TEAM

Point = tuple[float, float]


def latent_row(latent: int, rope: int) -> Picture:
    """One token's row of the cache, and the columns of it that each GEMM reads."""
    figure, ax = panels(1.3)
    _box(ax, (0, 0), (latent, 1), f"the latent vector c: {latent} numbers", BLUE)
    _box(ax, (latent, 0), (rope, 1), f"r: {rope}", ORANGE)
    for y, width, name in (-0.3, latent + rope, "K"), (1.3, latent, "V"):
        _arrow(ax, (0, y), (width, y), "<->")
        label = f"{name} of every head: {width} columns"
        ax.text(width / 2, y + (0.35 if y > 0 else -0.3), label, ha="center", va="center")
    _frame(ax, (-2, latent + rope + 2), (-0.9, 1.9))
    return Picture.of(figure, "One row of a latent cache: K is all of it, and V its first columns")


def warpgroups(width: int) -> Picture:
    """Who holds what, for an O of that width."""
    figure, ax = panels(2.5)
    rows = wgmma.ROWS
    _box(ax, (0, 1), (2.6, 1), f"score warpgroup\n{rows} rows of Q; S, and the softmax", ORANGE)
    _box(ax, (3.2, 1), (1.9, 1), "shared memory\nP, rescale factors", GREY)
    _arrow(ax, (2.6, 1.5), (3.2, 1.5))
    for i, half in enumerate(wide.halves(width)):
        label = f"sum warpgroup\n{rows} rows of O, columns {half[0]} to {half[-1]}"
        _box(ax, (5.8, 0.35 + 1.3 * i), (2.8, 1), label, (BLUE, GREEN)[i])
        _arrow(ax, (5.1, 1.5), (5.8, 0.85 + 1.3 * i))
    _box(ax, (0, 3.1), (8.6, 0.55), "shared memory: the tiles that the producer loads", GREY)
    for x, top, label in (1.3, 2, "all of K"), (7.2, 2.65, "half of V each"):
        _arrow(ax, (x, 3.1), (x, top))
        ax.text(x + 0.1, 2.9, label, va="center")
    _frame(ax, (-0.05, 8.65), (0.3, 3.7))
    return Picture.of(figure, "A score warpgroup hands P to two sum warpgroups, which share O")


def multicast(width: int) -> Picture:
    """A streamed tile on its way to the CTAs of a cluster."""
    figure, ax = panels(2.2)
    strips = width // STRIP
    middle = (strips + 1) / 2
    places = [(middle, 0, "a tile of K, in L2")]
    for cta in range(cluster.SIZE):
        left, row = cta * (strips + 1.0), cta * wgmma.ROWS
        places.append((left, 2, f"CTA {cta}, with rows {row} to {row + wgmma.ROWS - 1} of Q"))
        _arrow(ax, (middle + strips / 2, 0.8), (left + strips / 2, 1.95))
    for left, top, label in places:
        for strip in range(strips):
            asker = strip % cluster.SIZE
            _box(ax, (left + strip, top), (1, 0.8), str(asker), COLOURS[asker])
        ax.text(left + strips / 2, top + (1.1 if top else -0.25), label, ha="center", va="center")
    _frame(ax, (-0.1, 2 * strips + 1.1), (-0.5, 3.3))
    return Picture.of(figure, "Each CTA asks for every other strip of a tile, and both receive it")


def team(width: int) -> Picture:
    """The columns of Q and of O that each warp of a team holds."""
    figure, ax = panels(2.7)
    share = width // TEAM
    for warp in range(TEAM):
        left, colour = warp * share, COLOURS[warp]
        columns, middle = f"columns {left} to {left + share - 1}", left + share / 2
        _box(ax, (left, 0), (share, 1), f"warp {warp}\nQ, {columns}", colour)
        _box(ax, (left, 3.2), (share, 1), f"warp {warp}\nO, {columns}", colour)
        for y, label in (1, "a part of S"), (2.5, "all of S"):
            _arrow(ax, (middle, y), (middle, y + 0.7))
            ax.text(middle + share / 25, y + 0.35, label, va="center")
    _box(ax, (0, 1.7), (width, 0.8), "shared memory: every warp adds up the four parts", GREY)
    _frame(ax, (-2, width + 2), (-0.05, 4.25))
    return Picture.of(figure, f"{TEAM} warps share {WARP_ROWS} rows, and split the head dim")


def path(places: Sequence[str], moves: Sequence[str]) -> Picture:
    """The places that a tile passes through, and what takes it from each to the next."""
    figure, ax = panels(0.9)
    for i, place in enumerate(places):
        _box(ax, (1.7 * i, 0), (1, 1), place, COLOURS[i])
    for i, move in enumerate(moves):
        _arrow(ax, (1.7 * i + 1, 0.7), (1.7 * (i + 1), 0.7))
        ax.text(1.7 * i + 1.35, 0.6, move, ha="center", va="bottom")
    _frame(ax, (-0.02, 1.7 * len(moves) + 1.02), (-0.05, 1.05))
    return Picture.of(figure, "A tile's path: " + "; ".join(places).replace("\n", ", "))


def lists(key_indices: Tensor, keys: int, heads: int) -> Picture:
    """The keys that each token lists, beside the dense tile that the last token's heads make."""
    figure, (spread, packed) = panels(2.3, columns=2, width_ratios=[3, 1])
    tokens, places = key_indices.shape
    for token, listed in enumerate(key_indices.tolist()):
        spread.barh(token, 1, 0.9, left=range(keys), color=PALE, edgecolor="w")
        spread.barh(token, 1, 0.9, left=listed, color=COLOURS[token], edgecolor="w")
    spread.set(title="The keys that each token lists", xlabel="key", ylabel="token")
    spread.set(xlim=(0, keys), yticks=range(tokens))
    for head in range(heads):
        packed.barh(head, 1, 0.9, left=range(places), color=COLOURS[tokens - 1], edgecolor="w")
    packed.set_xticks([place + 0.5 for place in range(places)], key_indices[-1].tolist())
    packed.set(title=f"Token {tokens - 1}'s tile of S", xlabel="key", ylabel="head")
    packed.set_yticks(range(heads))
    for ax in spread, packed:
        ax.invert_yaxis()
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    return Picture.of(figure, "Scattered keys for each token, and one token's dense tile of heads")


def _box(ax: Axes, corner: Point, size: Point, label: str, colour: str) -> None:
    ax.add_patch(Rectangle(corner, *size, facecolor=colour, alpha=0.35, edgecolor="w", lw=2))
    ax.text(corner[0] + size[0] / 2, corner[1] + size[1] / 2, label, ha="center", va="center")


def _arrow(ax: Axes, start: Point, end: Point, style: str = "->") -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": style})


def _frame(ax: Axes, across: Point, down: Point) -> None:
    ax.set(xlim=across, ylim=down[::-1])
    ax.set_axis_off()
