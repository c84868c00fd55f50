"""What Hopper's stages for wide heads share: three consumer warpgroups with two jobs.

A 64 by 512 sum in fp32 is half of an SM's registers, so no warpgroup can hold it. Two *sum*
warpgroups hold half of its columns each, and do nothing but add to them. A *score* warpgroup
computes S and what follows from it, and hands that to both through shared memory.

    warpgroup     registers   holds
    0  producer    24 or 40
    1  score      168 or 152  S, and most of the resident tile
    2  sum           160      the left half of O, or of a gradient
    3  sum           160      the right half
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.hardware import copy, fragments, row_gather, smem, wgmma
from flash_ladder.hardware.copy import Line
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import STRIP, rows_of, transposed
from flash_ladder.hardware.store_channel import StoreChannel

THREADS = 4 * wgmma.THREADS
MOST_SUMMED = 512  # columns

_SUM_REGISTERS = 160  # ptxas keeps 26 registers out of WGMMA's reach


def warp() -> Int32:
    """This warp's number within its warpgroup."""
    return cute.arch.warp_idx() & 3


def meet(threads: int = wgmma.THREADS) -> None:
    """Wait for the other warps of this warpgroup, or of that many threads. A CTA has one such."""
    cute.arch.barrier(barrier_id=1, number_of_threads=threads)


def wait_for_copies(threads: int = wgmma.THREADS) -> None:
    """`meet`, once WGMMA can read all that this thread has copied by `cp.async`."""
    cute.arch.inline_ptx("cp.async.wait_all;")
    cute.arch.fence_view_async_shared()
    meet(threads)


def halves(width: int) -> list[range]:
    """The columns that each sum warpgroup holds. A single strip is not shared."""
    width = min(width, MOST_SUMMED)
    middle = -(-width // (2 * STRIP)) * STRIP
    return [half for half in (range(middle), range(middle, width)) if half]


@cute.jit
def take_roles(
    produce: Callable[[], None],
    score: Callable[[], None],
    add: Callable[[range], None],
    width: int,
    producer_registers: int,
) -> None:
    """Every thread: take its warpgroup's registers, and do its job. The sum has that width."""
    group, columns = cute.arch.warp_idx() >> 2, halves(width)
    if group == 0:
        cute.arch.setmaxregister_decrease(producer_registers)
        produce()
    elif group == 1:
        cute.arch.setmaxregister_increase(512 - 2 * _SUM_REGISTERS - producer_registers)
        score()
    elif group == 2:
        cute.arch.setmaxregister_increase(_SUM_REGISTERS)
        add(columns[0])
    elif cutlass.const_expr(len(columns) == 2):
        cute.arch.setmaxregister_increase(_SUM_REGISTERS)
        add(columns[1])


@dataclass(frozen=True)
class Resident:
    """The score warpgroup's 64 rows of Q, or the like: in registers, as far as they fit.

    WGMMA reads a left operand in shared memory anew for every tile of keys. With only 32 keys in
    a tile, that is twice as many bytes as the keys themselves.
    """

    held: cute.Tensor | None
    """The first columns, as a fragment."""
    stored: cute.Tensor | None
    """The others, in shared memory."""

    @staticmethod
    def allocate(cfg: Config, columns: int) -> cute.Tensor | None:
        """Room for the columns that are not held, if there are any."""
        shape = wgmma.ROWS, columns
        return smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, shape)) if columns > 0 else None

    @staticmethod
    def load(lines: list[Line], held: int, stored: cute.Tensor | None) -> "Resident":
        """Start loading this thread's two rows. `wait_for_copies` must follow."""
        if stored is not None:
            for r, line in enumerate(lines):
                row_gather.load_line(line, held, stored, WARP_ROWS * warp() + fragments.row(r))
        return Resident(copy.load_lines(lines, held) if held else None, stored)

    def gemm(self, S: cute.Tensor, streamed: cute.Tensor) -> None:
        """Start `S = self @ streamed.T`."""
        first = 0
        for part in (self.held, self.stored):
            if part is not None:
                is_held = part is self.held
                width = fragments.tile_shape(part)[1] if is_held else cute.size(part, mode=[1])
                columns = smem.strips(streamed, first // STRIP, width // STRIP)
                wgmma.gemm(S, part, columns, accumulate=first > 0)
                first += width


@dataclass(frozen=True)
class Handover:
    """Passes P or dS to the sum warpgroups, and with it up to two numbers for each row."""

    channel: StoreChannel

    @staticmethod
    def open(cfg: Config, columns: int, width: int) -> "Handover":
        """For tiles of that many columns, which go into a sum of that width."""
        strip = smem.widest_strip(cfg.dtype, columns)
        tiles = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (wgmma.ROWS, columns, 2), strip))
        numbers = smem.allocate(Float32, cute.make_layout((4, wgmma.THREADS // 4, 2)))
        warps = {"producer_warps": 4, "consumer_warps": 4 * len(halves(width))}
        return Handover(StoreChannel.open(tiles, numbers, **warps))

    def write(self, n: Int32, weights: cute.Tensor | None, numbers: cute.Tensor | None) -> None:
        """Score warp: wait for a slot, and store its rows there. `commit` then hands them over."""
        self.channel.acquire(n)
        if numbers is not None:
            cute.autovec_copy(numbers, self._numbers(n, cute.size(numbers)))
        if weights is not None:
            mine = rows_of(self.channel.tiles(n)[0], WARP_ROWS, warp())
            copy.store(weights, mine, by=copy.stmatrix)

    def commit(self, n: Int32) -> None:
        self.channel.commit(n)

    def wait(self, n: Int32) -> None:
        """Sum warp: wait for step `n`. The score warps have little time to spare, so we fence."""
        self.channel.wait(n)
        cute.arch.fence_view_async_shared()

    def numbers(self, n: Int32, count: int) -> cute.Tensor:
        """Sum warp: read the numbers of this thread's rows."""
        numbers = cute.make_rmem_tensor(count, Float32)
        cute.autovec_copy(self._numbers(n, count), numbers)
        return numbers

    def add(self, n: Int32, total: cute.Tensor, streamed: cute.Tensor, columns: range) -> None:
        """Sum warp: `total += weights @ streamed`, in those columns. It releases step `n`."""
        weights = self.channel.tiles(n)[0]
        # One instruction may name only as many registers as a thread has at launch, which is 128.
        for first in range(0, len(columns), 2 * STRIP):
            width = min(len(columns) - first, 2 * STRIP)
            mine = smem.strips(streamed, columns[first] // STRIP, width // STRIP)
            part = fragments.columns_from(total, first, width)
            wgmma.gemm(part, weights, transposed(mine), accumulate=True)
        wgmma.wait()
        self.release(n)

    def release(self, n: Int32) -> None:
        self.channel.release(n)

    def _numbers(self, n: Int32, count: int) -> cute.Tensor:
        quad = cute.arch.thread_idx()[0] >> 2 & wgmma.THREADS // 4 - 1
        return cute.make_tensor(self.channel.tiles(n)[1][None, quad].iterator, count)
