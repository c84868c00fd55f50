"""Deliberate breaks of the SM100 stages, and the static checks that must catch them.

A check that has never failed is weak evidence. So each wait and each fence of a stage is dropped in
turn, and some other things are done wrong. A stage has the breaks of those lines that no stage
before it has. Each goes through these checks, and the first that objects is recorded:

    TMEM map       `sm100.tmem_map` refuses the layout
    fence order    `fences` finds one missing or misplaced
    races          the verifier finds a race, a deadlock, or TMEM freed while in use
    values         the verifier can no longer prove the results equal to their formula
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from cutlass import Int32, cute

from flash_ladder import ladder
from flash_ladder.hardware import descriptors
from flash_ladder.hardware.descriptors import Instruction, Matrix
from flash_ladder.hardware.smem import transposed
from flash_ladder.hardware.tcgen05 import Tcgen05
from flash_ladder.sm100 import tensor_cores, tmem_map
from flash_ladder.sm100.tmem_map import TmemMap
from flash_ladder.tools.proofs import changes, fences, mma_forms, sites, sm100_claims, verifier
from flash_ladder.tools.proofs.changes import instead
from flash_ladder.tools.proofs.claim import (
    UNEQUAL,
    UNSAFE,
    Claim,
    problem,
    races,
)
from flash_ladder.tools.proofs.sites import Site

STAGES = ("sm100_fwd", "sm100_fwd_tcgen05", "sm100_fwd_2cta", *sm100_claims.BACKWARDS)
"""`sm100_fwd` comes first, since it needs every shared wait and the teaching stage does not."""

IMPLIED = {
    "bwd_2cta.Maps.open: channels =": "`cluster.sync` follows it",
}
"""Waits that others imply, so that dropping one is no fault."""
CONTROL = "control: "

_COMPILING = threading.Lock()  # a break patches modules
_NEEDS_TWO_TILES = r"keys\.load|K\.load\(work\.n,|Q\.load\(shared|read\.wait\(lap"
_NEEDS_THREE_STEPS = r"channels\.(Q|statistics)\.load"
_NEEDS_TWO_STEPS = r"\.load\(.*\bn\b|[-+] 1\)+$|P_used|wait_for_stores|scale_ready|O_ready\.wait"


class Outcome(NamedTuple):
    check: str | None
    """The first check that objected, if any did."""
    finding: str


@dataclass(frozen=True)
class Break:
    about: str
    claim: Claim
    """A claim that holds of the right kernel, with the break added."""
    edit: Callable[[str], str] = str
    """A break of the PTX."""
    harmless: str | None = None
    """If it is no fault, why not. The verifier must then find none."""

    def attempt(self, timeout: float) -> Outcome:
        try:
            with _COMPILING:
                baked = self.claim.bake()
        except tmem_map.OverlapError as error:
            return Outcome("TMEM map", str(error))
        baked = replace(baked, ptx=self.edit(baked.ptx))
        if faults := fences.sm100_faults(baked.ptx):
            return Outcome("fence order", faults[0])
        result = verifier.verify(baked, self.claim.formula, timeout).result
        return Outcome(
            "races" if result in UNSAFE else "values" if result in UNEQUAL else None, result
        )


def of(stage: str) -> list[Break]:
    """A race counts only if the same launch has none unbroken, so each launch is a control too.

    The launches for values need none, since `sm100_claims` has them.
    """
    earlier = {site for name in STAGES[: STAGES.index(stage)] for site in _sites(name)}
    own = [site for site in _sites(stage) if site not in earlier]
    launches = {
        claim.about: claim for claim in (_launch(stage, s) for s in own if s.kind == "wait")
    }
    controls = (
        Break(CONTROL + about, c, harmless="nothing is broken") for about, c in launches.items()
    )
    dropped = (_dropped(stage, site) for site in own)
    return [*controls, *dropped, *_moved_fences(stage), _overlap(stage), *_wrong_values(stage)]


@functools.cache
def _sites(stage: str) -> list[Site]:
    found: list[Site] = []
    with sites.noting(found):
        _whole(stage).bake()
    return list(dict.fromkeys(found))


def _whole(stage: str) -> Claim:
    """A launch from which the compiler can leave out none of the stage's waits and fences."""
    if stage == "sm100_bwd_ordered":  # its first key tile stores, its second adds, its third ends
        return races(stage, problem(16, 272))
    return sm100_claims.schedule(stage, steps=2)


