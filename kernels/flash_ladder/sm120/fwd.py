"""sm120_fwd: a TMA producer warp over warp MMA, in 99 KB; paged KV; split-KV.

These cards have Hopper's TMA but only Ampere's MMA, so this is `sm80_fwd`'s arithmetic behind
`sm90_fwd_specialized`'s producer. It is shaped for serving, where a few queries meet a long cache
and the time goes into reading that cache:

- PackGQA: the heads of a group share a tile, so that K and V are read once (`sm120.work`);
- split-KV: CTAs and teams of warps share out the keys, so that every SM has some to read
  (`sm120.work`, `features.split_kv`);
- paged KV: TMA fetches 16 keys at a time, each block from its own page (`sm120.cache`).

The cost: a second kernel to merge the splits, and tiles that are small for a long prompt.

    barrier    who arrives                     who waits       what becomes safe
    full       the producer, then TMA          one team        reading a tile of K and V
    empty      each warp of that team          the producer    overwriting the slot
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features.split_kv import Serving
from flash_ladder.hardware import fragments, mma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import columns_from
from flash_ladder.hardware.smem import transposed
from flash_ladder.sm120 import cache, forward
from flash_ladder.sm120.cache import BLOCK, Maps
from flash_ladder.sm120.work import CONSUMERS, Work


@cute.jit
def launch(cfg: Config, problem: Serving, stream: CUstream) -> None:
    forward.launch(kernel, cfg, problem, stream)


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Serving, maps: Maps) -> None:
    work = Work.mine(cfg, problem)
    if work.exists:
        channel = maps.open(cfg, work)
        if cute.arch.warp_idx() == CONSUMERS:
            cache.produce(problem, work, channel)
        else:
            consume(cfg, problem, work, channel)


@cute.jit
def consume(cfg: Config, problem: Serving, work: Work, channel: Channel) -> None:
    Q = forward.load_Q(cfg, problem, work, run=2)
    O = fragments.zeros(cfg.width_v)
    softmax = Softmax.start(problem.forward.scores)

    for step in cutlass.range(work.team, work.keys.count, work.teams, unroll=1):
        K, V = cache.wait(channel, step)
        S = fragments.zeros(cfg.tile_k)
        for b in cutlass.range_constexpr(len(K)):
            mma.gemm(columns_from(S, BLOCK * b, BLOCK), Q, K[b])

        softmax.step(S, work.mask, work.row, work.keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cfg.dtype)

        for b in cutlass.range_constexpr(len(V)):
            mma.gemm(O, columns_from(P, BLOCK * b, BLOCK), transposed(V[b]))
        channel.release(step, after_loads=True)

    forward.store(problem, work, softmax, O, run=2)
