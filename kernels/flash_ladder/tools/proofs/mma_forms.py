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

from flash_ladder import ladder
from flash_ladder.abi import Spec
from flash_ladder.common.config import Config
from flash_ladder.hardware import copy, smem, tcgen05, tma
from flash_ladder.hardware.channel import Channel
from flash_ladder.hardware.fragments import WARP_ROWS
from flash_ladder.hardware.smem import rows_of, transposed
from flash_ladder.hardware.tma import TensorMap
from flash_ladder.sm100 import pair, tensor_cores, tmem_map
from flash_ladder.sm100.dq import DQ
from flash_ladder.sm100.pair import ColumnHalf
from flash_ladder.sm100.signals import BY_MMA, Signal
from flash_ladder.sm100.tensor_cores import TensorCores
from flash_ladder.sm100.tmem_map import LANES, TmemMap
from flash_ladder.tools.proofs import formulas
from flash_ladder.tools.proofs.baking import Buffer, Launch
from flash_ladder.tools.proofs.verifier import Formula

_LAYOUTS: dict[str, Callable[[Config], TmemMap]] = {
    "sm100_fwd_tcgen05": lambda cfg: tmem_map.one_tile(cfg.width_v),
    "sm100_fwd": lambda cfg: tmem_map.forward(cfg.width_v),
    "sm100_fwd_2cta": lambda cfg: tmem_map.forward(cfg.width_v),
    "sm100_bwd": lambda cfg: tmem_map.backward(cfg.width, cfg.width_v, cfg.tile_q),
    "sm100_bwd_2cta": lambda cfg: tmem_map.backward_2cta(cfg.width, cfg.width_v),
}


@dataclass(frozen=True)
class Form:
    """`D = A @ B.T`, where an operand that is `flipped` is stored as its transpose."""

    stage: cutlass.Constexpr[str]
    about: cutlass.Constexpr[str]
    D: cutlass.Constexpr[str]
    A_from: cutlass.Constexpr[Literal["TMA", "stmatrix", "TMEM"]]
    A_flipped: cutlass.Constexpr[bool] = False
    B_flipped: cutlass.Constexpr[bool] = False

    @property
    def ctas(self) -> int:
        return ladder.STAGES[self.stage].ctas

    @property
    def formula(self) -> Formula:
        flips = {"A_flipped": self.A_flipped, "B_flipped": self.B_flipped}
        return Formula(formulas.gemm, ("D",), flips)


FORMS = (
    Form("sm100_fwd_tcgen05", "S = Q K^T", "S", "TMA"),
    Form("sm100_fwd", "S = Q K^T", "S", "TMA"),
    Form("sm100_fwd", "O = P V", "O", "TMEM", B_flipped=True),
    Form("sm100_fwd_2cta", "S = Q K^T", "S", "TMA"),
    Form("sm100_fwd_2cta", "O = P V", "O", "TMEM", B_flipped=True),
    Form("sm100_bwd", "dP^T = V dO^T", "dP", "TMA"),
    Form("sm100_bwd", "dV = P^T dO", "dV", "TMEM", B_flipped=True),
    Form("sm100_bwd", "dK = dS^T Q", "dK", "stmatrix", B_flipped=True),
    Form("sm100_bwd", "dQ = dS K", "dQ", "stmatrix", A_flipped=True, B_flipped=True),
    Form("sm100_bwd_2cta", "dP^T = V dO^T", "dP", "TMA"),
)


def describe(form: Form, dim: int, dtype: torch.dtype, arch: str = "sm_100a") -> Launch:
    spec = Spec("mma_form", arch, str(dtype).removeprefix("torch."), dim, min(dim, 128))
    cfg = Config(spec, tile_q=LANES if dim <= 128 else 64, tile_k=form.ctas * LANES)
    m = cfg.tile_q if form.D == "dQ" else cfg.tile_k
    n, k = (dim, LANES) if form.B_flipped else (LANES, dim)
    buffers = {
        "A": Buffer(dtype, (k, m) if form.A_flipped else (m, k)),
        "B": Buffer(dtype, (k, n) if form.B_flipped else (n, k)),
        "D": Buffer(dtype, (m, n)),
        "scratch": Buffer(torch.float32, (1 + form.ctas, LANES, tmem_map.COLUMNS)),
    }
    shapes = [buffers[name].shape for name in "AB"]

    def call(tensors: dict[str, cute.Tensor], stream: CUstream) -> None:
        A, B, D, scratch = tensors.values()
        operands = zip((A, B), shapes, (form.A_flipped, form.B_flipped), strict=True)
        maps = tuple(_map(*operand, form.ctas) for operand in operands)
        grid = pair.shape(1) if form.ctas > 1 else {"grid": 1}
        kernel(cfg, form, maps, D, scratch.iterator.toint()).launch(**grid, block=256)

    return Launch(arch, buffers, call, sys.modules[__name__])


