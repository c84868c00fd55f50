"""Parity cases for wide heads, latent attention, and lists of keys."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from flash_ladder.tools import modded
from flash_ladder.tools.parity_case import ParityCase
from flash_oracle.conformance import Case

Named = Iterator[tuple[str, Case]]

_WIDE = Case(333, 250, batch=2, heads=4, group=2, dim=512, inputs="peaked", loss="both")
_PACKED = replace(_WIDE, len_q=(200, 0, 70, 1), len_k=(129, 9, 0, 250), layout="packed")
_PACKED = replace(_PACKED, unused="nan", spare=3)
_SINK = (-math.inf, 0.0, 5.0, 60.0)

_LENGTHS = (0, 1, 15, 17, 33, 129, 1000, 5000)
_LATENT = Case(1, _LENGTHS, heads=16, group=16, dim=576, dim_v=512, latent=True, inputs="peaked")
_LATENT = replace(_LATENT, layout="paged", page_size=64, unused="nan", wild_table=True, causal=True)


def _heads(case: Case, heads: int) -> Case:
    return replace(case, heads=heads, group=heads)


def _wide() -> Named:
    yield "full", _WIDE
    yield "causal", replace(_WIDE, causal=True)
    yield "one-key", replace(_WIDE, len_q=129, len_k=1)
    yield "one-query", replace(_WIDE, len_q=1, len_k=777, view="unaligned")
    yield "window", replace(_WIDE, len_q=700, len_k=650, window=(127, 5), view="heads_first")
    yield "many-tiles", replace(_WIDE, batch=3, heads=8, len_q=900, len_k=900, causal=True)
    yield "split", replace(_WIDE, batch=1, len_q=150, len_k=5000, inputs="rising_steeply")
    yield "packed", replace(_PACKED, causal=True)
    yield "softcap-sink", replace(_PACKED, layout="padded", softcap=5.0, sink=_SINK)
    for dim, dim_v in ((300, 300), (64, 512), (448, 40)):
        yield f"d{dim}v{dim_v}", replace(_WIDE, dim=dim, dim_v=dim_v, causal=True, view="sliced")
    paged = replace(_LATENT, heads=8, group=4, dim=512, dim_v=None, latent=False)
    yield "paged", paged
    yield "paged-e4m3", replace(paged, e4m3_cache=True, descale="per_head")


def _latent() -> Named:
    for heads in (8, 16, 40, 128):
        yield f"{heads}-heads", _heads(_LATENT, heads)
    yield "2-queries", replace(_LATENT, len_q=2)
    yield "3-queries-128-heads", replace(_heads(_LATENT, 128), len_q=3)
    yield "equal-lengths", replace(_heads(_LATENT, 128), batch=130, len_k=300)
    yield "pages-of-5", replace(_heads(_LATENT, 128), page_size=5)
    yield "mixed", replace(_LATENT, len_q=(0, 1, 1, 7, 0, 100, 1, 300), layout="packed_paged")
    yield "window", replace(_LATENT, len_q=9, window=(200, 0), evicted=True)
    for heads in (16, 128):
        yield f"e4m3-{heads}-heads", replace(_heads(_LATENT, heads), e4m3_cache=True)
    yield "training", replace(_WIDE, group=4, dim=576, dim_v=512, latent=True, causal=True)


def _sparse() -> Named:
    plain = replace(_WIDE, len_q=40, len_k=700, dim=128, key_indices="holes")
    yield "d128", plain
    yield "window", replace(plain, key_indices="top_256", window=(300, 0), view="heads_first")
    yield "packed", replace(_PACKED, dim=128, key_indices="top_37", softcap=5.0, sink=_SINK)
    yield "d200v72", replace(plain, dim=200, dim_v=72, heads=160, group=160, len_q=3)
    yield "d512", replace(plain, dim=512, key_indices="repeats")
    latent = replace(_heads(plain, 128), dim=576, dim_v=512, latent=True, key_indices="top_2048")
    yield "latent", replace(latent, len_q=3, len_k=3000, causal=True)
    yield "latent-two-rounds", replace(latent, batch=1, len_q=300, len_k=2100)
    for size in (64, 5):
        decoding = replace(_heads(_LATENT, 128), key_indices="top_2048", page_size=size)
        yield f"pages-of-{size}", decoding


CASES = (
    *(
        ParityCase(f"{family.__name__[1:]}-{name}", case)
        for family in (_wide, _latent, _sparse)
        for name, case in family()
    ),
    ParityCase("wide-fp16", replace(_WIDE, causal=True), torch.float16),
    ParityCase("wide-alibi", replace(_WIDE, causal=True), mods=modded.alibi),
)
