"""Time the way from bf16 through `quantize` and `sm90_fwd_fp8` against `sm90_fwd`, on Hopper."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flash_ladder
from flash_ladder import ladder
from flash_ladder.compiling import fingerprint, sources
from flash_ladder.tools import machine, timing
from markdown_tables import table

STAGES = "sm90_fwd", "sm90_fwd_fp8"
WAYS: dict[str, dict[str, Any]] = {"plain": {}, "both": {"smooth_k": True, "rotate": True}}
SHAPES = [  # batch, seqlen, heads, heads_kv, dim
    (16, 1024, 32, 8, 128),
    (4, 4096, 32, 8, 128),
    (1, 8192, 32, 8, 128),
    (1, 32768, 32, 8, 128),
    (2, 8192, 32, 32, 64),
    (2, 8192, 8, 8, 256),
]


def whole_path(qkv: list[Tensor], causal: bool, way: dict[str, Any]) -> Tensor:
    x = flash_ladder.quantize(*qkv, **way)
    return flash_ladder.attention(x.q, x.k, x.v, "sm90_fwd_fp8", **x.options, causal=causal)[0]


def measure(shape: tuple[int, ...], causal: bool) -> dict[str, Any]:
    batch, seqlen, heads, heads_kv, dim = shape
    q, k, v = qkv = [
        torch.randn(batch, seqlen, count, dim, dtype=torch.bfloat16, device="cuda")
        for count in (heads, heads_kv, heads_kv)
    ]
    runs: dict[str, Callable[[], Any]] = {
        "sm90_fwd": lambda: flash_ladder.attention(q, k, v, "sm90_fwd", causal=causal)[0]
    }
    right = runs["sm90_fwd"]().float()
    for name, way in WAYS.items():
        runs[f"quantize, {name}"] = partial(flash_ladder.quantize, q, k, v, **way)
        runs[f"whole path, {name}"] = partial(whole_path, qkv, causal, way)
        if not (error := (whole_path(qkv, causal, way) - right).norm() / right.norm()) < 0.1:
            raise SystemExit(f"at {shape}, {name}: out is off by {error:.0%}, so nothing is timed")
    least_bytes = 3 * sum(x.numel() for x in qkv)  # each value read once, and written once
    return {"shape": shape, "causal": causal, "bytes": least_bytes, "ms": timing.median_ms(runs)}


def row(found: dict[str, Any]) -> list[object]:
    ms = found["ms"]
    cells = [found["shape"], found["causal"], f"{ms['sm90_fwd']:.3f}"]
    for name in WAYS:
        alone, whole = ms[f"quantize, {name}"], ms[f"whole path, {name}"]
        cells.append(f"{alone:.3f} ({found['bytes'] / alone / 1e9:.2f} TB/s)")
        cells.append(f"{whole:.3f} ({ms['sm90_fwd'] / whole:.2f}x)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write DIR/quantize.json")
    args = parser.parse_args()
    if reason := machine.why_not(ladder.find("sm90_fwd_fp8")):
        raise SystemExit(reason)
    torch.manual_seed(0)
    found = [measure(shape, causal) for shape in SHAPES for causal in (False, True)]
    header = [
        "Batch, seqlen, heads, KV heads, dim",
        "Causal",
        *(f"{n}, ms" for n in found[0]["ms"]),
    ]
    print(table(header, map(row, found)))
    if args.record:
        prints = {name: fingerprint.of_stage(ladder.find(name)) for name in STAGES}
        prints[sources.QUANTIZE] = fingerprint.of_kernel(sources.QUANTIZE)
        record = {"machine": machine.describe(), "fingerprints": prints, "calls": found}
        (args.record / "quantize.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
