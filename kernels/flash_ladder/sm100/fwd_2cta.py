"""sm100_fwd_2cta: two CTAs share each MMA, so each holds and reads only half of K and V.

Alone, an SM at dim 128 reads 96 KB of shared memory for each 128 by 128 scores: Q, K and V. That
takes three quarters of the time that their two GEMMs do, and TMA must write K and V besides. In a
pair (`sm100.pair`) the same K and V serve twice as many queries:

                    its rows of A and D       its half of B
    S = Q K^T       128 of the 256 queries    64 of the 128 keys
    O = P V         the same                  half of V's columns

The MMA, softmax and correction warps are those of `sm100_fwd`, unchanged, and so are their
barriers. What changes is what the load warp fetches.

The cost: the pair's work tile has 512 queries, so a causal mask wastes more of it, and the two CTAs
can go only as fast as the slower.
"""

from dataclasses import replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Forward
from flash_ladder.common.scheduler import LptScheduler, QueryTile
from flash_ladder.features import pack_gqa, varlen
from flash_ladder.hardware import cluster
from flash_ladder.sm100 import fwd, pair
from flash_ladder.sm100.forward import Maps
from flash_ladder.sm100.fwd import Shared
from flash_ladder.sm100.pair import ColumnHalf
from flash_ladder.sm100.tmem_map import LANES
from flash_ladder.sm100.work_queue import Work


@cute.jit
def launch(cfg: Config, problem: Forward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(pack_gqa.tiling(cfg, problem))
    maps = Maps(
        Q=pack_gqa.query_maps(cfg).for_loads(problem.Q, (LANES, cfg.width)),
        K=varlen.maps(cfg).for_loads(problem.K, (cfg.tile_k // pair.SIZE, cfg.width)),
        V=ColumnHalf.of(varlen.maps(cfg), problem.V, (cfg.tile_k, cfg.width_v)),
    )
    pairs = cutlass.min(problem.shape.sm_count // pair.SIZE, scheduler.count)
    kernel(cfg, problem, maps, scheduler).launch(
        **pair.shape(pairs), block=32 * fwd.WARPS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Forward, maps: Maps, scheduler: LptScheduler[QueryTile]
) -> None:
    shared = Shared.open(cfg, problem, maps, scheduler, ctas=pair.SIZE)
    cluster.sync()  # the other CTA's barriers are set up too
    fwd.take_roles(cfg, problem, shared, load_warp, shared.q_tiles * pair.rank())


@cute.jit
def load_warp(cfg: Config, shared: Shared, work: Work[QueryTile]) -> None:
    """The load warp: have TMA load this CTA's Q tiles, and its halves of each step's K and V."""
    tile = work.tile
    keys, my_keys = tile.block_range(cfg.tile_k), cfg.tile_k // pair.SIZE * pair.rank()
    shared.K.load(work.n, tile.keys(keys.start(0) + my_keys))
    for i in cutlass.range_constexpr(shared.q_tiles):
        row = tile.row + LANES * (shared.q_tiles * pair.rank() + i)
        shared.Q.load(shared.q_tiles * work.t + i, replace(tile, row=row).queries)
    for step in cutlass.range(work.steps, unroll=1):
        if step + 1 < work.steps:
            shared.K.load(work.n + step + 1, tile.keys(keys.start(step + 1) + my_keys))
        shared.V.load(work.n + step, tile.keys(keys.start(step)))
