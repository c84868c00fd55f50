"""A mask is either reproduced exactly or refused."""

import itertools

import pytest
import torch

import flash_oracle
from flash_ladder import UnsupportedError
from flash_ladder.huggingface import dense_mask


def drawn(*pictures):
    return torch.tensor([[[c == "x" for c in row] for row in each.split()] for each in pictures])


def seen_through(route, shape):
    """With equal scores and one-hot values, out shows which keys each query saw."""
    batch, queries, keys = shape
    v = torch.eye(keys)[None, :, None].expand(batch, -1, -1, -1)
    q = torch.zeros(batch, queries, 1, keys)
    return route.attend(flash_oracle.attention, q, v, v)[:, :, 0] > 0


@pytest.mark.parametrize(
    ("pictures", "window", "lengths"),
    [
        (["xx xx"], (None, None), {}),
        (["xx.. .xx. ..xx"], (1, 0), {}),
        (["xxx. xxxx", "x... xx.."], (None, 0), {"seqused_k": [4, 2]}),
        (["x.. xx. xx.", "x.. x.. x.."], (None, 0), {"seqused_k": [2, 1]}),
        (["xx.. xxx. .xxx ..xx"], (1, 1), {}),
        (["x.x.", "...x"], (None, None), {"cu_seqlens_q": [0, 1, 2], "cu_seqlens_k": [0, 2, 3]}),
        ([".. .."], (None, None), {"cu_seqlens_q": [0], "cu_seqlens_k": [0]}),
        (
            ["...... .x.... .xx... ...x.. ...xx. ....xx"],
            (1, 0),
            {"cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 2, 5]},
        ),
    ],
)
def test_routes(pictures, window, lengths, monkeypatch):
    monkeypatch.setattr(dense_mask, "_CHUNK", 12)
    mask = drawn(*pictures)
    route = dense_mask.route(mask)
    assert route.options["window"] == window
    assert {name: t.tolist() for name, t in route.options.items() if "seq" in name} == lengths
    assert torch.equal(seen_through(route, mask.shape), mask)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        ("x.. xx. x.x", "query 2 of batch row 0 skips"),
        ("xxx. xxx. xxx. xxxx", "no causal mask or window"),
    ],
)
def test_refusals(picture, message):
    with pytest.raises(UnsupportedError, match=message):
        dense_mask.route(drawn(picture))


@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 2, 2)])
def test_no_small_mask_is_routed_wrongly(shape):
    routed = 0
    for bits in itertools.product([False, True], repeat=torch.Size(shape).numel()):
        mask = torch.tensor(bits).view(shape)
        try:
            route = dense_mask.route(mask)
        except UnsupportedError:
            continue
        assert torch.equal(seen_through(route, shape), mask), mask
        routed += 1
    assert routed > 100
