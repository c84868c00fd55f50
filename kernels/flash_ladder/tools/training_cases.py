"""Parity cases for what training adds: dropout, a learned bias or table, and the max logit."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from flash_ladder.tools.parity_case import ParityCase
from flash_oracle.conformance import Case

Named = Iterator[tuple[str, Case]]

_BASE = Case(333, 250, batch=3, heads=4, group=2, inputs="peaked", loss="both")
_PADDED = replace(_BASE, len_q=(333, 0, 70), len_k=(129, 9, 250), layout="padded", unused="nan")
_PACKED = replace(_PADDED, layout="packed", spare=3)


def _full_card(length: int) -> Case:
    """Enough heads that the lengths decide a tile's height, and that each CTA takes many tiles."""
    return replace(_BASE, batch=23, heads=12, group=3, len_q=length, len_k=length + 200)


def _dropout() -> Named:
    for dim in (64, 96, 128, 256):
        yield f"d{dim}", replace(_BASE, dim=dim, dropout=0.2, causal=dim != 96)
    for length in (120, 250, 380):
        yield f"full-card-{length}", replace(_full_card(length), dropout=0.1)
    yield "split", replace(_BASE, batch=1, len_q=3000, len_k=77, dropout=0.5)
    yield "packed", replace(_PACKED, dim=128, dropout=0.1, window=(90, 0))
    yield "nearly-all", replace(_BASE, dropout=0.999999)


def _bias() -> Named:
    """Hopper loads most of these in tiles. Rows of 250 keys do not start on 16 bytes."""
    shared = replace(_BASE, bias="shared_by_batch")
    for dim in (32, 96, 128, 256):
        yield f"d{dim}", replace(shared, dim=dim, causal=dim != 96)
    for length in (120, 250, 380):
        yield f"full-card-{length}", replace(_full_card(length), bias="shared_by_batch")
    yield "full-card-d128", replace(_full_card(200), dim=128, bias="shared_by_batch", causal=True)
    yield "window", replace(_BASE, len_q=700, len_k=704, bias="matrix", window=(130, 5))
    yield "split", replace(shared, batch=1, len_q=3000, len_k=80)
    yield "padded", replace(_PADDED, bias="shared_by_batch", dropout=0.1, causal=True)
    yield "packed", replace(_PACKED, bias="shared_by_batch")
    yield "masked", replace(shared, dim=128, mask_mod="holes")
    blocks = replace(shared, len_q=400, len_k=400, block_mask="documents")
    yield "blocks", replace(blocks, dim=128)
    # On Hopper, these dims give `sm80.table_gradient` the tiles that an A100 gets at dim 128.
    yield "d192v128", replace(shared, dim=192, dim_v=128, causal=True)
    yield "d192v128-blocks", replace(blocks, dim=192, dim_v=128)


def _learned() -> Named:
    yield "relative", replace(_BASE, dim=128, learned="relative", causal=True, dropout=0.1)
    yield "gates-and-bias", replace(_PADDED, learned="gates", bias="per_key")


def _max_logit() -> Named:
    yield "d128", replace(_BASE, dim=128, causal=True, return_max_logit=True)
    yield "full-card", replace(_full_card(250), len_k=200, causal=True, return_max_logit=True)
    yield "packed", replace(_PACKED, return_max_logit=True)


CASES = (
    *(
        ParityCase(f"{family.__name__[1:]}-{name}", case)
        for family in (_dropout, _bias, _learned, _max_logit)
        for name, case in family()
    ),
    ParityCase("bias-dropout-fp16", replace(_BASE, bias="minus_1e30", dropout=0.1), torch.float16),
)
