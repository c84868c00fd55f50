"""Measure what a call costs besides device time, beside SDPA: host time, and peak memory."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

import flash_ladder
from flash_ladder import ladder
from flash_ladder.tools import machine, peers, results
from flash_ladder.tools.workload import Workload

CALLS, ROUNDS = 100, 41


def host_microseconds(needs_grad: bool) -> dict[str, float]:
    """For a warm call so small that the GPU keeps up. SDPA gets its own layout, ready made."""
    q, k, v = (
        t.requires_grad_(needs_grad) for t in Workload("", 1, 128, 128, 8, 8).inputs("cuda").qkv
    )
    qt, kt, vt = (tensor.transpose(1, 2) for tensor in (q, k, v))
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(flash_ladder.attention, q, k, v, causal=True),
        "sdpa": partial(scaled_dot_product_attention, qt, kt, vt, is_causal=True),
    }
    return _medians(calls)


def decoding_microseconds() -> dict[str, float]:
    """For a step over pages, with lengths. SDPA has neither, and so gets a plain call."""
    x = Workload("", 1, 1, 128, 8, 8, page_size=16).inputs("cuda")
    q, k, v = (each.view(1, -1, *each.shape[2:]).transpose(1, 2) for each in x.qkv)
    return _medians(
        {
            "ours": partial(flash_ladder.attention, *x.qkv, **x.options),
            "sdpa": partial(scaled_dot_product_attention, q, k, v),
        }
    )


def _medians(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: round(statistics.median(each), 1) for name, each in times.items()}


def peak_mebibytes(tokens: int, heads_kv: int) -> dict[str, float]:
    """The most that a forward and a backward hold at once, beyond the inputs and dO."""
    inputs = Workload("", 1, tokens, tokens, 8, heads_kv, 128).inputs("cuda")
    qkv = [tensor.requires_grad_() for tensor in inputs.qkv]
    contenders = {
        "ours": lambda: flash_ladder.attention(qkv[0], qkv[1], qkv[2], causal=True)[0],
        "fa2": lambda: peers.sdpa(SDPBackend.FLASH_ATTENTION, {"causal": True}, *qkv),
    }
    peaks = {}
    for name, attend in contenders.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.autograd.grad(attend(), qkv, inputs.dout)
        peaks[name] = round(
            (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20, 1
        )
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write DIR/costs.json")
    args = parser.parse_args()
    machine.stages([])
    record = {
        "host_us": {
            "inference": host_microseconds(False),
            "training": host_microseconds(True),
            "decoding": decoding_microseconds(),
        },
        "peak_mib": {
            f"{tokens:,} tokens, 8 heads on {heads_kv}": peak_mebibytes(tokens, heads_kv)
            for heads_kv in (8, 2)
            for tokens in (16384, 163840)
        },
    }
    print(json.dumps(record))
    if args.record:
        stage = ladder.find(str(flash_ladder.explain(*Workload("").inputs("cuda").qkv).backward))
        results.write(args.record / "costs.json", results.stamped({stage: record}))


if __name__ == "__main__":
    main()
