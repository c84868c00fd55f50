"""Choose a serving call's split-KV on the host. The device's half is `sm120.work`.

Only shapes are used, never lengths, so one captured CUDA graph serves a cache as it grows.
"""

from dataclasses import dataclass
from typing import NamedTuple

from flash_ladder import cards
from flash_ladder.abi import NULL, CacheScalars
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime.options import MOST_SPLITS
from flash_ladder.runtime.shapes import MOST_ROWS, Meta

_TILE_Q = 64
_LEAST_KEYS = 256  # the fewest keys that are worth a split of their own, or teams
_LEAST_STEPS = 8


class Parts(NamedTuple):
    splits: int
    least_steps: int
    teams: int

    @property
    def total(self) -> int:
        return self.splits * self.teams


@dataclass(frozen=True)
class Serving:
    pages: int
    """How many pages each sequence has, or 0 with no page table."""
    page_shift: int
    capacity: int
    sequences: int
    heads_kv: int
    rows: int
    """The packed rows of a typical sequence: one for each query and each head of a GQA group."""
    keys: int
    """The most keys that a typical sequence can have."""
    num_splits: int
    """The caller's number of splits, or 0 to choose one here."""

    @staticmethod
    def of(q: Meta, k: Meta, tables: dict[str, Meta], batch: int, num_splits: int) -> "Serving":
        pages, page_size, capacity = 0, 1, k.shape[-3]
        if table := tables.get("page_table"):
            pages, page_size, capacity = table.shape[1], k.shape[1], table.shape[1] * k.shape[1]
            if page_size < 16 or page_size & (page_size - 1):
                raise UnsupportedError(
                    f"k has pages of {page_size} keys, and the kernels need a power of two from 16"
                )
        rows = q.shape[:-2].numel() * q.shape[-2] // k.shape[-2]
        if max(rows, capacity) >= MOST_ROWS:
            raise ValueError(
                f"a KV head has {rows} queries, and a sequence room for {capacity} keys: "
                f"both must be under {MOST_ROWS}"
            )
        sequences = max(batch, 1)
        keys = capacity // sequences if "cu_seqlens_k" in tables else capacity
        sizes = pages, page_size.bit_length() - 1, capacity, sequences, k.shape[-2]
        return Serving(*sizes, -(-rows // sequences), keys, num_splits)

    def parts(self, arch: str, sm_count: int) -> Parts:
        """As many splits as fill the card once, if the cache were full."""
        if self.num_splits == 1:  # teams would split the keys too, in a way that follows the batch
            return Parts(1, 1, teams=1)
        teams = (
            1 if self.keys < _LEAST_KEYS else 4 if self.rows <= 16 else 2 if self.rows <= 32 else 1
        )
        if self.num_splits:
            return Parts(self.num_splits, 1, teams)
        tiles = self.sequences * self.heads_kv * -(-self.rows * teams // _TILE_Q)
        at_once = sm_count * (cards.shared_limit(arch) // (99 * 1024))
        splits = min(at_once // max(tiles, 1), self.keys // _LEAST_KEYS, MOST_SPLITS)
        return Parts(max(splits, 1), _LEAST_STEPS, teams)

    def scalars(self, parts: Parts) -> CacheScalars:
        """The kernel's numbers, with no addresses yet."""
        sizes = {"pages": self.pages, "page_shift": self.page_shift, "capacity": self.capacity}
        return CacheScalars(NULL, NULL, NULL, **sizes, **parts._asdict())