def _map(matrix: cute.Tensor, shape: Any, flipped: bool, ctas: int) -> Any:
    """The map of one CTA's share of an operand."""
    whole = cute.assume(Int64(shape[0] * shape[1]), divby=8)
    modes, stride = (*matrix.shape, Int32(1), Int32(1)), (*matrix.stride, whole, whole)
    one_head = cute.make_tensor(matrix.iterator, cute.make_layout(modes, stride=stride))
    if flipped and ctas > 1:
        return ColumnHalf.of(TensorMap, one_head, shape)
    return TensorMap.for_loads(one_head, (shape[0] // ctas, shape[1]))


@cute.kernel
def kernel(
    cfg: cutlass.Constexpr[Config],
    form: cutlass.Constexpr[Form],
    maps: tuple[Any, ...],
    D: cute.Tensor,
    scratch: Int64,
) -> None:
    done, warp = Signal.open(BY_MMA), cute.arch.warp_idx()
    cores, tmem = tensor_cores.allocate(cfg, _LAYOUTS[form.stage](cfg), scratch, form.ctas)
    (tiles,) = Channel.open_all((maps, 1), consumer_warps=1)
    tcgen05.sync(form.ctas)
    block, result = tensor_cores.row_block_of(warp), _last(tmem[form.D])
    if warp == 0:
        tiles.fill(0, *map(_coord, maps))
    A, B = tiles.wait_all(0)
    A = _flip(_place(cfg, form, cores, A, tmem, block), form.A_flipped)
    dQ = DQ.open(cfg, result)
    cute.arch.sync_threads()

    if warp == 0:
        if cutlass.const_expr(form.D == "dQ" and form.ctas == 1):
            dQ.gemm(cores, A, B)
        else:
            cores.gemm(result, A, _flip(B, form.B_flipped))
        cores.commit(done.barrier)
    done.wait(0)
    if cutlass.const_expr(form.D != "dQ"):
        row = LANES * pair.rank() + WARP_ROWS * block
        copy.store_rows(cores.load(rows_of(result, WARP_ROWS, block)), D, row)
    elif warp < 4:
        for i in cutlass.range_constexpr(2):
            lanes, row, column = dQ.blocks(warp)[i]
            copy.store_rows(cores.load(lanes), D, row, column)
    cores.free()


def _coord(source: Any) -> tuple[Int32 | int, ...]:
    return source.tile_shape[0] * pair.rank() if isinstance(source, TensorMap) else 0, 0, 0


def _place(
    cfg: Config,
    form: Form,
    cores: TensorCores,
    A: cute.Tensor,
    tmem: dict[str, cute.Tensor],
    block: Int32,
) -> cute.Tensor:
    """Take A through registers to where the stage's own warps would have written it."""
    if form.A_from == "TMA":
        return A
    fragment = copy.load(rows_of(A, WARP_ROWS, block))
    if form.A_from == "TMEM":
        P = _last(tmem["P"])
        cores.store(fragment, rows_of(P, WARP_ROWS, block))
        return P
    tile = smem.allocate(cfg.dtype, smem.swizzled(cfg.dtype, (LANES, cute.size(A, mode=[1]))))
    copy.store(fragment, rows_of(tile, WARP_ROWS, block), by=copy.stmatrix)
    tma.publish()
    return tile


def _last(tiles: cute.Tensor) -> cute.Tensor:
    return tiles if cute.rank(tiles) == 2 else tiles[None, None, tiles.shape[2] - 1]


def _flip(matrix: cute.Tensor, flipped: bool) -> cute.Tensor:
    return transposed(matrix) if flipped else matrix
