"""One call of a stage, whose kernel may be compiled with other settings than its own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import flash_oracle
from flash_ladder import cards, ladder
from flash_ladder.abi import Spec
from flash_ladder.compiling import loader
from flash_ladder.runtime import launch
from flash_ladder.tools import machine, parity
from flash_ladder.tools.workload import Inputs, Workload, peaked

Tuning = tuple[tuple[str, float], ...]
"""Fields of the kernel's `Config`, each with the value that it gets."""
Run = Callable[[], tuple[Tensor | None, ...]]

_RAGGED_QUERIES, _RAGGED_KEYS = 333, 601


@dataclass(frozen=True)
class Trial:
    stage: ladder.Stage
    workload: Workload
    tuning: Tuning = ()
    seed: int = 0

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.tuning) or "default"

    @functools.cached_property
    def spec(self) -> Spec:
        """For the card here if that runs the stage, and else for the stage's own."""
        own = cards.capability_of(self.stage.arch)
        card = own if machine.why_not(self.stage, True) else torch.cuda.get_device_capability()
        return replace(self.workload.specs(self.stage, card)[-1], tuning=self.tuning)

    def ready(self, kernel: loader.Kernel | None = None) -> Run:
        """A function that runs the stage's direction once, with `kernel` if that is given."""
        return self._prepare(self.workload.inputs("cuda", self.seed), kernel)[1]

    def compare(self, kernel: loader.Kernel | None = None) -> list[flash_oracle.Comparison]:
        """On the problem itself and, unless tables give its lengths, on some that fill no tile."""
        has_tables = self.workload.options.keys() & ladder.VARLEN
        workloads = [self.workload, *[_ragged(self.workload)] * (not has_tables)]
        return [self._compare(each, kernel) for each in workloads]

    def _compare(self, workload: Workload, kernel: loader.Kernel | None) -> flash_oracle.Comparison:
        inputs = workload.inputs("cuda", self.seed)
        with parity.poisoned():
            result, run = self._prepare(inputs, kernel)
            gradients = run()[:3] if self.stage.is_backward else None
        return parity.judge(self.stage, result, gradients, inputs)

    def _prepare(
        self, inputs: Inputs, kernel: loader.Kernel | None
    ) -> tuple[tuple[Tensor, Tensor], Run]:
        """The forward's result, and the function to time."""
        plan, tables = parity.planned(self.stage, inputs)
        if self.stage.is_backward:
            plan = replace(plan, backward=self.spec)
        else:
            plan = replace(plan, forward=self.spec)

        def call() -> launch.Launcher:
            made = _Launcher(plan, *inputs.qkv, tables)
            made.kernels = {self.spec: kernel} if kernel else {}
            return made

        result = launch.forward(call())
        if self.stage.is_backward:
            return result, lambda: launch.backward(call(), result[0], result[1], inputs.dout, None)
        return result, lambda: launch.forward(call())


class _Launcher(launch.Launcher):
    kernels: dict[Spec, loader.Kernel]
    """Those to launch in place of the cache's."""

    def launch(self, spec: Spec, *arguments: object) -> None:
        (self.kernels.get(spec) or loader.kernel(spec))(*arguments)


def _ragged(workload: Workload) -> Workload:
    page = workload.page_size or 1
    return replace(
        workload,
        batch=1,
        seqlen_q=min(workload.seqlen_q, _RAGGED_QUERIES),
        seqlen_k=-(-_RAGGED_KEYS // page) * page,
        edit=peaked,
    )
