"""What the SM100 forward stages share: their tensor maps, and rescaling O in TMEM."""

from dataclasses import dataclass

import cutlass
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.hardware import fragments
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.tma import MapMaker, TensorMap
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES


@dataclass(frozen=True)
class Maps:
    Q: TensorMap
    K: TensorMap
    V: TensorMap

    @staticmethod
    def of(problem: Forward, cfg: Config, maker: MapMaker = TensorMap) -> "Maps":
        tensors = problem.Q, problem.K, problem.V
        return Maps(*(maker.for_loads(tensor, (LANES, cfg.width)) for tensor in tensors))

    def open(self, cfg: Config) -> list[Channel]:
        """The channels of Q, K and V. Only MMAs read them, so one `commit` empties a slot."""
        streams = ([self.Q], cfg.tile_q // LANES), ([self.K], cfg.slots), ([self.V], cfg.slots)
        return Channel.open_all(*streams, consumer_warps=1)


@cute.jit
def rescale(cores: TensorCores, O: cute.Tensor, row_scale: cute.Tensor) -> None:
    """Rescale 16 rows of O. They go out of TMEM and back, 16 registers at a time."""
    for across in cutlass.range(O.shape[1] // 32, unroll=1):
        block = cute.local_tile(O, (WARP_ROWS, 32), (0, across))
        part = cores.load(block)
        fragments.scale_rows(part, row_scale)
        cores.store(part, block)
