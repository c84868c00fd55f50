"""How `flash-ladder run` shows the ladder and its reports to a person."""

import contextlib
import json
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table

from flash_ladder import ladder
from flash_ladder.tools import machine, peers, prove, speeds

_MEASURES = {
    "lse": "lse: the log of each row's sum of exponentials.",
    "gain": "gain: how far from 1 the factor is that best fits the reference's out to this one. "
    "It shows a small error that every element shares.",
    "norm": "norm: the error of all of out, beside its size.",
    "sum_odo": "sum_odo: each row's sum of O * dO, which dS takes from dP.",
}
STATES = {
    "passed": "[green]ok[/]",
    "failed": "[bold red]FAILS[/]",
    "not checked": "[bold yellow]NOT CHECKED[/]",
}


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that names each step: beside a clock on a terminal, or as a log's line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda words: console.print(f"{words} ...", highlight=False)
        return
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("starting")
        yield lambda words: bar.update(task, description=escape(words))


def show_ladder(as_json: bool) -> None:
    recorded = speeds.in_words()
    rows = [
        {"stage": s.name, "parent": s.parent, "idea": s.idea, "arch": s.arch, "top": s.top}
        | {"chapter": s.chapter, "speed": recorded.get(s)}
        | {"runs_here": machine.why_not(s) is None, "stand_in_here": machine.stands_in(s)}
        for s in ladder.STAGES.values()
    ]
    if as_json:
        print(json.dumps({"version": 1, "stages": rows}, indent=1))
        return
    made = table("The ladder", "stage", "the idea that it adds", "ch.", "recorded", "here")
    made.columns[0].no_wrap, made.collapse_padding, made.pad_edge = True, True, False
    for row in rows:
        here = "runs" if row["runs_here"] else "stand-in" if row["stand_in_here"] else "compiles"
        cells = (str(row[name] or "") for name in ("stage", "idea", "chapter", "speed"))
        made.add_row(*cells, here, style="bold" if row["top"] else "")
    Console().print(made)


def show_report(stage: ladder.Stage, report: dict[str, Any]) -> None:
    console = Console(highlight=False)
    console.print(f"[bold]{stage.name}[/]: {stage.idea}")
    console.print(", ".join(f"{k}={v}" for k, v in report["problem"].items()), "\n", style="dim")
    console.print(_verdict(report), _evidence(stage, report), sep="\n")
    if "proofs" in report:
        console.print(prove.table(report["proofs"]), "")
    if report["kernel_ran"]:
        subject = "The stand-in" if report["stand_in"] else "The kernel"
        title = f"{subject} against the float64 reference"
        console.print(_errors(title, report["comparison"], passed="[green]ok[/]"), "")
    if "speed" in report:
        console.print(_speed(stage, report["speed"]))
    if "compiled" in report:
        console.print(_resources(report["compiled"]), _instructions(report["compiled"]))
    if not report["kernel_ran"]:
        title = "Not the kernel: the tiled torch model, to show the errors that rounding gives"
        console.print(_errors(title, report["comparison"], passed=""), "")
    for path in report.get("dumped", []):
        console.print(f"Wrote {path}", markup=False, soft_wrap=True)
    console.print(_verdict(report))  # again, since the top has scrolled away by now


