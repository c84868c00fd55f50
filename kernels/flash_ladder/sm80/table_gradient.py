"""The gradient of a bias, or of any tensor that a `score_mod` reads. Every card runs this kernel.

The gradient of a pair's final score is dS, before the slope of any softcap or mod. An entry's
gradient is the sum of dS, times the score's derivative by that entry, over the pairs that read it.

A bias is usually shared by the whole batch, or by all heads. A backward stage could add each dS to
it atomically, but that is an add to global memory for every score. So here the loops are turned
round once more. A CTA keeps a tile of *pairs*, and what streams past are its *members*: the
sequences and heads that read the same entries. The sum stays in registers until the last of them:

    forward            keeps queries    streams keys       sums O
    backward           keeps keys       streams queries    sums dK and dV
    table gradient     keeps pairs      streams members    sums dS

The cost: S and dP are computed once more, which is two GEMMs beside the backward's five. They are
WGMMAs beside a Hopper stage, and else warp MMAs.

A launch serves one read in the mod's program, whose "slope" is here the derivative by that read.
"""

import itertools
from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash_ladder import cards
from flash_ladder.abi import GradientScalars, Spec
from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Shape, Statistics
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Scores
from flash_ladder.features.score_mod import Mods
from flash_ladder.hardware import copy, fragments, mma, smem, wgmma
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.loads import Loader
from flash_ladder.hardware.scalars import divide, global_array, quotient, select
from flash_ladder.hardware.smem import rows_of
from flash_ladder.sm80 import forward


def configure(spec: Spec) -> Config:
    """The largest tiles of which two sets fit: nearly square, since a step loads both sides."""
    largest = Config(spec, tile_q=128, tile_k=64, pad_to=32)
    columns = largest.width + largest.width_v
    largest = replace(largest, resident_in_registers=columns <= 128)
    only_adds = spec.program.results.keys() == {"score", "slope"} and spec.program.bias is not None
    if columns <= 128 and only_adds and spec.traits == ("wgmma",):
        # These steps are so short that a lone CTA would mostly wait.
        return replace(largest, tile_q=64, ctas_per_sm=3)
    shapes = (128, 64), (64, 64), (64, 32), (32, 32), (16, 32)
    room = cards.shared_limit(spec.arch) // largest.slots - 1024  # less that of the statistics
    tile_q, tile_k = next(shape for shape in shapes if 2 * sum(shape) * columns <= room)
    return replace(largest, tile_q=tile_q, tile_k=tile_k)


@cute.jit
def launch(cfg: Config, problem: Backward, plan: GradientScalars, stream: CUstream) -> None:
    parts = plan.key_parts * plan.query_parts * plan.member_parts
    kernel(cfg, problem, plan).launch(
        grid=parts * plan.groups,
        block=forward.threads(cfg),
        min_blocks_per_mp=cfg.ctas_per_sm,
        stream=stream,
    )


@cute.kernel
def kernel(cfg: cutlass.Constexpr[Config], problem: Backward, plan: GradientScalars) -> None:
    """A CTA takes one tile of pairs, or several if its sequences are longer than the host knew."""
    rest, key_part = divide(cute.arch.block_idx()[0], plan.key_parts)
    rest, query_part = divide(rest, plan.query_parts)
    group, member_part = divide(rest, plan.member_parts)
    members = Members(cfg, problem.shape, group, member_part, plan.member_parts, plan.members)
    slots = Slots.allocate(cfg)

    queries, keys = members.longest()
    for row in cutlass.range(query_part * cfg.tile_q, queries, plan.query_parts * cfg.tile_q):
        for key in cutlass.range(key_part * cfg.tile_k, keys, plan.key_parts * cfg.tile_k):
            first = members.next_to_see(members.first, row, key)
            if first < members.count:
                sum_tile(cfg, problem, members, slots, first, (row, key), plan.gradient)


