"""The tensor maps of a backward that loads by TMA, on Hopper and on Blackwell alike."""

from dataclasses import dataclass
from typing import Self

from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.hardware.tma import MapMaker, TensorMap


@dataclass(frozen=True)
class Maps:
    """A tensor map for each input. `statistics` holds every query's LSE and sum_OdO."""

    K: TensorMap
    V: TensorMap
    Q: TensorMap
    dO: TensorMap
    statistics: TensorMap

    @classmethod
    def of(cls, problem: Backward, cfg: Config, maker: MapMaker = TensorMap) -> Self:
        both = problem.statistics.tensor
        by_row = cute.make_tensor(both.iterator, cute.select(both.layout, mode=[1, 0, 2, 3]))
        return cls(
            K=maker.for_loads(problem.K, (cfg.tile_k, cfg.width)),
            V=maker.for_loads(problem.V, (cfg.tile_k, cfg.width_v)),
            Q=maker.for_loads(problem.Q, (cfg.tile_q, cfg.width)),
            dO=maker.for_loads(problem.dO, (cfg.tile_q, cfg.width_v)),
            statistics=maker.for_loads(by_row, (cfg.tile_q, 2), swizzled=False),
        )
