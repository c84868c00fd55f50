"""sm100_bwd_ordered: dQ's adds in a fixed order, so that it has the same bits every run.

Only the dQ reduce warps differ from `sm100_bwd`'s. As in `sm90_bwd_ordered`, the key tiles take
turns at each tile of dQ, from first to last (`features.ordered_dq`), and each knows its place:

    the first      stores its part, so the accumulator need not be cleared
    the others     add theirs
    the last       fetches the sum, adds its own part and writes dQ, so no kernel need convert it

It takes far less code than on Hopper. A reduce warp here holds dQ in its own registers, and has
nothing else to do, so it can wait for its turn and finish dQ itself.

The cost: until that turn comes, dQ stays in TMEM, and holds up the next dP.

    barrier      who arrives                       who waits        what becomes safe
    semaphore    that warp of the key tile before  a reduce warp    touching its blocks of the sum
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.features import ordered_dq, varlen
from flash_ladder.features.ordered_dq import SectionScheduler
from flash_ladder.hardware import copy, fragments, semaphore, tma
from flash_ladder.sm100 import bwd, tmem_map
from flash_ladder.sm100.backward import Maps
from flash_ladder.sm100.bwd import Roles, Shared
from flash_ladder.sm100.work_queue import Work


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    scheduler = ordered_dq.key_tiles(cfg, problem, varlen.for_ragged_maps(cfg, problem.shape))
    bwd.launch_persistent(kernel, cfg, problem, scheduler, stream)


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, scheduler: SectionScheduler
) -> None:
    layout = tmem_map.backward(cfg.width, cfg.width_v, cfg.tile_q)
    shared = Shared.open(cfg, problem, maps, scheduler, layout)
    bwd.take_roles(problem, shared, Roles(bwd.load_warp, bwd.mma_warp, reduce_warp), 0)


@cute.jit
def reduce_warp(problem: Backward, shared: Shared, warp: Int32, work: Work) -> None:
    """A dQ reduce warp: in its turn, pass on two blocks of each dQ, or finish them."""
    tile, dQ, tile_q = work.tile, shared.dQ, shared.dQ.cfg.tile_q
    q_blocks = tile.block_range(tile_q)
    for step in cutlass.range(work.steps, unroll=1):
        first_row, head = q_blocks.at(step)
        is_first, is_last = tile.adds_first(first_row, tile_q), tile.adds_last(first_row, tile_q)
        my_row = first_row + dQ.blocks(warp)[0].row
        turn = problem.order.semaphores_of(tile.q, my_row, head)
        if ~is_first & (my_row < tile.q.length):
            semaphore.wait(turn, tile.turn)
            cute.arch.fence_proxy("async.global")  # TMA, too, must see the earlier adds

        shared.dQ_ready.wait(work.n + step)
        for i in cutlass.range_constexpr(2):
            block = dQ.blocks(warp)[i]
            row, count = first_row + block.row, dQ.count(block)
            part = shared.cores.load(block.lanes)
            if cutlass.const_expr(i == 1):
                shared.dQ_read.arrive()
            total = problem.dQ_sum.at(tile.q, row, head, block.column)
            if row < tile.q.length:
                if is_last:
                    if ~is_first:
                        add_earlier(part, total, count)
                    fragments.scale(part, problem.scores.scale)
                    copy.store_rows(part, tile.q.matrix(problem.dQ, head), row, block.column)
                elif is_first:
                    tma.write(dQ.stage(part, warp), total.toint(), count)
                else:
                    tma.add(dQ.stage(part, warp), total.toint(), count)

        if ~is_last & (my_row < tile.q.length):
            tma.wait_until_landed()
            semaphore.post(turn, tile.turn + 1)


def add_earlier(part: cute.Tensor, total: cute.Pointer, count: int) -> None:
    """Add the earlier key tiles' sum to a fragment. It lies in the staging buffer's order."""
    earlier = cute.make_tensor(total, cute.make_layout((32, count // 32)))
    registers, lane = fragments.flat(part), cute.arch.lane_idx()
    for i in range(count // 32):
        registers[i] += Float32(earlier[lane, i])
