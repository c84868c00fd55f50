"""Everything that is proved. Each claim is about one launch: fixed sizes, and any data."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from flash_ladder import cards, ladder
from flash_ladder.common.config import Config
from flash_ladder.common.sweeps import Gradient
from flash_ladder.compiling import compiler
from flash_ladder.sm100 import bwd, fwd
from flash_ladder.tools.proofs import baking, changes, formulas, launches, mma_forms, verifier
from flash_ladder.tools.proofs.changes import Change
from flash_ladder.tools.proofs.verifier import Formula
from flash_ladder.tools.workload import Inputs, Workload

RACE_FREE, VERIFIED = ("race_free",), ("verified",)
UNSAFE = ("potential_race", "not_wellsynced", "invalid_lifecycle")
UNEQUAL = ("equivalence_not_proven",)

_SCALE = 0.125
_CAUSAL: dict[str, Any] = {"causal": True}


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

    def attempt(self, timeout: float) -> verifier.Verdict:
        try:
            with self.change():
                baked = baking.bake(self.launch())
        except changes.NotAppliedError as error:
            return verifier.Verdict("not_attempted", [{"code": str(error)}])
        return verifier.verify(baked, self.formula, timeout)

    def broken(self, fault: str, change: Change, caught_as: tuple[str, ...]) -> "Claim":
        both = changes.together(self.change, change)
        return replace(self, about=f"fault: {fault}", change=both, caught_as=caught_as)


def _on(stage: str, about: str, workload: Workload, arch: str | None = None, **rest: Any) -> Claim:
    launch = functools.partial(launches.of_stage, ladder.STAGES[stage], workload, arch)
    return Claim(stage, about, launch, **rest)


def _problem(queries: int, keys: int, dim: int = 64, **options: Any) -> Workload:
    return Workload("", 1, queries, keys, 1, 1, dim, options={"scale": _SCALE} | options)


def _config(stage: ladder.Stage) -> Config:
    return compiler.configure(_problem(1, 1).specs(stage, cards.capability_of(stage.arch))[-1])


def _numbers(workload: Workload) -> dict[str, float]:
    """The scale as fp32 has it, and the mask: query `i` sees the keys `i + low` to `i + high`."""
    scale, mask = torch.tensor(workload.options["scale"]), workload.mask
    diagonal = (workload.seqlen_k - workload.seqlen_q) * mask.bottom_right
    scales = {"scale": scale.item(), "to_log2": (scale * math.log2(math.e)).item()}
    return scales | {"low": diagonal - mask.left, "high": diagonal + mask.right}


def _races(stage: str, workload: Workload, remark: str = "", **rest: Any) -> Claim:
    words = [f"{workload.seqlen_q} x {workload.seqlen_k}", f"dim {workload.head_dim}"]
    words += ["causal"] * workload.options.get("causal", False) + [remark] * bool(remark)
    return _on(stage, f"no races at {', '.join(words)}", workload, **rest)


def _sm80() -> Iterator[Claim]:
    """Two steps each, so that every buffer is used again."""
    for stage in ("sm80_fwd_tiled", "sm80_fwd_swizzle"):
        yield _races(stage, _problem(60, 100, **_CAUSAL))
    forward = _races("sm80_fwd", _problem(20, 100, 32, **_CAUSAL))
    yield forward
    yield forward.broken("no barrier after the loads", changes.NO_BARRIER_AFTER_LOADS, UNSAFE)
    without: dict[str, Any] = {"remark": "dQ's atomics left out", "change": changes.NO_ATOMICS}
    yield _races("sm80_bwd_basic", _problem(100, 60, **_CAUSAL, align="top_left"), **without)
    yield _races("sm80_bwd", _problem(50, 40, 32, **_CAUSAL), **without)
    yield _races("sm80_bwd_split", _problem(20, 100, 32, **_CAUSAL), "the dQ kernel")
    for gradient in Gradient:
        wide = _problem(4, 40, 128) if gradient is Gradient.dQ else _problem(40, 4, 128)
        small = changes.only_sweep(gradient), changes.half_chunks, changes.with_tiles(32, 64)
        remark = f"the {gradient.name} kernel, steps of 32 rows, chunks of 64 columns"
        yield _races("sm80_bwd_wide", wide, remark, change=changes.together(*small))


def sm80_forward_values(stage: ladder.Stage, dtype: torch.dtype, **options: Any) -> list[Claim]:
    """A forward's values: one claim for two steps of its loop, and one for the row maximum.

    The options are `scale`, `causal` and `window`. Any window is taken as a narrow one.
    """
    cfg = _config(stage)
    common = [
        changes.with_tiles(cfg.warp_rows, 16),
        *[changes.ALWAYS_RESCALE] * (cfg.rescale_threshold > 0),
    ]

    def claim(workload: Workload, function: Any, maximum: Change, remark: str) -> Claim:
        workload = replace(workload, dtype=dtype)
        formula = Formula(function, ("O", "LSE"), _numbers(workload) | {"tile_k": 16})
        about = f"O and LSE at {_in_words(workload)}, tiles of 16 keys, {remark}, log2 left out"
        change = changes.together(*common, maximum)
        return _on(stage.name, about, workload, formula=formula, change=change)

    # In base 2 this scale is 1. The verifier cannot move any other across a maximum.
    two_tiles, one_tile = _two_tiles(stage, options), _problem(2, 16, scale=math.log(2))
    return [
        claim(two_tiles, formulas.online_softmax, changes.COUNT_FOR_MAXIMUM, "a count for the max"),
        claim(one_tile, formulas.plain_softmax, changes.TILE_MAXIMUM, "the tile's max"),
    ]


def _two_tiles(stage: ladder.Stage, options: dict[str, Any]) -> Workload:
    """A problem that has those options, and on which the verifier can prove a right kernel.

    It fails on a causal row that sees all of 32 keys, so the teaching stages get 31. It refuses
    that ragged end in `sm80_fwd`, which gets a window to cut the row on the left.
    """
    if "window" not in stage.accepts.options:
        return _problem(3, 31, **options)
    if options.get("causal") or "window" in options:
        options = options | {"window": (20, None if options.get("causal") else 1)}
    return _problem(4, 32, **options)


def _in_words(workload: Workload) -> str:
    words = [f"{workload.seqlen_q} x {workload.seqlen_k}", f"dim {workload.head_dim}"]
    words += ["fp16"] * (workload.dtype == torch.float16)
    for name, value in workload.options.items():
        if (name, value) != ("scale", _SCALE):
            shown = f"{value:.3g}" if isinstance(value, float) else value
            words.append(name if value is True else f"{name} {shown}")
    return ", ".join(words)


def _sm80_values() -> Iterator[Claim]:
    for name in ("sm80_fwd_tiled", "sm80_fwd_swizzle", "sm80_fwd"):
        found = sm80_forward_values(ladder.STAGES[name], torch.bfloat16, **_CAUSAL)
        yield replace(found[0], quick=name == "sm80_fwd")
        yield from found[1:]
        if name == "sm80_fwd_tiled":
            yield found[0].broken("O is not rescaled", changes.NO_RESCALE, UNEQUAL)


def _sm100_races() -> Iterator[Claim]:
    """At these dims every ring has two slots or one, so three steps take each round again."""
    packed: dict[str, Any] = {"cu_seqlens_q": [0, 40, 90], "cu_seqlens_k": [0, 70, 90], **_CAUSAL}
    yield _races("sm100_fwd_tcgen05", _problem(100, 100), quick=True)
    yield _races("sm100_fwd", _problem(100, 100), quick=True)
    yield _races("sm100_bwd", _problem(100, 100), quick=True)
    # That branch touches only registers, and over three steps the verifier does not finish with it.
    without: dict[str, Any] = {"remark": "huge rows left out", "change": changes.NO_HUGE_ROWS}
    for mask in ({}, _CAUSAL):
        yield _races("sm100_fwd_tcgen05", _problem(128, 380, **mask), **without)
        yield _races("sm100_fwd", _problem(250, 380, 128, **mask), **without)
    yield _races("sm100_bwd", _problem(380, 128, 128))
    yield _races("sm100_bwd", _problem(384, 128, **_CAUSAL, align="top_left"))
    for stage in ("sm100_fwd", "sm100_bwd"):
        yield _races(stage, replace(_problem(100, 100, **packed), batch=2), "packed")

    two_steps = _races("sm100_bwd", _problem(256, 128))
    yield two_steps.broken(
        "dP does not wait for dQ to be read", changes.no_wait_for(bwd, "dQ_read"), UNSAFE
    )
    one_step = _races("sm100_fwd", _problem(256, 128))
    yield one_step.broken(
        "S does not wait for S to be read", changes.no_wait_for(fwd, "S_read"), UNSAFE
    )


def _sm100_mma_forms() -> Iterator[Claim]:
    def claim(name: str, form: mma_forms.Form, dim: int, dtype: torch.dtype) -> Claim:
        stage = "sm100_fwd" if form.layout.__name__ == "forward" else "sm100_bwd"
        about = f"{name}, dim {dim}, {'bf16' if dtype == torch.bfloat16 else 'fp16'}"
        launch = functools.partial(mma_forms.describe, form, dim, dtype)
        return Claim(stage, about, launch, form.formula, quick=dim == 64)

    kinds = (64, torch.bfloat16), (128, torch.float16)
    for (name, form), kind in itertools.product(mma_forms.FORMS.items(), kinds):
        yield claim(name, form, *kind)

    right = mma_forms.FORMS["dQ = dS K"]
    dQ = claim("dQ", right, *kinds[0])
    yield dQ.broken("dQ is loaded without a wait for its MMA", changes.NO_SIGNAL_WAITS, UNSAFE)
    wrong = replace(claim("dQ", replace(right, A_flipped=False), *kinds[0]), formula=right.formula)
    yield wrong.broken("dQ's MMA takes dS as K-major", contextlib.nullcontext, UNEQUAL)


def _sm100_values() -> Iterator[Claim]:
    def dK_dV(about: str, workload: Workload) -> Claim:
        formula = Formula(formulas.dK_dV, ("dK", "dV"), _numbers(workload))
        about = f"dK and dV at {about}, the reduce-add left out"
        return _on("sm100_bwd", about, workload, formula=formula, change=changes.NO_REDUCE_ADD)

    yield dK_dV("256 x 128, dim 64, causal", _problem(256, 128, **_CAUSAL, align="top_left"))
    yield dK_dV("128 x 128, dim 128", _problem(128, 128, 128))
    overlap = changes.moved_in_backward("dK", -8)
    yield dK_dV("", _problem(128, 128)).broken("dK overlaps dV in TMEM", overlap, UNSAFE + UNEQUAL)
    yield _on(
        "sm100_bwd",
        "dQ, dK and dV at 128 x 128, dim 64, a store in place of the reduce-add",
        _problem(128, 128),
        formula=Formula(formulas.dQ_dK_dV, ("dQ", "dK", "dV"), _numbers(_problem(128, 128))),
        change=changes.STORE_FOR_REDUCE_ADD,
    )
    for stage, queries in (("sm100_fwd_tcgen05", 128), ("sm100_fwd", 256)):
        softmax = one_step(stage, queries, 128)
        yield softmax
        if stage == "sm100_fwd_tcgen05":
            yield softmax.broken("a row's lanes keep their own max", changes.UNSHARED_MAX, UNEQUAL)
        yield _two_steps(stage, _problem(queries, 256))


def one_step(stage: str, queries: int, keys: int) -> Claim:
    """A forward's values with its real maximum. The keys must fill exactly one tile."""
    workload, threshold = _problem(queries, keys), _config(ladder.STAGES[stage]).rescale_threshold
    numbers = _numbers(workload) | {"rescale_threshold": float(threshold)}
    formula = Formula(formulas.one_step, ("O", "LSE"), numbers)
    about = f"O and LSE at {_in_words(workload)}, huge rows and log2 left out"
    left_out = [changes.NO_LOG2, changes.NO_HUGE_ROWS, *[changes.ALWAYS_RESCALE] * (threshold > 0)]
    return _on(stage, about, workload, formula=formula, change=changes.together(*left_out))


