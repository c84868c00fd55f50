"""The kernel of `features.table_gradient` on warp MMA and `cp.async`, for every card but Hopper."""

import itertools
from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash_ladder import cards
from flash_ladder.abi import GradientScalars, Spec
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.recompute import afresh
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Scores
from flash_ladder.features import table_gradient
from flash_ladder.features.table_gradient import Members, Share, Sum
from flash_ladder.hardware import fragments, mma, smem
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.smem import rows_of
from flash_ladder.sm80 import forward

_KEYS = 32  # that go through the mod at a time, for want of registers


def configure(spec: Spec) -> Config:
    """The largest tiles of which two sets fit: nearly square, since a step loads both sides."""
    largest = Config(spec, tile_q=128, tile_k=64, pad_to=32)
    columns = largest.width + largest.width_v
    shapes = [(128, 64), (64, 64), (64, 32), (32, 32), (16, 32)]
    if spec.program.blocks:  # with four warps to share the loads, its lists would spill
        shapes.remove((64, 64))
    room = cards.shared_limit(spec.arch) // largest.slots - 1024  # less that of the statistics
    tile_q, tile_k = next(shape for shape in shapes if 2 * sum(shape) * columns <= room)
    return replace(largest, tile_q=tile_q, tile_k=tile_k)


@cute.jit
def launch(cfg: Config, problem: Backward, plan: GradientScalars, stream: CUstream) -> None:
    kernel(cfg, problem, plan).launch(
        grid=table_gradient.ctas(plan),
        block=forward.threads(cfg),
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Backward, plan: GradientScalars) -> None:
    share = Share.of(cfg, problem.shape, plan)
    members, rows, keys = share.members, _afresh(cfg, share.rows), _afresh(cfg, share.keys)
    slots = Slots.allocate(cfg)
    for row in cutlass.range(rows[0], rows[1], rows[2]):
        for key in cutlass.range(keys[0], keys[1], keys[2]):
            first = members.next_to_see(members.first, row, key)
            if first < members.count:
                sum_tile(problem, members, slots, first, (row, key), plan.gradient)


@dataclass(frozen=True)
class Slots:
    """Shared memory for two members' tiles, so that one can load while the other is in use."""

    cfg: cutlass.Constexpr[Config]
    buffers: tuple[cute.Tensor, ...]

    @staticmethod
    def allocate(cfg: Config) -> "Slots":
        shapes = itertools.product((cfg.tile_q, cfg.tile_k), (cfg.width, cfg.width_v), [cfg.slots])
        matrices = [smem.allocate(cfg.dtype, forward.swizzled(cfg, shape)) for shape in shapes]
        statistics = smem.allocate(Float32, smem.row_major((2, cfg.tile_q, cfg.slots)))
        return Slots(cfg, (*matrices, statistics))

    @property
    def loader(self) -> Loader:
        return Loader(forward.threads(self.cfg))

    def tiles(self, slot: Int32) -> list[cute.Tensor]:
        """Q, dO, K, V and the statistics."""
        return [buffer[None, None, slot] for buffer in self.buffers]

    def start(self, slot: Int32, problem: Backward, tile: QueryTile, key: Int32) -> None:
        Q, dO, K, V, statistics = self.tiles(slot)
        all_Q, all_K, all_V = forward.matrices(problem, tile)
        self.loader.start(all_Q, tile.row, Q)
        self.loader.start(tile.q.matrix(problem.dO, tile.head), tile.row, dO)
        self.loader.start(all_K, key, K)
        self.loader.start(all_V, key, V)
        self.loader.start(problem.statistics.matrix(tile.q, tile.head), 0, statistics, tile.row)


@cute.jit
def sum_tile(
    problem: Backward,
    members: Members,
    slots: Slots,
    member: Int32,
    corner: tuple[Int32, Int32],
    gradient: Int64,
) -> None:
    """Sum one tile of pairs over the members, from `member` on, and add that to the gradient."""
    row, key = corner
    slot, first = Int32(0), members.tile(member, row)
    slots.start(slot, problem, first, key)
    mine = Sum.start(problem, first, key, cute.arch.warp_idx())

    while member < members.count:
        row, key = _afresh(slots.cfg, corner)
        following = members.next_to_see(member + members.stride, row, key)
        slots.loader.finish()  # this member has arrived, and every warp has finished with the last
        if following < members.count:
            slots.start(slot ^ 1, problem, members.tile(following, row), key)
        tile = members.tile(member, row)
        scores = problem.scores.at(partial=members.is_partial(tile, key))
        add_member(mine.afresh(slots.cfg), scores, tile, slots.tiles(slot))
        member, slot = following, slot ^ 1

    cute.arch.sync_threads()  # before another tile's loads take the slots
    mine.afresh(slots.cfg).scatter(gradient)


def add_member(mine: Sum, scores: Scores, tile: QueryTile, tiles: list[cute.Tensor]) -> None:
    *by_query, K, V, statistics = tiles
    Q, dO = (rows_of(each, WARP_ROWS, cute.arch.warp_idx()) for each in by_query)
    both = mma.product(Q, K), mma.product(dO, V)

    def products(block: int) -> tuple[cute.Tensor, cute.Tensor]:
        S, dP = (fragments.columns_from(each, _KEYS * block, _KEYS) for each in both)
        return S, dP

    mine.add(scores, tile, products, _KEYS, statistics)


def _afresh(cfg: Config, indices: tuple[Int32, ...]) -> list[Int32]:
    """Else each load's address, and each pair's indices, would be kept through a whole loop."""
    return [afresh(cfg, index) for index in indices]