def _launch(stage: str, site: Site) -> Claim:
    """The verifier's time goes with the square of the steps, so each wait gets the fewest."""
    tiles = 2 if re.search(_NEEDS_TWO_TILES, site.code) else 1
    steps = 2 if tiles == 1 and re.search(_NEEDS_TWO_STEPS, site.code) else 1
    steps = 3 if re.search(_NEEDS_THREE_STEPS, site.code) else steps
    claim = sm100_claims.schedule(stage, steps, tiles)
    if ladder.STAGES[stage].is_teaching:
        return claim
    return replace(claim.changed(changes.configured(slots=1)), about=f"{claim.about}, one slot")


def _dropped(stage: str, site: Site) -> Break:
    is_for_verifier = site.kind == "wait" and not re.search("semaphore|landed", site.code)
    claim = _launch(stage, site) if is_for_verifier else _whole(stage)
    why = next((why for line, why in IMPLIED.items() if f"wait in {line}" in str(site)), None)
    return Break(f"no {site}", claim.changed(sites.dropped(site)), harmless=why)


def _moved_fences(stage: str) -> Iterator[Break]:
    claim = _whole(stage)
    stores = {
        "a store to TMEM": (r"tcgen05\.st\.", r"tcgen05\.fence::before"),
        "an stmatrix": (r"stmatrix", r"fence\.proxy\.async"),
        "a store to dQ's staging buffer": (r"st\.shared", r"fence\.proxy\.async"),
    }
    has = {"an stmatrix": stage not in ("sm100_fwd", "sm100_fwd_2cta")}
    has["a store to dQ's staging buffer"] = stage in sm100_claims.BACKWARDS
    for name, (store, fence) in stores.items():
        if has.get(name, True):
            edit = functools.partial(_fence_first, store, fence)
            yield Break(f"the fence comes before {name}", claim, edit)


def _fence_first(store: str, fence: str, ptx: str) -> str:
    """Find a store whose next fence is of that kind, and move the fence to just before it."""
    lines, last_store = ptx.splitlines(), None
    for number, line in enumerate(lines):
        if re.search(store, line):
            last_store = number
        elif last_store is not None and re.search(fence, line):
            lines.insert(last_store, lines.pop(number))
            return "\n".join(lines)
        elif "mbarrier" in line:
            last_store = None
    raise changes.NotAppliedError(f"no {fence} follows a {store}")


def _overlap(stage: str) -> Break:
    def moved(self: TmemMap, check: Any = TmemMap.__post_init__) -> None:
        *others, last = self.regions
        object.__setattr__(self, "regions", (*others, replace(last, first=last.first - 8)))
        check(self)

    claim = sm100_claims.schedule(stage, steps=1).changed(instead(TmemMap, "__post_init__", moved))
    return Break("the last tile in TMEM starts 8 columns early", claim)


def _wrong_values(stage: str) -> Iterator[Break]:
    if sums := sm100_claims.SUMS.get(stage):
        yield Break("no GEMM accumulates", sums.changed(_NEVER_ACCUMULATE))
    for form in mma_forms.FORMS:
        if form.stage == stage and not form.B_flipped:
            claim = sm100_claims.mma_form(form, 128, torch.float16)
            for about, change in _WRONG_PLACES.items():
                yield Break(f"{about}, in {form.about}", claim.changed(change))


def _other_major(operand: cute.Tensor, column: Any, right: Any = Matrix.run_of) -> list[Matrix]:
    is_square = cute.size(operand, mode=[0]) == cute.size(operand, mode=[1])
    return right(transposed(operand) if is_square else operand, column)


def _half_stride(*arguments: Any, right: Any = descriptors.instructions) -> list[Instruction]:
    found = right(*arguments)
    return [replace(mma, A=replace(mma.A, stride=mma.A.stride // 2)) for mma in found]


_NEVER_ACCUMULATE = instead(
    Tcgen05,
    "gemm",
    lambda self, D, A, B, accumulate=False, right=Tcgen05.gemm: right(self, D, A, B),
)
_WRONG_PLACES = {
    "warps ask for lanes outside their quarter": instead(tensor_cores, "row_block_of", Int32),
    "a descriptor has the other major mode": instead(Matrix, "run_of", _other_major),
    "a descriptor has half the stride": instead(descriptors, "instructions", _half_stride),
}
