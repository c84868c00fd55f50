"""The benchmark's cases. Inputs are Gaussian, and bf16 unless the name says otherwise.

The dense ones hold 16,384 tokens of width 2,048, as in the FlashAttention-2 and -3 papers.
"""

import itertools
import math
import random
from dataclasses import replace
from typing import Any

import torch

from flash_ladder import ladder
from flash_ladder.tools import modded
from flash_ladder.tools.workload import Workload

TOKENS, WIDTH = 16384, 2048

HEADLINE_GROUPS = ("dense", "gqa")
"""The groups that a stage's geometric means are taken over."""
MODEL_GROUPS = ("train", "same_bits", "serve")
"""Real models' shapes. Their figures are recorded in a file of their own."""
MOD_GROUPS = ("alibi", "documents")
"""Likewise, since their one peer is FlexAttention."""
WIDE_GROUPS = ("latent", "latent_e4m3", "wide", "sparse")
"""Likewise, since only the stages for wide heads and for `key_indices` take them."""


def _case(
    group: str,
    batch: int,
    seqlens: tuple[int, int],
    heads: tuple[int, int],
    dim: int,
    mask: str,
    page_size: int | None = None,
) -> Workload:
    options: dict[str, Any] = {} if mask == "full" else {"causal": True}
    if mask.startswith("w"):
        options["window"] = (int(mask[1:]), 0)
    name = "{}-b{}-q{}-k{}-h{}x{}-d{}-{}".format(group, batch, *seqlens, *heads, dim, mask)
    return Workload(name, batch, *seqlens, *heads, dim, options=options, page_size=page_size)


def _documents(tokens: int) -> tuple[int, ...]:
    """Lengths as in a pretraining batch: log-normal, from 16 to 8,192, filling `tokens`."""
    rng = random.Random(0)
    lengths: list[int] = []
    while tokens:
        lengths.append(min(tokens, 8192, max(16, int(rng.lognormvariate(6.5, 1.2)))))
        tokens -= lengths[-1]
    return tuple(lengths)


def _lognormal(count: int, mu: float, sigma: float, most: int) -> tuple[int, ...]:
    rng = random.Random(count)
    return tuple(min(most, max(4, int(rng.lognormvariate(mu, sigma)))) for _ in range(count))


def _packed(lengths: tuple[int, ...], heads: tuple[int, int], dim: int, mask: str) -> Workload:
    longest, offsets = max(lengths), [0, *itertools.accumulate(lengths)]
    case = _case("varlen", len(lengths), (longest, longest), heads, dim, mask)
    options = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }
    return replace(case, seqlen_q=offsets[-1], seqlen_k=offsets[-1], options=case.options | options)


