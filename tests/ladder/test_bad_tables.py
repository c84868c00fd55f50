"""A wrong offset, length, page or index gives NaN to its rows, and a later call raises."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import pad

import flash_ladder
import flash_oracle
from flash_ladder import BadTableError, compat, ladder, mods
from flash_ladder.tools import machine, parity
from flash_ladder.tools.workload import Workload, usual_for

pytestmark = pytest.mark.usefixtures("gpu", "empty_log")

OFFSETS = [0, 100, 230, 300, 301, 500, 640]
PACKED = Workload("", 6, 650, 650, options={"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS})
USED = [100, 0, 70, 1, 130, 77]
PADDED = Workload("", 6, 130, 130, options={"seqused_q": USED, "seqused_k": USED})
CACHED = Workload("", 6, 3, 1024, options={"seqused_k": [5, 1024, 700, 0, 33, 512]})
PAGED = replace(CACHED, page_size=16)
SERVING = [stage.name for stage in ladder.STAGES.values() if stage.serves]

BAD_LENGTHS = {
    # The workload, the table, the entry and what is put there, and the sequences concerned.
    "past the end": (PACKED, "cu_seqlens_k", 6, 651, {5}),
    "far past the end": (PACKED, "cu_seqlens_q", 2, 2**31 - 1, {1, 2}),
    "negative": (PACKED, "cu_seqlens_k", 3, -(2**31), {2, 3}),
    "not from zero": (PACKED, "cu_seqlens_q", 0, 40, {0}),
    "falling": (PACKED, "cu_seqlens_q", 3, 200, {1, 2, 3}),
    "falling at the end": (PACKED, "cu_seqlens_k", 6, 400, {4, 5}),
    "too many queries": (PADDED, "seqused_q", 2, 131, {2}),
    "negative keys": (PADDED, "seqused_k", 4, -1, {4}),
    "too many keys": (CACHED, "seqused_k", 0, 1025, {0}),
    "wraps in int32": (CACHED, "seqused_k", 2, 2**32 + 5, {2}),
}


@pytest.fixture
def empty_log():
    yield
    torch.cuda.synchronize()
    flash_ladder.raise_bad_tables()  # no test leaves a report unread, and no right call makes one


def reported(words):
    torch.cuda.synchronize()
    return pytest.raises(BadTableError, match=words)


def stage_here(name):
    if reason := machine.why_not(ladder.STAGES[name], stand_in=True):
        pytest.skip(reason)
    return ladder.STAGES[name]


def for_stage(workload, stage):
    dtype = torch.float8_e4m3fn if ladder.E4M3 in stage.accepts.dtypes else workload.dtype
    workload = replace(workload, dtype=dtype, e4m3=stage.accepts.e4m3_cache)
    if "key_indices" in stage.accepts.options:
        return replace(workload, edit=with_every_eighth_key)
    return replace(workload, **usual_for(stage)) if stage.accepts.leaves else workload


def with_every_eighth_key(x):
    lengths = x.options.get("seqused_k")
    if lengths is None:  # each token has its sequence's, and those after the last have none
        sizes = x.options["cu_seqlens_k"].diff()
        lengths = pad(sizes.repeat_interleave(sizes), (0, len(x.q) - OFFSETS[-1]))
    keys = torch.arange(0, 1024, 8, dtype=torch.int32, device=x.q.device)
    lists = keys.where(keys < lengths.view(-1, *[1] * (x.q.ndim - 1)), -1)
    lists = lists.expand(*x.q.shape[:-2], x.k.shape[-2], -1).contiguous()
    return replace(x, options=x.options | {"key_indices": lists})


def by_sequence(workload, stage, inputs):
    """Each sequence's rows of out and LSE, and of the gradients of a backward stage."""
    (out, lse), grads = parity.launch(stage, inputs)
    results = [out, lse.mT, *(grads[name] for name in ("dq", "dk", "dv") if grads)]
    if workload.options is PACKED.options:
        return list(zip(*(each.tensor_split(OFFSETS[1:])[:-1] for each in results), strict=True))
    return list(zip(*results, strict=True))


