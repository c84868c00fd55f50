"""The serving stages' tile scheduler: PackGQA and split-KV share a call among CTAs and warps.

A decode step has one query for each head, and an MMA wants 16 rows. So PackGQA puts the heads of a
GQA group in one tile: row `i` is token `i // group` of head `i % group`. K and V are then read
once.

That leaves few tiles, each with many keys. So split-KV shares out the keys too, in two ways:

    splits    several CTAs take one tile of queries, each with a run of its keys
    teams     if the tile has only 16 or 32 rows, a CTA's four warps share out its key tiles

Each such *part* gives an O and an LSE of its own, and `features.split_kv` merges them.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from flash_ladder.common.config import Config
from flash_ladder.common.mask import BlockRange, Mask
from flash_ladder.common.seqlens import SeqlenInfo
from flash_ladder.features.split_kv import Serving
from flash_ladder.features.varlen import VarlenSeqlens
from flash_ladder.hardware import fragments
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import quotient

CONSUMERS = 4


@dataclass(frozen=True)
class PackGqaMask(Mask):
    """The mask of a packed tile, in which each token has `group` rows, one for each head."""

    group: Int32 = 1

    def first(self, row: Int32) -> Int32:
        return super().first(row // self.group)

    def last(self, row: Int32) -> Int32:
        return super().last(row // self.group)


@dataclass(frozen=True)
class PackGqaSeqlens(VarlenSeqlens):
    """The queries' sequences, cut into tiles as if each token were `group` rows."""

    group: Int32

    def tiles(self, size: Int32) -> tuple[Int32, Int32]:
        tokens = super().tiles(1)[1] - self.batch
        return Int32(1), tokens * self.group // size + self.batch

    def _first_place(self, sequence: Int32, size: Int32, spare: int) -> Int32:
        return quotient(super()._first_place(sequence, 1, 0) * self.group, size) + spare * sequence


@dataclass(frozen=True)
class Work:
    """One warp's work: 16 packed rows, against every `teams`-th tile of its CTA's keys."""

    sequence: Int32
    head_kv: Int32
    q: SeqlenInfo
    k: SeqlenInfo
    mask: PackGqaMask
    keys: BlockRange
    """The block range of the CTA's split, which may be empty."""
    exists: Boolean
    """False for all warps of a CTA whose tile lies past the end of its sequence."""
    row: Int32
    team: Int32
    teams: Int32
    part: Int32

    @staticmethod
    def ctas(cfg: Config, problem: Serving) -> Int32:
        _, places = _rows(problem).tiles(cfg.tile_q // problem.parts.teams)
        return places * problem.parts.splits * problem.forward.shape.heads_kv

    @staticmethod
    def mine(cfg: Config, problem: Serving) -> "Work":
        """This warp's work.

        Neighbouring CTAs take the KV heads of the same pages. Late tiles, the longest, go first.
        """
        shape, parts, rows = problem.forward.shape, problem.parts, _rows(problem)
        work_id = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        rest, head_kv = work_id // shape.heads_kv, work_id % shape.heads_kv
        place, split = rest // parts.splits, rest % parts.splits
        height = cfg.tile_q // parts.teams
        sequence, index = rows.locate(0, place, height)

        q, k = shape.queries.info(sequence), shape.keys.info(sequence)
        plain = shape.window.over(q.length, k.length)
        mask = PackGqaMask(plain.low, plain.high, plain.columns, group=rows.group)
        keys = _split(mask.block_range(index * height, height, cfg.tile_k), problem, split)

        row_block, team = cute.arch.warp_idx() // parts.teams, cute.arch.warp_idx() % parts.teams
        exists = index * height < q.length * rows.group
        row, part = index * height + WARP_ROWS * row_block, split * parts.teams + team
        return Work(sequence, head_kv, q, k, mask, keys, exists, row, team, parts.teams, part)

    def token_and_head(self, r: int) -> tuple[Int32, Int32]:
        """The token and the head of this thread's r-th row."""
        row, group = self.row + fragments.row(r), self.mask.group
        return row // group, self.head_kv * group + row % group


def _rows(problem: Serving) -> PackGqaSeqlens:
    shape = problem.forward.shape
    return PackGqaSeqlens(**vars(shape.queries), group=shape.heads // shape.heads_kv)


def _split(keys: BlockRange, problem: Serving, split: Int32) -> BlockRange:
    """The part of a block range that one split takes.

    The host sized the grid for a full cache. How many splits get any keys depends on the real
    length.
    """
    used = cutlass.max(
        cutlass.min(keys.count // problem.parts.least_steps, problem.parts.splits), 1
    )
    begin, end = (keys.count * cutlass.min(s, used) // used for s in (split, split + 1))
    return BlockRange(keys.last - begin, end - begin, keys.size)
