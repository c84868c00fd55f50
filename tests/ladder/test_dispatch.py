"""Which stages take a call, and why. None of this needs a card."""

import dataclasses

import pytest
import torch

import flash_ladder
from flash_ladder import UnsupportedError, ladder
from flash_ladder.tools import bundling, modded
from flash_ladder.tools.workload import Workload

DECODE = {"seqlen_q": 1, "seqlen_k": 4096}
ALL_E4M3 = {"dtype": torch.float8_e4m3fn, "e4m3": True}


def explain(arch, dim=128, **options):
    fields = {
        f.name: options.pop(f.name) for f in dataclasses.fields(Workload) if f.name in options
    }
    lengths = {"seqlen_q": 4096, "seqlen_k": 4096}
    inputs = Workload("", head_dim=dim, options=options, **lengths | fields).inputs("meta")
    return flash_ladder.explain(*inputs.qkv, arch=arch, **inputs.options)


@pytest.mark.parametrize(
    ("arch", "arguments", "stages", "reason"),
    [
        ("sm_90a", {}, "sm90_fwd sm90_bwd", "sm90_fwd is the fastest"),
        ("sm_86", {}, "sm80_fwd sm80_bwd", "sm90_fwd needs a Hopper GPU"),
        ("sm_120", {}, "sm80_fwd sm80_bwd", "sm_120a card"),
        ("sm_100a", {}, "sm100_fwd sm100_bwd", "sm100_fwd is the fastest"),
        ("sm_100a", {"dim": 256}, "sm80_fwd sm80_bwd", "sm100_fwd does not take q with head dim"),
        ("sm_100a", {"deterministic": True}, "sm100_fwd sm100_bwd_ordered", "hands determin"),
        ("sm_100a", {"softcap": 30.0, "dim": 96}, "sm100_fwd sm100_bwd", "bwd is the fastest"),
        ("sm_100a", {"dim": 192}, "sm80_fwd sm80_bwd", "v with head dim 192"),
        ("sm_100a", {"stage": "sm100_fwd_2cta"}, "sm100_fwd_2cta sm100_bwd_2cta", "stage="),
        ("sm_100a", {"stage": "sm100_fwd_tcgen05"}, "sm100_fwd_tcgen05 sm100_bwd", "stage="),
        ("sm_90a", {"stand_in": True}, "sm90_fwd sm90_bwd", "sm90_fwd is the fastest"),
        ("sm_90a", {"stage": "sm100_fwd", "stand_in": True}, "sm100_fwd sm100_bwd", "stand-in"),
        ("sm_90a", {"dim": 40}, "sm90_fwd sm90_bwd", "sm90_fwd is the fastest"),
        ("sm_90a", {"softcap": 30.0}, "sm90_fwd sm90_bwd_split", "hands a softcap"),
        ("sm_90a", {"seqused_k": [3, 4]}, "sm90_fwd sm90_bwd", "sm90_fwd is the fastest"),
        ("sm_90a", DECODE, "sm90_fwd_serving sm90_bwd", "sm90_fwd_serving is the fastest"),
        ("sm_90a", {"page_size": 16}, "sm90_fwd_serving None", "with no backward"),
        ("sm_90a", {"page_size": 16, "seqlen_k": 512}, "sm90_fwd None", "with no backward"),
        ("sm_80", {"page_size": 16, **DECODE}, "sm120_fwd None", "sm120_fwd is the fastest"),
        ("sm_90a", {"batch_invariant": True}, "sm90_fwd_serving sm90_bwd", "take batch_invariant"),
        ("sm_90a", ALL_E4M3, "sm90_fwd_fp8 None", "sm90_fwd_fp8 is the fastest"),
        ("sm_90a", {**ALL_E4M3, "dim": 96, "mods": modded.alibi}, "sm90_fwd_fp8 None", "fastest"),
        ("sm_90a", ALL_E4M3 | DECODE, "sm90_fwd_fp8_serving None", "fp8_serving is the fastest"),
        ("sm_90a", {**ALL_E4M3, "page_size": 4}, "sm90_fwd_fp8_serving None", "with no backward"),
        ("sm_90a", {"mods": modded.alibi}, "sm90_fwd sm90_bwd", "sm90_bwd is the fastest"),
        ("sm_90a", {"mods": modded.alibi, "dim": 64}, "sm90_fwd sm90_bwd_split", "hands mods at"),
        ("sm_90a", {"mods": modded.sloped}, "sm90_fwd sm90_bwd_split", "does more than add"),
        ("sm_100a", {"mods": modded.alibi}, "sm100_fwd sm100_bwd", "is the fastest"),
        ("sm_90a", {"stage": "sm90_fwd", "softcap": 3.0}, "sm90_fwd sm90_bwd_split", "stage="),
        (
            "sm_90a",
            {"stage": "sm90_fwd", "dim": 64, "head_dim_v": 72},
            "sm90_fwd sm90_bwd_split",
            "stage=",
        ),
        ("sm_121a", {"e4m3": True}, "sm120_fwd_fp8 None", "sm120_fwd_fp8 is the fastest"),
        ("sm_90a", {"num_splits": 4}, "sm90_fwd_serving sm90_bwd", "not take num_splits"),
        ("sm_90a", {"num_splits": 1}, "sm90_fwd sm90_bwd", "sm90_fwd is the fastest"),
        ("sm_90a", {"dim": 256}, "sm90_fwd sm90_bwd_split", "hands this head dim over"),
        ("sm_90a", {"deterministic": True}, "sm90_fwd sm90_bwd_ordered", "hands deterministic"),
        ("sm_80", {"deterministic": True}, "sm80_fwd sm80_bwd_split", "hands deterministic"),
        ("sm_90a", {"stage": "SM90-FWD-WGMMA"}, "sm90_fwd_wgmma sm90_bwd_basic", "stage="),
        ("sm_90a", {"stage": ("sm80_fwd", "sm90_bwd")}, "sm80_fwd sm90_bwd", "stage="),
        ("sm_90a", {"stage": (None, "sm80_bwd")}, "sm90_fwd sm80_bwd", "fastest"),
        (
            "sm_80",
            {"stage": "sm80_fwd_tiled", "window": (None, None), "softcap": 0, "sink": None},
            "sm80_fwd_tiled sm80_bwd_basic",
            "stage=",
        ),
    ],
)
def test_choice(arch, arguments, stages, reason):
    choice = explain(arch, **arguments)
    assert [choice.forward, str(choice.backward)] == stages.split()
    assert reason in str(choice)


