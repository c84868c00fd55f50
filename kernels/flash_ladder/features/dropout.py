"""Dropout: zero some of P, by random numbers that are computed again wherever they are needed.

No mask is stored. Each pair's 16-bit sample comes from Philox, a counter-based generator: it
scrambles the pair's indices under a key, so the backward finds the forward's samples in any order.
`flash_oracle.dropout` is the same in torch, and has the recipe.

One call of Philox gives the samples of queries `{i, i + 8}` and keys `{j, j + 8}`. A thread holds
such a four whether its fragment is of P or of P's transpose:

    column    0  1 ...  8  9
    row 0     a  b      a  b          a, b: the two calls for a block of 16 by 16
    row 8     a  b      a  b

The kept weights are not scaled up one by one. O and dV are, once, at the end.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, Uint64, cute

from flash_ladder.hardware import fragments

MULTIPLIER, KEY_STEP, ROUNDS = 0xD256D193, 0x9E3779B9, 7


def philox(x: Uint32, y: Uint32, key: Uint32) -> tuple[Uint32, Uint32]:
    """Philox2x32-7 (Salmon et al., 2011). A round is one wide multiply and one three-way XOR."""
    for _ in range(ROUNDS):
        product = Uint64(x) * Uint64(MULTIPLIER)
        x, y = Uint32(product >> 32) ^ key ^ y, Uint32(product)
        key += Uint32(KEY_STEP)
    return x, y


@dataclass(frozen=True)
class Dropout:
    """A call's dropout, and the indices of the fragment that it will be applied to next."""

    seed: cute.Tensor
    """It lies in global memory, so that each replay of a CUDA graph can have another.

    If the call is one rank's share of a larger one, two more numbers follow it: those of the
    share's first sequence and first head.
    """
    least_kept: Int32
    """A weight is kept if its sample is at least this."""
    kept_scale: Float32
    """`1 / (1 - dropout)`."""
    philox_key: Uint32 | None = None
    query: Int32 | None = None
    key: Int32 | None = None
    """The fragment's first query and first key, which are multiples of 16."""
    transposed: cutlass.Constexpr[bool] = False

    def at(self, **place: Any) -> "Dropout":
        """A copy that knows those indices. It takes the same ones as `score_mod.Mods`."""
        known = {name: place[name] for name in place.keys() & {"query", "key", "transposed"}}
        if "head" in place:
            known["philox_key"] = self._key_for(place["sequence"], place["head"])
        return replace(self, **known)

    def _key_for(self, sequence: Int32, head: Int32) -> Uint32:
        seed, is_share = Uint64(self.seed[0]), Int32(cute.size(self.seed) > 1)
        sequence += is_share * Int32(self.seed[is_share])
        head += is_share * Int32(self.seed[2 * is_share])
        return philox(*philox(Uint32(seed), Uint32(seed >> 32), Uint32(sequence)), Uint32(head))[0]

    def keeps(self, like: cute.Tensor) -> Iterator[tuple[tuple[int, int], Boolean]]:
        """Yield each element of a fragment, and whether it is kept."""
        rows, columns = fragments.shape(like)
        # With 16 zeros below it, the bar can be held against the upper half of a word as it is.
        bar = Uint32(self.least_kept) << 16
        firsts = (c for c in range(columns) if c % 4 < 2)
        for c, r in itertools.product(firsts, range(0, rows, 2)):
            down, across = fragments.row(r), fragments.first_column() + fragments.column_offset(c)
            i, j = (across, down) if self.transposed else (down, across)
            words = philox(Uint32(self.query + i), Uint32(self.key + j), self.philox_key)
            for later_i, later_j in itertools.product((0, 1), repeat=2):
                sample = words[later_i] if later_j else words[later_i] << 16
                below, beside = (later_j, later_i) if self.transposed else (later_i, later_j)
                yield (r + below, c + 2 * beside), sample >= bar
