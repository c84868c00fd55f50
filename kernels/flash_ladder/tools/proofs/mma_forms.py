"""One GEMM of an SM100 stage, cut out as a kernel of its own, so that it can be proved alone.

Each operand comes the way it does in the stage: by TMA, or from registers into shared memory or
TMEM. The result lies where the stage's map puts it, and leaves by the stage's own loads.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.hardware import copy, smem, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.sm100 import tensor_cores, tmem_map
from flash_ladder.sm100.signals import BY_MMA, Signal
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES, TmemMap
from flash_ladder.tools.proofs import formulas
from flash_ladder.tools.proofs.baking import Buffer, Launch
from flash_ladder.tools.proofs.verifier import Formula


@dataclass(frozen=True)
class Form:
    """`D = A @ B.T`, where an operand that is `flipped` is stored as its transpose."""

    layout: cutlass.Constexpr[Callable[[int], TmemMap]]
    D: cutlass.Constexpr[str]
    A_from: cutlass.Constexpr[Literal["TMA", "stmatrix", "TMEM"]]
    A_flipped: cutlass.Constexpr[bool] = False
    B_flipped: cutlass.Constexpr[bool] = False

    @property
    def formula(self) -> Formula:
        flips = {"A_flipped": self.A_flipped, "B_flipped": self.B_flipped}
        return Formula(formulas.gemm, ("D",), flips)


FORMS = {
    "S = Q K^T": Form(tmem_map.forward, "S", "TMA"),
    "O = P V": Form(tmem_map.forward, "O", "TMEM", B_flipped=True),
    "S^T = K Q^T": Form(tmem_map.backward, "S", "TMA"),
    "dP^T = V dO^T": Form(tmem_map.backward, "dP", "TMA"),
    "dV = P^T dO": Form(tmem_map.backward, "dV", "TMEM", B_flipped=True),
    "dK = dS^T Q": Form(tmem_map.backward, "dK", "stmatrix", B_flipped=True),
    "dQ = dS K": Form(tmem_map.backward, "dQ", "stmatrix", A_flipped=True, B_flipped=True),
}


def describe(form: Form, dim: int, dtype: torch.dtype, arch: str = "sm_100a") -> Launch:
    name = str(dtype).removeprefix("torch.")
    cfg = Config(Spec("mma_form", arch, name, dim, dim), LANES, LANES)
    buffers = {
        "A": Buffer(dtype, (LANES, dim if form.A_from == "TMA" else LANES)),
        "B": Buffer(dtype, (LANES, dim)),
        "D": Buffer(dtype, (LANES, dim if form.B_flipped else LANES)),
        "scratch": Buffer(torch.float32, (LANES, tmem_map.COLUMNS)),
    }

    def call(tensors: dict[str, cute.Tensor], stream: Any) -> None:
        *matrices, scratch = tensors.values()
        launch(cfg, form, matrices, scratch.iterator.toint(), stream)

    return Launch(arch, buffers, call, sys.modules[__name__])


def launch(
    cfg: Config, form: Form, matrices: list[cute.Tensor], scratch: Int64, stream: CUstream
) -> None:
    A, B, D = matrices
    maps = tuple(TensorMap.for_loads(_one_head(t), (LANES, t.shape[1])) for t in (A, B))
    kernel(cfg, form, maps, D, scratch).launch(grid=1, block=256, stream=stream)


def _one_head(matrix: cute.Tensor) -> cute.Tensor:
    whole = cute.assume(Int64(LANES * matrix.shape[1]), divby=8)
    shape, stride = (*matrix.shape, Int32(1), Int32(1)), (*matrix.stride, whole, whole)
    return cute.make_tensor(matrix.iterator, cute.make_layout(shape, stride=stride))


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    form: cutlass.Constexpr[Form],
    maps: tuple[TensorMap, ...],
    D: cute.Tensor,
    scratch: Int64,
) -> None:
    done = Signal.open(BY_MMA)
    cores, tmem = tensor_cores.allocate(cfg, form.layout(cfg.width), scratch)
    (tiles,) = Channel.open_all((maps, 1), consumer_warps=1)
    band, result = tensor_cores.row_block_of(cute.arch.warp_idx()), _last(tmem[form.D])
    if cute.arch.warp_idx() == 0:
        tiles.fill(0, (0, 0, 0), (0, 0, 0))
    A, B = tiles.wait_all(0)
    A = _place(cfg, form, cores, A, _last(tmem["P"]), band)
    cute.arch.sync_threads()

    if cute.arch.warp_idx() == 0:
        cores.gemm(result, _flip(A, form.A_flipped), _flip(B, form.B_flipped))
        cores.commit(done.barrier)
    done.wait(0)
    copy.store_rows(cores.load(rows_of(result, WARP_ROWS, band)), D, WARP_ROWS * band)
    cores.free()


def _place(
    cfg: Config, form: Form, cores: TensorCores, A: cute.Tensor, P: cute.Tensor, band: Int32
) -> cute.Tensor:
    """Take A through registers to where the stage's own warps would have written it."""
    if form.A_from == "TMA":
        return A
    fragment = copy.load(rows_of(A, WARP_ROWS, band))
    if form.A_from == "TMEM":
        cores.store(fragment, rows_of(P, WARP_ROWS, band))
        return P
    tile = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (LANES, LANES)))
    copy.store(fragment, rows_of(tile, WARP_ROWS, band), by=copy.stmatrix)
    tma.publish()
    return tile


def _last(tiles: cute.Tensor) -> cute.Tensor:
    return tiles if cute.rank(tiles) == 2 else tiles[None, None, tiles.shape[2] - 1]


def _flip(matrix: cute.Tensor, flipped: bool) -> cute.Tensor:
    return transposed(matrix) if flipped else matrix
