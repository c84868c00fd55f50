"""`fp8.quantize`: what smoothing and rotating leave alone, what they change, and odd inputs."""

import math

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
from flash_oracle import fp8

E4M3 = torch.float8_e4m3fn
BOTH = {"smooth_k": True, "rotate": True}

every_way = pytest.mark.parametrize(
    "way", [{}, {"smooth_k": True}, {"rotate": True}, BOTH], ids=lambda way: "+".join(way)
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def inputs(rows_q=(2, 24), rows_k=(2, 40), dim=64, dim_v=32, offset=1.0):
    """Six query heads on two KV heads, whose keys share an offset."""
    k = torch.randn(*rows_k, 2, dim) + offset * torch.randn(2, dim)
    return [x.bfloat16() for x in (torch.randn(*rows_q, 6, dim), k, torch.randn(*rows_k, 2, dim_v))]


def attend(x, **options):
    return flash_oracle.attention(x.q, x.k, x.v, **x.options, **options)


def error(found, right):
    return float((found - right).norm() / right.norm())


def error_of_out(qkv, **way):
    return error(attend(fp8.quantize(*qkv, **way))[0], flash_oracle.attention(*qkv)[0])


def test_by_default_it_is_the_plain_quantizers():
    q, k, v = inputs()
    x = fp8.quantize(q, k, v)
    plain = fp8.quantize_q(q, 2), fp8.quantize_kv(k), fp8.quantize_kv(v)
    for name, right in zip("qkv", plain, strict=True):
        assert torch.equal(getattr(x, name).float(), right.values.float())
        assert torch.equal(x.options[f"{name}_descale"], right.descale)
    assert x.k_mean is None
    assert len(x.options) == 3


@pytest.mark.parametrize("way", [{}, {"rotate": True}], ids=["default", "rotate"])
@pytest.mark.parametrize(
    "option",
    [{}, {"softcap": 2.0}, {"sink": torch.full((6,), 4.0)}, {"score_mod": lambda s, *_: s.abs()}],
    ids=lambda option: "".join(option),
)
def test_without_smoothing_every_option_and_lse_are_right(way, option):
    qkv = inputs()
    found, right = (
        attend(fp8.quantize(*qkv, **way), **option),
        flash_oracle.attention(*qkv, **option),
    )
    assert error(found[0], right[0]) < 0.07
    assert error(found[1], right[1]) < 0.015


@pytest.mark.parametrize(
    "option",
    [
        {"softcap": 2.0},
        {"sink": torch.full((6,), 4.0)},
        {"score_mod": lambda s, *_: s.abs()},
        {"return_max_logit": True},
    ],
    ids=lambda option: "".join(option),
)
def test_an_option_that_would_see_the_mean_cannot_be_added(option):
    qkv = inputs(offset=3)
    x = fp8.quantize(*qkv, smooth_k=True)
    with pytest.raises(TypeError, match=f"multiple values for keyword argument '{''.join(option)}"):
        attend(x, **option)

    forced = flash_oracle.attention(x.q, x.k, x.v, **x.options | option)
    result = 2 if "return_max_logit" in option else 0
    assert error(forced[result], flash_oracle.attention(*qkv, **option)[result]) > 0.3


@every_way
@pytest.mark.parametrize("dim", [16, 64, 80, 96, 192])
def test_out_and_the_restored_lse_are_attentions(way, dim):
    qkv = inputs(dim=dim)
    options = {"causal": True, "scale": 0.7 / math.sqrt(dim), "bias": torch.randn(6, 24, 40)}
    x = fp8.quantize(*qkv, **way)
    (out, lse), (right_out, right_lse) = (
        attend(x, **options),
        flash_oracle.attention(*qkv, **options),
    )
    assert error(out, right_out) < 0.05
    assert_close(x.restore_lse(lse, qkv[0], options["scale"]), right_lse, atol=0.12, rtol=0)
    assert ((lse - right_lse).abs().max() > 1) == ("smooth_k" in way)


def test_restoring_is_exact_but_for_the_rounding():
    q, k, v = inputs(offset=5)
    x = fp8.quantize(q, k, v, **BOTH)
    _, lse = flash_oracle.attention(q, k.double() - x.k_mean[:, None], v)
    assert_close(x.restore_lse(lse, q), flash_oracle.attention(q, k, v)[1], atol=1e-5, rtol=0)


def test_smoothing_mends_an_offset():
    qkv = inputs(offset=10)
    assert error_of_out(qkv) > 0.15
    assert error_of_out(qkv, smooth_k=True) < 1.1 * error_of_out(inputs(offset=0))


def test_rotating_mends_a_column_of_outliers():
    q, k, v = inputs(rows_q=(2, 128), offset=0)
    q[..., 5] *= 8
    k[..., 5] *= 8
    assert error_of_out([q, k, v], rotate=True) < 0.7 * error_of_out([q, k, v])


@every_way
@pytest.mark.parametrize("offset", [0, 30])
def test_the_bound_rounds_as_well_as_the_true_maximum(way, offset):
    q, k, v = inputs(rows_k=(1, 512), rows_q=(1, 1), dim=256, offset=offset)
    x = fp8.quantize(q, k, v, **way)
    right = k.double() - (0 if x.k_mean is None else x.k_mean[:, None])
    right = right @ fp8.rotation(256) if "rotate" in way else right
    tight, descale = fp8.quantize_kv(right)
    found = error(x.k.double() * x.options["k_descale"][..., None], right)
    assert found < 1.02 * error(tight.double() * descale[..., None], right)


def test_the_worst_row_reaches_the_bound_and_no_further():
    q = fp8.rotation(128)[:, 3].sign().expand(1, 1, 1, 128)
    assert fp8.quantize(q, q, q, rotate=True).q.float().flatten()[2:5].tolist() == [0, 448, 0]


@pytest.mark.parametrize(("dim", "block"), [(7, 1), (16, 16), (80, 16), (96, 32), (128, 128)])
def test_the_rotation_is_orthogonal_and_spreads(dim, block):
    R = fp8.rotation(dim)
    assert_close(R @ R.T, torch.eye(dim, dtype=R.dtype))
    assert (R != 0).sum(1).tolist() == [block] * dim
    assert R.sum(0).abs().max() < math.sqrt(2) + 1e-9  # a constant row


@every_way
@pytest.mark.parametrize("packed", [False, True])
def test_each_sequence_is_on_its_own_and_unused_rows_are_not_read(way, packed):
    used = {"q": [5, 0, 9, 3], "k": [12, 7, 0, 1]}
    qkv = inputs((4, 12), (4, 12))
    tables = {f"seqused_{side}": ints(lengths) for side, lengths in used.items()}
    for x, side in zip(qkv, "qkk", strict=True):
        x[torch.arange(12) >= tables[f"seqused_{side}"][:, None]] = math.nan
    given = qkv
    if packed:
        given = [x.flatten(0, 1) for x in qkv]
        tables |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([0, 12, 24, 36, 40]))
    x = fp8.quantize(*given, **way, **tables)

    for i in range(4):
        own = [t[i : i + 1, : used[side][i]] for t, side in zip(qkv, "qkk", strict=True)]
        alone = fp8.quantize(*own, **way)
        for name, found, right in zip("qkv", x, alone, strict=False):
            rows = found.float().view(4, 12, *found.shape[-2:])[i]
            assert torch.equal(rows[: right.shape[1]], right[0].float())
            assert not rows[right.shape[1] :].any()
            assert torch.equal(x.options[f"{name}_descale"][i], alone.options[f"{name}_descale"][0])

    (out, lse), (right_out, right_lse) = attend(x), flash_oracle.attention(*given, **tables)
    assert error(out, right_out) < 0.07
    assert_close(x.restore_lse(lse, given[0]), right_lse, atol=0.15, rtol=0)


