"""Wide heads, latent attention and `key_indices`, above the kernels and through them."""

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import BadTableError, UnsupportedError, compat
from flash_ladder.runtime import bad_tables, launch


def randn(*shape, **more):
    return torch.randn(shape, dtype=torch.bfloat16, **more)


def latent_call(heads, queries=1):
    k = randn(2, 512, 1, 576, device="meta")
    return randn(2, queries, heads, 576, device="meta"), k, k[..., :512]


def lists(q, k, places):
    return torch.randint(-1, k.shape[1], (*q.shape[:2], k.shape[2], places), dtype=torch.int32)


@pytest.fixture
def launched(monkeypatch):
    """The launchers of the forwards that have run."""
    calls, forward = [], launch.forward
    monkeypatch.setattr(launch, "forward", lambda call: calls.append(call) or forward(call))
    return calls


@pytest.mark.parametrize(
    ("arch", "heads", "options", "forward", "backward"),
    [
        ("sm_90a", 128, {}, "sm90_fwd_wide", "sm90_bwd_wide"),
        ("sm_90a", 16, {"deterministic": True}, "sm90_fwd_wide", "sm90_bwd_wide"),
        ("sm_80", 128, {}, "sm120_fwd_wide", "sm80_bwd_wide"),
        ("sm_100a", 128, {}, "sm120_fwd_wide", "sm80_bwd_wide"),
    ],
)
def test_which_stage_takes_wide_heads(arch, heads, options, forward, backward):
    choice = flash_ladder.explain(*latent_call(heads), arch=arch, **options)
    assert (choice.forward, choice.backward) == (forward, backward)


def test_what_wide_and_sparse_stages_lack_is_named():
    q, k, v = latent_call(128)
    listed = {"key_indices": torch.empty(2, 1, 1, 64, dtype=torch.int32, device="meta")}
    for arch, options, cause in [
        ("sm_90a", {"dropout": 0.1}, "fwd_wide does not take dropout"),
        ("sm_90a", listed | {"deterministic": True}, "sm90_bwd_sparse does not take determin"),
        ("sm_80", listed, "sm90_fwd_sparse needs a Hopper GPU"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            flash_ladder.explain(q, k, v, arch=arch, **options)
    with pytest.raises(UnsupportedError, match="v with head dim 576"):
        flash_ladder.explain(q, k, k, arch="sm_90a")


def test_lists_of_the_wrong_kind_are_refused(device):
    q, k = randn(2, 3, 4, 64), randn(2, 9, 2, 64)
    with pytest.raises(ValueError, match=r"not \(2, 3, 2, k\)"):
        flash_ladder.attention(q, k, k, key_indices=lists(q, q, 5))
    with pytest.raises(TypeError, match="int32 or int64"):
        flash_ladder.attention(q, k, k, key_indices=lists(q, k, 5).float())
    with pytest.raises(ValueError, match="sequence 0 has 9 keys"):
        flash_ladder.attention(q, k, k, key_indices=lists(q, k, 5) + 10, check_tables=True)


def test_a_cache_is_read_once_only_if_v_is_its_first_columns(device, launched):
    q, k = randn(1, 1, 128, 576), randn(1, 70, 1, 576)
    for v in (k[..., :512], k[..., 64:], randn(*k.shape)[..., :512]):  # all with the same strides
        assert flash_oracle.compare(flash_ladder.attention(q, k, v), q, k, v).passed
    assert ["latent" in call.plan.forward.traits for call in launched[:2]] == [True, False]


@pytest.mark.parametrize("dim", [64, 72])
@pytest.mark.parametrize("places", [0, 40])
def test_gradients_through_lists(device, dim, places):
    q, k, v = (randn(2, n, h, dim, requires_grad=True) for n, h in ((5, 4), (50, 2), (50, 2)))
    options, dout = {"key_indices": lists(q, k, places).long()}, randn(*q.shape)
    result = flash_ladder.attention(q, k, v, **options)
    grads = torch.autograd.grad(result[0], (q, k, v), dout)
    report = flash_oracle.compare(result, q, k, v, dout=dout, grads=grads, **options)
    assert report.passed, report


@pytest.mark.parametrize("entry", [50, -2, 2**31 - 1])
def test_a_key_out_of_range_spoils_its_own_token_alone(gpu, entry):
    with torch.device("cuda"):
        q, k = randn(2, 5, 4, 64), randn(2, 50, 2, 64)
        listed = lists(q, k, 70)
    right = flash_ladder.attention(q, k, k, key_indices=listed)[0]
    listed[1, 3, 0, 45] = entry
    out = flash_ladder.attention(q, k, k, key_indices=listed)[0]
    assert out[1, 3, :2].isnan().all()
    out[1, 3, :2] = right[1, 3, :2]
    assert torch.equal(out, right)
    with pytest.raises(BadTableError, match=f"key_indices names key {entry}, which sequence 1"):
        bad_tables.raise_bad_tables()


@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 64), (128, 8)])
def test_a_missing_page_of_a_latent_cache_spoils_its_own_sequence_alone(gpu, heads, page_size):
    with torch.device("cuda"):
        q, k = randn(3, 1, heads, 576), randn(12, page_size, 1, 576)
        table = torch.arange(12, dtype=torch.int32).view(3, 4)
    right = flash_ladder.attention(q, k, k[..., :512], page_table=table)[0]
    table[1, 2] = 12
    out = flash_ladder.attention(q, k, k[..., :512], page_table=table)[0]
    assert out[1].isnan().all()
    assert torch.equal(out[::2], right[::2])
    with pytest.raises(BadTableError, match="page_table"):
        bad_tables.raise_bad_tables()


