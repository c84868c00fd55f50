"""What the Hopper forward stages share: tensor maps, shared memory, registers, the epilogue."""

from dataclasses import dataclass, field
from typing import Any

from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.hardware import copy, fragments, tma, wgmma
from flash_ladder.hardware.channel import Channel, Source
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord
from flash_ladder.hardware.tma import MapMaker, TensorMap


def consumers(cfg: Config) -> int:
    """How many warpgroups compute. Each takes 64 rows of the Q tile."""
    assert cfg.tile_q % wgmma.ROWS == 0
    return cfg.tile_q // wgmma.ROWS


@dataclass(frozen=True)
class TmaEpilogue:
    """The TMA-store epilogue: `stmatrix` puts O in a staging buffer, and TMA stores it from there.

    Each warp has its own staging buffer in shared memory and stores its own 16 rows. So no warp
    waits for another, and the store drains while the warp goes on to other work.
    """

    target: TensorMap
    buffer: cute.Tensor

    @staticmethod
    def tile_shape(cfg: Config) -> tuple[int, int]:
        """One warp's staging buffer. A wide O goes in parts: it would not fit beside Q, K and V."""
        is_roomy = cfg.width == cfg.width_v and cfg.width % 128 == 0
        columns = 128 if is_roomy else 96 if cfg.width_v == 96 else 64
        return WARP_ROWS, columns

    @staticmethod
    def open(target: TensorMap, warps: int) -> "TmaEpilogue":
        return TmaEpilogue(target, target.allocate(warps))

    def store(self, fragment: cute.Tensor, warp: Int32, coord: TileCoord) -> None:
        """Round a warp's fp32 rows and start storing them."""
        staging, width = self.buffer[None, None, warp], self.target.tile_shape[1]
        for column in range(0, fragments.tile_shape(fragment)[1], width):
            part = fragments.columns_from(fragment, column, width)
            rounded = fragments.rounded(part, staging.element_type)
            tma.wait_for_stores()  # the last one may still be reading the staging buffer
            copy.store(rounded, staging, by=copy.stmatrix)
            tma.publish()
            self.target.store(staging, coord, column)

    def close(self) -> None:
        """Wait for the last stores, since shared memory must outlive the stores that read it."""
        tma.wait_for_stores()


@dataclass(frozen=True)
class Maps:
    Q: Source
    K: Source
    V: Source
    O: TensorMap
    bias: TensorMap | None = field(default=None, repr=False)  # reprs name the kernel

    @staticmethod
    def of(
        problem: Forward,
        cfg: Config,
        Q: MapMaker = TensorMap,
        KV: MapMaker = TensorMap,
        O: Any = TensorMap,
    ) -> "Maps":
        """Make the tensor maps. A top stage passes makers for varlen, PackGQA and paged KV."""
        return Maps(
            Q=Q.for_loads(problem.Q, (cfg.tile_q, cfg.width)),
            K=KV.for_loads(problem.K, (cfg.tile_k, cfg.width)),
            V=KV.for_loads(problem.V, (cfg.tile_k, cfg.width_v)),
            O=O.for_stores(problem.O, TmaEpilogue.tile_shape(cfg)),
        )


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    Q: Channel
    K: Channel
    V: Channel
    O: TmaEpilogue
    bias: Any
    """A `features.bias.BiasTiles`, or None."""

    @staticmethod
    def open(maps: Maps, cfg: Config, bias: Any = None) -> "Shared":
        warps = cfg.tile_q // WARP_ROWS
        streams = ([maps.Q], cfg.resident_slots), ([maps.K], cfg.slots), ([maps.V], cfg.slots)
        Q, K, V = Channel.open_all(*streams, consumer_warps=warps)
        return Shared(Q, K, V, TmaEpilogue.open(maps.O, warps), bias)


def registers(cfg: Config) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """A thread's fragments of S, of P (S after softmax, rounded to 16 bits) and of O."""
    S = fragments.allocate(cfg.tile_k)
    P = fragments.allocate(cfg.tile_k, cfg.dtype)
    O = fragments.allocate(cfg.width_v)
    return S, P, O


def wait_for_PV(V: Channel, n: Int32, cfg: Config) -> None:
    """`wgmma.wait()`, kept below the softmax that is meant to run under P V."""
    if cfg.width_v > 64:  # else P V is too short to hide much, and ptxas does better left alone
        V.fence_schedule(n)
    wgmma.wait()


@cute.jit
def store(
    problem: Forward,
    epilogue: TmaEpilogue,
    tile: QueryTile,
    warp: Int32,
    O: cute.Tensor,
    LSE: cute.Tensor,
) -> None:
    """Write a warp's 16 rows of O and LSE, except for those outside the sequence."""
    row, head = tile.row_block(warp)
    if (row >= 0) & (row < tile.q.length):
        epilogue.store(O, warp, tile.q.coord(row, head))
        copy.store_per_row(LSE, tile.q.vector(problem.LSE, head), row)
