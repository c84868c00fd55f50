"""What the cost models choose. How quick their choices are is for the benchmark to say."""

import pytest
import torch

import flash_ladder
from flash_ladder import ladder
from flash_ladder.runtime import plan, query_tiles, splitting
from flash_ladder.runtime.launch import Launcher
from flash_ladder.runtime.options import parse
from flash_ladder.tools import cases

USED = torch.empty(32, dtype=torch.int32, device="meta")


def qkv(batch, queries, keys, heads=8, heads_kv=8, dim=64):
    shapes = (queries, heads), (keys, heads_kv), (keys, heads_kv)
    return [torch.empty(batch, *each, dim, dtype=torch.float16, device="meta") for each in shapes]


def planned(*sizes, **options):
    return plan.make(*qkv(*sizes), *parse(None, options), True, (9, 0))


def height(*sizes, **options):
    return next((t for t in planned(*sizes, **options).forward.traits if "rows" in t), None)


def splits(*sizes, **options):
    return splitting.for_tiles(planned(*sizes, **options).sizes, 64, 128, 132).splits


def test_a_tile_suits_the_queries_that_see_the_same_keys():
    assert [height(64, n, n) for n in (60, 250, 380)] == ["rows_64", "rows_256", None]
    assert height(64, 128, 4096) == "rows_128"
    assert height(8, 8192, 8192, causal=True) is None
    assert height(8, 8192, 8192, window=(63, 0)) == "rows_64"


def test_with_one_split_the_batch_does_not_choose_the_tile():
    batches = (1, 3, 64)
    assert len({height(batch, 380, 380) for batch in batches}) > 1
    assert len({height(batch, 380, 380, num_splits=1) for batch in batches}) == 1


def test_the_parity_suite_meets_every_tile():
    stage = ladder.STAGES["sm90_fwd"]
    specs = [case.workload.specs(stage, (9, 0))[-1] for case in cases.for_stage(stage, (9, 0))]
    for tiles in query_tiles.TILES.values():
        theirs = [s for s in specs if query_tiles.tiles_for(s.head_dim, s.head_dim_v) is tiles]
        met = {next((t for t in spec.traits if "rows" in t), None) for spec in theirs}
        assert met == {tile.trait for tile in tiles}


def test_a_backward_splits_only_when_its_key_tiles_cannot_fill_the_card():
    assert splits(1, 8192, 8192, 8, 1, causal=True) > 2
    assert splits(1, 8192, 8192, 8, 1, causal=True, num_splits=1) > 2  # that is for the forward
    assert splits(1, 30000, 128) > 2
    assert splits(16, 8192, 8192, 32, 8, causal=True) == 1
    assert splits(1, 2048, 2048, 1, 1) == 1  # the sums would be larger than dQ's own


@pytest.mark.parametrize(
    ("keys", "options", "backward"),
    [
        (256, {}, "sm90_bwd_ordered"),
        (4096, {}, "sm90_bwd"),
        (4096, {"window": (127, 0)}, "sm90_bwd_ordered"),
        (4096, {"deterministic": True}, "sm90_bwd_ordered"),
        (256, {"seqused_k": USED}, "sm90_bwd_ordered"),
        (4096, {"seqused_k": USED, "deterministic": True}, "sm90_bwd_ordered"),
        (256, {"stage": ("sm90_fwd", "sm90_bwd")}, "sm90_bwd"),
    ],
)
def test_which_fused_backward(keys, options, backward):
    assert flash_ladder.explain(*qkv(32, keys, keys), arch="sm_90a", **options).backward == backward


@pytest.mark.parametrize("stage", ["sm100_fwd_tcgen05", "sm100_fwd", "sm100_fwd_2cta"])
def test_a_stand_in_gets_a_counter_at_zero_and_a_slab_for_each_sm(as_if_on_hopper, stage):
    tables, options = parse(stage, {"stand_in": True})
    tensors = [torch.empty_like(each, device="cpu") for each in qkv(1, 512, 128, 2, 1)]
    call = Launcher(plan.make(*tensors, tables, options, True), *tensors, tables)
    assert len(call._scratch) == 1 + call.sm_count
    assert call._scratch.view(torch.int32)[0, 0, 0] == 0
    assert call.scalars.counter == call._scratch.data_ptr()
