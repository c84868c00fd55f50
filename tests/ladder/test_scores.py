"""The arithmetic between the backward's GEMMs, with every option on, against the oracle's."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import flash_oracle
import lanes
from flash_ladder import mods
from flash_ladder.abi import Spec, held
from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Scores
from flash_ladder.features.score_mod import Mods
from flash_oracle.masking import on_grid

SEQUENCE, HEAD, QUERY, KEY = 1, 2, 16, 32  # where the fragment lies
OPTIONS = {
    # Its slope is not finite on a diagonal that the mask hides.
    "score_mod": lambda s, b, h, i, j: s * (b + h / 4) + (s * s * abs(j - i - 16)).sqrt() + j % 3,
    "mask_mod": lambda b, h, i, j: j - i != 16,
    "block_mask": create_block_mask(
        lambda b, h, i, j: (i + 2 * j + h) % 5 > 0, 2, 3, 64, 64, "cpu"
    ),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("scale", "softcap"), [(0.3, 0.0), (-0.3, 0.0), (-0.3, 2.0)])
def test_P_and_its_slope(monkeypatch, transposed, scale, softcap):
    from cutlass import Boolean, Float32, Int32, cute

    exp2, tanh = cute.math.exp2, cute.math.tanh  # the host has no approximate ones
    monkeypatch.setattr(cute.math, "exp2", lambda x, **_: exp2(x))
    monkeypatch.setattr(cute.math, "tanh", lambda x, **_: tanh(x))
    q, k, v, dout = torch.randn(4, 2, 64, 3, 8, generator=torch.Generator().manual_seed(0))
    steps = flash_oracle.trace(q, k, v, dout, scale=scale, softcap=softcap, **OPTIONS)
    raw = torch.einsum("bqhd,bkhd->bhqk", q, k)
    LSE = (steps.lse / math.log(2))[..., None].expand_as(raw)

    def piece(whole):
        block = whole[SEQUENCE, HEAD, QUERY : QUERY + 16, KEY : KEY + 16].float()
        return block.T if transposed else block

    traits = held(softcap=bool(softcap), any_scale=scale < 0 and not softcap)
    spec = Spec("", "", "float16", 8, 8, traits, mods.trace("cpu", **OPTIONS).program)

    def body(given, found, warp):
        place = map(Int32, (SEQUENCE, HEAD, QUERY, KEY))
        placed = Mods(spec.program, (), *place, transposed, partial=Boolean(warp == 0))
        scores = Scores(Config(spec, 16, 16), Float32(scale), Float32(softcap), placed)
        S, LSE = (lanes.load(given[i, None, None]) for i in range(2))
        P = gradients.probabilities(scores, S, LSE)
        for i, result in enumerate((P, scores.times_slope(P, S))):
            lanes.store(result, found[i, None, None])

    P, sloped = lanes.run(body, torch.stack([piece(raw), piece(LSE)]), torch.zeros(2, 16, 16))

    wide = raw.double().mul(scale).requires_grad_()
    capped = softcap * (wide / softcap).tanh() if softcap else wide
    modded = on_grid(OPTIONS["score_mod"], tuple(map(torch.arange, raw.shape)), capped)
    slopes = torch.autograd.grad(modded.sum(), wide)[0].masked_fill(~steps.mask, 0)
    torch.testing.assert_close(P, piece(steps.p), rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(sloped, piece(steps.p * slopes), rtol=1e-3, atol=1e-6)
