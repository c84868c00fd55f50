"""Time several implementations of one call, fairly."""

import functools
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from flash_ladder.tools.workload import Inputs

Run = Callable[[], object]


class Declined(Exception):
    """A peer says that it does not take a call."""


@dataclass(frozen=True)
class Contender:
    run: Run
    results: tuple[Tensor, ...]
    """What one run gave, to check that all contenders compute the same thing."""

    @staticmethod
    def of(
        attend: Callable[[Tensor, Tensor, Tensor], Tensor], inputs: Inputs, backward: bool
    ) -> "Contender":
        """A function that returns `out`, or else autograd's backward through it."""
        if not backward:
            forward = torch.no_grad()(lambda: attend(*inputs.qkv))
            return Contender(forward, (forward(),))
        q, k, v = (tensor.detach().requires_grad_() for tensor in inputs.qkv)
        leaves = q, k, v, *([inputs.options["bias"]] if "bias" in inputs.options else [])
        run = functools.partial(
            torch.autograd.grad, attend(q, k, v), leaves, inputs.dout, retain_graph=True
        )
        return Contender(run, run())


ROUNDS, REPEATS = 12, 3
_FLUSH_BYTES = 2**29  # many times any L2
_FLUSHES = 3  # enough to keep the GPU busy while the slowest host prepares its launches


def median_ms(runs: Mapping[str, Run]) -> dict[str, float]:
    """The median device time of each, over 36 runs that start with a cold L2.

    A card slows down as it heats up, so they take turns, in a new order each round.
    """
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    spans: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in runs}
    rng = random.Random(0)
    # Waking autograd's own thread can take a slow host longer than a short backward runs for.
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(ROUNDS):
            for name in rng.sample(list(runs), len(runs)):
                runs[name]()
                spans[name] += [_timed(runs[name], flush) for _ in range(REPEATS)]
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in spans[name]) for name in runs}


def _timed(run: Run, flush: torch.Tensor) -> list[torch.cuda.Event]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for _ in range(_FLUSHES):
        flush.zero_()
    events[0].record()
    run()
    events[1].record()
    return events
