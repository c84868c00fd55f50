"""sm80_bwd_wide: head dims to 576 in 99 KB of shared memory, by streaming the head dim too.

Each of three kernels sums one gradient (`common.sweeps`). No whole tile of any tensor fits, so both
operands of S and of dP pass through shared memory in *chunks* of 128 columns, as in a plain GEMM.
Only the gradient stays put, in the registers of eight warps: four blocks of rows, by two parts.
Each part computes half of a step's dS, and sums half of every chunk's columns.

The cost: eight GEMMs in place of five, and the resident tile is read from L2 again at every step.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import LptScheduler
from flash_ladder.common.sweeps import Gradient
from flash_ladder.hardware import copy, fragments, mma, smem
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.sm80 import forward

THREADS, CHUNK = 256, 128

Rows = tuple[cute.Tensor, Int32]
"""A matrix in global memory, and the first row of a tile of it."""


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    for number in cutlass.range_constexpr(len(Gradient)):
        start(cfg, Gradient(number), problem, stream)


def start(cfg: Config, gradient: Gradient, problem: Backward, stream: CUstream) -> None:
    scheduler = LptScheduler.of(gradient.tiling(cfg, problem.shape))
    kernel(cfg, gradient, problem, scheduler).launch(
        grid=scheduler.count, block=THREADS, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    gradient: cutlass.Constexpr[Gradient],
    problem: Backward,
    scheduler: LptScheduler,
) -> None:
    tile = scheduler.tile(cute.arch.block_idx()[0])
    if tile.exists:
        add_up(cfg, gradient, problem, tile)


@dataclass(frozen=True)
class Chunks:
    """One operand's double buffer: while a chunk is multiplied, the next one loads."""

    buffer: cute.Tensor

    @staticmethod
    def allocate(cfg: Config, rows: int) -> "Chunks":
        return Chunks(smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (rows, CHUNK, 2))))

    def start(self, matrix: cute.Tensor, row: Int32, chunk: Int32 | int) -> None:
        Loader(THREADS).start(matrix, row, self.of(chunk), CHUNK * chunk)

    def of(self, chunk: Int32 | int) -> cute.Tensor:
        return self.buffer[None, None, chunk & 1]


@cute.jit
def product(A: Chunks, B: Chunks, left: Rows, right: Rows) -> cute.Tensor:
    """This warp's share of `left @ right.T`."""
    row_block, part = cute.arch.warp_idx() >> 1, cute.arch.warp_idx() & 1
    share, chunks = cute.size(B.buffer, mode=[0]) // 2, cute.ceil_div(left[0].shape[1], CHUNK)
    result = fragments.zeros(share)
    cute.arch.sync_threads()  # every warp has finished with the last chunks
    A.start(*left, 0)
    B.start(*right, 0)
    for chunk in cutlass.range(chunks, unroll=1):
        Loader(THREADS).finish()
        if chunk + 1 < chunks:
            A.start(*left, chunk + 1)
            B.start(*right, chunk + 1)
        mine = rows_of(A.of(chunk), WARP_ROWS, row_block), rows_of(B.of(chunk), share, part)
        mma.gemm(result, *mine)
    return result


@cute.jit
def add_up(cfg: Config, gradient: Gradient, problem: Backward, tile: Any) -> None:
    sweep, streamed = gradient.sweep(problem, tile), gradient.streamed(problem)
    row_block, part = cute.arch.warp_idx() >> 1, cute.arch.warp_idx() & 1
    row, share = sweep.first + WARP_ROWS * row_block, cfg.tile_q // 2
    A, B = Chunks.allocate(cfg, cfg.tile_k), Chunks.allocate(cfg, cfg.tile_q)
    weights = smem.allocate(cfg.dtype, forward.swizzled(cfg, (cfg.tile_k, cfg.tile_q)))
    totals = [fragments.zeros(CHUNK // 2) for _ in range(0, gradient.width(cfg), CHUNK)]
    left = [(matrix, sweep.first) for matrix in sweep.resident()]
    sweep = sweep.for_rows(row, fragments.allocate(share))

    for step in cutlass.range(sweep.steps, unroll=1):
        sequence, first, head = sweep.block(step)
        right = [(sequence.matrix(each, head), first) for each in streamed]
        S = product(A, B, left[0], right[0])
        dP = product(A, B, left[1], right[1]) if cutlass.const_expr(gradient.needs_dP) else None
        cute.arch.sync_threads()

        B.start(*right[gradient.kept], 0)
        prepared = sweep.prepare(step, share * part, S)
        mine = cute.local_tile(weights, (WARP_ROWS, share), (row_block, part))
        copy.store(sweep.weights(step, row, share * part, S, dP, prepared), mine, by=copy.plain)
        for chunk in cutlass.range_constexpr(len(totals)):
            Loader(THREADS).finish()
            if cutlass.const_expr(chunk + 1 < len(totals)):
                B.start(*right[gradient.kept], chunk + 1)
            columns = rows_of(transposed(B.of(chunk)), CHUNK // 2, part)
            mma.gemm(totals[chunk], rows_of(weights, WARP_ROWS, row_block), columns)

    for chunk in cutlass.range_constexpr(len(totals)):
        sweep.store(totals[chunk], row, CHUNK * chunk + CHUNK // 2 * part)
