"""`run STAGE --trace`: record what each warp of one CTA did, as a trace that Perfetto opens."""

import itertools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ladder.compiling import loader
from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import timing
from flash_ladder.tools.experiments import probes
from flash_ladder.tools.experiments.probes import Site
from flash_ladder.tools.experiments.trial import Trial


class Span(NamedTuple):
    """Its times are in the SM's cycles, from the first span's start."""

    warp: int
    site: Site
    start: int
    end: int


class Recording(NamedTuple):
    spans: list[Span]
    slowdown: float
    """The call's time with probes, over its time without."""


def record(trial: Trial) -> Recording:
    ring = _aligned_ring()
    with tempfile.TemporaryDirectory() as folder:
        sites = probes.build(trial.spec, ring.data_ptr(), Path(folder))
        kernel = loader.library(Path(folder, "kernel.so"))["run"]
    if not all(each.passed for each in trial.compare(kernel)):
        raise KernelUnavailableError(f"{trial.spec} gives wrong values once it has probes")
    run = trial.ready(kernel)
    times = timing.median_ms({"with": run, "without": trial.ready()})
    ring.zero_()
    run()
    return Recording(spans_in(ring, sites), times["with"] / times["without"])


def _aligned_ring() -> Tensor:
    size = 4 * math.prod(probes.RING)
    room = torch.zeros(size + probes.LAP, dtype=torch.uint8, device="cuda")
    return room[-room.data_ptr() % probes.LAP :][:size].view(torch.int32).view(probes.RING)


def spans_in(ring: Tensor, sites: Sequence[Site]) -> list[Span]:
    warps, places = ring[..., 0].nonzero().unbind(1)
    records = ring[warps, places].cpu()
    clocks = records[:, 1:3] - records[0, 1]  # in int32, which wraps round as the clock does
    kept = clocks[:, 1] > clocks[:, 1].max() - probes.LAP
    clocks = clocks[kept] - clocks[kept].min()
    found = zip(warps.cpu()[kept].tolist(), records[kept, 0].tolist(), clocks.tolist(), strict=True)
    spans = (Span(warp, sites[site - 1], *times) for warp, site, times in found)
    return _with_whole_barriers(sorted(spans, key=lambda span: (span.warp, span.start)))


def _with_whole_barriers(spans: list[Span]) -> list[Span]:
    """Let each barrier's span last until its warp's next span starts. See `probes.BARRIER`."""
    return [
        span._replace(end=after.start)
        if span.site.kind == probes.BARRIER and after and after.warp == span.warp
        else span
        for span, after in itertools.zip_longest(spans, spans[1:])
    ]


def for_perfetto(spans: Sequence[Span], title: str) -> dict[str, Any]:
    """In the Trace Event format. That has no unit for cycles, so each is shown as a nanosecond."""
    names = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}]
    for warp in sorted({span.warp for span in spans}):
        name = f"warpgroup {warp // 4}, warp {warp % 4}"
        names.append(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": warp + 1, "args": {"name": name}}
        )
    events = (
        {"ph": "X", "pid": 1, "tid": warp + 1, "ts": start / 1000, "dur": (end - start) / 1000}
        | {"name": site.call, "cat": site.kind, "args": {"line": site.line}}
        for warp, site, start, end in spans
    )
    return {"displayTimeUnit": "ns", "traceEvents": [*names, *events]}


def shares(spans: Sequence[Span]) -> dict[int, dict[str, float]]:
    """For each warp, the share of the recording that it spent on each kind of span."""
    found: dict[int, dict[str, float]] = {}
    cycles = max(span.end for span in spans)
    for warp, site, start, end in spans:
        by_kind = found.setdefault(warp, dict.fromkeys(probes.PROBED, 0.0))
        by_kind[site.kind] += (end - start) / cycles
    return found
