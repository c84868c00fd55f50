"""The verifier does not model fences, so their places in the PTX are checked here.

A kernel becomes a string with a letter for each instruction that matters, in the PTX's order.
"""

import re

import pytest

from flash_ladder import cards, ladder
from flash_ladder.compiling import cache
from flash_ladder.tools.workload import Workload

pytestmark = pytest.mark.usefixtures("dsl")

LETTERS = {
    r"tcgen05\.fence::after_thread_sync": "(",
    r"tcgen05\.fence::before_thread_sync": ")",
    r"tcgen05\.mma": "M",
    r"tcgen05\.ld\.": "L",
    r"tcgen05\.st\.": "S",
    r"tcgen05\.wait::ld": "l",
    r"tcgen05\.wait::st": "s",
    r"tcgen05\.dealloc": "D",
    r"stmatrix": "W",
    r"atom\.\S*inc[^;]*;\s*(?://.*\s*)*st\.shared": "",  # a ticket, which only threads read
    r"st\.shared": "w",
    r"ldmatrix": "r",
    r"fence\.proxy\.async": "P",
    r"cp\.reduce\.async|cp\.async\.bulk\.tensor\.\dd\.global": "T",  # TMA reads shared memory
    r"mbarrier\.arrive": "a",
    r"mbarrier\.complete_tx": "c",  # a warp has filled a slot in TMA's place
    r"mbarrier\.try_wait|bar(?:rier)?\.sync": "|",
}

# Each rule matches a mistake. Beside it is a way to make that mistake in a right kernel's string.
UNFENCED_STMATRIX = r"W[^P]*[a|T]", (r"(W+)P", r"P\1")
UNFENCED_STORE = r"w[^P]*[a|T]", (r"(w+)P", r"P\1")
UNFENCED_FILL = r"w[^P]*c", (r"(w+)P", r"P\1")
UNFENCED_LDMATRIX = r"r[^P]*a", (r"(r+)P", r"P\1")
SM120 = ("sm120_fwd", "sm120_fwd_fp8", "sm120_fwd_mxfp8")
RULES = [
    ("sm90_fwd", UNFENCED_STMATRIX),
    ("sm90_bwd", UNFENCED_STMATRIX),
    ("sm100_fwd_tcgen05", UNFENCED_STMATRIX),
    ("sm100_bwd", UNFENCED_STMATRIX),
    ("sm100_bwd", UNFENCED_STORE),
    *((name, UNFENCED_FILL) for name in ("sm90_fwd_serving", *SM120)),
    *((name, UNFENCED_LDMATRIX) for name in SM120),
]


def as_letters(name):
    stage = ladder.STAGES[name]
    workload = Workload("", head_dim=128, e4m3=stage.accepts.e4m3_cache)
    spec = workload.specs(stage, cards.capability_of(stage.arch))[-1]
    ptx, letters = cache.get(spec).file("ptx").read_text(), list(LETTERS.values())
    found = re.finditer("|".join(f"({pattern})" for pattern in LETTERS), ptx)
    return "".join(letters[match.lastindex - 1] for match in found)


@pytest.mark.parametrize("stage", ["sm100_fwd_tcgen05", "sm100_fwd", "sm100_bwd"])
def test_every_access_to_tmem_is_fenced_from_the_barriers_round_it(stage):
    letters = as_letters(stage)
    assert set("MLSD") <= set(letters)
    assert not set(re.sub(r"\(M+|\(L+l\)|\(S+s\)|\(D", "", letters)) & set("()MLSlsD")


@pytest.mark.parametrize(("stage", "rule"), RULES, ids=[f"{s}-{rule[0][0]}" for s, rule in RULES])
def test_a_proxy_fence_comes_between_a_threads_access_and_tmas_or_an_mmas(stage, rule):
    letters, (mistake, moving_the_fence) = as_letters(stage), rule
    assert not re.search(mistake, letters)
    assert re.search(mistake, re.sub(*moving_the_fence, letters))
