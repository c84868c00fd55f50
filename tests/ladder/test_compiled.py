"""What can be known with no GPU: each stage compiles, fits, and holds what it teaches."""

import re

import pytest

import variants
from flash_ladder import cards, ladder
from flash_ladder.compiling import cache
from flash_ladder.tools import inspection

pytestmark = pytest.mark.usefixtures("dsl")


def compiled(stage):
    return inspection.Compiled.of(cache.get(variants.plain(stage)))


def is_known_to_spill(spec):
    """The manual lists these."""
    if spec.kernel in ("sm90_bwd", "sm90_bwd_ordered"):
        return spec.mods or spec.head_dim <= 64
    if spec.kernel in ("sm80_bwd", "sm80_bwd_split"):
        is_wide = spec.kernel == "sm80_bwd" and 64 < spec.head_dim <= 128
        return is_wide or spec.mods or "softcap" in spec.traits
    if spec.kernel == "sm90_fwd_serving":
        is_usual = spec.head_dim == spec.head_dim_v and spec.head_dim in (64, 128, 256)
        return not is_usual or spec.mods or bool({"softcap", "gather"} & set(spec.traits))
    if spec.kernel == "sm90_fwd_fp8":
        is_odd = "varlen" in spec.traits and spec.head_dim != spec.head_dim_v
        return spec.program.tables or is_odd or 192 < spec.head_dim_v < 256
    if spec.kernel == "sm90_fwd_fp8_serving":
        return spec.traits != ("rows_128",) or spec.mods or spec.head_dim_v > 192
    if spec.kernel in ladder.STAGES and ladder.STAGES[spec.kernel].accepts.leaves:
        return True
    if spec.kernel == "table_gradient":
        return "dropout" in spec.traits and spec.arch == "sm_80"
    if spec.kernel == "sm120_fwd_mxfp8":
        return spec.head_dim == 256
    table = "paged" if spec.head_dim <= 64 else "varlen"
    return spec.kernel == "sm90_fwd" and spec.head_dim <= 96 and table in spec.traits


def most_spilled(spec):
    is_crowded = (
        "gather" in spec.traits or spec.program.reads_by_pair or 192 < spec.head_dim_v < 256
    )
    if spec.kernel.startswith("sm90_fwd_fp8") and is_crowded:
        return 288
    return 192 if spec.kernel == "sm80_bwd_wide" else 64


def marked(spec):
    """`make test` takes the covering array, and `make variants` the rest too."""
    marks = [] if spec in variants.covering_array() else [pytest.mark.variants]
    return pytest.param(spec, marks=marks, id=str(spec))


def test_the_covering_array_has_every_pair_and_few_kernels():
    few, everything = variants.covering_array(), variants.every_spec()
    assert set().union(*map(variants.pairs_in, few)) == set().union(
        *map(variants.pairs_in, everything)
    )
    assert len(few) < len(everything) / 3


@pytest.mark.parametrize("spec", list(map(marked, variants.every_spec())))
def test_fits_without_spills(spec):
    entry = cache.get(spec)
    kernel = inspection.Compiled.of(entry)
    element_bytes = 1 if "e4m3" in str(spec) else 2
    k_and_v = element_bytes * entry.facts["tile_k"] * (spec.head_dim + spec.head_dim_v)
    stage = ladder.STAGES.get(spec.kernel)
    if stage and stage.accepts.leaves:  # these never hold a whole tile of both
        k_and_v = element_bytes * 32 * spec.head_dim
    assert k_and_v <= kernel.shared_bytes <= cards.shared_limit(spec.arch)
    if stage and stage.stands_in_on(cards.capability_of(spec.arch)):
        return  # it has other instructions, and its speed is of no interest
    if is_known_to_spill(spec):
        assert kernel.stack_bytes <= most_spilled(spec)
    else:
        assert kernel.stack_bytes == kernel.mix["spills"] == 0
    if stage:
        taught = ("LDGSTS",) if "gather" in spec.traits else stage.teaches
        assert [instruction for instruction in taught if instruction not in kernel.sass] == []
    # When ptxas cannot prove a run of WGMMAs safe, it quietly waits after each one.
    assert (
        kernel.sass.count("WARPGROUP.DEPBAR") * 2
        <= kernel.opcodes["HGMMA"] + kernel.opcodes["QGMMA"]
    )


def brings_in_an_instruction(stage):
    """Some steps only change an order or a size, and rest on what an earlier one taught."""
    taught, earlier = set(), stage
    while earlier := ladder.STAGES.get(earlier.parent):
        taught |= set(earlier.teaches)
    return stage.parent and not set(stage.teaches) <= taught


@pytest.mark.parametrize(
    "stage",
    [s for s in ladder.STAGES.values() if brings_in_an_instruction(s) and not s.is_split],
    ids=lambda s: s.name,
)
def test_the_parent_lacks_what_a_stage_teaches(stage):
    parent = compiled(ladder.STAGES[stage.parent])
    assert not all(instruction in parent.sass for instruction in stage.teaches)


@pytest.mark.parametrize(
    "stage", [s for s in ladder.STAGES.values() if s.is_split], ids=lambda s: s.name
)
def test_a_split_backward_has_none_of_the_fused_ones_atomic_adds(stage):
    adds = {"RED", "REDG", "UBLKRED"}
    fused = ladder.STAGES[f"{stage.family}_bwd"]
    assert adds & compiled(fused).opcodes.keys()
    assert not adds & compiled(stage).opcodes.keys()


@pytest.mark.parametrize("name", ["sm90_fwd_overlap", "sm90_fwd"])
def test_softmax_stays_under_the_second_gemm(name):
    under = re.search(r"gsb0, 0x1(.*?)gsb0, 0x0", compiled(ladder.STAGES[name]).sass, re.DOTALL)[1]
    assert under.count("MUFU.EX2") >= 48  # of a thread's 64
