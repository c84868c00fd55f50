"""Nsight Compute's reports and a sweep, as `scripts/record_experiments.py` recorded them."""

import re
from dataclasses import replace

from course.measured import count, heading, recorded, wrapped
from course.text import Text, fenced, table
from flash_ladder import ladder
from flash_ladder.tools import results
from flash_ladder.tools.bench import ratio
from flash_ladder.tools.experiments.counters import COUNTERS
from flash_ladder.tools.results import Record
from flash_ladder.tools.speeds import RESULTS, card, staleness


def _report(name: str) -> tuple[Record, str]:
    """The report of that name, and where it was recorded."""
    for stage, record in results.read(RESULTS / "reports.json").items():
        if name in record["reports"]:
            where = f"*Recorded on an {card(record)}{staleness(ladder.find(stage), record)}.*"
            return record["reports"][name], where
    raise ValueError(f"results/reports.json has no report called {name!r}")


def section(name: str, title: str) -> Text:
    """One section of the details page, as `ncu` printed it."""
    report, where = _report(name)
    (found,) = (
        part for part in "\n".join(report["details"]).split("\n\n") if title in part.split("\n")[0]
    )
    return Text(f"{fenced(found)}\n\n{where}", quoted=True)


def value(name: str, label: str) -> float:
    """The number on one line of the details page."""
    (line,) = (
        line for line in _report(name)[0]["details"] if re.match(rf"{re.escape(label)}  ", line)
    )
    return float(line.split()[-1].replace(",", ""))


def counters(*names: str) -> Text:
    """What `run --profile` prints."""
    reports = [_report(name)[0]["counters"] for name in names]
    rows = (
        [meaning, *(_number(each[metric]) for each in reports), wrapped(metric)]
        for metric, meaning in COUNTERS.items()
    )
    columns = [name.capitalize() for name in names] if len(names) > 1 else ["Value"]
    header = ["Counter", *columns, "Its name in `ncu`"]
    return replace(table(header, rows, _report(names[0])[1]), quoted=True)


def sweep(stage: str) -> Text:
    """What `run --set` prints."""
    record = recorded("sweeps.json", stage)
    default, *others = record["kernels"]
    rows = (
        [
            f"`{row['label']}`",
            row["state"],
            row["registers"],
            row["stack_bytes"],
            round(row["shared_bytes"] / 1024),
            f"{row['tflops']:.0f}",
            ratio(row["tflops"] / default["tflops"]),
        ]
        for row in (default, *others)
    )
    header = [heading(stage, record), "Values", "Registers", "Bytes spilled", "Shared memory, KB"]
    caption = f"*Recorded on an {card(record)}, on `{record['case']}`.*"
    return replace(table([*header, "TFLOP/s", "To default"], rows, caption), quoted=True)


def _number(figure: float) -> str:
    return f"{figure:,.0f}" if 1000 < figure < 1e7 else count(figure)
