"""The kernel before `sm90_fwd_fp8`: copy V into scratch memory, each tile as `arrange` has it.

Spare warps of the main kernel could do that on the way. But a tile of V meets every tile of
queries, and would be arranged again for each.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.common.pointers import aligned
from flash_ladder.common.problem import Forward
from flash_ladder.common.resident import KeyTile, QueryTile
from flash_ladder.common.scheduler import InOrder, Tiling
from flash_ladder.common.sequences import Corner
from flash_ladder.sm90 import arrange, clipping, tma
from flash_ladder.sm90.channel import Channel
from flash_ladder.sm90.tma import TensorMap

KEYS = 128


def tiles(cfg: Config, problem: Forward) -> cute.Tensor:
    """The scratch: `(dim, key, tile, head)`."""
    room = problem.room_for_V
    assert room is not None
    assert cfg.tile_k == KEYS
    (heads, count, _), size = room.shape, cfg.width_v * KEYS
    stride = KEYS, 1, size, cute.assume(Int64(count) * size, divby=16)
    layout = cute.make_layout((cfg.width_v, KEYS, count, heads), stride=stride)
    return cute.make_tensor(aligned(cute.recast_ptr(room.iterator, dtype=cfg.dtype), 16), layout)


def corner(problem: Forward, tile: QueryTile | KeyTile, key: Int32) -> Corner:
    """Where the tile that starts at `key` lies there. No two sequences share one."""
    rows_before = Int64(tile.k.batch) * problem.K.shape[0] + tile.k.start
    return Int32(0), Int32(rows_before // KEYS) + tile.sequence + key // KEYS, tile.head_kv


@dataclass(frozen=True)
class ByKey(TensorMap):
    """For a V that is contiguous along the sequence. Its tiles land as dims by keys."""

    @staticmethod
    def of(cfg: Config, V: cute.Tensor) -> "ByKey":
        swapped = cute.make_tensor(V.iterator, cute.select(V.layout, mode=[1, 0, 2, 3]))
        return ByKey(**vars(TensorMap.for_loads(swapped, (cfg.width_v, KEYS))))

    def _partition(
        self, buffer: cute.Tensor, corner: Corner, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        key, head, batch = corner
        return super()._partition(buffer, (column, head, batch), key)


def _map_of_V(cfg: Config, V: cute.Tensor) -> TensorMap:
    if cfg.has("v_by_key"):
        return ByKey.of(cfg, V)
    return clipping.frame(cfg).for_loads(V, (KEYS, cfg.width_v))


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    order = InOrder(Tiling.keys(clipping.clipped(cfg, problem.shape), KEYS))
    target = TensorMap.for_stores(tiles(cfg, problem), (cfg.width_v, KEYS))
    kernel(cfg, problem, _map_of_V(cfg, problem.V), target, order).launch(
        grid=order.count, block=32 * arrange.WARPS, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, V: Any, target: TensorMap, order: InOrder
) -> None:
    tile, warp = order.tile(cute.arch.block_idx()[0]), cute.arch.warp_idx()
    put = arrange.reorder if cutlass.const_expr(cfg.has("v_by_key")) else arrange.transpose
    (given,) = Channel.open_all(([V], 1), consumer_warps=arrange.WARPS)
    arranged = target.allocate(1)[None, None, 0]
    if tile.exists | (tile.key == 0):  # a sequence with no keys still gets one visit
        if warp == 0:
            given.fill(0, tile.keys)
        put(given.wait(0), arranged, warp)
        tma.publish()
        cute.arch.sync_threads()
        if warp == 0:
            target.store(arranged, corner(problem, tile, tile.key))
            tma.wait_for_stores()
