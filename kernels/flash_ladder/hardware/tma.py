"""TMA: one thread asks for a whole tile, and a copy engine moves it.

The engine does the addressing and the swizzle. It also checks the tensor's bounds: rows outside it
load as zeros and are never stored, which is how a kernel takes any length.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from flash_ladder.hardware import smem
from flash_ladder.hardware.scalars import TileCoord

_MULTICAST = cpasync.CopyBulkTensorTileG2SMulticastOp


@dataclass(frozen=True)
class TensorMap:
    """TMA's descriptor, made on the host, of a `(seqlen, dim, heads, batch)` tensor's tiles."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    tile_shape: cutlass.Constexpr[tuple[int, int]]
    swizzled: cutlass.Constexpr[bool]
    """True for matrices. False for the backward's LSE and sum_OdO, which are plain vectors."""

    @staticmethod
    def for_loads(
        tensor: cute.Tensor,
        tile_shape: tuple[int, int],
        swizzled: bool = True,
        multicast: bool = False,
    ) -> "TensorMap":
        """With `multicast`, each tile lands in both CTAs of a `cluster`, at the same address."""
        op = _MULTICAST() if multicast else cpasync.CopyBulkTensorTileG2SOp()
        return TensorMap._make(op, tensor, tile_shape, swizzled)

    @property
    def multicasts(self) -> bool:
        return isinstance(self.atom.op, _MULTICAST)

    @staticmethod
    def for_stores(tensor: cute.Tensor, tile_shape: tuple[int, int]) -> "TensorMap":
        return TensorMap._make(cpasync.CopyBulkTensorTileS2GOp(), tensor, tile_shape, True)

    @staticmethod
    def _make(
        op: cpasync.TmaCopyOp, tensor: cute.Tensor, shape: tuple[int, int], swizzled: bool
    ) -> "TensorMap":
        layout = _layout(tensor.element_type, shape, swizzled)
        made = cpasync.make_tiled_tma_atom(op, tensor, layout, shape)
        return TensorMap(made.atom, made.tma_tensor, shape, swizzled)

    def allocate(self, tiles: int) -> cute.Tensor:
        """Allocate shared memory for that many tiles: `(rows, columns, tiles)`."""
        dtype = self.atom.value_type
        return smem.allocate(dtype, _layout(dtype, (*self.tile_shape, tiles), self.swizzled))

    def prefetch(self) -> None:
        """Fetch the map itself, so that the first copy need not wait for it."""
        cpasync.prefetch_descriptor(self.atom)

    def load(
        self, coord: TileCoord, buffer: cute.Tensor, barrier: cute.Pointer, column: Int32 | int = 0
    ) -> None:
        """One warp: start a copy into `buffer`. `barrier` counts its bytes as they land."""
        in_shared, in_global = self._partition(buffer, coord, column)
        to_both = {"mcast_mask": cutlass.Int16(0b11)} if self.multicasts else {}
        cute.copy(self.atom, in_global, in_shared, tma_bar_ptr=barrier, **to_both)

    def store(self, buffer: cute.Tensor, coord: TileCoord, column: int = 0) -> None:
        """One warp: start a copy out of `buffer`."""
        in_shared, in_global = self._partition(buffer, coord, column)
        cute.copy(self.atom, in_shared, in_global)
        cute.arch.cp_async_bulk_commit_group()

    def _partition(
        self, buffer: cute.Tensor, coord: TileCoord, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        row, head, batch = coord
        matrix = cute.domain_offset((row, column), self.coordinates[None, None, head, batch])
        tile = cute.local_tile(matrix, self.tile_shape, (0, 0))
        whole = cute.group_modes(buffer, 0, 2), cute.group_modes(tile, 0, 2)
        return cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *whole)


class MapMaker(Protocol):
    """A factory for the tensor maps that a stage loads with. `TensorMap` makes the plain kind."""

    def for_loads(
        self, tensor: cute.Tensor, tile_shape: tuple[int, int], swizzled: bool = True
    ) -> Any: ...


def _layout(
    dtype: type[cutlass.Numeric], shape: tuple[int, ...], swizzled: bool
) -> cute.Layout | cute.ComposedLayout:
    if not swizzled:
        return cute.make_layout(shape)
    return smem.swizzled(dtype, shape, smem.widest_strip(dtype, shape[1]))


@cute.jit
def add(buffer: cute.Tensor, address: cutlass.Int64, count: Int32 | int) -> None:
    """One warp: start a bulk reduce-add of `count` fp32 from shared memory to a global address.

    L2 does the adds, each one atomically, and no thread spends an instruction on any of them.
    """
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{$r0}], [{$r1}], {$r2};",
            read_only_args=[address, buffer.iterator.toint(), 4 * count],
        )
    cute.arch.cp_async_bulk_commit_group()


@cute.jit
def write(buffer: cute.Tensor, address: cutlass.Int64, count: Int32 | int) -> None:
    """One warp: start a bulk copy of `count` fp32 from shared memory to a global address."""
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.async.bulk.global.shared::cta.bulk_group [{$r0}], [{$r1}], {$r2};",
            read_only_args=[address, buffer.iterator.toint(), 4 * count],
        )
    cute.arch.cp_async_bulk_commit_group()


@cute.jit
def read(
    buffer: cute.Tensor, address: cutlass.Int64, count: Int32 | int, barrier: cute.Pointer
) -> None:
    """One warp: start the reverse of `write`. The barrier's phase waits for those bytes."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_expect_tx(barrier, 4 * count)
        cute.arch.inline_ptx(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[{$r0}], [{$r1}], {$r2}, [{$r3}];",
            read_only_args=[buffer.iterator.toint(), address, 4 * count, barrier.toint()],
        )


def publish() -> None:
    """One warp: a proxy fence, so that TMA and WGMMA see its ordinary stores to shared memory."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()


def wait_for_stores() -> None:
    """One warp: wait until its TMA stores have read their buffers. They may not have landed yet."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()  # only the lane that issued them has waited


def wait_until_landed() -> None:
    """One warp: wait until its TMA stores and adds have reached global memory."""
    cute.arch.cp_async_bulk_wait_group(0)
    cute.arch.sync_warp()
