"""What the warp-MMA forward stages share: a CTA's shared memory, and the epilogue."""

from collections.abc import Callable

from cutlass import Int32, cute

from flash_ladder.common import moves, poison, shared_memory
from flash_ladder.common.config import Config
from flash_ladder.common.problem import Backward, Forward
from flash_ladder.common.resident import QueryTile
from flash_ladder.common.softmax import Softmax

Layout = Callable[[Config, tuple[int, ...]], cute.Layout | cute.ComposedLayout]


def threads(cfg: Config) -> int:
    return 32 * cfg.tile_q // cfg.warp_rows


def row_major(cfg: Config, shape: tuple[int, ...]) -> cute.Layout:
    return shared_memory.row_major(shape)


def swizzled(cfg: Config, shape: tuple[int, ...]) -> cute.ComposedLayout:
    return shared_memory.swizzled(cfg.dtype, shape, strip=64 if shape[1] % 64 else 128)


def allocate(cfg: Config, layout: Layout) -> list[cute.Tensor]:
    """Shared memory for one tile each of Q, K and V."""
    shapes = (cfg.tile_q, cfg.width), (cfg.tile_k, cfg.width), (cfg.tile_k, cfg.width_v)
    return [shared_memory.allocate(cfg.dtype, layout(cfg, shape)) for shape in shapes]


def matrices(problem: Forward | Backward, tile: QueryTile) -> list[cute.Tensor]:
    """All of Q, K and V for this tile's head and sequence, in global memory."""
    K, V = (tile.k.matrix(tensor, tile.head_kv) for tensor in (problem.K, problem.V))
    return [tile.q.matrix(problem.Q, tile.head), K, V]


def store(problem: Forward, tile: QueryTile, row: Int32, softmax: Softmax, O: cute.Tensor) -> None:
    """Finish the softmax, and write a warp's rows of O and LSE."""
    poison.check_tile(problem, tile, row, softmax)
    if problem.sink is not None:
        softmax.add_sink(O, problem.sink[tile.head])
    LSE = softmax.finish(O)
    moves.store_rows(O, tile.q.matrix(problem.O, tile.head), row)
    moves.store_per_row(LSE, tile.q.vector(problem.LSE, tile.head), row)
