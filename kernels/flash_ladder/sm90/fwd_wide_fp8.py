"""sm90_fwd_wide_fp8: an e4m3 cache of wide heads, widened to 16 bits in shared memory.

WGMMA takes K and V from shared memory, so they cannot be widened in registers on their way, as
`sm120_fwd_fp8` does. Here the cache's bytes land in a channel of their own. Two producer warps
convert each tile from there into the channels that `sm90_fwd_wide`'s consumers read. The conversion
is exact, and Q and P keep their 16 bits.

The cost: every key passes through shared memory twice.

    barrier        who arrives                  who waits             what becomes safe
    bytes full     its producer and the copy    the widening warps    reading the e4m3 tile
    bytes empty    each widening warp           its producer          overwriting the slot
    K, V full      each widening warp           their readers         reading the 16-bit tile
    the others     see `sm90_fwd_wide`
"""

from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float8E4M3FN, Float16, Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.features import kv_cache
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.features.split_tile import TileRing
from flash_ladder.hardware import smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.store_channel import StoreChannel
from flash_ladder.sm90 import fwd_wide, wide
from flash_ladder.sm90.fwd_wide import Shared

WIDENERS = 2


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    fwd_wide.start(kernel, cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    shared = Shared.open(cfg, TileRing.open(problem, cfg.tile_k), partial(open_widened, cfg))
    narrow = fwd_wide.channel_of(cfg, sources.in_use, readers=WIDENERS)
    fwd_wide.attend(cfg, shared, partial(load, cfg, shared, narrow))


def open_widened(cfg: Config, which: int, readers: int) -> StoreChannel:
    """A tile that serves both GEMMs is held for longer, so its channel has a third slot."""
    shape = cfg.tile_k, (cfg.width, cfg.width_v)[which], 3 if cfg.has("latent") else 2
    tiles = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, shape))
    return StoreChannel.open(tiles, producer_warps=WIDENERS, consumer_warps=readers)


@cute.jit
def load(cfg: Config, shared: Shared, narrow: Channel) -> None:
    if wide.warp() == 1:
        ring = shared.tiles
        kv_cache.produce(cfg, ring.problem, ring, narrow, sets_pace=True, prefetches_Q=True)
    else:
        t, n = Int32(0), Int32(0)
        while shared.tiles.wait(t):
            for _ in cutlass.range(shared.tiles.tile(t).keys.count, unroll=1):
                tiles = narrow.wait_all(n)
                widen(tiles[0], shared.K, n)
                if cutlass.const_expr(not cfg.has("latent")):
                    widen(tiles[1], shared.V, n)
                narrow.release(n, after_loads=True)
                n += 1
            t += 1


@cute.jit
def widen(tile: cute.Tensor, channel: StoreChannel, n: Int32) -> None:
    """Each lane takes one of the 32 keys, and the two warps take every other 16 columns."""
    assert cute.size(tile, mode=[0]) == 32
    channel.acquire(n)
    source, target = (
        cute.logical_divide(each[cute.arch.lane_idx(), None], 8)
        for each in (tile, channel.tiles(n)[0])
    )
    for i in cutlass.range(cute.size(target, mode=[1]) // (2 * WIDENERS), unroll=2):
        piece = WIDENERS * i + (wide.warp() & 1)
        packed = cute.make_rmem_tensor(8, tile.element_type)
        cute.autovec_copy(source[None, piece], packed)
        values = cute.recast_tensor(packed, Float8E4M3FN).load().to(Float16)
        if cutlass.const_expr(tile.element_type is not Float16):
            values = values.to(Float32).to(tile.element_type)
        widened = cute.make_rmem_tensor((8, 2), tile.element_type)
        widened.store(values.reshape((8, 2)))
        for half in cutlass.range_constexpr(2):
            cute.autovec_copy(widened[None, half], target[None, 2 * piece + half])
    tma.publish()
    channel.commit(n)
