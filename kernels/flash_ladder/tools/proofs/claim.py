"""A claim about one launch, with fixed sizes and any data, and the usual kinds of claim."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from flash_ladder import cards, ladder
from flash_ladder.common.config import Config
from flash_ladder.compiling import compiler
from flash_ladder.tools.proofs import baking, changes, formulas, launches, verifier
from flash_ladder.tools.proofs.changes import Change
from flash_ladder.tools.proofs.verifier import Formula
from flash_ladder.tools.workload import Workload

RACE_FREE, VERIFIED = ("race_free",), ("verified",)
UNSAFE = ("potential_race", "not_wellsynced", "invalid_lifecycle")
UNEQUAL = ("equivalence_not_proven",)

_SCALE = 0.125
CAUSAL: dict[str, Any] = {"causal": True}


@dataclass(frozen=True)
class Claim:
    stage: str
    about: str
    launch: Callable[[], baking.Launch]
    formula: Formula | None = None
    change: Change = contextlib.nullcontext
    caught_as: tuple[str, ...] = ()
    """For a fault: the verdicts that count as catching it."""
    quick: bool = False

    @property
    def name(self) -> str:
        return f"{self.stage}: {self.about}"

    @property
    def expected(self) -> tuple[str, ...]:
        return self.caught_as or (VERIFIED if self.formula else RACE_FREE)

    def bake(self) -> baking.Baked:
        with self.change():
            return baking.bake(self.launch())

    def attempt(self, timeout: float) -> verifier.Verdict:
        try:
            baked = self.bake()
        except changes.NotAppliedError as error:
            return verifier.Verdict("not_attempted", [{"code": str(error)}])
        return verifier.verify(baked, self.formula, timeout)

    def changed(self, *more: Change) -> "Claim":
        return replace(self, change=changes.together(self.change, *more))

    def broken(self, fault: str, change: Change, caught_as: tuple[str, ...]) -> "Claim":
        return replace(self.changed(change), about=f"fault: {fault}", caught_as=caught_as)


def of_stage(
    stage: str, about: str, workload: Workload, arch: str | None = None, **rest: Any
) -> Claim:
    launch = functools.partial(launches.of_stage, ladder.STAGES[stage], workload, arch)
    made = Claim(stage, about, launch, **rest)
    return made.changed(changes.for_any_proof(ladder.STAGES[stage]))


def problem(queries: int, keys: int, dim: int = 64, **options: Any) -> Workload:
    return Workload("", 1, queries, keys, 1, 1, dim, options={"scale": _SCALE} | options)


def config_of(stage: ladder.Stage) -> Config:
    return compiler.configure(problem(1, 1).specs(stage, cards.capability_of(stage.arch))[-1])


def numbers_of(workload: Workload) -> dict[str, float]:
    """The scale as fp32 has it, and the mask: query `i` sees the keys `i + low` to `i + high`."""
    scale, mask = torch.tensor(workload.options["scale"]), workload.mask
    diagonal = (workload.seqlen_k - workload.seqlen_q) * mask.bottom_right
    scales = {"scale": scale.item(), "to_log2": (scale * math.log2(math.e)).item()}
    return scales | {"low": diagonal - mask.left, "high": diagonal + mask.right}


def races(stage: str, workload: Workload, remark: str = "", **rest: Any) -> Claim:
    words = [f"{workload.seqlen_q} x {workload.seqlen_k}", f"dim {workload.head_dim}"]
    words += ["causal"] * workload.options.get("causal", False) + [remark] * bool(remark)
    return of_stage(stage, f"no races at {', '.join(words)}", workload, **rest)


def in_words(workload: Workload) -> str:
    words = [f"{workload.seqlen_q} x {workload.seqlen_k}", f"dim {workload.head_dim}"]
    words += ["fp16"] * (workload.dtype == torch.float16)
    for name, value in workload.options.items():
        if (name, value) != ("scale", _SCALE):
            shown = f"{value:.3g}" if isinstance(value, float) else value
            words.append(name if value is True else f"{name} {shown}")
    return ", ".join(words)


def one_step(stage: str, queries: int, keys: int) -> Claim:
    """A forward's values with its real maximum. The keys must fill exactly one tile."""
    workload, threshold = problem(queries, keys), config_of(ladder.STAGES[stage]).rescale_threshold
    numbers = numbers_of(workload) | {"rescale_threshold": float(threshold)}
    formula = Formula(formulas.one_step, ("O", "LSE"), numbers)
    about = f"O and LSE at {in_words(workload)}, huge rows and log2 left out"
    left_out = [changes.NO_LOG2, changes.NO_HUGE_ROWS, *[changes.ALWAYS_RESCALE] * (threshold > 0)]
    return of_stage(stage, about, workload, formula=formula, change=changes.together(*left_out))


def two_steps(stage: str, workload: Workload, remark: str = "") -> Claim:
    numbers = numbers_of(workload) | {"tile_k": workload.seqlen_k // 2}
    about = (
        f"O and LSE at {workload.seqlen_q} x {workload.seqlen_k}, dim 64, {remark}a simpler softmax"
    )
    formula = Formula(formulas.many_steps, ("O", "LSE"), numbers)
    return of_stage(stage, about, workload, formula=formula, change=changes.SIMPLER_SOFTMAX)
