"""Measure the torch models of the fp8 stages on the CPU, and write the manual's tables."""

import itertools
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flash_oracle
from flash_oracle import fp8
from markdown_tables import rewrite, table
from stage_tables import kernel_cosines, kernel_lengths

PAGE = Path(__file__).parent.parent / "walkthroughs" / "manual" / "fp8.md"
MODELS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "`attention`": fp8.attention,
    "`mx_attention`": fp8.mx_attention,
    "with `quantize_q`": partial(fp8.mx_attention, quantize_q=True),
}
INPUTS = {"Gaussian": 0, "with outliers": 0.001}


def gaussian(queries: int, keys: int, heads_kv: int, outliers: float = 0) -> list[Tensor]:
    """Q, K and V, in which a share `outliers` of the entries are ten times as large."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, queries, 2 * heads_kv, 128), *[(1, keys, heads_kv, 128)] * 2]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    for x in tensors if outliers else ():
        x[torch.rand(x.shape, generator=generator) < outliers] *= 10
    return [x.bfloat16() for x in tensors]


def on_e4m3_cache(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The oracle's out and each model's, all from the same quantized K and V."""
    (k, k_descale), (v, v_descale) = fp8.quantize_kv(k), fp8.quantize_kv(v)
    exact, *outs = (
        attention(q, k, v, k_descale=k_descale, v_descale=v_descale)[0].double()
        for attention in (flash_oracle.attention, *MODELS.values())
    )
    return exact, outs


def in_e4m3(q: Tensor, k: Tensor, v: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
    """All three quantized, and their descales as options."""
    quantized = fp8.quantize_q(q, k.shape[-2]), fp8.quantize_kv(k), fp8.quantize_kv(v)
    descales = {f"{n}_descale": each.descale for n, each in zip("qkv", quantized, strict=True)}
    return [each.values for each in quantized], descales


def cosine(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.flatten(), b.flatten(), dim=0))


def cosines() -> str:
    rows = []
    for name, outliers in INPUTS.items():
        q, k, v = gaussian(queries=64, keys=4096, heads_kv=2, outliers=outliers)
        same_cache, outs = on_e4m3_cache(q, k, v)
        unquantized, _ = flash_oracle.attention(q, k, v)
        for cache, exact in (("the same e4m3", same_cache), ("the unquantized", unquantized)):
            rows.append([name, f"{cache} cache", *(f"{cosine(out, exact):.6f}" for out in outs)])
    return table(["Inputs", "Against the oracle on", *MODELS], rows)


def lengths() -> str:
    rows = []
    for keys in (512, 4096, 32768):
        q, k, v = gaussian(queries=8, keys=keys, heads_kv=1)
        for spread in (1, 0.003):
            exact, outs = on_e4m3_cache(q * spread, k, v + 1)
            errors = (float((out - exact).norm() / exact.norm()) for out in outs)
            rows.append([spread, f"{keys:,}", *(f"{error:.2%}" for error in errors)])
    return table(["Spread of the scores", "Keys", *MODELS], rows[::2] + rows[1::2])


def all_e4m3() -> str:
    """Beside the plain tiled model, whose P has one scale for the whole row."""
    rows = []
    for spread, keys in itertools.product((1, 0.003), (512, 8192, 131072)):
        q, k, v = gaussian(queries=8, keys=keys, heads_kv=1)
        (q, k, v), options = in_e4m3(q * spread, k, v + 1)
        exact, _ = flash_oracle.attention(q, k, v, **options)
        outs = (
            model(q, k, v, **options)[0]
            for model in (fp8.e4m3_attention, flash_oracle.tiled.attention)
        )
        rows.append(
            [spread, f"{keys:,}", *(f"{(out - exact).norm() / exact.norm():.2%}" for out in outs)]
        )
    return table(["Spread of the scores", "Keys", "`e4m3_attention`", "One scale for a row"], rows)


def activations() -> str:
    """From what `measure_activations` recorded, so that this needs no model."""
    errors = json.loads((PAGE.parent.parent / "results" / "activations.json").read_bytes())[
        "errors"
    ]
    ways = {"plain": "e4m3", "smooth_k": "`smooth_k`", "rotate": "`rotate`", "both": "both"}
    ways["bf16"] = "bf16, for comparison"
    rows = [
        [f"`{model}`", f"{name} of {len(found['plain'])}", *(f"{of(found[w]):.1%}" for w in ways)]
        for model, found in errors.items()
        for name, of in (("median", statistics.median), ("worst", max))
    ]
    return table(["Model", "Layer", *ways.values()], rows)


MAKERS = (cosines, lengths, all_e4m3, activations, kernel_cosines, kernel_lengths)

if __name__ == "__main__":
    rewrite([PAGE], MAKERS)