def _two_steps(stage: str, workload: Workload, remark: str = "") -> Claim:
    numbers = _numbers(workload) | {"tile_k": workload.seqlen_k // 2}
    about = (
        f"O and LSE at {workload.seqlen_q} x {workload.seqlen_k}, dim 64, {remark}a simpler softmax"
    )
    formula = Formula(formulas.many_steps, ("O", "LSE"), numbers)
    return _on(stage, about, workload, formula=formula, change=changes.SIMPLER_SOFTMAX)


def _sm120() -> Iterator[Claim]:
    """In the first, each CTA's steps go more than once round the slots."""
    decode = replace(_problem(1, 640, seqused_k=[600]), heads=2, page_size=32)
    prefill = replace(_problem(20, 100, **_CAUSAL), heads=2)
    uneven = replace(_problem(10, 200, seqused_k=[30, 200]), batch=2, heads=2)
    for stage in ("sm120_fwd", "sm120_fwd_fp8", "sm120_fwd_mxfp8"):
        for workload, remark in (
            (decode, "paged, four teams, two splits"),
            (prefill, "one team"),
            (uneven, "two teams, two work tiles in a share"),
        ):
            workload = replace(workload, e4m3=stage != "sm120_fwd")
            yield _races(stage, workload, remark, quick=remark.startswith("paged"))
    wide = replace(_problem(1, 128, 320, seqused_k=[120]), heads=2, page_size=32)
    yield _races("sm120_fwd_wide", wide, "paged, two splits")
    gathered = replace(_problem(1, 640, seqused_k=[600]), heads=2, page_size=5)
    yield _races(
        "sm120_fwd", gathered, "pages of 5, try_wait for polling", change=changes.NO_POLLING
    )
    paged = replace(_problem(17, 32), heads=2, page_size=16, edit=_pages_reversed)
    readable = changes.with_tiles(64, 16), changes.BALLOT_BY_SHUFFLES, changes.NO_CUTS
    for how, more in (("by TMA", []), ("gathered by plain loads", [changes.PLAIN_GATHER])):
        values = _two_steps("sm120_fwd", paged, f"pages {how}, two heads, ")
        yield replace(values, change=changes.together(values.change, *readable, *more))


def _pages_reversed(x: Inputs) -> Inputs:
    table = x.options["page_table"]
    table.copy_(torch.arange(table.numel(), device=table.device).flip(0)[None])
    return x


SM100_VALUES = tuple(_sm100_values())
_ALL = (*_sm80(), *_sm80_values(), *_sm100_races(), *_sm100_mma_forms(), *SM100_VALUES, *_sm120())
CLAIMS = {claim.name: claim for claim in _ALL}
