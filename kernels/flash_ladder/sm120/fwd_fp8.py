"""sm120_fwd_fp8: an e4m3 KV cache, widened to 16 bits in registers.

Decoding is bound by the bytes of the cache, so halving them is the largest step left. K and V stay
in e4m3 all the way through shared memory, and are widened just before each MMA (`sm120.e4m3`). That
is exact, so the only error is the one that was made when the cache was written.

Each sequence and KV head has one descale for K and one for V. Neither touches the loop: K's joins
the softmax scale, and V's the final division.

The cost: an instruction to widen each pair of elements, on every warp that reads it.

The barriers are `sm120_fwd`'s.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.hardware import fragments
from flash_ladder.hardware.fragments import columns_from
from flash_ladder.sm120 import e4m3, forward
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
    Q, row_scales = e4m3.in_fp16(forward.load_Q(work, run=4))
    O = fragments.zeros(cfg.width_v)
    softmax = forward.start_on_e4m3(work, row_scales)

    for step in cutlass.range(work.team, tile.keys.count, work.teams, unroll=1):
        K, V = work.wait(step)
        S = fragments.zeros(cfg.tile_k)
        for b in cutlass.range_constexpr(len(K)):
            e4m3.add_QK(columns_from(S, BLOCK * b, BLOCK), Q, K[b])
        fragments.scale_rows(S, row_scales)

        softmax.step(S, tile.mask, row, tile.keys.start(step))
        softmax.rescale(O)
        P = fragments.rounded(S, cutlass.Float16)

        for b in cutlass.range_constexpr(len(V)):
            e4m3.add_PV(O, columns_from(P, BLOCK * b, BLOCK), V[b])
        work.release(step)

    forward.store(work, softmax, O, run=4)
