"""The gradient of a bias, or of any tensor that a `score_mod` reads.

The gradient of a pair's final score is dS, before the slope of any softcap or mod. An entry's
gradient is the sum of dS, times the score's derivative by that entry, over the pairs that read it.

A bias is usually shared by the whole batch, or by all heads. A backward stage could add each dS to
it atomically, but that is an add to global memory for every score. So here the loops are turned
round once more. A CTA keeps a tile of *pairs*, and what streams past are its *members*: the
sequences and heads that read the same entries. The sum stays in registers until the last of them:

    forward            keeps queries    streams keys       sums O
    backward           keeps keys       streams queries    sums dK and dV
    table gradient     keeps pairs      streams members    sums dS

The cost: S and dP are computed once more, which is two GEMMs beside the backward's five.
`sm90.table_gradient` is Hopper's kernel, and `sm80.table_gradient` that of every other card.

A launch serves one read in the mod's program, whose "slope" is here the derivative by that read.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash_ladder.abi import GradientScalars
from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Shape, Statistics
from flash_ladder.common.recompute import afresh
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.common.softmax import Scores
from flash_ladder.features.score_mod import Mods
from flash_ladder.hardware import copy, fragments
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import divide, global_array, quotient, select


def ctas(plan: GradientScalars) -> Int32:
    return plan.groups * plan.member_parts * plan.query_parts * plan.key_parts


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


class Share(NamedTuple):
    """A CTA's work: one tile of pairs, or several if a sequence is longer than the host knew."""

    members: Members
    rows: tuple[Int32, Int32, Int32]
    keys: tuple[Int32, Int32, Int32]
    """Where those tiles start, each as the arguments of a range."""

    @staticmethod
    def of(cfg: Config, shape: Shape, plan: GradientScalars) -> "Share":
        rest, key_part = divide(cute.arch.block_idx()[0], plan.key_parts)
        rest, query_part = divide(rest, plan.query_parts)
        group, member_part = divide(rest, plan.member_parts)
        members = Members(cfg, shape, group, member_part, plan.member_parts, plan.members)
        queries, keys = members.longest()
        return Share(
            members,
            (query_part * cfg.tile_q, queries, plan.query_parts * cfg.tile_q),
            (key_part * cfg.tile_k, keys, plan.key_parts * cfg.tile_k),
        )


Products = Callable[[int], tuple[cute.Tensor, cute.Tensor]]
"""Computes a warp's S and dP for one block of the tile's keys, given that block's number."""


@dataclass(frozen=True)
class Sum:
    """A warp's part of a tile of pairs, summed over the members so far."""

    mods: Mods
    """They know where the part lies."""
    entries: cute.Tensor
    """What each pair reads. It is the same for every member."""
    total: cute.Tensor

    @staticmethod
    def start(problem: Backward, first: QueryTile, key: Int32, warp: Int32) -> "Sum":
        place = {"sequence": first.sequence, "head": first.head, "key": key}
        mods = replace(problem.scores.mods, **place, query=first.row + WARP_ROWS * warp)
        total = fragments.zeros(problem.scores.cfg.tile_k)
        return Sum(mods, mods.read_entries(total), total)

    def add(
        self,
        scores: Scores,
        tile: QueryTile,
        products: Products,
        keys: int,
        statistics: cute.Tensor,
    ) -> None:
        """Add one member's dS, times the score's derivative, that many `keys` at a time."""
        query, key = Int32(self.mods.query), Int32(self.mods.key)
        scores = scores.at(sequence=tile.sequence, head=tile.head, query=query)
        LSE, sum_OdO = (
            copy.load_per_row(statistics[which, None], query - tile.row, fragments.allocate(keys))
            for which in (Statistics.LSE, Statistics.SUM_ODO)
        )
        for block, column in enumerate(range(0, scores.cfg.tile_k, keys)):
            entries = fragments.columns_from(self.entries, column, keys)
            here = scores.at(key=key + column, entries=entries)
            S, dP = products(block)
            P = gradients.probabilities(here, S, LSE)
            tile.mask.apply(P, query, key + column, hidden=0.0)
            gradients.softmax_backward(here, here.times_mod_slope(P, S), dP, sum_OdO)
            part = fragments.flat(fragments.columns_from(self.total, column, keys))
            part.store(part.load() + fragments.flat(dP).load())

    def afresh(self, cfg: Config) -> "Sum":
        """The same, with its place `afresh`. Else every entry's index outlives the loop."""
        query, key = afresh(cfg, self.mods.query), afresh(cfg, self.mods.key)
        return replace(self, mods=replace(self.mods, query=query, key=key))

    def scatter(self, gradient: Int64) -> None:
        """Add each element to its entry's gradient. A run of pairs with one entry is one add."""
        mods, entry, run = self.mods, Int64(0), Float32(0.0)
        for r, c in itertools.product(*map(range, fragments.shape(self.total))):
            column = fragments.first_column() + fragments.column_offset(c)
            mine, exists = mods.entry_number(mods.query + fragments.row(r), mods.key + column)
            _add_if(mine != entry, gradient, entry, run)
            run = select(mine == entry, run, Float32(0.0))
            run += select(exists, self.total[r, c], Float32(0.0))
            entry = mine
        _add_if(Boolean(True), gradient, entry, run)


@cute.jit
def _add_if(condition: Boolean, gradient: Int64, entry: Int64, value: Float32) -> None:
    if condition & ~(value == 0):
        target = global_array(Float32, gradient).iterator + entry
        cute.arch.red(target, value, op="add", dtype=Float32, sem="relaxed", scope="gpu")
