"""The way out of registers: `stmatrix` into shared memory, then a TMA store.

Each warp has its own patch of shared memory and stores its own 16 rows, so no warp waits for
another, and the store drains while the warp goes on to other work.
"""

from dataclasses import dataclass

from cutlass import Int32, cute

from flash_ladder.common import fragments, moves
from flash_ladder.common.config import Config
from flash_ladder.common.sequences import Corner
from flash_ladder.sm90 import clipping, tma
from flash_ladder.sm90.tma import TensorMap


@dataclass(frozen=True)
class Outbox:
    target: TensorMap
    buffer: cute.Tensor

    @staticmethod
    def map(tensor: cute.Tensor, cfg: Config) -> TensorMap:
        """A wide tile leaves in parts. There is no room for all of it beside Q, K and V."""
        is_roomy = cfg.width == cfg.width_v and cfg.width % 128 == 0
        columns = 128 if is_roomy else 96 if cfg.width_v == 96 else 64
        return clipping.frame(cfg).for_stores(tensor, (fragments.WARP_ROWS, columns))

    @staticmethod
    def open(target: TensorMap, warps: int) -> "Outbox":
        return Outbox(target, target.allocate(warps))

    def send(self, fragment: cute.Tensor, warp: Int32, corner: Corner) -> None:
        """Round a warp's fp32 rows and start storing them."""
        patch, width = self.buffer[None, None, warp], self.target.tile_shape[1]
        for column in range(0, fragments.tile_shape(fragment)[1], width):
            part = fragments.columns_from(fragment, column, width)
            rounded = fragments.rounded(part, patch.element_type)
            tma.wait_for_stores()  # the last one may still be reading the patch
            moves.store(rounded, patch, by=moves.stmatrix)
            tma.publish()
            self.target.store(patch, corner, column)

    def close(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_for_stores()