@dataclass(frozen=True)
class Members:
    """A *group* is the `count` members that read the same entries. We take every `stride`-th."""

    cfg: cutlass.Constexpr[Config]
    shape: Shape
    group: Int32
    first: Int32
    stride: Int32
    count: Int32

    def tile(self, member: Int32, row: Int32) -> QueryTile:
        """That member's tile of queries at `row`."""
        shape, program = self.shape, self.cfg.spec.program
        by_sequence, by_head = (name in program.inputs_of(*program.derivatives) for name in "bh")
        if by_sequence == by_head:
            sequence, head = divide(self.group if by_head else member, shape.heads)
        else:
            sequence, head = (member, self.group) if by_head else (self.group, member)
        q, k = shape.queries.info(sequence), shape.keys.info(sequence)
        head_kv = quotient(head, quotient(shape.heads, shape.heads_kv))
        mask = replace(shape.window.over(q.length, k.length), rows=q.length)
        return QueryTile(
            self.cfg.tile_q, row, head, head_kv, sequence, q, k, mask, shape.block_mask
        )

    @cute.jit
    def longest(self) -> tuple[Int32, Int32]:
        """The most queries, and the most keys, that any of our members has."""
        queries, keys = Int32(0), Int32(0)
        for member in cutlass.range(self.first, self.count, self.stride):
            tile = self.tile(member, Int32(0))
            queries, keys = cutlass.max(queries, tile.q.length), cutlass.max(keys, tile.k.length)
        return queries, keys

    @cute.jit
    def next_to_see(self, member: Int32, row: Int32, key: Int32) -> Int32:
        """Our first member, from that one on, that sees some of the tile of pairs, or `count`."""
        while (member < self.count) & ~self._sees(cutlass.min(member, self.count - 1), row, key):
            member += self.stride
        return cutlass.min(member, self.count)

    def _sees(self, member: Int32, row: Int32, key: Int32) -> Boolean:
        tile, width = self.tile(member, row), self.cfg.tile_k
        is_in_band = (key <= tile.mask.last(row + tile.size - 1)) & (
            key + width > tile.mask.first(row)
        )
        if tile.block_mask is not None:
            is_in_band &= tile.block_mask.keys_of(tile, width).step_of(key) >= 0
        return tile.exists & is_in_band

    def is_partial(self, tile: QueryTile, key: Int32) -> Boolean | bool:
        """Whether a block mask hides part of the tile of pairs."""
        if tile.block_mask is None:
            return False
        keys = tile.block_mask.keys_of(tile, self.cfg.tile_k)
        return keys.is_partial(keys.step_of(key))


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
    cfg: Config,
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
    query = row + WARP_ROWS * cute.arch.warp_idx()
    mods = replace(
        problem.scores.mods, sequence=first.sequence, head=first.head, query=query, key=key
    )
    total = fragments.zeros(cfg.tile_k)
    entries = mods.read_entries(total)  # they are the same for every member

    while member < members.count:
        following = members.next_to_see(member + members.stride, row, key)
        # This member has arrived, and every warp has finished with the last.
        slots.loader.finish(for_wgmma=cfg.has("wgmma"))
        if following < members.count:
            slots.start(slot ^ 1, problem, members.tile(following, row), key)
        tile = members.tile(member, row)
        scores = problem.scores.at(
            sequence=tile.sequence,
            head=tile.head,
            query=query,
            partial=members.is_partial(tile, key),
        )
        add_member(scores, tile, key, slots.tiles(slot), entries, total)
        member, slot = following, slot ^ 1

    cute.arch.sync_threads()  # before another tile's loads take the slots
    # A shuffle hides that these are as before. Else every entry's index is kept through the loop.
    query, key = map(cute.arch.make_warp_uniform, (query, key))
    add_to_gradient(cfg, replace(mods, query=query, key=key), total, gradient)


