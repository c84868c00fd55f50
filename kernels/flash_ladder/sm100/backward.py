"""The tensor maps of `sm100_bwd`, and where each of its tiles starts."""

from dataclasses import dataclass

from cutlass import Int32

from flash_ladder.common.config import Config
from flash_ladder.common.sequences import Corner, Span
from flash_ladder.sm90 import backward, clipping
from flash_ladder.sm90.channel import Channel


@dataclass(frozen=True)
class Maps(backward.Maps):
    def open(self, cfg: Config) -> list[Channel]:
        """The resident `(K, V)`, the streamed `(Q, statistics)`, and the streamed dO."""
        streams = ([self.K, self.V], 1), ([self.Q, self.statistics], 2), ([self.dO], cfg.slots)
        return Channel.open_all(*streams, consumer_warps=1)


def corner(cfg: Config, span: Span, row: Int32, head: Int32) -> Corner:
    return clipping.frame(cfg).corner(span, row, head)


def statistics_corner(cfg: Config, q: Span, row: Int32, head: Int32) -> Corner:
    return corner(cfg, q.in_scratch, row, head)