_DENSE = {
    (dim, mask, n): _case("dense", TOKENS // n, (n, n), (WIDTH // dim, WIDTH // dim), dim, mask)
    for dim, mask, n in itertools.product((64, 128, 256), ("full", "causal"), (1024, 4096, 16384))
}
_DECODE = tuple(
    _case("decode", batch, (1, keys), (32, 8), 128, "full", page_size=128)
    for batch, keys in ((1, 131072), (8, 16384), (128, 4096))
)


def _variant(group: str, case: Workload, **changes: Any) -> Workload:
    return replace(case, name=f"{group}-{case.name.partition('-')[2]}", **changes)


_UNTUNED = (
    _case("untuned", 5, (3000, 3000), (32, 32), 64, "full"),
    _case("untuned", 5, (3000, 3000), (16, 16), 128, "causal"),
    _case("untuned", 1, (12345, 12345), (16, 16), 128, "causal"),
    _case("untuned", 1, (12345, 12345), (8, 8), 256, "full"),
    _case("untuned", 4, (4096, 4096), (20, 20), 96, "causal"),
    _variant("untuned_fp16", _DENSE[128, "causal", 4096], dtype=torch.float16),
)
"""No tile shape was chosen by these. They show whether the other figures carry over."""


def _model(
    name: str, batch: int, seqlen: int | tuple[int, int], *rest: Any, **options: Any
) -> Workload:
    seqlens = (seqlen, seqlen) if isinstance(seqlen, int) else seqlen
    case = _case("train", batch, seqlens, *rest)
    return replace(case, name=f"train-{name}", options=case.options | options)


_MODELS = (
    _model("llama8b", 2, 4096, (32, 8), 128, "causal"),
    _model("llama70b-tp8", 1, 8192, (8, 1), 128, "causal"),
    _model("qwen7b", 1, 2048, (28, 4), 128, "causal"),
    _model("qwen0.5b", 4, 1024, (14, 2), 64, "causal"),
    _model("gpt2", 12, 512, (12, 12), 64, "causal"),
    _model("gptoss-window", 2, 4096, (64, 8), 64, "w127", sink=[0.0] * 64),
    _model("gemma2-softcap", 2, 4096, (32, 16), 128, "causal", softcap=50.0),
    _model("gemma3-d256", 1, 4096, (8, 4), 256, "w1023"),
    replace(_model("deepseek-192-128", 1, 4096, (64, 64), 192, "causal"), head_dim_v=128),
    _model("vit", 256, 197, (12, 12), 64, "full"),
    _model("siglip-d72", 32, 729, (16, 16), 72, "full"),
    _model("video-dit", 1, 32760, (12, 12), 128, "full"),
    _model("video-cross", 1, (32760, 512), (12, 12), 128, "full"),
    _model("unet-cross", 8, (4096, 77), (10, 10), 64, "full"),
    _model("minilm-d32", 128, 256, (12, 12), 32, "full"),
    replace(_packed(_lognormal(512, 4, 0.7, 512), (12, 12), 64, "full"), name="train-bert-packed"),
    replace(_packed(_lognormal(24, 6, 0.9, 4096), (28, 4), 128, "causal"), name="train-sft-packed"),
)
"""One layer's attention in a training step of each model, on one GPU."""

_SAME_BITS = tuple(
    replace(case, options=case.options | {"deterministic": True})
    for case in (
        _case("same_bits", 2, (8192, 8192), (16, 16), 128, "causal"),
        _case("same_bits", 4, (4096, 4096), (16, 16), 128, "full"),
        _case("same_bits", 4, (4096, 4096), (32, 32), 64, "causal"),
        _case("same_bits", 2, (4096, 4096), (32, 8), 128, "causal"),
    )
)


def _served(
    name: str,
    queries: int | tuple[int, ...],
    keys: tuple[int, ...],
    heads: tuple[int, int],
    dim: int,
    page_size: int,
) -> Workload:
    options: dict[str, Any] = {"causal": True, "seqused_k": list(keys)}
    if not isinstance(queries, int):
        offsets = [0, *itertools.accumulate(queries)]
        options |= {"cu_seqlens_q": offsets, "max_seqlen_q": max(queries)}
        queries = offsets[-1]
    sizes = len(keys), queries, math.ceil(max(keys) / page_size) * page_size, *heads, dim
    return Workload(f"serve-{name}", *sizes, options=options, page_size=page_size)


_CHAT = _lognormal(64, 7.3, 1, 32768)
_SERVED = (
    _served("chat-page1", 1, _CHAT, (32, 8), 128, 1),
    _served("chat-page16", 1, _CHAT, (32, 8), 128, 16),
    _served("one-long-many-short", 1, (100000, *[700] * 31), (32, 8), 128, 64),
    _served("short-contexts", 1, (400,) * 256, (32, 8), 128, 16),
    _served("single-user", 1, (2000,), (32, 8), 128, 16),
    _served("tp8-one-kv-head", 1, (6000,) * 32, (8, 1), 128, 16),
    _served("speculative", 4, (5000,) * 32, (64, 8), 128, 16),
    _served("gptoss-d64", 1, _CHAT, (64, 8), 64, 16),
    _served("gemma-d256", 1, (3000,) * 48, (16, 8), 256, 16),
    _served("mixed-batch", (1024, *[1] * 63), (9000, *_CHAT[1:]), (32, 8), 128, 16),
    _served("chunk-on-long-prefix", 256, (60000,), (8, 1), 128, 64),
    _served("prefill-page1", 2048, (6000,) * 2, (32, 8), 128, 1),
    _served("prefill-page16", 4096, (4096,) * 2, (32, 8), 128, 16),
)
"""One layer's attention in a step of a server."""


def _option(name: str, *model: Any, **options: Any) -> Workload:
    return replace(_model(name, *model, **options), name=f"options-{name}")


_OPTIONS = (
    _option("bert-dropout", 32, 512, (12, 12), 64, "full", dropout=0.1),
    _option("gpt-dropout", 4, 4096, (16, 16), 128, "causal", dropout=0.1),
    replace(_option("t5-bias", 16, 1024, (16, 16), 64, "full"), mods=modded.learned_bias),
    replace(_option("pair-bias", 128, 384, (8, 8), 32, "full"), mods=modded.learned_bias),
)
"""Dropout, and a bias that the batch shares and that gets a gradient."""


def _latent(name: str, queries: int, keys: tuple[int, ...], heads: int) -> Workload:
    case = _served(name, queries, keys, (heads, 1), 576, 64)
    return replace(case, name=f"latent-{name}", head_dim_v=512, latent=True)


_LATENT = (
    _latent("128-heads", 1, (4096,) * 128, 128),
    _latent("two-queries", 2, (8192,) * 64, 128),
    _latent("16-heads", 1, _CHAT, 16),
)
_WIDE = (
    *_LATENT,
    *(_variant("latent_e4m3", case, e4m3=True) for case in _LATENT),
    replace(_model("", 1, 8192, (16, 2), 512, "causal"), name="wide-gemma4"),
    replace(_model("", 2, 4096, (1, 1), 512, "full"), name="wide-vae"),
    Workload("sparse-top-2048", 1, 2048, 16384, 128, 1, 576, 512, latent=True, top_k=2048),
)


def _all_e4m3(group: str, case: Workload) -> Workload:
    return _variant(group, case, dtype=torch.float8_e4m3fn, e4m3=True)


_ALL_E4M3 = (
    *(
        _all_e4m3("e4m3", _DENSE[dim, mask, TOKENS])
        for dim, mask in itertools.product((128, 256), ("full", "causal"))
    ),
    _all_e4m3("e4m3", _DENSE[64, "full", 4096]),
    _all_e4m3("e4m3", _case("", 2, (8192, 8192), (32, 32), 96, "causal")),
    *(_all_e4m3("decode_all_e4m3", case) for case in _DECODE),
    *(
        _all_e4m3("serve_e4m3", case)
        for case in _SERVED
        if case.name.endswith(("chat-page16", "prefill-page16"))
    ),
)

GRID = (
    *_DENSE.values(),
    _case("gqa", 2, (8192, 8192), (32, 8), 128, "causal"),
    _case("window", 1, (16384, 16384), (32, 8), 128, "w1023"),
    _packed(_documents(2 * TOKENS), (32, 8), 128, "causal"),
    *_MODELS,
    *_SAME_BITS,
    *_DECODE,
    *_SERVED,
    *_UNTUNED,
    _variant("alibi", _DENSE[128, "causal", 4096], mods=modded.alibi),
    _variant(
        "documents",
        _DENSE[128, "causal", TOKENS],
        mods=modded.documents,
        documents=_documents(TOKENS),
    ),
    *_ALL_E4M3,
    *(_variant("decode_e4m3", case, e4m3=True) for case in _DECODE),
    *_OPTIONS,
    *_WIDE,
)


def named(name: str) -> Workload:
    return next(case for case in GRID if case.name == name)


def group_of(name: str) -> str:
    return name.partition("-")[0]


def groups_for(stage: ladder.Stage) -> tuple[str, ...]:
    """Those that a stage was written for."""
    if "key_indices" in stage.accepts.options:
        return ("sparse",)
    if stage.accepts.leaves:
        return ("latent_e4m3",) if stage.accepts.e4m3_cache else ("wide",)
    if stage.serves and ladder.E4M3 in stage.accepts.dtypes:
        return ("decode_all_e4m3",)
    if stage.serves:
        return ("decode_e4m3",) if stage.accepts.e4m3_cache else ("decode",)
    if stage.dq is ladder.DQ.SUMMED_IN_ORDER:
        return ("same_bits",)
    return ("e4m3",) if stage.accepts.e4m3_cache else HEADLINE_GROUPS


def is_model(case: Workload) -> bool:
    return group_of(case.name) in MODEL_GROUPS


def is_timed_on(stage: ladder.Stage, case: Workload) -> bool:
    """Serving stages get only paged cases, and training's shapes go to top or same-bits stages."""
    if stage.serves and not (case.page_size or stage.accepts.leaves):
        return False
    if group_of(case.name) == "options" and not stage.top:
        return False
    if group_of(case.name) in ("serve", "serve_e4m3", "decode_all_e4m3"):
        return stage.serves and case.accepted_by(stage)
    gives_same_bits = group_of(case.name) == "same_bits" and stage.splits_queries
    if is_model(case) and not (stage.top or gives_same_bits):
        return False
    return case.accepted_by(stage)


def first_for(stage: ladder.Stage) -> Workload:
    return next(case for case in GRID if group_of(case.name) in groups_for(stage))


def one_for_each_dim(mask: str) -> dict[int, str]:
    """The cases that a step is compared with its parent on, by head dim."""
    return {
        64: f"dense-b4-q4096-k4096-h32x32-d64-{mask}",
        128: f"dense-b4-q4096-k4096-h16x16-d128-{mask}",
    }


def is_headline(name: str) -> bool:
    return group_of(name) in HEADLINE_GROUPS


def unit_of(name: str) -> float:
    """From TFLOP/s to what a case is shown in. Decoding is bound by memory, so that is GB/s."""
    case = named(name)
    if not group_of(name).startswith("decode"):
        return 1.0
    cache_bytes = 2 * case.batch * case.seqlen_k * case.heads_kv * (case.head_dim + case.dim_v)
    return 1e3 * cache_bytes / case.flops()
