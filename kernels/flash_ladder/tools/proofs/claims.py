"""Everything that is proved: the claims about SM80 and SM120, and those of `sm100_claims`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import ladder
from flash_ladder.common.sweeps import Gradient
from flash_ladder.tools.proofs import changes, formulas, sm100_claims
from flash_ladder.tools.proofs.changes import Change
from flash_ladder.tools.proofs.claim import (
    CAUSAL,
    UNEQUAL,
    UNSAFE,
    Claim,
    config_of,
    in_words,
    numbers_of,
    of_stage,
    problem,
    races,
    two_steps,
)
from flash_ladder.tools.proofs.verifier import Formula
from flash_ladder.tools.workload import Inputs, Workload


def _sm80() -> Iterator[Claim]:
    """Two steps each, so that every buffer is used again."""
    for stage in ("sm80_fwd_tiled", "sm80_fwd_swizzle", "sm80_fwd_pipelined"):
        yield races(stage, problem(60, 100, **CAUSAL))
    forward = races("sm80_fwd", problem(20, 100, 32, **CAUSAL))
    yield forward
    yield forward.broken("no barrier after the loads", changes.NO_BARRIER_AFTER_LOADS, UNSAFE)
    without: dict[str, Any] = {"remark": "dQ's atomics left out", "change": changes.NO_ATOMICS}
    for stage in ("sm80_bwd_basic", "sm80_bwd_transposed", "sm80_bwd_pipelined"):
        yield races(stage, problem(100, 60, **CAUSAL, align="top_left"), **without)
    yield races("sm80_bwd", problem(50, 40, 32, **CAUSAL), **without)
    yield races("sm80_bwd_split", problem(20, 100, 32, **CAUSAL), "the dQ kernel")
    for gradient in Gradient:
        wide = problem(4, 40, 128) if gradient is Gradient.dQ else problem(40, 4, 128)
        small = changes.only_sweep(gradient), changes.half_chunks, changes.with_tiles(32, 64)
        remark = f"the {gradient.name} kernel, steps of 32 rows, chunks of 64 columns"
        yield races("sm80_bwd_wide", wide, remark, change=changes.together(*small))


def sm80_forward_values(stage: ladder.Stage, dtype: torch.dtype, **options: Any) -> list[Claim]:
    """A forward's values: one claim for two steps of its loop, and one for the row maximum.

    The options are `scale`, `causal` and `window`. Any window is taken as a narrow one.
    """
    cfg = config_of(stage)
    common = [
        changes.with_tiles(cfg.warp_rows, 16),
        *[changes.ALWAYS_RESCALE] * (cfg.rescale_threshold > 0),
    ]

    def claim(workload: Workload, function: Any, maximum: Change, remark: str) -> Claim:
        workload = replace(workload, dtype=dtype)
        formula = Formula(function, ("O", "LSE"), numbers_of(workload) | {"tile_k": 16})
        about = f"O and LSE at {in_words(workload)}, tiles of 16 keys, {remark}, log2 left out"
        change = changes.together(*common, maximum)
        return of_stage(stage.name, about, workload, formula=formula, change=change)

    # In base 2 this scale is 1. The verifier cannot move any other across a maximum.
    two_tiles, one_tile = _two_tiles(stage, options), problem(2, 16, scale=math.log(2))
    return [
        claim(two_tiles, formulas.online_softmax, changes.COUNT_FOR_MAXIMUM, "a count for the max"),
        claim(one_tile, formulas.plain_softmax, changes.TILE_MAXIMUM, "the tile's max"),
    ]


def _two_tiles(stage: ladder.Stage, options: dict[str, Any]) -> Workload:
    """A problem that has those options, and on which the verifier can prove a right kernel.

    It fails on a causal row that sees all of 32 keys, so the teaching stages get 31. It refuses
    that ragged end once `cp.async` loads it. So `sm80_fwd` gets a window to cut the row on the
    left, and its parent, which takes no window, gets no mask.
    """
    if "window" not in stage.accepts.options and "LDGSTS" in stage.teaches:
        return problem(4, 32, **options | {"causal": False})
    if "window" not in stage.accepts.options:
        return problem(3, 31, **options)
    if options.get("causal") or "window" in options:
        options = options | {"window": (20, None if options.get("causal") else 1)}
    return problem(4, 32, **options)


def _sm80_values() -> Iterator[Claim]:
    for name in ("sm80_fwd_tiled", "sm80_fwd_swizzle", "sm80_fwd_pipelined", "sm80_fwd"):
        found = sm80_forward_values(ladder.STAGES[name], torch.bfloat16, **CAUSAL)
        yield replace(found[0], quick=name == "sm80_fwd")
        yield from found[1:]
        if name == "sm80_fwd_tiled":
            yield found[0].broken("O is not rescaled", changes.NO_RESCALE, UNEQUAL)


def _sm120() -> Iterator[Claim]:
    """In the first, each CTA's steps go more than once round the slots."""
    decode = replace(problem(1, 640, seqused_k=[600]), heads=2, page_size=32)
    prefill = replace(problem(20, 100, **CAUSAL), heads=2)
    uneven = replace(problem(10, 200, seqused_k=[30, 200]), batch=2, heads=2)
    for stage in ("sm120_fwd", "sm120_fwd_fp8", "sm120_fwd_mxfp8"):
        for workload, remark in (
            (decode, "paged, four teams, two splits"),
            (prefill, "one team"),
            (uneven, "two teams, two work tiles in a share"),
        ):
            workload = replace(workload, e4m3=stage != "sm120_fwd")
            yield races(stage, workload, remark, quick=remark.startswith("paged"))
    wide = replace(problem(1, 128, 320, seqused_k=[120]), heads=2, page_size=32)
    yield races("sm120_fwd_wide", wide, "paged, two splits")
    gathered = replace(problem(1, 640, seqused_k=[600]), heads=2, page_size=5)
    yield races(
        "sm120_fwd", gathered, "pages of 5, try_wait for polling", change=changes.NO_POLLING
    )
    paged = replace(problem(17, 32), heads=2, page_size=16, edit=_pages_reversed)
    readable = changes.with_tiles(64, 16), changes.BALLOT_BY_SHUFFLES, changes.NO_CUTS
    for how, more in (("by TMA", []), ("gathered by plain loads", [changes.PLAIN_GATHER])):
        values = two_steps("sm120_fwd", paged, f"pages {how}, two heads, ")
        yield values.changed(*readable, *more)


def _pages_reversed(x: Inputs) -> Inputs:
    table = x.options["page_table"]
    table.copy_(torch.arange(table.numel(), device=table.device).flip(0)[None])
    return x


_ALL = (*_sm80(), *_sm80_values(), *sm100_claims.ALL, *_sm120())
CLAIMS = {claim.name: claim for claim in _ALL}
