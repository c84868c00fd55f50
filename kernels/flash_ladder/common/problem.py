"""One call of attention as a kernel sees it.

Tensors of rows (Q, K, V, O and their gradients) are `(seqlen, dim, heads, batch)`: a matrix for
each head of each batch entry. LSE is `(seqlen, heads, batch)`. These are views of the caller's
tensors, with the modes in the order that CuTe's tiling functions expect.
"""

from dataclasses import dataclass, field

from cutlass import Int32, Int64, cute

from flash_ladder.common.error_log import ErrorLog
from flash_ladder.common.mask import Window
from flash_ladder.common.scores import Scores
from flash_ladder.common.scratch import Accumulator, Statistics
from flash_ladder.common.sequences import Sequences
from flash_ladder.common.sparsity import BlockMask


@dataclass(frozen=True)
class Shape:
    """All that decides which tiles there are, and what each one sees."""

    queries: Sequences
    keys: Sequences
    heads: Int32
    heads_kv: Int32
    window: Window
    sm_count: Int32
    log: ErrorLog
    block_mask: BlockMask | None = field(default=None, repr=False)  # reprs name the kernel


@dataclass(frozen=True)
class Forward:
    shape: Shape
    scores: Scores
    Q: cute.Tensor
    K: cute.Tensor
    V: cute.Tensor
    O: cute.Tensor
    LSE: cute.Tensor
    sink: cute.Tensor | None
    counter: Int64
    """The address of an int32 for a scheduler to count in. It holds 0, before and after.

    For a stand-in, this is the address of the memory that plays TMEM.
    """
    page_table: cute.Tensor | None = None
    """`(batch, pages)`. With one, K and V have a page where they would have a batch entry."""
    descales: tuple[cute.Tensor, ...] | None = None
    """Those of an e4m3 Q, K and V: `(batch, heads_kv)`."""
    room_for_V: cute.Tensor | None = None
    """Scratch beside them: `(heads_kv, tiles, bytes)`."""


@dataclass(frozen=True)
class Backward:
    shape: Shape
    scores: Scores
    Q: cute.Tensor
    K: cute.Tensor
    V: cute.Tensor
    dO: cute.Tensor
    statistics: Statistics
    dQ: Accumulator | cute.Tensor
    """The fp32 sum that CTAs add to, or dQ itself for a stage that needs none."""
    dK: cute.Tensor
    dV: cute.Tensor
    counter: Int64
