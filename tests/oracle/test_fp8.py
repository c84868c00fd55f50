import math
import re

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
import fp8_tables
from flash_ladder.tools.speeds import STALE
from flash_oracle import fp8
from markdown_tables import refreshed

E4M3 = torch.float8_e4m3fn


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def e4m3_cache(k, v, **options):
    (k, k_descale), (v, v_descale) = fp8.quantize_kv(k, **options), fp8.quantize_kv(v, **options)
    return k, v, options | {"k_descale": k_descale, "v_descale": v_descale}


def relative_error(out, exact):
    return float((out - exact).norm() / exact.norm())


def test_each_sequence_and_head_fills_the_range():
    k = torch.randn(2, 50, 3, 16) * torch.logspace(-20, 20, 6).reshape(2, 1, 3, 1)
    values, descale = fp8.quantize_kv(k)
    assert (values.dtype, descale.dtype) == (E4M3, torch.float32)
    assert values.float().abs().amax((1, 3)).tolist() == [[448] * 3] * 2
    assert_close(values.float(), k / descale[:, None, :, None], rtol=2**-4, atol=2**-10)


def test_the_heads_of_a_group_share_a_descale():
    q = torch.tensor([448.0, -896, 0, 0]).reshape(1, 4, 1).expand(3, 4, 8)
    values, descale = fp8.quantize_q(q, 2, cu_seqlens_q=ints([0, 2, 2]))
    assert descale.tolist() == [[2, 1], [1, 1]]
    assert values.float()[..., 0].tolist() == [[224, -448, 0, 0]] * 2 + [[0] * 4]


@pytest.mark.parametrize(
    ("shape", "rows", "options"),
    [
        ((2, 6), [0, 1, 2, 3, 4, 6, 7], {"seqused_k": ints([5, 2])}),
        ((9,), [0, 1, 2, 3, 4, 5, 6], {"cu_seqlens_k": ints([0, 5, 7])}),
        (
            (4, 4),
            [12, 13, 14, 15, 0, 8, 9],
            {"page_table": ints([[3, 0], [2, -1]]), "seqused_k": ints([5, 2])},
        ),
    ],
    ids=["padded", "packed", "paged"],
)
def test_every_layout_quantizes_as_its_sequences_do_alone(shape, rows, options):
    tokens = torch.randn(7, 2, 8)
    stored = torch.full((*shape, 2, 8), math.nan)
    stored.view(-1, 2, 8)[rows] = tokens
    alone = [fp8.quantize_kv(part[None]) for part in tokens.split([5, 2])]
    expected = torch.zeros_like(stored)
    expected.view(-1, 2, 8)[rows] = torch.cat([one.values[0].float() for one in alone])

    values, descale = fp8.quantize_kv(stored, **options)
    assert torch.equal(values.float(), expected)
    assert torch.equal(descale, torch.cat([one.descale for one in alone]))


def test_sequences_joined_by_shared_pages_get_one_descale():
    pages = 448 * torch.tensor([8.0, 1, 2, 1, 4]).reshape(5, 1, 1, 1)
    values, descale = fp8.quantize_kv(pages, page_table=ints([[0, 1], [1, 2], [2, 3], [4, 4]]))
    assert descale.flatten().tolist() == [8, 8, 8, 4]
    assert values.float().flatten().tolist() == [448, 56, 112, 56, 448]


@pytest.mark.parametrize(
    ("amax", "power"),
    [(448, 0), (448.0001, 1), (224, -1), (1, -8), (-7 * 2**20, 14), (2**-125, -127), (0, -127)],
)
def test_mx_scales_at_their_edges(amax, power):
    x = torch.tensor([amax] + [0.0] * 31)
    quantized = fp8.quantize_mx(x)
    assert quantized.scales.dtype == torch.float8_e8m0fnu
    assert quantized.scales.double().tolist() == [2.0**power]
    assert_close(quantized.dequantize(), x, rtol=2**-4, atol=0)


