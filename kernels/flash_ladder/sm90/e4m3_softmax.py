"""Online softmax for a P in e4m3: the maximum follows each tile, down as well as up.

e4m3 spans only 2 ** 17. Measured from the largest score of the whole row, more and more of P would
round to zero as the row grows longer. But any number will do in place of that maximum. So each
tile's own largest P is made 256, and O and the sum are brought to that scale, as they are anyway.
A tile then rounds the same way however many others there are.
"""

from dataclasses import dataclass

from cutlass import Float32, cute

from flash_ladder.common.scores import Scores
from flash_ladder.common.softmax import NO_MAX, Softmax

_DEPTH = 32  # following the tiles any further below the row's peak could overflow O


@dataclass(frozen=True)
class FollowingSoftmax(Softmax):
    """Its `shrink` may be above 1."""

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
        return self.lifted(cute.arch.fmax(tile_max, self.peak[r] - _DEPTH))
