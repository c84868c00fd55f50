"""sm90_bwd_direct: dQ straight from registers, by vector atomics.

At dim 128 a tile has only 64 queries, and the GEMMs' operands alone take most of what shared memory
can deliver. `sm90_bwd` sends dQ through it too, once in and once out. Here each thread adds its own
part to global memory, 16 bytes at a time, which Hopper is the first to allow. The couriers and
their barriers go, and their shared memory buys a longer channel.

The cost: the adds take the consumers' own time. At dim 64, where the arithmetic between the GEMMs
is the limit, that loses. So this stage takes only dims above 64.

The loop and the other barriers are `sm90_bwd`'s.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.common import fragments
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.resident import KeyTile
from flash_ladder.common.scheduler import LongestFirst
from flash_ladder.sm90 import backward, courier, roles
from flash_ladder.sm90.backward import CONSUMERS, Exchange, Maps
from flash_ladder.sm90.bwd import Shared, consume, key_tiles, produce
from flash_ladder.sm90.tickets import Tickets


@cute.jit
def launch(cfg: Config, problem: Backward, stream: CUstream) -> None:
    order = key_tiles(cfg, problem)
    ctas = cutlass.min(problem.shape.sm_count, order.count)
    kernel(cfg, problem, Maps.of(problem, cfg), order).launch(
        grid=ctas, block=roles.threads(CONSUMERS), min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config], problem: Backward, maps: Maps, order: LongestFirst[KeyTile]
) -> None:
    dS = Exchange.open(cfg)
    keys, queries = maps.open(cfg)
    tickets = Tickets.beside(keys, problem.counter, order)
    shared = Shared(keys, queries, dS, Atomics(cfg), tickets)
    if roles.in_producer_group():
        roles.become_producer(CONSUMERS, roles.is_busy(cfg))
        if cute.arch.warp_idx() == 0:
            produce(cfg, problem, shared, order)
    else:
        consume(cfg, problem, shared, order, roles.become_consumer(CONSUMERS, roles.is_busy(cfg)))


@dataclass(frozen=True)
class Atomics:
    """In place of a `Courier`. An add has no result, so nobody waits for it."""

    cfg: cutlass.Constexpr[Config]

    @cute.jit
    def send(self, dQ: cute.Tensor, warp: Int32, address: Int64) -> None:
        """Each instruction adds 8 columns of a warp's 16 rows: 512 contiguous bytes."""
        fours, columns = fragments.flat(dQ), backward.columns_to_add(self.cfg, warp >> 2)
        if address != courier.NOWHERE:
            mine = address + 16 * cute.arch.lane_idx()
            for i in cutlass.range_constexpr(cute.size(fours) // 4):
                if 8 * i < columns:
                    cute.arch.inline_ptx(
                        "red.relaxed.gpu.global.add.v4.f32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};",
                        read_only_args=[mine + 512 * i, *(fours[4 * i + j] for j in range(4))],
                    )

    def dismiss(self, warp: Int32) -> None:
        pass