def test_short_dense_queries_get_the_kernel_that_packs_a_groups_heads():
    def packs(**changes):
        return (
            "varlen"
            in Workload("", **changes).plan(ladder.STAGES["sm90_fwd"], (9, 0)).forward.traits
        )

    assert packs(seqlen_q=64)
    assert not packs(seqlen_q=65)
    assert not packs(seqlen_q=64, heads_kv=4)


def test_torchs_deterministic_mode_is_the_default():
    torch.use_deterministic_algorithms(True)
    try:
        assert explain("sm_90a").backward == "sm90_bwd_ordered"
        assert explain("sm_90a", deterministic=False).backward == "sm90_bwd"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("arch", "arguments", "words"),
    [
        ("sm_75", {}, "needs an Ampere GPU or newer.* an sm_75 card"),
        ("sm_80", {"stage": "sm90_fwd"}, "needs a Hopper GPU.*Use sm80_fwd"),
        ("sm_100a", {"stage": "sm90_fwd"}, "needs a Hopper GPU.*Use sm100_fwd"),
        ("sm_90a", {"stage": "sm100_fwd"}, "needs a data-centre Blackwell.*stand_in=True"),
        ("sm_90a", {"stage": "sm120_fwd_mxfp8", "e4m3": True}, "needs an RTX.*stand_in=True"),
        ("sm_80", {"stage": "sm100_fwd", "stand_in": True}, "needs a data-centre Blackwell"),
        ("sm_80", {"page_size": 16, "dim": 20}, "sm80_fwd does not take page_table. No stage"),
        (
            "sm_90a",
            {"stage": "sm90_fwd_wgmma", "deterministic": True},
            "deterministic. Use sm90_bwd",
        ),
    ],
)
def test_refusal(arch, arguments, words):
    with pytest.raises(UnsupportedError, match=words):
        explain(arch, **arguments)


def test_lengths_heads_and_masks_change_only_a_forwards_tile():
    other = Workload("", 7, 12345, 3, 6, 3, options={"window": (9, 0), "scale": 3.0})
    for stage in (ladder.STAGES["sm80_bwd"], ladder.STAGES["sm90_bwd"]):
        (forward, *rest), usual = other.specs(stage, (9, 0)), Workload("").specs(stage, (9, 0))
        assert rest == usual[1:]
        assert forward in bundling.with_siblings(usual[0])


def test_the_stand_in_has_a_cap_that_the_real_kernel_lacks():
    stage, large = ladder.STAGES["sm100_fwd_tcgen05"], Workload("", 4, 16384, 16384, 16, 16)
    assert large.accepted_by(stage)
    with pytest.raises(UnsupportedError, match=r"stand-in takes .* up to 4096"):
        large.specs(stage, (9, 0))
    assert large.specs(ladder.STAGES["sm100_bwd"], (9, 0))  # it is persistent


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (128, 129), (257, 5000)])
def test_the_stand_in_has_a_slab_for_every_cta(queries, keys):
    planned = Workload("", 3, queries, keys, 6, 2).plan(ladder.find("sm100_fwd_tcgen05"), (9, 0))
    assert planned.tmem_slabs >= 3 * 6 * -(-queries // 128)