def with_qv(q, k, v, qv):
    """FlashAttention-3's definition, for one KV head and no mask."""
    q, k, v, qv = (each.double() for each in (q, k[:, :, 0], v[:, :, 0], qv))
    S = torch.einsum("bihd,bjd->bihj", q, k) + torch.einsum("bihd,bjd->bihj", qv, v)
    return torch.einsum("bihj,bjd->bihd", (S / 576**0.5).softmax(-1), v)


def is_close(ours, exact):
    return (ours - exact).norm() < 5e-3 * exact.norm()


def test_qv_has_gradients(device):
    sizes = (5, 4, 64), (40, 1, 64), (40, 1, 512), (5, 4, 512)
    q, k, v, qv = leaves = [randn(2, *each, requires_grad=True) for each in sizes]
    out, exact, dout = compat.flash_attn_func(q, k, v, qv=qv), with_qv(*leaves), randn(*qv.shape)
    assert is_close(out, exact)
    pairs = zip(*(torch.autograd.grad(each, leaves, dout) for each in (out, exact)), strict=True)
    assert all((ours - wanted).norm() < 1e-2 * wanted.norm() for ours, wanted in pairs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("one_buffer", [False, True])
def test_qv_with_a_cache(device, launched, one_buffer, appends, compiled):
    q, qv, buffer = randn(2, 1, 16, 64), randn(2, 1, 16, 512), randn(2, 41, 1, 576)
    v, k = (each if one_buffer else each.clone() for each in buffer.split([512, 64], -1))
    new = (
        {"k": randn(2, 1, 1, 64), "v": randn(2, 1, 1, 512), "cache_seqlens": 40} if appends else {}
    )
    attend = compat.flash_attn_with_kvcache
    attend = torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend
    assert is_close(attend(q, k, v, qv=qv, **new), with_qv(q, k, v, qv))
    assert not appends or torch.equal(v[:, 40:], new["v"])
    assert all((call.k.data_ptr() == buffer.data_ptr()) == one_buffer for call in launched)


def test_a_wrong_qv_is_refused(device):
    q, k, v = randn(2, 1, 4, 64), randn(2, 9, 1, 64), randn(2, 9, 1, 512)
    with pytest.raises(ValueError, match="qv"):
        compat.flash_attn_func(q, k, v, qv=q)
