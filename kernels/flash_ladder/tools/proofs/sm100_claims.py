"""What is proved of the SM100 stages, which have never run on their own card."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import ladder
from flash_ladder.tools.proofs import changes, formulas, mma_forms
from flash_ladder.tools.proofs.claim import (
    CAUSAL,
    UNEQUAL,
    Claim,
    in_words,
    numbers_of,
    of_stage,
    one_step,
    problem,
    races,
    two_steps,
)
from flash_ladder.tools.proofs.verifier import Formula
from flash_ladder.tools.workload import Workload

FORWARDS = "sm100_fwd_tcgen05", "sm100_fwd", "sm100_fwd_2cta"
BACKWARDS = "sm100_bwd", "sm100_bwd_ordered", "sm100_bwd_2cta"


def schedule(stage: str, steps: int, tiles: int = 1, dim: int = 64, **rest: Any) -> Claim:
    """No races over that many work tiles of that many steps, with `changes.FIRST_COLUMNS`."""
    found, streamed = ladder.STAGES[stage], 128 * steps - 112
    workload = problem(streamed, 16, dim) if found.is_backward else problem(16, streamed, dim)
    simpler = [changes.FIRST_COLUMNS, *[changes.SIMPLER_SOFTMAX] * (not found.is_backward)]
    simpler += [changes.NO_TURNS] * (found.dq is ladder.DQ.SUMMED_IN_ORDER)
    remark = "two work tiles, " * (tiles == 2) + "first columns"
    workload = replace(workload, heads=tiles, heads_kv=tiles)
    return races(stage, workload, remark, **rest).changed(*simpler)


def _races() -> Iterator[Claim]:
    """At dim 128 every ring has two slots or one, so three steps take each round again."""
    yield races("sm100_fwd_tcgen05", problem(100, 100), quick=True)
    yield schedule("sm100_fwd_tcgen05", steps=3)
    for stage in ("sm100_fwd", "sm100_bwd"):
        yield schedule(stage, steps=1, quick=True)
        yield schedule(stage, steps=3, dim=128)
        yield schedule(stage, steps=1, tiles=2)
    packed: dict[str, Any] = {"cu_seqlens_q": [0, 40, 90], "cu_seqlens_k": [0, 70, 90], **CAUSAL}
    for stage in ("sm100_fwd", "sm100_bwd"):
        claim = races(stage, replace(problem(100, 100, **packed), batch=2), "packed, first columns")
        yield claim.changed(changes.FIRST_COLUMNS, *[changes.SIMPLER_SOFTMAX] * (stage in FORWARDS))
    for stage in ("sm100_fwd_2cta", "sm100_bwd_2cta"):
        yield schedule(stage, steps=1, quick=True)
        yield schedule(stage, steps=2, dim=128)
    yield schedule("sm100_bwd_ordered", steps=1, quick=True)
    two_turns = races("sm100_bwd_ordered", problem(16, 144), "two turns, first columns")
    yield two_turns.changed(changes.FIRST_COLUMNS, changes.NO_TURNS, changes.ADD_FOR_BULK_STORE)


def mma_form(form: mma_forms.Form, dim: int = 64, dtype: torch.dtype = torch.bfloat16) -> Claim:
    about = f"{form.about}, dim {dim}, {'bf16' if dtype == torch.bfloat16 else 'fp16'}"
    launch = functools.partial(mma_forms.describe, form, dim, dtype)
    return Claim(
        form.stage,
        about,
        launch,
        form.formula,
        quick=dim == 64 and form.stage in ("sm100_fwd", "sm100_bwd"),
    )


def _mma_forms() -> Iterator[Claim]:
    for form in mma_forms.FORMS:
        yield mma_form(form)
        yield mma_form(form, 128, torch.float16)


def dK_dV(stage: str, workload: Workload) -> Claim:
    formula = Formula(formulas.dK_dV, ("dK", "dV"), numbers_of(workload))
    about = f"dK and dV at {in_words(workload)}, the reduce-add left out"
    return of_stage(stage, about, workload, formula=formula, change=changes.NO_REDUCE_ADD)


def all_gradients(stage: str, workload: Workload, remark: str = "") -> Claim:
    formula = Formula(formulas.dQ_dK_dV, ("dQ_sum", "dK", "dV"), numbers_of(workload))
    about = f"dQ, dK and dV at {in_words(workload)}, {remark}a store in place of the reduce-add"
    return of_stage(stage, about, workload, formula=formula, change=changes.STORE_FOR_REDUCE_ADD)


def small_forward(stage: str) -> Claim:
    """Two steps with the tiles that mods and block masks get: one Q tile to a CTA, and 64 keys."""
    queries = 128 * ladder.STAGES[stage].ctas
    claim = two_steps(stage, problem(queries, 128), "one Q tile a CTA, tiles of 64 keys, ")
    return claim.changed(changes.with_tiles(queries, 64))


SUMS = {
    "sm100_fwd_tcgen05": two_steps("sm100_fwd_tcgen05", problem(128, 256)),
    "sm100_fwd": small_forward("sm100_fwd"),
    "sm100_fwd_2cta": small_forward("sm100_fwd_2cta"),
    "sm100_bwd": dK_dV("sm100_bwd", problem(256, 128, **CAUSAL, align="top_left")),
    "sm100_bwd_2cta": all_gradients(
        "sm100_bwd_2cta", problem(128, 256), "a taller MMA for dQ, "
    ).changed(changes.TALLER_DQ),
}
"""For each stage, a claim in which one GEMM adds to another's result. `breaks` breaks these."""


def _values() -> Iterator[Claim]:
    softmax = one_step("sm100_fwd_tcgen05", 128, 128)
    yield softmax
    yield softmax.broken("a row's lanes keep their own max", changes.UNSHARED_MAX, UNEQUAL)
    yield SUMS["sm100_fwd_tcgen05"]
    yield one_step("sm100_fwd", 256, 128)
    yield two_steps("sm100_fwd", problem(256, 256))
    yield SUMS["sm100_fwd"]
    yield one_step("sm100_fwd_2cta", 512, 128)
    yield SUMS["sm100_fwd_2cta"]

    yield SUMS["sm100_bwd"]
    yield all_gradients("sm100_bwd", problem(128, 128))
    yield all_gradients("sm100_bwd", problem(128, 128, 128))
    yield all_gradients("sm100_bwd", replace(problem(64, 128, 192), head_dim_v=128), "V's 128, ")
    alone = problem(128, 128)
    formula = Formula(formulas.gradients, ("dQ", "dK", "dV"), numbers_of(alone))
    yield of_stage(
        "sm100_bwd_ordered", f"dQ, dK and dV at {in_words(alone)}", alone, formula=formula
    )
    yield SUMS["sm100_bwd_2cta"]


VALUES = tuple(_values())
ALL = (*_races(), *_mma_forms(), *VALUES)
