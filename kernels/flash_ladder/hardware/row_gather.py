"""Load a tile whose every row has an address of its own, with one warp's `cp.async`.

TMA copies boxes, and is slow if each is a single row. Here each lane works out the address of one
row in 32. Then each *team* of eight lanes copies its members' rows one after another, and gets each
address by a shuffle. The tile ends up swizzled just as TMA would have left it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flash_ladder.hardware import mbarrier, smem
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.copy import Line
from flash_ladder.hardware.scalars import TileCoord, quotient, select

_STRIP, _PIECE = 128, 16  # bytes: of a swizzled row, and of one lane's copy
_WITHIN_TEAM = (32 - 8) << 8 | 31  # makes a shuffle number the lanes of each team from 0


def my_row() -> Int32:
    """Which of 32 rows this lane looks up. The four teams copy four neighbouring rows at a time."""
    lane = cute.arch.lane_idx()
    return 4 * (lane & 7) + quotient(lane, 8)


class Row(NamedTuple):
    offset: Int64
    """In bytes, from the tensor's first element."""
    exists: Boolean
    """If not, the row loads as zeros, and nothing is read."""

    @staticmethod
    def of(tensor: cute.Tensor, coord: TileCoord, exists: Boolean) -> "Row":
        steps = (Int64(i) * tensor.stride[mode] for i, mode in zip(coord, (0, 2, 3), strict=True))
        return Row(sum(steps) * (tensor.element_type.width // 8), exists)


class Rows(Protocol):
    """What `RowGather` takes in place of a tile coordinate."""

    def row(self, tensor: cute.Tensor, block: int) -> Row:
        """Where in the tensor this lane's row of the tile lies: row `32 * block + my_row()`."""


@dataclass(frozen=True)
class RowGather:
    """Takes the place of a `TensorMap` in a `GatherChannel`."""

    tensor: cute.Tensor
    tile_shape: cutlass.Constexpr[tuple[int, int]]
    warps: cutlass.Constexpr[int] = field(default=1, repr=False)  # reprs name the kernel
    """How many producer warps share each tile. Each takes a block of a multiple of 8 rows."""

    def allocate(self, tiles: int) -> cute.Tensor:
        dtype = self.tensor.element_type
        return smem.allocate(dtype, smem.swizzled(dtype, (*self.tile_shape, tiles)))

    @property
    def first_row(self) -> Int32 | int:
        """Where this warp's block starts. The warps that share a tile must be neighbours."""
        height = self.tile_shape[0] // self.warps
        return 0 if self.warps == 1 else height * (cute.arch.warp_idx() % self.warps)

    def load(self, rows: Rows, buffer: cute.Tensor) -> None:
        """One warp: start the copies of its block of a tile, whose rows `rows` numbers from 0."""
        height, size = self.tile_shape[0], self.tensor.element_type.width // 8
        row_bytes, lane = self.tensor.shape[1] * size, cute.arch.lane_idx()
        down, across = quotient(lane, 8), _PIECE * (lane & 7)
        first = self.tensor.iterator.toint() + across
        for top in range(0, height // self.warps, 4):
            member = top % 32 // 4
            if member == 0:
                mine = rows.row(self.tensor, top // 32)
                existing = cute.arch.vote_ballot_sync(mine.exists) >> 8 * down
            offset = cute.arch.shuffle_sync(mine.offset, member, mask_and_clamp=_WITHIN_TEAM)
            swizzled = across ^ _PIECE * (top % 8 + down)
            target = buffer.iterator.toint() + _STRIP * (self.first_row + top + down) + swizzled
            for start in range(0, self.tile_shape[1] * size, _STRIP):
                exists = (existing & 1 << member) != 0
                if start + _STRIP > row_bytes:
                    exists &= start + across < row_bytes
                _copy(first + offset + start, target + start * height, exists)


def load_line(line: Line, column: int, tile: cute.Tensor, row: Int32) -> None:
    """One quad: start copying a line, from `column` on, into that row of a swizzled tile."""
    height, width = (cute.size(tile, mode=[mode]) for mode in range(2))
    size = tile.element_type.width // 8
    across, row_bytes = _PIECE * (cute.arch.lane_idx() & 3), size * cute.size(line.values)
    source = line.values.iterator.toint() + across
    target = tile.iterator.toint() + _STRIP * row + (across ^ _PIECE * (row & 7))
    for start in range(0, size * width, 4 * _PIECE):
        exists = line.exists
        if size * column + start + 4 * _PIECE > row_bytes:
            exists &= size * column + start + across < row_bytes
        strip, half = divmod(start, _STRIP)
        _copy(source + size * column + start, (target ^ half) + strip * _STRIP * height, exists)


def _copy(source: Int64, target: Int32, exists: Boolean) -> None:
    """The last operand says how many of the 16 bytes to read. The rest are zeros."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[target, source, select(exists, Int32(_PIECE), Int32(0))],
    )


@dataclass(frozen=True)
class GatherChannel(Channel):
    """A channel that `cp.async` fills. Each producer lane arrives when its copies have landed."""

    polls: ClassVar[bool] = False

    @classmethod
    def open_all(cls, *streams: tuple[Sequence[Any], int], consumer_warps: int) -> list[Any]:
        barriers = [
            (mbarrier.allocate(slots, 32 * each[0].warps), mbarrier.allocate(slots, consumer_warps))
            for each, slots in streams
        ]
        channels = [
            cls(tuple(sources), slots, tuple(each.allocate(slots) for each in sources), *pair)
            for (sources, slots), pair in zip(streams, barriers, strict=True)
        ]
        cute.arch.sync_threads()
        return channels

    def acquire(self, n: Int32 | int) -> None:
        self._wait(self.empty, n, self._phase(n) ^ 1)

    def fill(self, n: Int32 | int, *coords: Any) -> None:
        sources: Sequence[Any] = self.sources
        for source, rows, tile in zip(sources, coords, self.tiles(n), strict=True):
            source.load(rows, tile)
        mbarrier.arrive_after_copies(self.full + self.slot(n))

    def wait_all(self, n: Int32 | int) -> list[cute.Tensor]:
        self._wait(self.full, n, self._phase(n))
        cute.arch.fence_view_async_shared()  # `cp.async` writes as a store does, unseen by WGMMA
        return self.tiles(n)

    def fence_schedule(self, n: Int32 | int) -> None:
        self._wait(self.full, n, self._phase(n))

    def release(self, n: Int32 | int, after_loads: bool = False) -> None:
        mbarrier.arrive(self.empty + self.slot(n))

    def close(self) -> None:
        """Producer warp: wait for the last copies, so that their threads outlive them."""
        cute.arch.inline_ptx("cp.async.wait_all;")

    def _wait(self, barriers: cute.Pointer, n: Int32 | int, phase: Int32) -> None:
        mbarrier.wait(barriers + self.slot(n), phase, self.polls)


@dataclass(frozen=True)
class PolledChannel(GatherChannel):
    """The same for consumers that read by `ldmatrix`. It needs nothing that Ampere lacks."""

    polls: ClassVar[bool] = True

    def wait_all(self, n: Int32 | int) -> list[cute.Tensor]:
        self._wait(self.full, n, self._phase(n))
        return self.tiles(n)
