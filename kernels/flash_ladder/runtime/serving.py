"""Size a serving call's grid and scratch. The device makes the plan itself (`features.stream_k`).

Only shapes are used, never lengths, so one captured CUDA graph serves any batch of those shapes.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from flash_ladder import ladder
from flash_ladder.abi import (
    CUT_WORDS,
    INVARIANT_KEYS,
    PARTIAL_STATE,
    TOO_LONG,
    CacheScalars,
    Spec,
)
from flash_ladder.runtime import splitting
from flash_ladder.runtime.shapes import MOST_ROWS, Meta

TMA_KEYS = 16
"""TMA loads a cache in blocks of this many keys, so a page must hold whole blocks."""

_GANG = 4
_LISTED_ROWS = 64
_LEAST_KEYS = 128  # the fewest that are worth a share of their own
_MERGE_KEYS = 384  # the combine kernel takes as long as a tile of this many
_MOST_INVARIANT_BYTES = 128 << 20
_NO_LIMIT = 2**30


class Layout(NamedTuple):
    scalars: CacheScalars
    """The kernel's numbers, with no addresses yet."""
    partials_offset: int
    """The scratch holds the cuts, and from this byte on the partial results."""
    scratch_floats: int


@dataclass(frozen=True)
class Serving:
    pages: int
    """How many pages each sequence has, or 0 with no page table."""
    page_size: int
    capacity: int
    sequences: int
    heads_kv: int
    rows: int
    """The most packed rows that a sequence can have: its queries, times the heads of a group."""
    all_rows: int
    rows_are_known: bool
    may_split: bool
    listed: int | None = None
    """With `key_indices`, the length of a list. Each token's rows are padded to whole tiles."""

    @property
    def keys(self) -> int:
        """The most keys that a tile can have."""
        return self.capacity if self.listed is None else self.listed

    @staticmethod
    def of(q: Meta, k: Meta, tables: dict[str, Meta], batch: int, num_splits: int) -> "Serving":
        pages, page_size, capacity = 0, 1, k.shape[-3]
        if table := tables.get("page_table"):
            pages, page_size, capacity = table.shape[1], k.shape[1], table.shape[1] * k.shape[1]
        group = q.shape[-2] // k.shape[-2]
        listed = tables["key_indices"].shape[-1] if "key_indices" in tables else None
        if listed is not None:
            group = math.ceil(group / _LISTED_ROWS) * _LISTED_ROWS
        all_rows = q.shape[:-2].numel() * group
        if max(all_rows, capacity) >= MOST_ROWS:
            raise ValueError(
                f"a KV head has {all_rows} queries, and a sequence room for {capacity} keys: "
                f"both must be under {MOST_ROWS}"
            )
        is_known = not tables.keys() & {"cu_seqlens_q", "seqused_q"}
        queries = q.shape[-3] * group, all_rows, is_known, num_splits != 1
        return Serving(pages, page_size, capacity, batch, k.shape[-2], *queries, listed)


def has_odd_pages(k: Meta, tables: dict[str, Meta]) -> bool:
    """Whether a block that TMA would load may straddle two pages."""
    table = tables.get("page_table")
    return table is not None and table.shape[1] > 1 and k.shape[1] % TMA_KEYS != 0


@functools.lru_cache(maxsize=1024)
def layout(call: Serving, spec: Spec, sm_count: int) -> Layout:
    if ladder.STAGES[spec.kernel].hardware.uses_wgmma and _is_short(call, sm_count):
        call = replace(call, may_split=False)  # on warp MMA, the warps of a CTA split keys too
    return for_tiles(call, spec, *splitting.tiles_and_ctas(spec, sm_count))


def _is_short(call: Serving, sm_count: int) -> bool:
    """Whether no tile can be so long, beside an SM's other work, that splitting it would pay."""
    least_tiles = call.sequences * call.heads_kv // sm_count
    return call.keys <= _MERGE_KEYS + least_tiles * _LEAST_KEYS


def for_tiles(call: Serving, spec: Spec, tile_q: int, tile_k: int, ctas: int) -> Layout:
    """The same, for a kernel with these tiles, of which the card runs `ctas` CTAs at once."""
    is_invariant = "batch_invariant" in spec.traits
    unit = INVARIANT_KEYS if is_invariant else tile_k
    tiles = math.ceil(call.rows / tile_q) if call.rows_are_known else 1
    gang = math.gcd(_GANG, call.heads_kv * tiles, ctas)

    has_teams = call.may_split and not ladder.STAGES[spec.kernel].hardware.uses_wgmma
    kept_rows = tile_q if is_invariant or has_teams else 0
    slot_rows, row_floats = min(call.rows, tile_q), spec.head_dim_v + PARTIAL_STATE
    most_tiles = call.heads_kv * (call.sequences + call.all_rows // tile_q)
    most_units = most_tiles * math.ceil(call.keys / unit)
    longest_line, later_slots = _NO_LIMIT, ctas
    if is_invariant:  # any unit on the line may need a slot
        fitting = _MOST_INVARIANT_BYTES // (4 * row_floats * slot_rows)
        later_slots = min(most_units, fitting)
        longest_line = later_slots // gang
        if call.capacity <= unit:  # no tile can be cut, so no slot is ever used
            longest_line, later_slots = _NO_LIMIT, 0
    slots = ctas + later_slots if call.may_split else 0

    scalars = CacheScalars(
        pages=call.pages,
        page_size=call.page_size,
        capacity=call.capacity,
        ctas=ctas,
        gang=gang,
        least_share=math.ceil(_LEAST_KEYS / unit),
        may_queue=int(call.rows > tile_q or most_units >= TOO_LONG),
        longest_line=longest_line if call.may_split else 0,
        kept_rows=kept_rows,
        slot_rows=slot_rows,
    )
    cuts = ctas * CUT_WORDS
    return Layout(scalars, 4 * cuts, cuts + (ctas * kept_rows + slots * slot_rows) * row_floats)
