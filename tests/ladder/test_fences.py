"""The verifier does not model fences, so their places in the PTX are checked by pattern."""

import re

import pytest

from flash_ladder import cards, ladder
from flash_ladder.compiling import cache
from flash_ladder.tools.proofs import fences
from flash_ladder.tools.workload import Workload

pytestmark = pytest.mark.usefixtures("dsl")

# Each rule matches a mistake. Beside it is a way to make that mistake in a right kernel's string.
UNFENCED_STMATRIX = fences.UNFENCED_STMATRIX, (r"(W+)P", r"P\1")
UNFENCED_FILL = r"w[^P]*c", (r"(w+)P", r"P\1")
UNFENCED_LDMATRIX = r"r[^P]*a", (r"(r+)P", r"P\1")
SM120 = ("sm120_fwd", "sm120_fwd_fp8", "sm120_fwd_mxfp8")
RULES = [
    ("sm90_fwd", UNFENCED_STMATRIX),
    ("sm90_bwd", UNFENCED_STMATRIX),
    *((name, UNFENCED_FILL) for name in ("sm90_fwd_serving", *SM120)),
    *((name, UNFENCED_LDMATRIX) for name in SM120),
]


def ptx_of(name):
    stage = ladder.STAGES[name]
    workload = Workload("", head_dim=128, e4m3=stage.accepts.e4m3_cache)
    spec = workload.specs(stage, cards.capability_of(stage.arch))[-1]
    return cache.get(spec).file("ptx").read_text()


@pytest.mark.parametrize("stage", [n for n, s in ladder.STAGES.items() if s.family == "sm100"])
def test_an_sm100_stages_fences_are_in_their_places(stage):
    """`test_breaks` shows that this check can fail."""
    assert set("MLSD") <= set(fences.as_letters(ptx_of(stage)))
    assert fences.sm100_faults(ptx_of(stage)) == []


@pytest.mark.parametrize(("stage", "rule"), RULES, ids=[f"{s}-{rule[0][0]}" for s, rule in RULES])
def test_a_proxy_fence_comes_between_a_threads_access_and_tmas_or_an_mmas(stage, rule):
    letters, (mistake, moving_the_fence) = fences.as_letters(ptx_of(stage)), rule
    assert not re.search(mistake, letters)
    assert re.search(mistake, re.sub(*moving_the_fence, letters))
