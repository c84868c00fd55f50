"""The kernel before `sm90_fwd_fp8`: transpose an e4m3 V into scratch memory, tile by tile.

WGMMA reads 16-bit operands either way round, but 8-bit ones only along the mode that it sums over.
So V needs a row for each dim, with its keys contiguous. Spare warps of the main kernel could do
that on the way, but a tile of V meets every tile of queries, and would be transposed again for
each.

WGMMA also wants P in runs of four keys to a thread, where S came in runs of two. Rather than move P
between threads, V's keys are put in the order that P is in, which a sum does not mind:

    place in V's row    0  1  2  3    4  5  6  7    8  9 10 11   12 13 14 15
    key                 0  1  8  9    2  3 10 11    4  5 12 13    6  7 14 15
    lane of the quad    0             1             2             3

Of every 16 rows, the even dims come first. `fp8.in_order` undoes that in O.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import KeyTile, LinearScheduler, QueryTile, Tiling
from flash_ladder.features import fp8, varlen
from flash_ladder.hardware import copy, fragments, smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.scalars import TileCoord, aligned
from flash_ladder.hardware.smem import rows_of
from flash_ladder.hardware.tma import TensorMap

KEYS = 128
WARPS = 2


def transpose(V: cute.Tensor, target: cute.Tensor, warp: Int32) -> None:
    """One warp: transpose its half of a tile that is keys by dims. No byte changes threads."""
    V, target = (smem.recast(each, cutlass.Float16) for each in (V, target))
    keys, dims = cute.size(V, mode=[0]) // WARPS, cute.size(target, mode=[0])
    mine = rows_of(V, keys, warp)
    my_target = cute.local_tile(target, (dims, keys // 2), (0, warp))
    for down, chunk in itertools.product(range(keys // 32), range(dims // 32)):
        pair = [fp8.values(rows_of(mine, 16, 2 * down + i), chunk) for i in range(2)]
        for half in range(2):
            block = fragments.allocate(16, cutlass.Float16)
            words = cute.recast_tensor(fragments.flat(block), Int32)
            for i, each in enumerate(pair):
                words[2 * i], words[2 * i + 1] = fp8.even_and_odd(each[half, 0], each[half, 1])
            place = cute.local_tile(my_target, (16, 16), (2 * chunk + half, down))
            copy.store(block, place, by=copy.stmatrix)


def reorder(V: cute.Tensor, target: cute.Tensor, warp: Int32) -> None:
    """One warp: reorder its half of a tile that is dims by keys already, 16 keys to a thread."""
    V, target = (smem.recast(each, Int32) for each in (V, target))
    down, across = 4 * warp + (cute.arch.lane_idx() >> 3), cute.arch.lane_idx() & 7
    old, new = (cute.make_rmem_tensor((1, 4), Int32) for _ in range(2))
    for first, odd in itertools.product(range(0, cute.size(V, mode=[0]), 16), range(2)):
        cute.autovec_copy(cute.local_tile(V, (1, 4), (first + 2 * down + odd, across)), old)
        for i, half in itertools.product(range(2), range(2)):
            new[2 * i + half] = Int32(cute.arch.prmt(old[i], old[i + 2], (0x5410, 0x7632)[half]))
        cute.autovec_copy(new, cute.local_tile(target, (1, 4), (first + 8 * odd + down, across)))


def quantize(S: cute.Tensor) -> cute.Tensor:
    """Round a fragment of P to e4m3, as a left operand whose keys match the transposed V's."""
    rows, columns = fragments.shape(S)
    words = cute.make_rmem_tensor((rows, columns // 4), Int32)
    for r, run in itertools.product(range(rows), range(columns // 4)):
        words[r, run] = fp8.packed([S[r, 4 * run + i] for i in range(4)])
    return cute.recast_tensor(fragments.flat(words), cutlass.Float8E4M3FN)


def tiles(cfg: Config, problem: Forward) -> cute.Tensor:
    """The scratch memory that holds the transposed V, as `(dim, key, tile, head)`."""
    room = problem.room_for_V
    assert room is not None
    assert cfg.tile_k == KEYS
    (heads, count, _), size = room.shape, cfg.width_v * KEYS
    stride = KEYS, 1, size, cute.assume(Int64(count) * size, divby=16)
    layout = cute.make_layout((cfg.width_v, KEYS, count, heads), stride=stride)
    return cute.make_tensor(aligned(cute.recast_ptr(room.iterator, dtype=cfg.dtype), 16), layout)


def coord(problem: Forward, tile: QueryTile | KeyTile, key: Int32) -> TileCoord:
    """Where in the scratch the tile that starts at `key` lies. No two sequences share a tile."""
    rows_before = Int64(tile.k.batch) * problem.K.shape[0] + tile.k.start
    return Int32(0), Int32(rows_before // KEYS) + tile.sequence + key // KEYS, tile.head_kv


@dataclass(frozen=True)
class ByKey(TensorMap):
    """The tensor map of a V that is contiguous along the sequence. Tiles land as dims by keys."""

    @staticmethod
    def of(cfg: Config, V: cute.Tensor) -> "ByKey":
        swapped = cute.make_tensor(V.iterator, cute.select(V.layout, mode=[1, 0, 2, 3]))
        return ByKey(**vars(TensorMap.for_loads(swapped, (cfg.width_v, KEYS))))

    def _partition(
        self, buffer: cute.Tensor, coord: TileCoord, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        key, head, batch = coord
        return super()._partition(buffer, (column, head, batch), key)


def _map_of_V(cfg: Config, V: cute.Tensor) -> TensorMap:
    if cfg.has("v_by_key"):
        return ByKey.of(cfg, V)
    return varlen.maps(cfg).for_loads(V, (KEYS, cfg.width_v))


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LinearScheduler(Tiling.keys(varlen.for_ragged_maps(cfg, problem.shape), KEYS))
    target = TensorMap.for_stores(tiles(cfg, problem), (cfg.width_v, KEYS))
    kernel(cfg, problem, _map_of_V(cfg, problem.V), target, scheduler).launch(
        grid=scheduler.count, block=32 * WARPS, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    problem: Forward,
    V: Any,
    target: TensorMap,
    scheduler: LinearScheduler,
) -> None:
    tile, warp = scheduler.tile(cute.arch.block_idx()[0]), cute.arch.warp_idx()
    put = reorder if cutlass.const_expr(cfg.has("v_by_key")) else transpose
    (given,) = Channel.open_all(([V], 1), consumer_warps=WARPS)
    arranged = target.allocate(1)[None, None, 0]
    if tile.exists | (tile.key == 0):  # a sequence with no keys still loads one block
        if warp == 0:
            given.fill(0, tile.keys)
        put(given.wait(0), arranged, warp)
        tma.publish()
        cute.arch.sync_threads()
        if warp == 0:
            target.store(arranged, coord(problem, tile, tile.key))
            tma.wait_for_stores()
