"""Top-k sparse attention: `key_indices` lists the keys that each query sees.

No two queries need have a key in common. But the heads of a GQA group share their token's list, so
they are the rows of a tile, and its columns are a run of that list. The producer gathers the keys
that those entries name, and the consumer hides the columns that name none:

    entry                           its row of K and V    its column of S
    a key that the token sees       gathered              kept
    -1, or outside the window       zeros                 -inf
    out of range                    zeros                 NaN, and it is reported
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flash_ladder.common.mask import Mask
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.bad_tables import ErrorLog
from flash_ladder.hardware import fragments
from flash_ladder.hardware.scalars import is_below, select

PADDING = -1


@dataclass(frozen=True)
class Scatter:
    """A backward's lists, and the scratch through which it adds to the keys that they name."""

    key_indices: cute.Tensor
    weights: cute.Tensor
    """P and dS, for two rounds: `(2, tokens, heads of a group, places)`."""
    dK_sum: cute.Tensor
    dV_sum: cute.Tensor
    """In fp32, shaped as K and V but with the head dim padded to a multiple of 16."""


@dataclass(frozen=True)
class KeyList:
    """One token's list for one KV head."""

    entries: cute.Tensor
    sequence: Int32
    keys: Int32
    """How many the sequence has."""
    first: Int32
    last: Int32
    """The ends of the token's window, within the sequence."""

    @staticmethod
    def of(lists: cute.Tensor, tile: Any, token: Int32, mask: Mask, row: Int32) -> "KeyList":
        """The list of a work tile's token, which the mask knows as `row`."""
        q: SeqlenInfo = tile.q
        window = cutlass.max(mask.first(row), 0), mask.last(row)
        entries = q.matrix(lists, tile.head_kv)[token, None]
        return KeyList(entries, tile.sequence, tile.k.length, *window)

    @cute.jit
    def read(self, place: Int32) -> "Entry":
        """Start reading the entry at that place. Nothing here waits for it."""
        key = Int32(PADDING)
        if place < cute.size(self.entries):
            key = self.entries[place]
        return Entry(self, key)


@dataclass(frozen=True)
class Entry:
    """The entry that one lane has read."""

    list: KeyList
    key: Int32

    @property
    def is_seen(self) -> Boolean:
        return (self.key >= self.list.first) & (self.key <= self.list.last)

    @property
    def is_bad(self) -> Boolean:
        return (self.key != PADDING) & ~is_below(self.key, self.list.keys)

    def report(self, log: ErrorLog) -> None:
        log.report_if(self.is_bad, "key_indices", self.list.sequence, self.key)


@dataclass(frozen=True)
class ListedMask:
    """Takes the place of a `Mask`. Lane `i` has the entries of columns `i`, `i + 32` and so on."""

    entries: list[Entry]

    @cute.jit
    def apply(self, S: cute.Tensor, row: Int32, column: Int32, hidden: float = -math.inf) -> None:
        """Hide the columns that name no key. A bad entry spoils every row, as they all list it."""
        if cute.arch.vote_any_sync(_any(~entry.is_seen for entry in self.entries)):
            is_spoilt = cute.arch.vote_any_sync(_any(entry.is_bad for entry in self.entries))
            self._hide(S, select(is_spoilt, Float32(math.nan), Float32(hidden)))

    def _hide(self, S: cute.Tensor, value: Float32) -> None:
        ballots = (cute.arch.vote_ballot_sync(entry.is_seen) for entry in self.entries)
        seen = [ballot >> fragments.first_column() for ballot in ballots]
        for r, c in itertools.product(*map(range, fragments.shape(S))):
            block, bit = divmod(fragments.column_offset(c), 32)
            S[r, c] = select(seen[block] >> bit & 1 != 0, S[r, c], value)


def _any(flags: Iterable[Boolean]) -> Boolean:
    return functools.reduce(operator.or_, flags)
