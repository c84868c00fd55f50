"""A CTA pair's MMA in torch, and the table in which chapters 20 and 21 add up their counts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from course.attempts import FormError
from course.text import Text, table
from flash_ladder.sm100.tmem_map import LANES

BYTES_A_CYCLE = 128
"""What an SM's shared memory can move: a word from each of its 32 banks."""
FLOPS_A_CYCLE = 8192


def mma(A: Sequence[Tensor], B: Sequence[Tensor]) -> list[Tensor]:
    """What `A @ B.T` leaves in each CTA's TMEM, given each CTA's half of A's and of B's rows.

    If a CTA has only 64 rows, the right half of their columns goes to its last 64 lanes.
    """
    for name, halves in ("A", A), ("B", B):
        if len(halves) != 2 or halves[0].shape != halves[1].shape:
            raise FormError(f"the MMA's {name} must be two tiles of one shape, one for each CTA")
    if len(A[0]) not in (LANES // 2, LANES):
        raise FormError(f"a CTA's A must have 64 or 128 rows, and this has {len(A[0])}")
    results = [rows @ torch.cat(list(B)).T for rows in A]
    return [D if len(D) == LANES else torch.cat(D.chunk(2, dim=1)) for D in results]


def traffic(counts: Mapping[str, Mapping[str, int]], flops: int) -> Text:
    """Each count's bytes for one step of one SM, and their cycles beside those of its GEMMs."""
    columns = list(counts.values())
    totals = [sum(column.values()) for column in columns]
    rows = [[what, *(f"{column[what] / 1024:g} KB" for column in columns)] for what in columns[0]]
    rows += [
        ["**In all**", *(f"**{total / 1024:g} KB**" for total in totals)],
        ["Cycles of shared memory", *(f"{total // BYTES_A_CYCLE:,}" for total in totals)],
        ["Cycles of GEMM", *(f"{flops // FLOPS_A_CYCLE:,}" for _ in totals)],
    ]
    caption = "*Counted from the tile shapes and published rates. Not measured.*"
    return table(["One step of one SM", *counts], rows, caption)
