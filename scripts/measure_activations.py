"""Measure what e4m3 costs on pretrained models' own Q, K and V, with the oracle on a CPU.

The first run downloads the models, which is about 600 MB. `fp8_tables` makes a table of the record.
"""

import argparse
import importlib.metadata
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import flash_oracle
from flash_oracle import fp8, tiled

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TOKENS = 1024
WAYS = {
    "plain": {"smooth_k": False, "rotate": False},
    "smooth_k": {"smooth_k": True, "rotate": False},
    "rotate": {"smooth_k": False, "rotate": True},
    "both": {"smooth_k": True, "rotate": True},
}


def text() -> str:
    """The Apache licence, which is English that comes with transformers and does not change."""
    licence = importlib.metadata.distribution("transformers").read_text("licenses/LICENSE") or ""
    return " ".join(licence[licence.index("Apache License") :].split())


@torch.no_grad()
def activations(name: str) -> list[list[Tensor]]:
    """What enters each layer's attention, after any rotary embedding, in bf16."""
    layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        layers.append([x.transpose(1, 2).bfloat16() for x in (q, k, v)])
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    transformers.AttentionInterface.register("recorded", record)
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recorded"
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(text(), return_tensors="pt").input_ids
    model(ids[:, :TOKENS])
    return layers


def errors(q: Tensor, k: Tensor, v: Tensor) -> dict[str, float]:
    """The relative error in the norm of a causal out, against float64 on the same bf16 inputs."""
    outs = {"bf16": tiled.attention(q, k, v, causal=True)[0]}
    for name, way in WAYS.items():
        x = fp8.quantize(q, k, v, smooth_k=way["smooth_k"], rotate=way["rotate"])
        outs[name] = fp8.e4m3_attention(x.q, x.k, x.v, **x.options, causal=True)[0]
    exact, _ = flash_oracle.attention(q, k, v, causal=True)
    return {name: float((out - exact).norm() / exact.norm()) for name, out in outs.items()}


def measure(name: str) -> dict[str, list[float]]:
    by_layer = defaultdict(list)
    for layer in activations(name):
        for way, error in errors(*layer).items():
            by_layer[way].append(round(error, 5))
    return by_layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write DIR/activations.json")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    found = {"tokens": TOKENS, **versions, "errors": {name: measure(name) for name in MODELS}}
    written = json.dumps(found, indent=1) + "\n"
    print(written, end="")
    if args.record:
        (args.record / "activations.json").write_text(written)


if __name__ == "__main__":
    main()