def show_file_report(report: dict[str, Any]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(report["file"], style="bold", markup=False)
    console.print(", ".join(f"{k}={v}" for k, v in report["problem"].items()), "\n", style="dim")
    for check in report["checks"]:
        console.print(f"{STATES[check['state']]}  {check['name']}")
        console.print(textwrap.indent(check["words"], "    "), markup=False)
    if "comparison" in report:
        title = "The kernel against the float64 reference"
        console.print(
            "", _errors(title, report["comparison"], passed="[green]ok[/]"), soft_wrap=False
        )
    if speed := report.get("speed"):
        card = report["machine"]["card"]
        console.print(f"{speed['ms']:.3f} ms, {speed['tflops']:.3g} TFLOP/s, on an {card}")
    for path in report.get("dumped", []):
        console.print(f"Wrote {path}", markup=False)
    console.print(f"\n{_file_verdict(report)}")


def _file_verdict(report: dict[str, Any]) -> str:
    if report["verdict"] == "not checked":
        return "[bold yellow]The kernel was NOT CHECKED in full, so it does not pass.[/]"
    if report["verdict"] == "failed":
        return "[bold red]The kernel FAILS[/] on this problem, whose sizes and mask the flags set."
    if report["kernel_ran"]:
        verdict = "[bold green]The kernel's values match the reference.[/]"
        if report["values_proved_on"]:
            return verdict
        return f"{verdict} A race can pass by luck: --prove looks for one."
    lines = [
        "[bold]The kernel's values are proved on this problem.[/] "
        f"It was not run: {report['why_not']}.",
        "Not checked: other sizes, rounding, overflow in exp, and fences.",
    ]
    if report["problem"]["seqlen_k"] <= 64:
        flags = "--batch 1 --heads 1 --seqlen-q 2 --seqlen-k 66"
        lines.append(f"So few keys may fit in one tile. For two tiles of 64, try {flags}")
    return "\n".join(lines)


def _verdict(report: dict[str, Any]) -> str:
    if report["kernel_ran"] and not report["comparison"]["passed"]:
        return "[bold red]The kernel's values are WRONG.[/]"
    if not all(proof["holds"] for proof in report.get("proofs", [])):
        return "[bold red]A proof about the kernel FAILS.[/]"
    if not report["comparison"]["passed"]:
        return "[bold red]The torch model's values are WRONG.[/]"
    subject = "stand-in" if report["stand_in"] else "kernel"
    return {
        "compared": f"[bold green]The {subject}'s values match the reference.[/]",
        "proved": "[bold]The kernel's values are proved on a small problem, but it was not run.[/]",
        "not checked": "[bold yellow]The kernel's values were NOT CHECKED.[/]",
    }[report["kernel_values"]]


def _evidence(stage: ladder.Stage, report: dict[str, Any]) -> Table:
    """What is known of the kernel itself, and what is not."""
    rows = []
    if not report["kernel_ran"]:
        rows.append(("not run", f"{report['why_not']}; it compiles for {stage.arch}"))
    elif report["stand_in"]:
        ran = f"A stand-in ran, on an {report['machine']['card']}: the stage's own schedule"
        rows.append(("ran", f"{ran}, with Hopper's instructions"))
        rows.append(("not run", f"the instructions of {stage.arch}; a stand-in is never timed"))
    else:
        here = report["machine"]
        how = "natively" if here["arch"] == stage.arch else f"built for {here['arch']}"
        rows.append(("ran", f"on an {here['card']}, {how}"))
    if why := report["why_not_checked"]:
        rows.append(("not checked", f"its values: {why}"))
    for proof in report.get("proofs", []):
        if proof["about"] in report["values_proved_on"] or not proof["holds"]:
            rows.append(("proved" if proof["holds"] else "FAILS", proof["about"]))
    if report["values_proved_on"]:
        helpers = "; the small kernels for sum_OdO and dQ's scale" * stage.is_backward
        rows.append(("not checked", f"other sizes, tiles and head dims; rounding{helpers}"))
    elif "proofs" in report and all(proof["holds"] for proof in report["proofs"]):
        rows.append(("proved", "only what the next table says"))
    made = table("", "", "")
    made.columns[0].no_wrap = True
    for label, words in rows:
        made.add_row(label, escape(words))
    return made


def table(title: str, *headers: str) -> Table:
    return Table(
        *headers,
        title=title,
        title_justify="left",
        box=box.SIMPLE,
        show_header=any(headers),
        min_width=56,
    )


def _resources(compiled: dict[str, Any]) -> Table:
    registers = f"{compiled['registers']} a thread"
    if roles := compiled["registers_by_role"]:
        registers += f" at launch; then {' or '.join(map(str, roles))}, by role"
    made = table(f"Compiled for {compiled['arch']}", "", "")
    made.add_row("tile", f"{compiled['tile_q']} queries x {compiled['tile_k']} keys")
    made.add_row("registers", registers)
    made.add_row("spilled", f"{compiled['stack_bytes']} bytes")
    used, limit = compiled["shared_bytes"] / 1024, compiled["shared_limit"] / 1024
    made.add_row("shared memory", f"{used:.0f} of {limit:.0f} KB")
    return made


def _instructions(compiled: dict[str, Any]) -> Table:
    made = table("Instructions in the code", "", "")
    made.columns[1].justify = "right"
    for kind, count in compiled["instructions"].items():
        if count:
            made.add_row(kind, str(count))
    return made


def _errors(title: str, comparison: dict[str, Any], passed: str) -> Table:
    made = table(title, "", "error", "bound", "error / bound", "")
    notes = [_MEASURES[m["name"]] for m in comparison["measures"] if m["name"] in _MEASURES]
    made.caption, made.caption_justify = "\n".join(notes), "left"
    for m in comparison["measures"]:
        error, bound, ratio = (float(m[name]) for name in ("error", "bound", "ratio"))
        verdict = passed if m["passed"] else "[bold red]WRONG[/]"
        made.add_row(m["name"], f"{error:.1e}", f"{bound:.1e}", f"{ratio:.2f}", verdict)
    return made


def _speed(stage: ladder.Stage, speed: dict[str, Any]) -> Table:
    made = table("Speed", "", "ms", "TFLOP/s", f"{stage.name} is")
    notes = {stage.parent: " (parent)", speed["best_peer"]: " (best peer)"}
    for name, ms in speed["ms"].items():
        ratio = "" if name == stage.name else f"{ms / speed['ms'][stage.name]:.2f}x"
        label = peers.NAMES.get(name, name) + notes.get(name, "")
        made.add_row(label, f"{ms:.3f}", f"{speed['tflops'][name]:.0f}", ratio)
    return made
