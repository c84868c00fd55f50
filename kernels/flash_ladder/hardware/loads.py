"""Copy a tile from global to shared memory, 16 bytes a thread, with all of a CTA's threads.

Whatever lies outside the matrix arrives as zeros. That is how a kernel takes any length and any
head dim, and why NaN in unused rows never reaches it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, cpasync


class _Share(NamedTuple):
    """One thread's pieces of a tile."""

    copy: cute.ThrCopy
    source: cute.Tensor
    target: cute.Tensor
    inside: cute.Tensor
    """For each piece, whether it lies inside the matrix."""


@dataclass(frozen=True)
class Loader:
    """Loads tiles with all `threads` of the CTA, each of which must make every call."""

    threads: cutlass.Constexpr[int]

    def copy(self, matrix: cute.Tensor, row: Int32, tile: cute.Tensor) -> None:
        """Load the tile at `row` the plain way: into registers, and from there to shared memory."""
        mine = self._share(CopyUniversalOp(), matrix, (row, 0), tile)
        assert mine.copy.size == self.threads
        registers = cute.make_rmem_tensor(mine.target.shape, tile.element_type)
        registers.fill(0.0)
        cute.copy(mine.copy, mine.source, registers, pred=mine.inside)
        cute.copy(mine.copy, registers, mine.target)

    @cute.jit
    def start(
        self, matrix: cute.Tensor, row: Int32, tile: cute.Tensor, column: Int32 | int = 0
    ) -> None:
        """Start a `cp.async` of a tile straight into shared memory. `finish` waits for it."""
        mine = self._share(cpasync.CopyG2SOp(LoadCacheMode.GLOBAL), matrix, (row, column), tile)
        # A small tile has work for only some of the threads.
        if mine.copy.size == self.threads or cute.arch.thread_idx()[0] < mine.copy.size:
            cute.copy(mine.copy, mine.source, mine.target, pred=mine.inside)

    def finish(self) -> None:
        """Wait for every copy that any thread has started, and for every warp to get here."""
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()

    def _share(
        self,
        op: cute.atom.CopyOp,
        matrix: cute.Tensor,
        coord: tuple[Int32, Int32 | int],
        tile: cute.Tensor,
    ) -> _Share:
        """This thread's pieces. A block of threads, `down` by `across`, steps over the tile."""
        rows, columns = (cute.size(tile, mode=[i]) for i in range(2))
        piece = 128 // tile.element_type.width
        across = math.gcd(columns // piece, self.threads, 8 if rows >= 16 else 32)  # a power of two
        down = math.gcd(self.threads // across, rows)
        atom = cute.make_copy_atom(op, tile.element_type, num_bits_per_copy=128)
        block = cute.make_ordered_layout((down, across), order=(1, 0))
        thread = cute.arch.thread_idx()[0]
        copy = cute.make_tiled_copy_tv(atom, block, cute.make_layout((1, piece))).get_slice(thread)

        rows_left = matrix.shape[0] - coord[0] - (thread >> across.bit_length() - 1)
        columns_left = matrix.shape[1] - coord[1] - piece * (thread & across - 1)
        inside = cute.make_rmem_tensor((1, rows // down, columns // (piece * across)), Boolean)
        for i, j in itertools.product(*map(range, inside.shape[1:])):
            inside[0, i, j] = (i * down < rows_left) & (j * across * piece < columns_left)

        first = cute.domain_offset(coord, matrix).iterator.align(16)
        source = cute.make_tensor(first, cute.make_layout((rows, columns), stride=matrix.stride))
        return _Share(copy, copy.partition_S(source), copy.partition_D(tile), inside)
