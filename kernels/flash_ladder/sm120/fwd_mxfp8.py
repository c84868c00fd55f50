"""sm120_fwd_mxfp8: P, and if asked Q, quantized too, for the block-scaled m16n8k32 MMA.

If both operands are e4m3, the cache need not be widened, and an MMA sums twice as many products.
But P spans far more than e4m3's range. So every 32 keys of a row get a power of two of their own,
which the tensor core multiplies back in (`sm120.mx`).

The cost: P, and Q with `quantize_q`, keep four significant bits. So this stage runs only by name.

The barriers are `sm120_fwd`'s.
"""

import operator

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.softmax import Softmax
from flash_ladder.features.kv_cache import Sources
from flash_ladder.features.serving import Serving
from flash_ladder.hardware import fragments
from flash_ladder.hardware.fragments import columns_from
from flash_ladder.sm120 import e4m3, forward, mx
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
    Q = forward.load_Q(work, run=4)
    if cutlass.const_expr(cfg.has("quantize_q")):
        Q_blocks, row_scales = mx.quantize(Q), e4m3.ones()
    else:
        Q, row_scales = e4m3.in_fp16(Q)
    O = fragments.zeros(cfg.width_v + 8)  # the last 8 columns sum the rows of the quantized P
    softmax = forward.start_on_e4m3(work, row_scales)

    for step in cutlass.range(work.team, tile.keys.count, work.teams, unroll=1):
        K, V = work.wait(step)
        S = fragments.zeros(cfg.tile_k)
        for b in cutlass.range_constexpr(len(K)):
            if cutlass.const_expr(cfg.has("quantize_q")):
                mx.add_QK(cfg, columns_from(S, BLOCK * b, BLOCK), Q_blocks, K[b])
            else:
                e4m3.add_QK(columns_from(S, BLOCK * b, BLOCK), Q, K[b])
        fragments.scale_rows(S, row_scales)

        softmax.step(S, tile.mask, row, tile.keys.start(step))
        softmax.rescale(O)

        mx.add_PV(cfg, O, mx.quantize(S), V)
        work.release(step)

    forward.store(work, softmax, _reweighted(O, softmax), run=4)


@cute.jit
def _reweighted(O_and_sums: cute.Tensor, softmax: Softmax) -> cute.Tensor:
    """Scale O so that it ends up divided by the row sums of the quantized P, not the exact ones.

    If a row's scores are nearly equal, all of its P round the same way. That would shift O by up to
    3%, and this cancels it. LSE keeps the exact sums.
    """
    width = softmax.cfg.width_v
    O, sums = columns_from(O_and_sums, 0, width), columns_from(O_and_sums, width, 8)
    factors = cute.make_rmem_tensor(2, Float32)
    for r in cutlass.range_constexpr(2):
        exact = fragments.across_quad(softmax.row_sum[r], operator.add)
        factors[r] = Float32(0.0) if sums[r, 0] == 0.0 else exact * cute.arch.rcp_approx(sums[r, 0])
    fragments.scale_rows(O, factors)
    return O
