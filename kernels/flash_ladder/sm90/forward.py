"""What the Hopper forward stages share: tensor maps, shared memory, registers, the epilogue."""

from dataclasses import dataclass, replace
from typing import cast

from cutlass import Int32, cute

from flash_ladder.common import fragments, moves
from flash_ladder.common.config import Config
from flash_ladder.common.fragments import WARP_ROWS
from flash_ladder.common.problem import Forward
from flash_ladder.common.resident import QueryTile
from flash_ladder.common.scheduler import Tiling
from flash_ladder.common.sequences import Ragged
from flash_ladder.common.softmax import Softmax
from flash_ladder.sm90 import clipping, pages, wgmma
from flash_ladder.sm90.bands import GroupTiling
from flash_ladder.sm90.channel import Channel, Source
from flash_ladder.sm90.gather import Gather
from flash_ladder.sm90.outbox import Outbox
from flash_ladder.sm90.tma import TensorMap


def consumers(cfg: Config) -> int:
    """How many warpgroups compute. Each takes 64 rows of the Q tile."""
    assert cfg.tile_q % wgmma.ROWS == 0
    return cfg.tile_q // wgmma.ROWS


def tiling(cfg: Config, problem: Forward) -> Tiling[QueryTile]:
    """Its tiles give their corners in the form that `Maps` takes."""
    if not cfg.has("ragged"):
        return Tiling.queries(problem.shape, cfg.tile_q, from_end=problem.shape.block_mask is None)
    shape = clipping.clipped(cfg, problem.shape)
    if problem.page_table is not None:
        shape = replace(shape, keys=pages.Paged.of(problem, cast(Ragged, shape.keys)))
    return GroupTiling.of(shape, cfg.tile_q)


def map_of_queries(cfg: Config, Q: cute.Tensor) -> Source:
    if cfg.has("ragged"):
        return Gather.for_loads(clipping.frame(cfg), Q, (cfg.tile_q, cfg.width))
    return TensorMap.for_loads(Q, (cfg.tile_q, cfg.width))


def map_of_keys(cfg: Config, K_or_V: cute.Tensor, width: int) -> Source:
    if cfg.has("paged"):
        return Gather.for_loads(pages.FRAME, K_or_V, (cfg.tile_k, width))
    return clipping.frame(cfg).for_loads(K_or_V, (cfg.tile_k, width))


@dataclass(frozen=True)
class Maps:
    Q: Source
    K: Source
    V: Source
    O: TensorMap

    @staticmethod
    def of(problem: Forward, cfg: Config) -> "Maps":
        return Maps(
            Q=map_of_queries(cfg, problem.Q),
            K=map_of_keys(cfg, problem.K, cfg.width),
            V=map_of_keys(cfg, problem.V, cfg.width_v),
            O=Outbox.map(problem.O, cfg),
        )


@dataclass(frozen=True)
class Shared:
    """A CTA's shared memory."""

    Q: Channel
    K: Channel
    V: Channel
    O: Outbox

    @staticmethod
    def open(maps: Maps, cfg: Config) -> "Shared":
        warps = cfg.tile_q // WARP_ROWS
        streams = ([maps.Q], cfg.resident_slots), ([maps.K], cfg.slots), ([maps.V], cfg.slots)
        Q, K, V = Channel.open_all(*streams, consumer_warps=warps)
        return Shared(Q, K, V, Outbox.open(maps.O, warps))


def registers(cfg: Config) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """A thread's fragments of S, of P (S after softmax, rounded to 16 bits) and of O."""
    S = fragments.allocate(cfg.tile_k)
    P = fragments.allocate(cfg.tile_k, cfg.dtype)
    O = fragments.allocate(cfg.width_v)
    return S, P, O


def wait_for_PV(V: Channel, n: Int32, cfg: Config) -> None:
    """`wgmma.wait()`, kept below the softmax that is meant to run under P V."""
    if cfg.width_v > 64:  # else P V is too short to hide much, and ptxas does better left alone
        V.fence_schedule(n)
    wgmma.wait()


def finish(problem: Forward, softmax: Softmax, O: cute.Tensor, head: Int32) -> cute.Tensor:
    """`Softmax.finish`, after the sink if there is one."""
    if problem.sink is not None:
        softmax.add_sink(O, problem.sink[head])
    return softmax.finish(O)


@cute.jit
def store(
    problem: Forward, outbox: Outbox, tile: QueryTile, warp: Int32, O: cute.Tensor, LSE: cute.Tensor
) -> None:
    """Write a warp's rows of the result, as far as they exist."""
    row, head = tile.band(warp)
    if (row >= 0) & (row < tile.q.length):
        outbox.send(O, warp, tile.q.corner(row, head))
        moves.store_per_row(LSE, tile.q.vector(problem.LSE, head), row)
