"""The tensor maps of `sm100_bwd`, and the tile coordinates that they take."""

from dataclasses import dataclass

from cutlass import Int32

from flash_ladder.common import backward_maps
from flash_ladder.common.config import Config
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features import varlen
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.scalars import TileCoord


@dataclass(frozen=True)
class Maps(backward_maps.Maps):
    def open(self, cfg: Config) -> list[Channel]:
        """Three channels: the resident `(K, V)`, and the streamed `(Q, statistics)` and dO."""
        streams = ([self.K, self.V], 1), ([self.Q, self.statistics], 2), ([self.dO], cfg.slots)
        return Channel.open_all(*streams, consumer_warps=1)


def coord(cfg: Config, info: SeqlenInfo, row: Int32, head: Int32) -> TileCoord:
    return varlen.maps(cfg).coord(info, row, head)


def statistics_coord(cfg: Config, q: SeqlenInfo, row: Int32, head: Int32) -> TileCoord:
    return coord(cfg, q.in_scratch, row, head)
