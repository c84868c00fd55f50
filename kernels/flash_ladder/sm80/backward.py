"""What the warp-MMA backward stages share: the warps' shares, shared memory, and the epilogue."""

from cutlass import Int32, cute

from flash_ladder.common import gradients
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward
from flash_ladder.common.scheduler import KeyTile
from flash_ladder.hardware import fragments, smem


def team(cfg: Config) -> int:
    """How many warps share the same keys, each summing its own columns of dK and dV.

    A thread can spare 128 registers for the two, which is 256 columns of 16 keys.
    """
    return 1 if (cfg.width + cfg.width_v) * cfg.warp_rows <= 256 * 16 else 2


def warps(cfg: Config) -> int:
    return cfg.tile_k // cfg.warp_rows * team(cfg)


def place(cfg: Config) -> tuple[Int32, Int32]:
    """Which block of the tile's keys this warp has, and its number within its team."""
    warp = cute.arch.warp_idx()
    return (warp, Int32(0)) if team(cfg) == 1 else (warp >> 1, warp & 1)


def allocate(cfg: Config, rows: int, columns: int) -> cute.Tensor:
    """Allocate a swizzled tile, with wide strips unless a warp's part would end inside one."""
    part = columns // team(cfg)
    strip = 128 if columns % 64 == 0 and (part % 64 == 0 or part < 64) else 64
    return smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (rows, columns), strip))


@cute.jit
def store(
    problem: Backward,
    tile: KeyTile,
    key: Int32,
    dK: cute.Tensor,
    dV: cute.Tensor,
    part: Int32 | int = 0,
) -> None:
    """Write a warp's dK and dV: all their columns, or in a team the part-th share of them.

    If a head dim ends within the first share, the second holds only padding.
    """
    share_k, share_v = (fragments.tile_shape(each)[1] for each in (dK, dV))
    if problem.dK.shape[1] > share_k or part == 0:
        gradients.store_dK(problem, tile, dK, key, part * share_k)
    if problem.dV.shape[1] > share_v or part == 0:
        gradients.store_dV(problem, tile, dV, key, part * share_v)
