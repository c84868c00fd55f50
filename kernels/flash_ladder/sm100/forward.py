"""What the SM100 forward stages share: their tensor maps, and rescaling O in TMEM."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.hardware import fragments, smem
from flash_ladder.hardware.channel import Channel, Source
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.tma import MapMaker, TensorMap
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES


@dataclass(frozen=True)
class Maps:
    Q: Source
    K: Source
    V: Source

    @staticmethod
    def of(
        problem: Forward, cfg: Config, Q: MapMaker = TensorMap, KV: MapMaker = TensorMap
    ) -> "Maps":
        """Make the tensor maps. A top stage passes makers for varlen, PackGQA and paged KV."""
        return Maps(
            Q=Q.for_loads(problem.Q, (LANES, cfg.width)),
            K=KV.for_loads(problem.K, (cfg.tile_k, cfg.width)),
            V=KV.for_loads(problem.V, (cfg.tile_k, cfg.width_v)),
        )

    def open(self, cfg: Config, q_tiles: int = 1) -> list[Channel]:
        """The channels of Q, K and V. Only MMAs read them, so one `commit` empties a slot."""
        V_slots = cfg.slots if cfg.width <= 128 else cfg.slots // 2  # a wider Q and K take room
        streams = ([self.Q], q_tiles), ([self.K], cfg.slots), ([self.V], V_slots)
        return Channel.open_all(*streams, consumer_warps=1)


@dataclass(frozen=True)
class RowScales:
    """The factors by which to rescale O's rows, on their way from softmax to correction warps."""

    factors: cute.Tensor
    """`(2, quad, row block, Q tile)`. The four lanes of a quad have the same two rows."""

    @staticmethod
    def open() -> "RowScales":
        return RowScales(smem.allocate(Float32, cute.make_layout((2, 8, LANES // WARP_ROWS, 2))))

    @cute.jit
    def write(self, row_scale: cute.Tensor, row_block: Int32, q_tile: Int32) -> None:
        if cute.arch.lane_idx() & 3 == 0:
            cute.autovec_copy(row_scale, self.factors[None, fragments.row(0), row_block, q_tile])

    def read(self, row_block: Int32, q_tile: Int32) -> cute.Tensor:
        row_scale = cute.make_rmem_tensor(2, Float32)
        cute.autovec_copy(self.factors[None, fragments.row(0), row_block, q_tile], row_scale)
        return row_scale


@cute.jit
def rescale(cores: TensorCores, O: cute.Tensor, row_scale: cute.Tensor) -> None:
    """Rescale 16 rows of O. They go out of TMEM and back, 16 registers at a time."""
    for across in cutlass.range(O.shape[1] // 32, unroll=1):
        block = cute.local_tile(O, (WARP_ROWS, 32), (0, across))
        part = cores.load(block)
        fragments.scale_rows(part, row_scale)
        cores.store(part, block)