def test_mx_blocks_are_scaled_apart_and_the_last_may_be_short():
    x = torch.randn(50, 3, 32) * 2.0 ** torch.randint(-100, 100, (50, 3, 1))
    x = x.flatten(1)[:, :72]
    values, scales = fp8.quantize_mx(x)
    assert scales.shape == (50, 3)
    for n, block in enumerate(x.split(32, dim=1)):
        scaled = block / scales.float()[:, n, None]
        assert ((scaled.abs().amax(1) > 224) & (scaled.abs().amax(1) <= 448)).all()
        assert_close(values[:, 32 * n : 32 * n + 32].float(), scaled, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_mx_spoils_only_the_block_that_is_not_finite(bad):
    restored = fp8.quantize_mx(torch.tensor([bad] + [1.0] * 63)).dequantize()
    assert restored[:32].isnan().all()
    assert restored[32:].tolist() == [1] * 32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_models_on_a_paged_cache_with_nan_in_it(dtype):
    q, (k, v) = torch.randn(2, 5, 4, 64).to(dtype), torch.randn(2, 6, 32, 2, 64)
    layout = {"page_table": ints([[4, 0, 2], [5, -1, -1]]), "seqused_k": ints([90, 3])}
    k, v, options = e4m3_cache(k, v, **layout, causal=True, sink=torch.randn(4))
    for cache in (k, v):
        cache[1] = cache[5, 3:] = math.nan

    out, lse = fp8.attention(q, k, v, tile_k=64, **options)
    report = flash_oracle.compare((out, lse), q, k, v, **options)
    assert report.passed, report

    mx_out, mx_lse = fp8.mx_attention(q, k, v, tile_k=64, **options)
    assert mx_out.dtype == dtype
    assert torch.equal(mx_lse, lse)  # the row sum never sees the quantized P
    assert relative_error(mx_out.double(), out.double()) < 2**-4
    assert not flash_oracle.compare(mx_out, q, k, v, **options).passed


def test_mx_keeps_a_block_far_below_the_maximum():
    """Key 0 has P = 1 and no value. Keys 32 to 63 have P = 1.1 * 2**-20, or 1.125 in four bits."""
    q = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16)
    k = torch.tensor([0.0] + [-8.0] * 31 + [-1.0] * 32).reshape(1, 64, 1, 1).to(E4M3)
    v = torch.tensor([0.0] * 32 + [1.0] * 32).reshape(1, 64, 1, 1).to(E4M3)
    out, _ = fp8.mx_attention(q, k, v, k_descale=-math.log(1.1 * 2**-20), v_descale=2.0**15)
    assert out.item() == 1.125


def test_quantize_q_rounds_each_block_of_the_head_dim():
    q = torch.tensor([65504.0] * 32 + [1.1 * 2**-10] * 32, dtype=torch.float16).expand(1, 1, 2, 64)
    k = torch.eye(64)[[0, 32]].reshape(1, 1, 2, 64).to(E4M3)
    _, lse = fp8.mx_attention(q, k, k, scale=1.0, quantize_q=True)
    assert_close(lse.flatten(), torch.tensor([65536, 1.125 * 2**-10]), rtol=1e-6, atol=0)


def test_cosines_on_gaussian_inputs():
    exact, outs = fp8_tables.on_e4m3_cache(*fp8_tables.gaussian(32, 1024, heads_kv=1))
    widened, mx, mx_with_q = (fp8_tables.cosine(out, exact) for out in outs)
    assert widened >= 0.9999
    assert widened > mx > mx_with_q >= 0.9978


def errors_at(keys, spread):
    q, k, v = (torch.randn(1, n, 1, 32) for n in (8, keys, keys))
    exact, outs = fp8_tables.on_e4m3_cache((q * spread).bfloat16(), k, v + 1)
    return torch.tensor([relative_error(out, exact) for out in outs])


def test_the_error_does_not_grow_with_the_length():
    """The scores are near uniform and V has a mean, so a sum that lost its small terms shows."""
    short, long = errors_at(256, spread=0.003), errors_at(131072, spread=0.003)
    assert (long <= short).all()
    assert (long < 2**-8).all()  # bf16's own rounding


@pytest.mark.parametrize("keys", [128, 8192])
def test_flat_scores_do_not_bias_mx(keys):
    """One key has P = 1, and the others the least P that rounds up to it: 3% too much."""
    q = torch.ones(1, 1, 1, 1, dtype=torch.float16)
    k = torch.tensor([-1.0] * (keys - 1) + [0.0]).reshape(1, keys, 1, 1).to(E4M3)
    v = torch.ones(k.shape).to(E4M3)
    assert fp8.mx_attention(q, k, v, scale=-math.log(31.001 / 32))[0].item() == 1


