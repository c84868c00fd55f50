"""Write the manual's table of the reports that people sent, from walkthroughs/results/cards/."""

import html
import sys
from pathlib import Path

from flash_ladder import ladder
from flash_ladder.tools import grid, peers, results, speeds
from flash_ladder.tools.bench import ratio
from flash_ladder.tools.reporting import file
from flash_ladder.tools.results import Record
from markdown_tables import rewrite, table

FOLDER = speeds.RESULTS / "cards"
PAGE = Path(__file__).parent.parent / "walkthroughs/manual/blackwell.md"
MARKER = "reports"


def received() -> list[tuple[str, Record]]:
    """Each stage's record in each report, once. Raises with a line for each bad file."""
    found: list[tuple[str, Record]] = []
    faults = []
    for path in sorted(FOLDER.glob("[!.]*")):  # mail and browsers change a file's ending
        try:
            found += [each for each in file.read(path).items() if each not in found]
        except (ValueError, OSError) as error:
            faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))
    return found


def cards() -> str:
    """Two runs on one kind of card both get rows, so that a pass never hides a failure."""
    place = {name: index for index, name in enumerate(ladder.STAGES)}

    def order(each: tuple[str, Record]) -> tuple[str, int, str]:
        name, record = each
        return record["machine"]["card"], place.get(name, len(place)), record["machine"]["date"]

    rows = dict.fromkeys(row(*each) for each in sorted(received(), key=order))
    heads = ["Card", "Date", "Stage", "Parity", "Sanitizer", "Speed", "To best peer", "Source"]
    return table(heads, rows) if rows else "No report has come in."


def row(name: str, record: Record) -> tuple[str, ...]:
    parts, where = record["parts"], record["machine"]
    sanitized = [f"{tool} {outcome(parts[tool])}" for tool in file.SANITIZERS if tool in parts]
    if name in ladder.STAGES:
        label, source = f"`{name}`", "stale" if results.is_stale(name, record) else "current"
    else:
        label, source = plain(name), "not in this checkout"
    return (
        plain(where["card"].removeprefix("NVIDIA ")),
        plain(where["date"]),
        label + " (stand-in)" * record["stand_in"],
        outcome(parts.get(file.PARITY)),
        "; ".join(sanitized) or outcome(None),
        *speed(name, record),
        source,
    )


def outcome(part: Record | None) -> str:
    if part is None:
        return "not run"
    state: str = part["state"]
    words = {file.PASSED: f"passed {part['cases']} cases", file.FAILED: "**failed**"}
    return "**timed out**" if part.get("timed_out") else words.get(state, state)


def speed(name: str, record: Record) -> tuple[str, str]:
    """The mean over the cases that the stage was written for, and the ratio with its peers."""
    stage, part = ladder.STAGES.get(name), record["parts"].get(file.SPEED)
    is_right = record["parts"].get(file.PARITY, {}).get("state") == file.PASSED
    if record["stand_in"] or not is_right:
        return "not timed", ""
    if part is None or part["state"] != file.PASSED:
        return outcome(part), ""
    if stage is None or not (found := speeds.headline(stage, part)):
        return "", ""
    mean, summary = found
    own = [r for case, r in part["tflops"].items() if grid.group_of(case) in grid.groups_for(stage)]
    raced = (title for peer, title in peers.ALL_NAMES.items() if any(peer in r for r in own))
    beside = ", ".join(raced).replace("FlashAttention-", "FA")
    to_best = f"{ratio(summary.to_best_peer)} ({beside})" if beside else "no peer ran"
    return f"{mean}, {summary.cases} cases", to_best


def plain(text: str) -> str:
    """Text from a file, on one line and with no markup."""
    return html.escape(" ".join(text.split()))


def main() -> int:
    try:
        rewrite([PAGE], [cards], MARKER)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
