"""A CTA pair: a cluster of two CTAs whose tensor cores share each MMA (`cta_group::2`).

An MMA of 256 rows takes 128 rows of A from each CTA, and leaves each its 128 rows of D. Both need
all of B, but each holds only half of it in shared memory, and the hardware passes the halves
across. So an SM's MMA reads half as much of B as it would alone.

Only the *leader*, the CTA of rank 0, issues MMAs, and it must know that the *follower's* operands
are ready too. Here both CTAs' MMA warps run the same code, and wait on their own CTA's barriers.
Where the leader's would issue a GEMM, the follower's tells it to go ahead. A `commit` then arrives
in both CTAs. So each CTA sees just the barriers that it would see alone.

    barrier           who arrives                 who waits                what becomes safe
    follower ready    the follower's MMA warp     the leader's MMA warp    the next GEMM
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Int32, cute

from flash_ladder.hardware import tcgen05
from flash_ladder.hardware.scalars import TileCoord
from flash_ladder.hardware.tcgen05 import Tcgen05
from flash_ladder.hardware.tma import MapMaker, TensorMap
from flash_ladder.sm100.signals import Signal
from flash_ladder.sm100.stand_in import StandIn

SIZE = 2
LEADER = 0
_AHEAD = 8  # more GEMMs than the follower can be ahead by, since each soon needs another's result


def shape(pairs: Int32) -> dict[str, Any]:
    """The arguments of a launch."""
    return {"grid": SIZE * pairs, "cluster": (SIZE, 1, 1)}


def rank() -> Int32:
    """Which CTA of its pair this is."""
    return cute.arch.block_idx()[0] & 1


def address_in(cta: Int32 | int, pointer: cute.Pointer) -> Int32:
    """The address of the same place in that CTA's shared memory."""
    return tcgen05.address_in(cta, Int32(pointer.toint()))


@dataclass(frozen=True)
class PairSignal(Signal):
    """A signal that the other CTA may give. Its release and acquire reach across the cluster."""

    @cute.jit
    def arrive(self, cta: Int32 | int = LEADER) -> None:
        """One warp: arrive once, on that CTA's barrier."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.inline_ptx(
                "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{$r0}];",
                read_only_args=[address_in(cta, self.barrier)],
            )

    def wait(self, step: Int32 | int) -> None:
        cute.arch.inline_ptx(
            "{ .reg .pred done; again: "
            "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [{$r0}], {$r1}; "
            "@!done bra again; }",
            read_only_args=[Int32(self.barrier.toint()), Int32(step & 1)],
        )


@dataclass(frozen=True)
class Pair:
    """The tensor cores of both CTAs. Both MMA warps call `gemm` and `commit`, as if alone."""

    cores: Tcgen05 | StandIn
    follower_ready: Signal
    gemms: cute.Tensor
    """One register, which counts the GEMMs so far."""

    @staticmethod
    def of(cores: Tcgen05 | StandIn) -> "Pair":
        """Open the channels after this, and then `cluster.sync` before any barrier is used."""
        gemms = cute.make_rmem_tensor(1, Int32)
        gemms.fill(0)
        return Pair(cores, PairSignal(Signal.open(1, count=_AHEAD).barrier), gemms)

    @cute.jit
    def gemm(
        self, D: cute.Tensor, A: cute.Tensor, B: cute.Tensor, accumulate: Boolean | bool = False
    ) -> None:
        """A and D are this CTA's rows, and B is its half of B's rows."""
        follower_ready, step = self.follower_ready.in_ring(self.gemms[0], _AHEAD)
        self.gemms[0] += 1
        if rank() == LEADER:
            follower_ready.wait(step)
            self.cores.gemm(D, A, B, accumulate)
        else:
            follower_ready.arrive()

    @cute.jit
    def commit(self, barrier: cute.Pointer) -> None:
        if rank() == LEADER:
            self.cores.commit(barrier)

    def load(self, rows: cute.Tensor) -> cute.Tensor:
        return self.cores.load(rows)

    def store(self, fragment: cute.Tensor, rows: cute.Tensor) -> None:
        self.cores.store(fragment, rows)

    def free(self) -> None:
        self.cores.free()


@dataclass(frozen=True)
class ColumnHalf:
    """Takes the place of a `TensorMap`. Each CTA loads its own half of the tile's columns.

    That is its half of an operand B that the GEMM takes transposed, such as V.
    """

    half: TensorMap

    @staticmethod
    def of(maker: MapMaker, tensor: cute.Tensor, tile_shape: tuple[int, int]) -> "ColumnHalf":
        return ColumnHalf(maker.for_loads(tensor, (tile_shape[0], tile_shape[1] // SIZE)))

    def allocate(self, tiles: int) -> cute.Tensor:
        return self.half.allocate(tiles)

    def prefetch(self) -> None:
        self.half.prefetch()

    def load(self, coord: TileCoord, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        self.half.load(coord, buffer, barrier, column=self.half.tile_shape[1] * rank())


@dataclass(frozen=True)
class MulticastColumns:
    """Takes the place of a `TensorMap` of two columns. Each CTA loads one of them, for both."""

    column: TensorMap

    @staticmethod
    def of(maker: Any, tensor: cute.Tensor, rows: int) -> "MulticastColumns":
        return MulticastColumns(maker.for_loads(tensor, (rows, 1), swizzled=False, multicast=True))

    def allocate(self, tiles: int) -> cute.Tensor:
        return replace(self.column, tile_shape=(self.column.tile_shape[0], SIZE)).allocate(tiles)

    def prefetch(self) -> None:
        self.column.prefetch()

    def load(self, coord: TileCoord, buffer: cute.Tensor, barrier: cute.Pointer) -> None:
        mine = cute.local_tile(buffer, self.column.tile_shape, (0, rank()))
        self.column.load(coord, mine, barrier, column=rank())


@cute.jit
def send(block: cute.Tensor, place: cute.Tensor, barrier: cute.Pointer) -> None:
    """One warp: have TMA copy a contiguous block to that place in the other CTA's shared memory.

    The other CTA's `barrier` counts the bytes as they land.
    """
    size = cute.size(block) * block.element_type.width // 8
    target, its_barrier = (address_in(1 - rank(), each) for each in (place.iterator, barrier))
    with cute.arch.elect_one():
        cute.arch.inline_ptx(
            "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
            "[{$r0}], [{$r1}], {$r2}, [{$r3}];",
            read_only_args=[target, Int32(block.iterator.toint()), Int32(size), its_barrier],
        )
