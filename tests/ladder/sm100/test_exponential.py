"""The polynomial's constants, in the kernel's own steps of fp32."""

import math

import pytest
import torch

exponential = pytest.importorskip("flash_ladder.sm100.exponential")


def polynomial_exp2(x):
    x = x.clamp(min=-exponential.BIAS)
    rounded = x + exponential.ROUNDER
    f = (x - (rounded - exponential.ROUNDER)).double()
    value = torch.zeros_like(x)
    for coefficient in torch.tensor(exponential.COEFFICIENTS).flip(0):
        value = (value * f + coefficient).float()  # an FMA rounds once
    return value * (rounded.view(torch.int32) << 23).view(torch.float32)


def test_it_is_good_to_two_units_in_the_last_place():
    x = torch.cat([torch.linspace(-1, 1, 200_001), torch.linspace(-125, 16, 200_001)])
    assert (polynomial_exp2(x) / x.double().exp2() - 1).abs().max() < 2 * 2.0**-23


def test_a_masked_score_gets_no_weight_and_a_nan_stays():
    found = polynomial_exp2(torch.tensor([0.0, -math.inf, -3e38, -127.0, math.nan]))
    assert found[:4].tolist() == [1, 0, 0, 0]
    assert found[4].isnan()