def assert_only_these_are_nan(found, right, concerned):
    for sequence, (mine, theirs) in enumerate(zip(found, right, strict=True)):
        if sequence in concerned:
            assert all(each.isnan().all() for each in mine), sequence
        else:  # dQ's adds land in any order
            torch.testing.assert_close(mine, theirs, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("fault", BAD_LENGTHS)
@pytest.mark.parametrize("name", [s.name for s in ladder.STAGES.values() if s.top or s.is_split])
def test_a_bad_length_or_offset(name, fault):
    stage, (workload, table, place, entry, concerned) = stage_here(name), BAD_LENGTHS[fault]
    workload = for_stage(workload, stage)
    x = workload.inputs("cuda")
    x.options["num_splits"] = 1  # or losing one sequence would move the cuts in the others
    right = by_sequence(workload, stage, x)
    x.options[table] = x.options[table].to(torch.int64 if entry >= 2**31 else torch.int32)
    x.options[table][place] = entry
    assert_only_these_are_nan(by_sequence(workload, stage, x), right, concerned)
    with reported(rf"{table}\[{place}\] is {min(entry, 2**31 - 1)}"):
        parity.launch(stage, x)


@pytest.mark.parametrize("page", [-1, None, 2**31 - 1])
@pytest.mark.parametrize("splits", [1, None])
@pytest.mark.parametrize(("name", "size"), [("sm90_fwd", 16), *itertools.product(SERVING, (16, 8))])
def test_a_page_that_does_not_exist(name, size, splits, page):
    stage, options = stage_here(name), PAGED.options | {"num_splits": splits}
    workload = for_stage(replace(PAGED, options=options, page_size=size), stage)
    page = page if page else 6 * 1024 // size  # just past the last
    x = workload.inputs("cuda")
    right = by_sequence(workload, stage, x)
    x.options["page_table"][2, 40] = x.options["page_table"][4, 5] = page  # the second is unused
    assert_only_these_are_nan(by_sequence(workload, stage, x), right, {2})
    with reported(rf"page_table\[2\] names page {page}"):
        parity.launch(stage, x)


@pytest.mark.parametrize("name", ["sm90_fwd", "sm90_fwd_serving", "sm120_fwd"])
def test_entries_wholly_behind_the_window_are_not_read(name):
    x = replace(PAGED, options=PAGED.options | {"window": (100, 0)}).inputs("cuda")
    right, _ = parity.launch(stage_here(name), x)
    x.options["page_table"][2, : (700 - 3 - 100) // 16] = -1
    torch.testing.assert_close(parity.launch(stage_here(name), x)[0], right, rtol=0, atol=0)


def test_a_bad_entry_among_very_many():
    offsets = list(range(0, 16 * 5001, 16))
    tables = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    x = Workload("", 5000, 80000, 80000, 1, 1, options=tables).inputs("cuda")
    right, _ = flash_ladder.attention(*x.qkv, **x.options)
    x.options["cu_seqlens_k"][4000] = -5
    right[16 * 3999 : 16 * 4001] = math.nan
    out, _ = flash_ladder.attention(*x.qkv, **x.options)
    torch.testing.assert_close(out, right, rtol=0, atol=0, equal_nan=True)
    with reported(r"cu_seqlens_k\[4000\] is -5"):
        flash_ladder.raise_bad_tables()


def test_a_replayed_graph_reports_too():
    x = PAGED.inputs("cuda")
    flash_ladder.attention(*x.qkv, **x.options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = flash_ladder.attention(*x.qkv, **x.options)
    x.options["seqused_k"][1] = 5000
    graph.replay()
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, False, False, False, False]
    with reported(r"seqused_k\[1\] is 5000"):
        flash_ladder.raise_bad_tables()


@pytest.mark.parametrize("stage", ["sm80_fwd", "sm90_fwd"])
class TestAModsTensor:
    @pytest.fixture
    def x(self, stage):
        stage_here(stage)
        return Workload("", 2, 200, 200, head_dim=128).inputs("cuda")

    def test_too_few_slopes(self, stage, x):
        slopes = mods.alibi_slopes(4, "cuda")
        right, _ = flash_ladder.attention(*x.qkv, stage, score_mod=mods.alibi(slopes))
        out, _ = flash_ladder.attention(*x.qkv, stage, score_mod=mods.alibi(slopes[:3]))
        assert torch.equal(out[:, :, :3], right[:, :, :3])
        assert out[:, :, 3].isnan().all()
        with reported("score_mod read index 3 of a tensor whose size there is 3"):
            flash_ladder.raise_bad_tables()

    def test_only_the_rows_that_see_a_missing_entry(self, stage, x):
        ids = torch.arange(200, device="cuda").expand(2, -1) // 70

        def attend(ids):
            return flash_ladder.attention(*x.qkv, stage, causal=True, mask_mod=mods.documents(ids))

        right, (out, lse) = attend(ids)[0], attend(ids[:, :150])
        assert torch.equal(out[:, :150], right[:, :150])
        assert out[:, 150:].isnan().all()
        assert lse[..., 150:].isnan().all()
        with reported(r"mask_mod read index 1\d\d of a tensor whose size there is 150"):
            flash_ladder.raise_bad_tables()

    def test_a_sequence_that_is_longer_than_its_block_mask(self, stage, x):
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 150, "cuda")
        used = torch.tensor([150, 151], dtype=torch.int32, device="cuda")
        out, lse = flash_ladder.attention(*x.qkv, stage, block_mask=blocks, seqused_k=used)
        first = x.q[:1], x.k[:1, :150], x.v[:1, :150]
        assert flash_oracle.compare((out[:1], lse[:1]), *first, block_mask=blocks).passed
        assert out[1].isnan().all()
        with reported("block_mask was made for fewer rows than the 151 of sequence 1"):
            flash_ladder.raise_bad_tables()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cache_seqlens": [3, 15, 3]}, r"cache_seqlens\[1\] is 15"),
        ({"cache_seqlens": [3, -1, 3]}, r"cache_seqlens\[1\] is -1"),
        ({"cache_batch_idx": [0, 3, 2]}, r"cache_batch_idx\[1\] is 3"),
        ({"cache_batch_idx": [0, -2, 2], "page_table": [[0], [1], [2]]}, r"cache_batch_idx\[1\]"),
        ({"page_table": [[0], [-1], [2]]}, r"page_table\[1\] names page -1"),
    ],
)
def test_a_bad_append_writes_nothing_for_its_sequence(changes, words):
    k_cache, v_cache = torch.ones(2, 3, 16, 1, 64, dtype=torch.float16, device="cuda")
    q, new = k_cache.new_zeros(3, 2, 1, 64), k_cache.new_full((3, 2, 1, 64), 6)
    tables = {name: ints(each) for name, each in ({"cache_seqlens": [3] * 3} | changes).items()}
    out = compat.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, **tables)
    right = torch.ones_like(k_cache)
    right[::2, 3:5] = 6
    assert torch.equal(k_cache, right)
    assert torch.equal(v_cache, right)
    assert (out[::2] == 3).all()
    assert out[1].isnan().all()
    with reported(rf"^in an earlier call, {words}[^;]*$"):
        compat.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, **tables)


def test_bad_offsets_of_new_tokens_never_mix_two_sequences():
    k_cache, v_cache = torch.zeros(2, 4, 16, 1, 64, dtype=torch.float16, device="cuda")
    new = torch.arange(1, 9, device="cuda").half()[:, None, None].expand(8, 1, 64)
    tables = {"cache_seqlens": 0, "cu_seqlens_k_new": ints([0, 2, 99, 6, 8])}
    out = compat.flash_attn_with_kvcache(k_cache[:, :1] * 0, k_cache, v_cache, new, new, **tables)
    assert v_cache[:, :3, 0, 0].tolist() == [[1, 2, 0], [0, 0, 0], [0, 0, 0], [7, 8, 0]]
    assert out[::3, 0, 0, 0].tolist() == [1.5, 7.5]
    assert out[1:3].isnan().all()
    with reported(r"cu_seqlens_k_new\[2\] is 99"):
        flash_ladder.raise_bad_tables()
