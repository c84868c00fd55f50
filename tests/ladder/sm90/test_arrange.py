"""P and V of `sm90_fwd_fp8` meet key for key, and O's columns end up in order."""

import cutlass
import pytest
import torch
from cutlass import Float8E4M3FN, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from flash_ladder.features import (
    fp8,
    transpose_v,
)
from flash_ladder.hardware import (
    copy,
    fragments,
)
from lanes import NOW, load, run, store

KEYS, DIMS = 128, 64


def packed(four):
    return sum(Int32(byte) << 8 * i for i, byte in enumerate(four))


def prmt(first, second, selector):
    chosen = [selector >> 4 * i & 7 for i in range(4)]
    return packed([(first, second)[i // 4] >> 8 * (i % 4) & 255 for i in chosen])


@pytest.fixture(autouse=True)
def on_the_host(dsl, monkeypatch):
    monkeypatch.setattr(cute.arch, "prmt", prmt)
    monkeypatch.setattr(copy, "load", load)
    monkeypatch.setattr(copy, "store", store)
    monkeypatch.setattr(fp8, "packed", packed)


def hand_over_P(S, A, warp):
    """Put each lane's bytes where WGMMA takes them to be, by CuTe's own layout of that operand."""
    P = cute.recast_tensor(transpose_v.quantize(load(S)), cutlass.Uint8)
    form = cutlass.Float32, (64, 8, 32), warpgroup.OperandSource.RMEM, *[OperandMajorMode.K] * 2
    mma = cute.make_tiled_mma(warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, *form))
    for i in range(cute.size(P)):
        place = cute.crd2idx((NOW.lane, i % 16), mma.tv_layout_A)
        A[place % 64, 32 * (i // 16) + place // 64] = P[i]


def write_O(accumulator, out, warp):
    O = load(accumulator)
    fp8.in_order(O)
    for r in range(2):
        copy.store_runs(O[r, None], out[fragments.row(r), None], run=4)


@pytest.mark.parametrize("dims", [DIMS, 48, 16])
@pytest.mark.parametrize("by_key", [False, True])
def test_the_product_is_P_times_V(by_key, dims):
    generator = torch.Generator().manual_seed(0)
    P, V = (torch.randint(100, shape, generator=generator) for shape in ((16, KEYS), (KEYS, DIMS)))
    put, given = (transpose_v.reorder, V.T) if by_key else (transpose_v.transpose, V)

    def arrange(V, target, warp):
        put(V, target, warp, dims)

    B = run(arrange, given.byte(), torch.zeros(DIMS, KEYS, dtype=torch.uint8), transpose_v.WARPS)
    A = run(hand_over_P, P.float(), torch.zeros(16, KEYS, dtype=torch.uint8))
    out = run(write_O, A.float() @ B.float().T, torch.zeros(16, DIMS))
    assert torch.equal(out[:, :dims], (P @ V).float()[:, :dims])
