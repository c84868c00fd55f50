"""How an experiment's report is shown to a person."""

from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from flash_ladder.tools.experiments.counters import COUNTERS
from flash_ladder.tools.run_display import STATES, table


def show(report: dict[str, Any]) -> None:
    console, rows = Console(highlight=False), report["kernels"]
    console.print(report["stage"], style="bold")
    for settings in (report["problem"], report["defaults"]):
        console.print(", ".join(f"{k}={v}" for k, v in settings.items()), style="dim")
    console.print("", _kernels(report))
    for row in rows:
        if "why" in row:
            console.print(f"{row['label']} {row['why']}.", markup=False, soft_wrap=True)
        elif row.get("same_code"):
            console.print(f"{row['label']} compiles to the default's machine code.")
    if profiled := [row for row in rows if "counters" in row]:
        console.print("", _counters(profiled), soft_wrap=False)
    if trace := report.get("trace"):
        console.print("", _shares(trace["shares"]))
        console.print(
            f"Wrote {trace['spans']:,} spans to {trace['file']}, for Perfetto. Each ns there "
            f"is one cycle. The probes changed the time by {trace['slowdown'] - 1:+.0%}.",
            markup=False,
        )
    console.print(_verdict(report))


def _kernels(report: dict[str, Any]) -> Table:
    rows, subject = report["kernels"], "stand-in" if report["stand_in"] else "values"
    is_timed, default = any("ms" in row for row in rows), rows[0].get("ms")
    where = f"On an {report['machine']['card']}, built" if report["kernel_ran"] else "Compiled"
    speeds = ["ms", "TFLOP/s", "to default"] * is_timed
    made = table(f"{where} for {report['arch']}", "", subject, "regs", "spilled", "shared", *speeds)
    for row in rows:
        cells = [row["label"], STATES[row["state"]]]
        if "registers" in row:
            shared = f"{row['shared_bytes'] / 1024:.0f} KB"
            cells += [str(row["registers"]), f"{row['stack_bytes']} B", shared]
        if "ms" in row:
            ratio = f"{default / row['ms']:.2f}x" if default else ""
            cells += [f"{row['ms']:.3f}", f"{row['tflops']:.0f}", ratio]
        made.add_row(*cells)
    return made


def _counters(rows: list[dict[str, Any]]) -> Table:
    made = table("Nsight Compute's counters", "", *(row["label"] for row in rows))
    made.columns[0].overflow = "fold"
    for column in made.columns[1:]:
        column.justify = "right"
    for name, meaning in COUNTERS.items():
        values = (f"{row['counters'][name]:,.2f}".removesuffix(".00") for row in rows)
        made.add_row(f"{escape(meaning)}\n[dim]{name}[/]", *values)
    return made


def _shares(shares: dict[int, dict[str, float]]) -> Table:
    made = table("Where each warp's time went", "warp", *next(iter(shares.values())), "other")
    for warp, by_kind in shares.items():
        parts = *by_kind.values(), 1 - sum(by_kind.values())
        made.add_row(str(warp), *(f"{part:.0%}" for part in parts))
    return made


def _verdict(report: dict[str, Any]) -> str:
    failed = sum(row["state"] == "failed" for row in report["kernels"])
    lines = [f"[bold red]{failed} of {len(report['kernels'])} kernels FAIL.[/]"] * bool(failed)
    if not report["kernel_ran"]:
        lines.append(f"[bold yellow]No kernel's values were checked:[/] {report['why_not']}.")
    elif report["stand_in"]:
        lines.append("Only stand-ins ran, and those are never timed.")
    return "\n".join(lines) or "[bold green]Every kernel's values match the reference.[/]"
