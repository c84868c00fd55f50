"""What the Hopper backward stages share: tensor maps, channels, and the GEMM for dQ.

A CTA keeps a tile of keys, and works on the transposes of S, P, dP and dS: keys by queries. Then
P^T and dS^T are the left operands of `dV = P^T dO` and `dK = dS^T Q`, and stay in registers.
"""

from dataclasses import dataclass, field

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from flash_ladder.common import backward_maps, gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile
from flash_ladder.hardware import copy, smem, tma, wgmma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.hardware.tma import TensorMap

CONSUMERS = 2
WARPS = 4 * CONSUMERS


@dataclass(frozen=True)
class Maps(backward_maps.Maps):
    bias: TensorMap | None = field(default=None, repr=False)  # reprs name the kernel

    def open(self, cfg: Config) -> list[Channel]:
        """Two channels: the resident `(K, V)`, and the streamed `(Q, dO, statistics)`."""
        keys = [self.K, self.V], cfg.resident_slots
        queries = [self.Q, self.dO, self.statistics], cfg.slots
        return Channel.open_all(keys, queries, consumer_warps=WARPS)


def query_coords(
    problem: Backward, tile: KeyTile, row: Int32, head: Int32
) -> tuple[TileCoord, ...]:
    """The tile coordinates of Q, dO and the statistics, for the Q tile at that row and head."""
    coord = tile.q.coord(row, head)
    return coord, coord, problem.statistics.coord(tile.q, row, head)


@dataclass(frozen=True)
class Exchange:
    """A double buffer in shared memory, through which the warps exchange dS.

    `dQ = dS K` sums over keys, which lie with different warps, so it needs the dS of them all.

    Step `n` uses slot `n % 2`. One mbarrier is enough: a warp finishes dQ for one step before it
    shares the next, so once all have shared step `n + 1`, nobody still reads step `n`.
    """

    buffer: cute.Tensor
    shared_by_all: cute.Pointer

    @staticmethod
    @cute.jit
    def open(cfg: Config) -> "Exchange":
        """Allocate it just before `Maps.open`, whose CTA-wide barrier covers ours too."""
        assert cfg.tile_k == CONSUMERS * wgmma.ROWS
        assert cfg.tile_q // 64 * cute.ceil_div(cfg.width, 64) == CONSUMERS
        layout = smem.swizzled(cfg.dtype, (cfg.tile_k, cfg.tile_q, 2))
        buffer = smem.allocate(cfg.dtype, layout)
        barrier = SmemAllocator().allocate_array(Int64, 1, byte_alignment=8)
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(barrier, WARPS)
        return Exchange(buffer, barrier)

    def share(self, n: Int32, dS: cute.Tensor, warp: Int32) -> None:
        """Write this warp's 16 keys of step `n`'s dS, and arrive on the barrier."""
        copy.store(dS, rows_of(self.buffer[None, None, n & 1], WARP_ROWS, warp), by=copy.stmatrix)
        tma.publish()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.shared_by_all)

    def wait(self, n: Int32) -> cute.Tensor:
        """Wait until every warp has shared step `n`, and return all of its dS: queries by keys."""
        cute.arch.mbarrier_wait(self.shared_by_all, n & 1)
        return transposed(self.buffer[None, None, n & 1])


@dataclass(frozen=True)
class Share:
    """The 64 by 64 part of each dQ tile that one warpgroup computes.

    The parts lie one above the other at dim 64, and else side by side. At dim 96 they overlap.
    """

    down: Int32 | int
    across: Int32 | int
    warp: Int32
    cfg: cutlass.Constexpr[Config]

    @staticmethod
    def of(cfg: Config, warp: Int32) -> "Share":
        down, across = (warp >> 2, Int32(0)) if cfg.width == 64 else (Int32(0), warp >> 2)
        return Share(down, across, warp, cfg)

    def gemm(self, dQ: cute.Tensor, dS: cute.Tensor, K: cute.Tensor) -> None:
        """Start this warpgroup's part of `dQ = dS K`."""
        is_96 = self.cfg.width == 96
        columns = self._of_96(K) if is_96 else rows_of(transposed(K), 64, self.across)
        wgmma.gemm(dQ, rows_of(dS, 64, self.down), columns, n=self.cfg.spec.head_dim)

    def _of_96(self, K: cute.Tensor) -> cute.Tensor:
        """The 64 of K's 96 columns that this warpgroup takes, as two strips of 32."""
        first, down = rows_of(transposed(K), 32, self.across), cute.size(K, mode=[0]) * 32
        shape, stride = ((32, 2), first.shape[1]), ((1, down), first.stride[1])
        return cute.make_tensor(first.iterator, cute.make_layout(shape, stride=stride))

    @property
    def group(self) -> Int32:
        """Which consumer warpgroup this warp belongs to."""
        return self.warp >> 2

    @property
    def row(self) -> Int32:
        """Where this warp's 16 rows start in the tile."""
        return 64 * self.down + WARP_ROWS * (self.warp & 3)

    @property
    def column(self) -> Int32:
        return (32 if self.cfg.width == 96 else 64) * self.across


def columns_to_add(cfg: Config, warpgroup: Int32) -> Int32 | int:
    """How many columns of a warpgroup's `Share` of dQ to add, from its first.

    Columns past the head dim are left out, and those where two shares overlap are added only once.
    """
    if cfg.width == 64:
        return cfg.spec.head_dim
    first, second = cfg.width - 64, cfg.spec.head_dim - (cfg.width - 64)
    return first if first == second else first + (second - first) * warpgroup


def store(problem: Backward, tile: KeyTile, key: Int32, dK: cute.Tensor, dV: cute.Tensor) -> None:
    """Scale dK, and write a warp's 16 keys of dK and dV."""
    gradients.store_dV(problem, tile, dV, key)
    gradients.store_dK(problem, tile, dK, key)
