"""What the fp8 stages share: reading e4m3 with `ldmatrix`, rounding to it, and a softmax for it.

`ldmatrix` knows only 16-bit elements, so each thread gets four e4m3 where it would get two. That is
not the order that the MMA expects, but no byte has to change threads, because a GEMM does not mind
the order of what it sums over, and the order of its result's columns can be put right at the end.

    K    thread t of a quad gets dims 4t to 4t + 3 of one key. Q is loaded in the same order.
    V    transposed, it gets two neighbouring dims of two keys. The even dims go to one MMA and
         the odd to another, so of every four columns O holds 0, 2, 1, 3.
"""

import itertools
import math
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from flash_ladder.common.softmax import NO_MAX, Scores, Softmax
from flash_ladder.hardware import copy, fragments
from flash_ladder.hardware.scalars import select
from flash_ladder.hardware.smem import rows_of, transposed

_DEPTH = 32  # powers of two: a maximum any further below the row's peak could overflow O


def keys(K: cute.Tensor, chunk: int) -> cute.Tensor:
    """Load 16 keys by 32 dims of K. A thread gets four words: `(which 8 keys, which 16 dims)`."""
    return _words(copy.load(K, columns=range(16 * chunk, 16 * chunk + 16)))


def values(V: cute.Tensor, chunk: int) -> cute.Tensor:
    """Load 16 keys by 32 dims of V, transposed: `(which 16 dims, which 8 keys)`."""
    return _words(copy.load(rows_of(transposed(V), 16, chunk)))


def _words(fragment: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(cute.recast_ptr(fragment.iterator, dtype=Int32), (2, 2))


def in_order(O: cute.Tensor) -> None:
    """Put O's columns back in order after `P V`, by swapping the middle two of every four."""
    rows, columns = fragments.shape(O)
    for r, c in itertools.product(range(rows), range(1, columns, 4)):
        O[r, c], O[r, c + 1] = O[r, c + 1], O[r, c]


def even_and_odd(first: Int32, second: Int32) -> list[Int32]:
    """Regroup two words of two dims by two keys: four keys of the even dim, and four of the odd."""
    return [Int32(cute.arch.prmt(first, second, bytes_)) for bytes_ in (0x6420, 0x7531)]


def packed(four: list[Float32]) -> Int32:
    """Round four floats to e4m3, and pack them into one word, the first in the lowest byte."""
    return cute.arch.inline_ptx(
        "{ .reg .b16 low, high;"
        " cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0};"
        " cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2};"
        " mov.b32 {$w0}, {low, high}; }",
        write_only_types=[Int32],
        read_only_args=four,
        has_side_effects=False,
    )


@dataclass(frozen=True)
class FollowingSoftmax(Softmax):
    """Online softmax for a P in e4m3: the maximum follows each tile, down as well as up.

    e4m3 spans only 2 ** 17. Measured from the largest score of the whole row, more and more of P
    would round to zero as the row grows longer. But any number will do in place of that maximum. So
    each tile's own largest P is made 256, and the usual rescale brings O and the sum to that scale.
    A tile then rounds the same way however many others there are. `row_scale` may be above 1.
    """

    peak: cute.Tensor
    """Each row's true maximum."""

    @staticmethod
    def start(scores: Scores) -> "FollowingSoftmax":
        plain = Softmax.start(scores)
        peak = cute.make_rmem_tensor_like(plain.row_max)
        peak.fill(NO_MAX)
        return FollowingSoftmax(**vars(plain), peak=peak)

    def next_max(self, r: int, old_max: Float32, tile_max: Float32) -> Float32:
        self.peak[r] = cute.arch.fmax(self.peak[r], tile_max)
        followed = self.lifted(cute.arch.fmax(tile_max, self.peak[r] - _DEPTH / self.unit))
        return select(tile_max == -math.inf, old_max, followed)  # a hidden tile changes no bit
