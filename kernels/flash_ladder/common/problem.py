"""One call of attention as a kernel sees it: a `Forward` or a `Backward`, and their parts.

Tensors of rows (Q, K, V, O and their gradients) are `(seqlen, dim, heads, batch)`: a matrix for
each head of each batch entry. LSE is `(seqlen, heads, batch)`. These are views of the caller's
tensors, with the modes in the order that CuTe's tiling functions expect.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash_ladder.common.mask import Window
from flash_ladder.common.seqlens import SeqlenInfo, Seqlens
from flash_ladder.common.softmax import Scores
from flash_ladder.hardware import fragments
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.scalars import TileCoord

# The backward's two scratch tensors, which `preprocess` sets up.


@dataclass(frozen=True)
class Statistics:
    """The backward's two numbers for each query: LSE in base 2, and `sum_OdO - dLSE`.

    A query that saw no key has an LSE of +inf here, so that its P is 0 rather than NaN.
    """

    tensor: cute.Tensor
    """`(2, seqlen, heads, batch)`, with `LSE` and `SUM_ODO` for its first index."""

    LSE, SUM_ODO = 0, 1

    def coord(self, q: SeqlenInfo, row: Int32, head: Int32) -> TileCoord:
        return q.in_scratch.coord(row, head)

    def matrix(self, q: SeqlenInfo, head: Int32) -> cute.Tensor:
        """One head of one sequence, padded to a multiple of 16: `(2, length)`."""
        whole = self.tensor[None, None, head, q.batch]
        length = cute.ceil_div(q.length, WARP_ROWS) * WARP_ROWS
        first = (whole.iterator + q.scratch_start).align(16)
        return cute.make_tensor(first, cute.make_layout((2, length), stride=whole.stride))


@dataclass(frozen=True)
class Accumulator:
    """The dQ accumulator: dQ before its scale, in fp32. Each CTA adds the part from its keys.

    Only our kernels read it, so it is stored in fragment order. Each block of 16 rows is
    `(dim / 8, 4, 32)`: for each 8 columns, the first register of all 32 lanes, then the second, and
    so on. A warp's add is then 128 contiguous bytes, and its whole part one run.

    With the trait `in_fours` it is `(dim / 8, 32, 4)`, so that a lane can store 16 bytes at once.
    """

    tensor: cute.Tensor
    """`(16 * dim, blocks, heads, batch)`."""

    @property
    def dim(self) -> int:
        return cute.size(self.tensor, mode=[0]) // WARP_ROWS

    def at(self, q: SeqlenInfo, row: Int32, head: Int32, column: Int32 | int = 0) -> cute.Pointer:
        """A pointer to 16 rows at `(row, column)`, which must be multiples of 16 and of 8."""
        block = self.tensor[None, (q.scratch_start + row) >> 4, head, q.batch]
        return (block.iterator + WARP_ROWS * column).align(16)

    @cute.jit
    def add(
        self, part: cute.Tensor, q: SeqlenInfo, row: Int32, head: Int32, column: Int32 | int = 0
    ) -> None:
        """Add a warp's fragment, with one atomic for each element that exists. `column` must."""
        height, width = fragments.tile_shape(part)
        registers = cute.make_tensor(part.iterator, (4, width // 8, height // WARP_ROWS))
        for block in cutlass.range_constexpr(height // WARP_ROWS):
            if row + WARP_ROWS * block < q.length:
                mine = self.at(q, row + WARP_ROWS * block, head, column) + cute.arch.lane_idx()
                for group in cutlass.range_constexpr(width // 8):
                    if self.dim % width == 0 or column + 8 * group < self.dim:
                        for i in cutlass.range_constexpr(4):
                            target, value = mine + 32 * (4 * group + i), registers[i, group, block]
                            cute.arch.red(
                                target, value, op="add", dtype=Float32, sem="relaxed", scope="gpu"
                            )


@dataclass(frozen=True)
class Shape:
    """A call's lengths, heads and mask: all that decides its work tiles, and what each sees."""

    queries: Seqlens
    keys: Seqlens
    heads: Int32
    heads_kv: Int32
    window: Window
    sm_count: Int32
    log: Any
    """The `features.bad_tables.ErrorLog`, where a kernel reports a bad entry in a table."""
    block_mask: Any = field(default=None, repr=False)  # reprs name the kernel
    """A `features.block_sparse.BlockMask`, which then chooses the blocks in place of the window."""

    def by_kv_head(self) -> "Shape":
        """The same, as if each KV head had one query head."""
        return replace(self, heads=self.heads_kv)


@dataclass(frozen=True)
class Forward:
    """The arguments of a forward kernel."""

    shape: Shape
    scores: Scores
    Q: cute.Tensor
    K: cute.Tensor
    V: cute.Tensor
    O: cute.Tensor
    LSE: cute.Tensor
    sink: cute.Tensor | None
    counter: Int64
    """The address of the persistent tile scheduler's int32 counter, which is 0 before and after.

    For an SM100 stand-in, the global memory that takes TMEM's place follows it.
    """
    page_table: cute.Tensor | None = None
    """For paged KV: `(batch, pages)`. K and V then have a page in place of each batch entry."""
    descales: tuple[cute.Tensor, ...] | None = None
    """The descale factors of an e4m3 Q, K and V, each `(batch, heads_kv)`."""
    row_max: cute.Tensor | None = field(default=None, repr=False)
    """For `return_max_logit`: each row's largest score, laid out as LSE is."""
    bias: cute.Tensor | None = field(default=None, repr=False)
    """With the trait `bias_tiles`: `(seqlen_q, seqlen_k, heads, batch)`."""
    key_indices: cute.Tensor | None = field(default=None, repr=False)
    """Each query's list of keys: `(seqlen_q, places, heads_kv, batch)`."""


@dataclass(frozen=True)
class Backward:
    """The arguments of a backward kernel."""

    shape: Shape
    scores: Scores
    Q: cute.Tensor
    K: cute.Tensor
    V: cute.Tensor
    dO: cute.Tensor
    statistics: Statistics
    dQ_sum: Any
    """The `Accumulator` that CTAs add to, or None if the stage needs none."""
    dQ: cute.Tensor | None
    """None if the stage leaves it to `convert_dq` to write."""
    dK: cute.Tensor
    dV: cute.Tensor
    counter: Int64
    """The same address as `Forward.counter`."""
    splits: Any
    """A `features.split_q.Splits`. The teaching stages never look at it."""
    order: Any
    """A `features.ordered_dq.Order`, for a stage that adds to dQ in a fixed order."""
    bias: cute.Tensor | None = field(default=None, repr=False)
    """The same as `Forward.bias`."""
    lists: Any = field(default=None, repr=False)
    """With `key_indices`: a `features.key_lists.Scatter`."""
