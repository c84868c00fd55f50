"""Choose tcgen05 or its stand-in, allocate TMEM, and cut it into the tiles of a stage's map."""

from cutlass import Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.tcgen05 import Tcgen05
from flash_ladder.sm100.pair import Pair
from flash_ladder.sm100.stand_in import StandIn
from flash_ladder.sm100.tmem_map import LANES, Region, TmemMap

TensorCores = Tcgen05 | StandIn | Pair


def allocate(
    cfg: Config, layout: TmemMap, scratch: Int64, ctas: int = 1
) -> tuple[TensorCores, dict[str, cute.Tensor]]:
    """Allocate TMEM, and return the tensor cores and the map's tiles. Every thread calls this."""
    kind = StandIn if cfg.spec.arch == "sm_90a" else Tcgen05
    cores = kind.allocate(layout.allocation, ctas, scratch)
    tiles = {region.name: _tiles(cores.memory, region) for region in layout.regions}
    return cores if ctas == 1 else Pair.of(cores), tiles


def release(cores: TensorCores, channel: Channel, n: Int32 | int) -> None:
    """The MMA warp: have the tensor cores empty tile `n`'s slot, once its GEMMs so far finish."""
    cores.commit(channel.empty + channel.slot(n))


def row_block_of(warp: Int32) -> Int32:
    """Which 16 rows each of eight warps takes. Warps w and w + 4 can reach the same 32 in TMEM."""
    return 2 * (warp & 3) + (warp >> 2)


def _tiles(memory: cute.Tensor, region: Region) -> cute.Tensor:
    """A region as a tensor: `(128, columns)`, or `(128, columns, count)` if it has several tiles.

    A 16-bit tile too is given by its columns, each of which holds two of its elements.
    """
    columns = len(region.columns) // region.count
    shape, stride = (LANES, columns, region.count), (memory.stride[0], 1, columns)
    modes = 2 if region.count == 1 else 3
    layout = cute.make_layout(shape[:modes], stride=stride[:modes])
    return cute.make_tensor(memory.iterator + region.first, layout)
