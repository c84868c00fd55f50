"""The arguments of a serving stage: a forward, how its KV cache is stored, and its scratch."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import Divisor
from flash_ladder.hardware.scalars import global_array


@dataclass(frozen=True)
class Table:
    """A matrix in global memory with a row for each sequence, which the caller may leave out."""

    address: Int64
    width: Int32

    def at(self, sequence: Int32, column: Int32) -> Int64:
        """The address of an entry. Each has four bytes."""
        return self.address + 4 * (Int64(sequence) * self.width + column)

    def read(self, dtype: type[cutlass.Numeric], sequence: Int32, column: Int32) -> cutlass.Numeric:
        return global_array(dtype, self.at(sequence, column))[0]

    @cute.jit
    def factor(self, sequence: Int32, column: Int32) -> Float32:
        """The entry, or 1 if there is no table."""
        value = Float32(1.0)
        if self.address != 0:
            value = self.read(Float32, sequence, column)
        return value


@dataclass(frozen=True)
class Grid:
    """What the host tells the scheduler, from shapes alone. See `features.stream_k`."""

    ctas: Int32
    gang: Int32
    """How many neighbouring CTAs take the same keys of different tiles."""
    least_share: Int32
    """The fewest units of keys that are worth a share of their own."""
    may_queue: Int32
    """0 if every sequence is sure to go on the line, which spares the plan a pass over them."""
    longest_line: Int32
    """The most units that the line may have. With 0, no tile is ever split."""


@dataclass(frozen=True)
class Scratch:
    """Global memory through which CTAs pass on unfinished rows. It need not be cleared."""

    cuts: Int64
    """The address of a `split_kv.Cut` for each CTA."""
    partials: Int64
    """The address of the rows, each a `split_kv.Partial`. First come those that CTAs keep."""
    kept_rows: Int32
    """How many rows each CTA keeps for its own use."""
    slot_rows: Int32
    """How many rows a slot has. A slot holds one split's results until they are combined."""


@dataclass(frozen=True)
class Serving:
    forward: Forward
    """With a page table, K and V have a page where they would have a batch entry.

    Beside a 16-bit Q, an e4m3 cache is typed as 16-bit too, and so half as wide: TMA and `ldmatrix`
    only move its bytes.
    """
    batch: Int32
    group: Divisor
    page_table: Table
    page_size: Divisor
    k_descale: Table
    v_descale: Table
    grid: Grid
    scratch: Scratch
