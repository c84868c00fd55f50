"""Transpose an e4m3 V in shared memory, on its way from TMA to the tensor cores.

WGMMA reads 16-bit operands either way round, but 8-bit ones only along the mode that it sums over.
So V needs a row for each dim, with its keys contiguous. Two spare warps of the producer warpgroup
see to that, as in FlashAttention-3.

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
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import fp8
from flash_ladder.hardware import copy, fragments, smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord
from flash_ladder.hardware.smem import rows_of
from flash_ladder.hardware.store_channel import StoreChannel
from flash_ladder.hardware.tma import TensorMap

WARPS = 2
_SLOTS = 2


@dataclass(frozen=True)
class KeysAndValues:
    """The two channels that K and V pass through."""

    cfg: cutlass.Constexpr[Config]
    loaded: Channel
    """K and V as they lie in memory. The consumers read K, and the transposing warps read V."""
    transposed: StoreChannel

    @staticmethod
    def open(cfg: Config, K: Any, V: Any, kind: type[Channel] = Channel) -> "KeysAndValues":
        """Every thread of the CTA calls this."""
        warps = cfg.tile_q // WARP_ROWS
        layout = smem.swizzled(cfg.dtype, (cfg.width_v, cfg.tile_k, _SLOTS))
        buffer = smem.allocate(cfg.dtype, layout)
        transposed = StoreChannel.open(buffer, producer_warps=WARPS, consumer_warps=warps)
        (loaded,) = kind.open_all(([K, V], cfg.slots), consumer_warps=warps + WARPS)
        return KeysAndValues(cfg, loaded, transposed)

    @cute.jit
    def transpose_tiles(self, first: Int32, count: Int32) -> None:
        """Both transposing warps: pass on that many tiles of V, from number `first` on."""
        arrange = reorder if cutlass.const_expr(self.cfg.has("v_by_key")) else transpose
        warp = cute.arch.warp_idx() % WARPS
        for n in cutlass.range(first, first + count, unroll=1):
            _, V = self.loaded.wait_all(n)
            self.transposed.acquire(n)
            arrange(V, self.transposed.tiles(n)[0], warp, self.cfg.spec.head_dim_v)
            tma.publish()  # which also keeps the slot's refill behind our reads of it
            self.transposed.commit(n)
            self.loaded.release(n)


def transpose(V: cute.Tensor, target: cute.Tensor, warp: Int32, dims: int) -> None:
    """One warp: transpose its half of a tile that is keys by dims. No byte changes threads."""
    V, target = (smem.recast(each, cutlass.Float16) for each in (V, target))
    keys = cute.size(V, mode=[0]) // WARPS
    mine = rows_of(V, keys, warp)
    my_target = cute.local_tile(target, (cute.size(target, mode=[0]), keys // 2), (0, warp))
    for down, chunk in itertools.product(range(keys // 32), range(cute.ceil_div(dims, 32))):
        pair = [fp8.values(rows_of(mine, 16, 2 * down + i), chunk) for i in range(2)]
        for half in range(2):
            block = fragments.allocate(16, cutlass.Float16)
            words = cute.recast_tensor(fragments.flat(block), Int32)
            for i, each in enumerate(pair):
                words[2 * i], words[2 * i + 1] = fp8.even_and_odd(each[half, 0], each[half, 1])
            place = cute.local_tile(my_target, (16, 16), (2 * chunk + half, down))
            copy.store(block, place, by=copy.stmatrix)


def reorder(V: cute.Tensor, target: cute.Tensor, warp: Int32, dims: int) -> None:
    """One warp: reorder its half of a tile that is dims by keys already, 16 keys to a thread."""
    V, target = (smem.recast(each, Int32) for each in (V, target))
    down, across = 4 * warp + (cute.arch.lane_idx() >> 3), cute.arch.lane_idx() & 7
    old, new = (cute.make_rmem_tensor((1, 4), Int32) for _ in range(2))
    for first, odd in itertools.product(range(0, dims, 16), range(2)):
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


@dataclass(frozen=True)
class ByKey(TensorMap):
    """The tensor map of a V that is contiguous along the sequence. Tiles land as dims by keys."""

    @staticmethod
    def of(cfg: Config, V: cute.Tensor) -> "ByKey":
        swapped = cute.make_tensor(V.iterator, cute.select(V.layout, mode=[1, 0, 2, 3]))
        return ByKey(**vars(TensorMap.for_loads(swapped, (cfg.width_v, cfg.tile_k))))

    def _partition(
        self, buffer: cute.Tensor, coord: TileCoord, column: Int32 | int = 0
    ) -> tuple[cute.Tensor, ...]:
        key, head, batch = coord
        return super()._partition(buffer, (column, head, batch), key)
