"""Generated tables in the docs. Each stands between `<!-- table: NAME -->` and `<!-- end -->`.

Where two scripts write to one page, one of them has another `marker` than `table`.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(header), *([str(cell).replace("|", "\\|") for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def refreshed(page: Path, makers: Iterable[Callable[[], str]], marker: str = "table") -> str:
    """The page's text, with each table made anew by the function of its name."""
    by_name = {make.__name__: make for make in makers}
    text = page.read_text(encoding="utf-8")
    marked = re.compile(rf"(<!-- {marker}: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda m: f"{m[1]}\n{by_name[m[2]]()}\n\n{m[3]}", text)


def rewrite(
    pages: Iterable[Path], makers: Iterable[Callable[[], str]], marker: str = "table"
) -> None:
    for page in pages:
        page.write_text(refreshed(page, makers, marker), encoding="utf-8")