def add_member(
    scores: Scores,
    tile: QueryTile,
    key: Int32,
    tiles: list[cute.Tensor],
    entries: cute.Tensor,
    total: cute.Tensor,
) -> None:
    """Add one member's dS, times the score's derivative, to a warp's `total`."""
    cfg, warp = scores.cfg, cute.arch.warp_idx()
    by_wgmma = cfg.has("wgmma") and cfg.tile_q % wgmma.ROWS == 0
    keys = min(64 if by_wgmma else 32, cfg.tile_k)  # at a time, for want of registers
    all_Q, all_dO, K, V, statistics = tiles
    Q, dO = (rows_of(each, WARP_ROWS, warp) for each in (all_Q, all_dO))
    if by_wgmma:
        Q, dO = wgmma.my_rows(all_Q, warp), wgmma.my_rows(all_dO, warp)
    elif cfg.resident_in_registers:
        Q, dO = copy.load(Q), copy.load(dO)
    LSE, sum_OdO = (
        copy.load_per_row(statistics[which, None], WARP_ROWS * warp, fragments.allocate(keys))
        for which in (Statistics.LSE, Statistics.SUM_ODO)
    )
    for block, column in enumerate(range(0, cfg.tile_k, keys)):
        here = scores.at(key=key + column, entries=fragments.columns_from(entries, column, keys))
        operands = (Q, rows_of(K, keys, block)), (dO, rows_of(V, keys, block))
        S, dP = _by_wgmma(operands) if by_wgmma else (mma.product(*each) for each in operands)
        P = gradients.probabilities(here, S, LSE)
        tile.mask.apply(P, tile.row + WARP_ROWS * warp, key + column, hidden=0.0)
        gradients.softmax_backward(here, here.times_mod_slope(P, S), dP, sum_OdO)
        part = fragments.flat(fragments.columns_from(total, column, keys))
        part.store(part.load() + fragments.flat(dP).load())


def _by_wgmma(operands: tuple[tuple[cute.Tensor, cute.Tensor], ...]) -> list[cute.Tensor]:
    products = [fragments.allocate(cute.size(B, mode=[0])) for _, B in operands]
    for product, (A, B) in zip(products, operands, strict=True):
        wgmma.gemm(product, A, B)
    wgmma.wait()
    return products


@cute.jit
def add_to_gradient(cfg: Config, mods: Mods, total: cute.Tensor, gradient: Int64) -> None:
    """A bias's entries lie as the pairs do, so from Hopper on a whole tile adds two at a time."""
    if cutlass.const_expr(cfg.has("wgmma") and mods.program.bias == mods.learned_read):
        *_, rows, columns = mods.tables[mods.program.table_of(mods.learned_read)].shape
        query, key = Int32(mods.query), Int32(mods.key)
        is_inside = (query + WARP_ROWS <= rows) & (key + cfg.tile_k <= columns)
        first, exists = mods.entry_number(query + fragments.row(0), key)
        if cute.arch.vote_all_sync(is_inside & exists & ((columns | gradient >> 2) & 1 == 0)):
            _add_in_pairs(total, gradient + 4 * (first + fragments.first_column()), columns)
        else:
            scatter(mods, total, gradient)
    else:
        scatter(mods, total, gradient)


def _add_in_pairs(total: cute.Tensor, first: Int64, columns: Int32) -> None:
    for r, c in itertools.product(range(2), range(0, fragments.shape(total)[1], 2)):
        target = first + 4 * (8 * r * Int64(columns) + fragments.column_offset(c))
        cute.arch.inline_ptx(
            "red.relaxed.gpu.global.add.v2.f32 [{$r0}], { {$r1}, {$r2} };",
            read_only_args=[target, total[r, c], total[r, c + 1]],
        )


def scatter(mods: Mods, total: cute.Tensor, gradient: Int64) -> None:
    """Add each element to its entry's gradient. A run of pairs that read one entry is one add."""
    entry, run = Int64(0), Float32(0.0)
    for r, c in itertools.product(*map(range, fragments.shape(total))):
        column = fragments.first_column() + fragments.column_offset(c)
        mine, exists = mods.entry_number(mods.query + fragments.row(r), mods.key + column)
        _add_if(mine != entry, gradient, entry, run)
        run = select(mine == entry, run, Float32(0.0)) + select(exists, total[r, c], Float32(0.0))
        entry = mine
    _add_if(Boolean(True), gradient, entry, run)


@cute.jit
def _add_if(condition: Boolean, gradient: Int64, entry: Int64, value: Float32) -> None:
    if condition & ~(value == 0):
        target = global_array(Float32, gradient).iterator + entry
        cute.arch.red(target, value, op="add", dtype=Float32, sem="relaxed", scope="gpu")
