"""What the warp-MMA forward stages share: a CTA's size, its shared memory, and its inputs."""

from collections.abc import Callable

from cutlass import cute

from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Forward
from flash_ladder.common.scheduler import QueryTile
from flash_ladder.hardware import smem

Layout = Callable[[Config, tuple[int, ...]], cute.Layout | cute.ComposedLayout]


def threads(cfg: Config) -> int:
    return 32 * cfg.tile_q // cfg.warp_rows


def row_major(cfg: Config, shape: tuple[int, ...]) -> cute.Layout:
    return smem.row_major(shape)


def swizzled(cfg: Config, shape: tuple[int, ...]) -> cute.ComposedLayout:
    return smem.swizzled(cfg.dtype, shape, strip=64 if shape[1] % 64 else 128)


def allocate(cfg: Config, layout: Layout) -> list[cute.Tensor]:
    """Shared memory for one tile each of Q, K and V."""
    shapes = (cfg.tile_q, cfg.width), (cfg.tile_k, cfg.width), (cfg.tile_k, cfg.width_v)
    return [smem.allocate(cfg.dtype, layout(cfg, shape)) for shape in shapes]


def matrices(problem: Forward | Backward, tile: QueryTile) -> list[cute.Tensor]:
    """All of Q, K and V for this tile's head and sequence, in global memory."""
    K, V = (tile.k.matrix(tensor, tile.head_kv) for tensor in (problem.K, problem.V))
    return [tile.q.matrix(problem.Q, tile.head), K, V]