@every_way
def test_heads_of_zeros_and_of_extremes(way):
    q, k, v = inputs()
    q[0, :, :3], k[0, :, 1], v[1, :, 0] = 0, 0, 0
    q[1] *= 1e30
    k[1] *= 1e-38
    x = fp8.quantize(q, k, v, **way)
    descales = torch.stack([x.options[f"{name}_descale"] for name in "qkv"])
    assert (descales == 1).nonzero().tolist() == [[0, 0, 0], [1, 0, 1], [2, 1, 0]]
    assert all(each.float().isfinite().all() for each in (x.q, x.k, x.v, 1 / descales))


@every_way
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_nan_or_an_infinity_spoils_its_own_head_alone(way, poison, name):
    qkv = dict(zip("qkv", inputs(), strict=True))
    qkv[name][1, 3, -1, 7] = poison
    x = fp8.quantize(**qkv, **way)
    assert x.options[f"{name}_descale"].isnan().tolist() == [[False, False], [False, True]]
    is_spoiled = torch.zeros(2, 24, 6, 32, dtype=torch.bool)
    is_spoiled[1, :, 3:] = True
    assert torch.equal(attend(x)[0].isnan(), is_spoiled)
    assert getattr(x, name)[1, :, -1].float().isnan().all()


@pytest.mark.parametrize("rows", [((0, 4), (0, 4)), ((2, 0), (2, 4)), ((2, 4), (2, 0))])
def test_empty_tensors(rows):
    qkv = inputs(*rows)
    x = fp8.quantize(*qkv, **BOTH)
    assert [(t.shape, t.dtype) for t in x[:3]] == [(t.shape, E4M3) for t in qkv]
    assert x.k_mean.shape == (rows[0][0], 2, 64)
    assert x.k_mean.isfinite().all()
    assert torch.equal(x.restore_lse(attend(x)[1], qkv[0]), flash_oracle.attention(*qkv)[1])


def test_refusals():
    q, k, v = inputs()
    x = fp8.quantize(q, k, v, smooth_k=True)
    refusals = {
        "k is torch.float8_e4m3fn already": lambda: fp8.quantize(q, x.k, v),
        "rotate must be True or False": lambda: fp8.quantize(q, k, v, rotate="no"),
        "cannot share": lambda: fp8.quantize(q[:, :, :5], k, v),
        "holds 0 to 40 tokens": lambda: fp8.quantize(q, k, v, seqused_k=ints([41, 0])),
        "q must be what was quantized": lambda: x.restore_lse(torch.zeros(2, 6, 24), x.q),
        "lse must have shape": lambda: x.restore_lse(torch.zeros(2, 24, 6), q),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
