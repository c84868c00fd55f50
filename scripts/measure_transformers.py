"""Time a small random Llama's training steps and generation beside SDPA, with their peak memory."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import flash_ladder
from flash_ladder import huggingface, ladder
from flash_ladder.tools import machine, results
from flash_ladder.tools.workload import Workload

Step = Callable[[], Tensor]
"""Does the work once, and returns logits by which two implementations can be compared."""

_SAMPLE = slice(None, None, 61)  # of the positions, so that comparing them costs next to nothing


@dataclass(frozen=True)
class Sizes:
    """The model, and the batches that it is given."""

    layers: int = 4
    heads: int = 8
    heads_kv: int = 2
    dim: int = 128
    vocabulary: int = 1024
    batch: int = 4
    tokens: int = 4096
    """In a row of a training batch."""
    prompt: int = 2048
    new_tokens: int = 32
    rounds: int = 41


SMALL_STEPS = Sizes(layers=24, tokens=512, prompt=256, new_tokens=8, rounds=21)
"""Steps with so little work in a layer that the host bounds them all."""


def llama(sizes: Sizes, implementation: str) -> Any:
    """Build the model in bf16, on torch's default device."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.heads * sizes.dim,
        intermediate_size=2 * sizes.heads * sizes.dim,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.heads_kv,
        max_position_embeddings=max(sizes.tokens, sizes.prompt + sizes.new_tokens),
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, dtype=torch.bfloat16
    )


def steps(model: Any, sizes: Sizes, compiles: bool) -> dict[str, Step]:
    """Return each case by its name."""

    def text(length: int) -> dict[str, Tensor]:
        return {"input_ids": torch.randint(1, sizes.vocabulary, (sizes.batch, length))}

    def is_token(length: int) -> Tensor:
        """Rows from full down to a quarter full, padded on the right."""
        lengths = torch.linspace(length, length // 4, sizes.batch)
        return (torch.arange(length) < lengths[:, None]).long()

    lengths = [sizes.tokens // share for share in (2, 4, 8, 8)]
    positions = torch.cat([torch.arange(n) for n in lengths]).expand(sizes.batch, -1)
    rows, mask = text(sizes.tokens), is_token(sizes.tokens)
    prompts = text(sizes.prompt) | {"attention_mask": is_token(sizes.prompt).flip(1)}
    train = partial(_train, torch.compile(model, fullgraph=True) if compiles else model)
    generate = partial(_generate, model, prompts, sizes.new_tokens, compiles)
    return {
        "training, padded on the right": partial(train, rows | {"attention_mask": mask}),
        "training, padded on the left": partial(train, rows | {"attention_mask": mask.flip(1)}),
        "training, packed": partial(train, rows | {"position_ids": positions}),
        "generation, dynamic cache": partial(generate, None),
        "generation, static cache": partial(generate, "static"),
    }


def _train(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Run a forward and a backward, with no optimizer."""
    output = model.train()(**inputs, labels=inputs["input_ids"], use_cache=False)
    output.loss.backward()
    model.zero_grad()
    is_token = inputs.get("attention_mask", inputs["input_ids"])[:, _SAMPLE, None] != 0
    return output.logits[:, _SAMPLE].detach().float() * is_token


def _generate(
    model: Any, inputs: dict[str, Tensor], tokens: int, compiles: bool, cache: str | None
) -> Tensor:
    """Generate greedily. Only the first token's logits are returned: later texts may part ways."""
    output = model.eval().generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=not compiles,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.logits[0]


def once(step: Step) -> tuple[float, float]:
    """Return a step's milliseconds, and the most MiB that it holds beyond what was there before."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds * 1e3, (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(sizes: Sizes, device: str, compiles: bool = False) -> dict[str, Any]:
    """Run each case under the two implementations in turn, after one step that warms them up."""
    contenders = {}
    for name, implementation in {"ours": huggingface.register(), "sdpa": "sdpa"}.items():
        torch.manual_seed(0)  # so both get the same weights and the same text
        with torch.device(device):  # not while timing: it slows every call of torch
            contenders[name] = steps(llama(sizes, implementation), sizes, compiles)
    record = {}
    for case in contenders["ours"]:
        both = {name: cases[case] for name, cases in contenders.items()}
        ours, sdpa = (step() for step in both.values())
        rounds = [{name: once(step) for name, step in both.items()} for _ in range(sizes.rounds)]
        record[case] = {
            "ms": {n: round(statistics.median(each[n][0] for each in rounds), 2) for n in both},
            # A shared host's speed drifts, and a ratio within each round cancels that.
            "time_ratio": round(statistics.median(r["ours"][0] / r["sdpa"][0] for r in rounds), 3),
            "peak_mib": {n: round(max(each[n][1] for each in rounds), 1) for n in both},
            "logits_differ_by": round(float((ours - sdpa).norm() / sdpa.norm()), 4),
        }
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write DIR/transformers.json")
    parser.add_argument("--compile", action="store_true", help="use torch.compile: takes minutes")
    args = parser.parse_args()
    machine.stages([])
    sizes = Sizes()
    record = {
        "transformers": transformers.__version__,
        "sizes": vars(sizes),
        "compiled": args.compile,
        "cases": measure(sizes, "cuda", args.compile),
        "small_sizes": vars(SMALL_STEPS),
        "small_cases": measure(SMALL_STEPS, "cuda", args.compile),
    }
    print(json.dumps(record, indent=1))
    if args.record:
        stage = str(flash_ladder.explain(*Workload("").inputs("cuda").qkv).backward)
        results.update(args.record / "transformers.json", {ladder.STAGES[stage]: record})


if __name__ == "__main__":
    main()
