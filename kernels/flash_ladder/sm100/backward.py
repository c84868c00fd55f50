"""What the SM100 backward stages share: their channels, and the buffer that dS passes through."""

from dataclasses import dataclass

from cutlass import Int32, cute

from flash_ladder.common import backward_maps
from flash_ladder.common.config import Config
from flash_ladder.hardware import copy, fragments, smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.sm100.registers import is_crowded
from flash_ladder.sm100.tmem_map import LANES


def part_width(cfg: Config) -> int:
    """How many queries a compute warp takes at a time. Mods and dropout need registers too."""
    return 32 if is_crowded(cfg.spec) else 64


@dataclass(frozen=True)
class Channels:
    """Only a `commit` empties a slot, even of the statistics, which the compute warps read."""

    keys: Channel
    """The resident K and V."""
    Q: Channel
    dO: Channel
    statistics: Channel


@dataclass(frozen=True)
class ScoreGradient:
    """dS in shared memory: keys by queries. Both dK and dQ read it from there."""

    buffer: cute.Tensor

    def store(self, dS: cute.Tensor, row_block: Int32, part: int) -> None:
        """A compute warp: write its 16 keys of one part of the queries."""
        mine = cute.local_tile(self.buffer, fragments.tile_shape(dS), (row_block, part))
        copy.store(dS, mine, by=copy.stmatrix)

    def publish(self, row_block: Int32) -> None:
        """A compute warp: it has written all its parts."""
        tma.publish()  # an MMA reads shared memory as TMA does, through the async proxy


@dataclass(frozen=True)
class Maps(backward_maps.Maps):
    def open(self, cfg: Config, *_: object) -> tuple[Channels, ScoreGradient]:
        """Only a pair's dS goes through TMEM too, and needs the other arguments."""
        streams = ([self.K, self.V], 1), ([self.Q], 2), ([self.dO], cfg.slots)
        channels = Channel.open_all(*streams, ([self.statistics], 2), consumer_warps=1)
        dS = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (LANES, cfg.tile_q)))
        return Channels(*channels), ScoreGradient(dS)
