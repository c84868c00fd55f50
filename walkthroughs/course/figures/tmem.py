"""A stage's use of TMEM, from its own map."""

from collections.abc import Mapping

from course.figures.canvas import COLOURS, Picture, panels
from flash_ladder.sm100.tmem_map import COLUMNS, TmemMap


def maps(named: Mapping[str, TmemMap]) -> Picture:
    """A region that shares its columns with another is drawn beneath it."""
    figure, axes = panels(1.15 * len(named) + 0.3, rows=len(named), sharex=True, squeeze=False)
    colours: dict[str, str] = {}
    for ax, (title, layout) in zip(axes[:, 0], named.items(), strict=True):
        for region in layout.regions:
            colour = colours.setdefault(region.name, COLOURS[len(colours)])
            width, y = len(region.columns) // region.count, int(region.over is not None)
            for i in range(region.count):
                left, name = region.first + i * width, region.name + "ab"[i] * (region.count > 1)
                ax.barh(y, width, 0.9, left=left, color=colour, alpha=0.6, edgecolor="w")
                ax.text(
                    left + width / 2,
                    y,
                    f"{name}, {region.bits}-bit",
                    ha="center",
                    va="center",
                    size=8,
                )
        ax.set(title=title, yticks=[], xlim=(0, COLUMNS), xticks=range(0, COLUMNS + 1, 64))
        ax.invert_yaxis()
    axes[-1, 0].set_xlabel("column, of 128 lanes by 32 bits")
    return Picture.of(figure, f"The columns of TMEM in {', '.join(named)}")