@pytest.mark.parametrize("quantize_q", [False, True])
def test_mx_compare_passes_the_model_and_fails_its_faults(quantize_q):
    q, k, v = torch.randn(3, 2, 100, 2, 64, generator=torch.Generator().manual_seed(0))
    qkv = (4 * q).bfloat16(), k.to(E4M3), v.to(E4M3)
    options = {"quantize_q": quantize_q, "causal": True, "v_descale": 0.5}
    out, lse = fp8.mx_attention(*qkv, **options)
    one_row_lost = out.clone()
    one_row_lost[1, 70, 1] = 0

    def failures(*result):
        return {m.name for m in fp8.mx_compare(result, *qkv, **options).failures}

    assert failures(out, lse) == set()
    assert failures(out * 1.08, lse) >= {"norm"}
    assert failures(one_row_lost, lse) >= {"out"}
    assert failures(out, lse + 1e-3) == {"lse"}
    assert "lse" in failures(*fp8.mx_attention(*qkv, **options | {"quantize_q": not quantize_q}))


@pytest.mark.parametrize(("octaves", "survives"), [(17, True), (20, False)])
def test_mx_compare_allows_for_the_range_of_a_block_and_no_more(octaves, survives):
    """The heavy key's V is zero, so out is the faint key's P. Beside 1, e4m3 ends at 2 ** -17."""
    q = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16)
    k, v = (torch.tensor(x).view(1, 2, 1, 1).to(E4M3) for x in ([0.0, -1.0], [0.0, 1.0]))
    scale = octaves * math.log(2)
    out, lse = fp8.mx_attention(q, k, v, scale=scale)
    assert out.item() == survives * 2.0**-octaves

    def failures(out):
        return {m.name for m in fp8.mx_compare((out, lse), q, k, v, scale=scale).failures}

    assert "out" not in failures(out)
    assert "out" in failures(out + 4 * 2.0**-octaves)


def test_bad_input_is_named():
    q = torch.ones(1, 4, 2, 8, dtype=torch.bfloat16)
    k = q.to(E4M3)
    refusals = {
        "KV head 1 holds NaN": lambda: fp8.quantize_kv(q * torch.tensor([[1], [math.inf]])),
        "not torch.float8_e4m3fn": lambda: fp8.quantize_kv(k),
        "needs cu_seqlens_k": lambda: fp8.quantize_kv(q[0]),
        "2 query heads cannot share 3": lambda: fp8.quantize_q(q, 3),
        "x is a scalar": lambda: fp8.quantize_mx(torch.tensor(1.0)),
        "v is torch.bfloat16, not e4m3": lambda: fp8.attention(q, k, q),
        "takes fp16 or bf16": lambda: fp8.mx_attention(k, k, k),
        "whole blocks of 32 keys": lambda: fp8.mx_attention(q, k, k, tile_k=48),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_manual_has_the_figures_that_the_script_measures():
    """Another CPU may add in another order, so a figure may be off by one in its last digit."""
    written = fp8_tables.PAGE.read_text(encoding="utf-8")
    texts = (written, refreshed(fp8_tables.PAGE, fp8_tables.MAKERS))
    ours, measured = (re.split(r"(?<=\| )(\d\.\d+)", text.replace(STALE, "")) for text in texts)
    assert ours[::2] == measured[::2]
    assert len(ours) > 1
    for a, b in zip(ours[1::2], measured[1::2], strict=True):
        assert abs(int(a.replace(".", "")) - int(b.replace(".", ""))) <= 1


@pytest.mark.parametrize("spread", [1, 0.003])
def test_the_error_of_an_e4m3_p_does_not_grow_with_the_length(spread):
    def error(keys):
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(1, n, 1, 64, generator=generator) for n in (32, keys, keys))
        qkv = [each.to(torch.float8_e4m3fn) for each in (q, k, v + 1)]
        result = fp8.e4m3_attention(*qkv, scale=spread / 8)
        assert flash_oracle.compare(result, *qkv, scale=spread / 8).passed
        right = flash_oracle.attention(*qkv, scale=spread / 8)[0]
        return (result[0] - right).norm() / right.norm()

    assert error(131072) <= 1.1 * error(512)


def test_the_all_e4m3_model_refuses_wider_tensors():
    q = torch.zeros(1, 4, 1, 64)
    with pytest.raises(TypeError, match=r"q is torch\.float32, not e4m3"):
        fp8.e4m3_attention(q, q, q)
