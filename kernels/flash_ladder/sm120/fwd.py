"""sm120_fwd: a TMA producer warp over warp MMA, in 99 KB; paged KV; split-KV.

These cards have Hopper's TMA but only Ampere's MMA, so this is `sm80_fwd`'s arithmetic behind
`sm90_fwd_specialized`'s producer. It is shaped for serving, where a few queries meet a long cache
and the time goes into reading that cache:

- PackGQA: the heads of a group share a tile, so that K and V are read once
  (`features.split_tile`);
- split-KV: a scheduler warp gives each CTA an even share of all the batch's keys
  (`features.stream_k`), and teams of warps share those out again (`sm120.work`);
- paged KV: each 16 keys, or each key, comes from its own page (`features.kv_cache`).

With `cp.async` in place of TMA, the same source serves Ampere and Ada too.

The cost: a second kernel to merge the splits, and tiles that are small for a long prompt.

    barrier           who arrives                     who waits       what becomes safe
    posted, loaded    see `features.split_tile`
    full              the producer and the copy       one team        reading a tile of K and V
    empty             each warp of that team          the producer    overwriting the slot
    done, stored      see `sm120.work`
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.hardware import fragments, mma
from flash_ladder.hardware.fragments import columns_from
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm120 import forward
from flash_ladder.sm120.work import BLOCK, Work


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    forward.launch(kernel, cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, sources: Sources) -> None:
    forward.take_roles(cfg, problem, sources, attend)


@cute.jit
def attend(work: Work) -> None:
    cfg, tile, row = work.cfg, work.tile, work.row
    Q = forward.load_Q(work, run=2)
    O = fragments.zeros(cfg.width_v)
    softmax = Softmax.start(tile.scores(work.problem))

    for step in cutlass.range(work.team, tile.keys.count, work.teams, unroll=1):
        K, V = work.wait(step)
        S = fragments.zeros(cfg.tile_k)
        for b in cutlass.range_constexpr(len(K)):
            mma.gemm(columns_from(S, BLOCK * b, BLOCK), Q, K[b])

        softmax.step(S, tile.mask, row, tile.keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)

        for b in cutlass.range_constexpr(len(V)):
            mma.gemm(O, columns_from(P, BLOCK * b, BLOCK), transposed(V[b]))
        work.release(step)

    forward.store(work, softmax, O, run=2)
