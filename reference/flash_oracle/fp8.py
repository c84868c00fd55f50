"""Attention in eight bits: quantizers, and tiled models of the kernels that use them.

e4m3 keeps four significant bits, from 2**-6 up to 448, and fewer below. A scale moves a tensor
into that range: one fp32 descale for a whole head, or, in the MX format, one power of two for
each block of 32 values, which the tensor core applies itself.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .comparison import Comparison, _named_results
from .forward import Results
from .forward import attention as exact_attention
from .layout import layout_of
from .measures import Measure, measure_all
from .options import Options
from .precision import E4M3, Precision
from .problem import Problem
from .quantizing import QuantizedInputs, quantize, rotation
from .tiled import _check_tiles, _finish, _forward
from .tolerance import Expected, expected, underflow, unit

__all__ = [
    "BlockScaled",
    "Quantized",
    "QuantizedInputs",
    "attention",
    "e4m3_attention",
    "mx_attention",
    "mx_compare",
    "quantize",
    "quantize_kv",
    "quantize_mx",
    "quantize_q",
    "rotation",
]

_LARGEST = 448.0  # of e4m3
_BLOCK = 32  # values that share an MX scale
_LEAST_COSINE = 0.9978
_HALF = (torch.float16, torch.bfloat16)


class Quantized(NamedTuple):
    values: Tensor  # e4m3, in the input's shape
    descale: Tensor  # fp32, (batch, heads_kv)


class BlockScaled(NamedTuple):
    values: Tensor  # e4m3, in the input's shape
    scales: Tensor  # ue8m0, one for each block of the last dim

    def dequantize(self) -> Tensor:
        """The fp32 numbers that the values and their scales stand for."""
        return self.values.float() * _for_each_value(self.scales, self.values)


def quantize_kv(x: Tensor, **options: Any) -> Quantized:
    """K or V as e4m3, with the descale that takes each head's largest value to 448.

    The options are `attention`'s: `cu_seqlens_k`, `seqused_k` and `page_table` give the layout.
    Rows that no sequence uses are not read, and come out as zeros.
    """
    return _quantize_heads("k", x, None, Options.parse(options))


def quantize_q(q: Tensor, heads_kv: int, **options: Any) -> Quantized:
    """Q as e4m3, with one descale for each GQA group that takes its largest value to 448.

    The options `cu_seqlens_q` and `seqused_q` give the layout.
    """
    return _quantize_heads("q", q, heads_kv, Options.parse(options))


@torch.no_grad()
def quantize_mx(x: Tensor) -> BlockScaled:
    """Give each block of 32 along the last dim the least power of two that fits it into e4m3.

    The last block may be short. A block that holds NaN or an infinity gets a scale of NaN.
    """
    _check_wide("x", x)
    if x.ndim == 0:
        raise ValueError("x is a scalar, but blocks lie along a last dim")
    x = x.float()
    amax = pad(x.abs(), (0, -x.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK)).amax(-1)

    # amax is fraction * 2**exponent, and 448 is 0.875 * 2**9. Unlike log2, this is exact.
    fraction, exponent = torch.frexp(amax)
    power = exponent - 9 + (fraction > 0.875).int()

    # ue8m0 is a bare fp32 exponent: 0 means 2**-127, and 255 means NaN.
    bits = (power + 127).clamp(min=0).masked_fill(amax == 0, 0).masked_fill(~amax.isfinite(), 255)
    scales = bits.to(torch.uint8).view(torch.float8_e8m0fnu)
    return BlockScaled((x / _for_each_value(scales, x)).to(E4M3), scales)


@torch.no_grad()
def attention(
    q: Tensor, k: Tensor, v: Tensor, tile_q: int = 128, tile_k: int = 128, **options: Any
) -> Results:
    """The model of `sm120_fwd_fp8`: a 16-bit Q on an e4m3 cache.

    Every e4m3 value is exact in 16 bits, so this is the plain tiled forward. `k_descale` joins
    the softmax scale, P is rounded to Q's dtype, and `v_descale` joins the final division.
    """
    problem = _on_e4m3_cache(q, k, v, options)
    _check_tiles(tile_q, tile_k)
    return _finish(_forward(problem, tile_q, tile_k, Precision.of(q)))


@torch.no_grad()
def e4m3_attention(
    q: Tensor, k: Tensor, v: Tensor, tile_q: int = 128, tile_k: int = 128, **options: Any
) -> Results:
    """The model of `sm90_fwd_fp8`: Q, K, V and P are all e4m3, and out is bf16.

    Each row of each tile of P is scaled so that its largest is 256. The products are added in
    fp32 here, where Hopper keeps about 14 bits within a tile.
    """
    problem = Problem(q, k, v, options)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dtype != E4M3:
            raise TypeError(f"{name} is {tensor.dtype}, not e4m3: quantize it first")
    _check_tiles(tile_q, tile_k)
    return _finish(_forward(problem, tile_q, tile_k, _TileScaledPrecision.of(q)))


@torch.no_grad()
def mx_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tile_q: int = 128,
    tile_k: int = 128,
    *,
    quantize_q: bool = False,
    **options: Any,
) -> Results:
    """The model of `sm120_fwd_mxfp8`: as `attention`, but P meets V in the MX format.

    With `quantize_q`, Q meets K in that format too. K and V have block scales of 1.
    """
    _on_e4m3_cache(q, k, v, options)
    _check_tiles(tile_q, tile_k)
    if tile_k % _BLOCK:
        raise ValueError(f"tile_k must hold whole blocks of {_BLOCK} keys, but is {tile_k}")
    Q = quantize_mx(q).dequantize() if quantize_q else q.float()

    def attend(v: Tensor, kind: type[Precision], **changes: Any) -> Results:
        problem = Problem(Q, k, v, options | changes)
        return _finish(_forward(problem, tile_q, tile_k, kind(*[torch.float32] * 3)))

    # Nearly equal scores all round the same way. Dividing by the sum of the P that V met, and not
    # of the exact P, cancels that. A V of ones gives either sum.
    out, *rest = attend(v, _MxPrecision)
    ones = torch.ones((*v.shape[:-1], 1), device=v.device)
    exact, met = (attend(ones, kind, v_descale=None)[0] for kind in (Precision, _MxPrecision))
    return (out * (exact / met).masked_fill(met == 0, 0)).to(q.dtype), *rest


@torch.no_grad()
def mx_compare(
    result: Results,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    quantize_q: bool = False,
    **options: Any,
) -> Comparison:
    """`compare`, for a kernel that quantizes as `mx_attention` does. LSE gets no further room.

    Each element of out may be off by what P's four bits allow, in the sum and in its divisor,
    and by what falls below a block's range. That is wide, so the error as a whole, `norm`, is held
    to what a cosine of 0.9978 means.
    """
    _on_e4m3_cache(q, k, v, options)
    if quantize_q:
        q = quantize_mx(q).dequantize().to(q.dtype)
    problem = Problem(q, k, v, options)
    actual = _named_results(problem, result, None)
    answers = expected(problem, lost=underflow(E4M3) / (_LARGEST / 2))  # a block's largest is more
    right, slack = answers["out"].value, answers["out"].slack
    size = exact_attention(q, k, v.float().abs(), **options)[0].abs()
    answers["out"] = Expected(right, slack + size * 2 * unit(E4M3) / (1 - unit(E4M3)))
    measures = [m for m in measure_all(problem, actual, answers) if m.name != "gain"]

    error = float((actual["out"].double() - right).norm() / right.norm().clamp(min=1e-30))
    bound = math.sqrt(1 - _LEAST_COSINE**2)
    ratio = error / bound if math.isfinite(error) else math.inf
    return Comparison([*measures, Measure("norm", error, bound, ratio)], [])


class _TileScaledPrecision(Precision):
    def round_P(self, P: Tensor) -> Tensor:
        step = P.amax(-1, keepdim=True).clamp(min=2.0**-32) / 256
        return super().round_P(P / step) * step


class _MxPrecision(Precision):
    def round_P(self, P: Tensor) -> Tensor:
        """Each row's block of keys has its own scale, so one far below the maximum survives."""
        return quantize_mx(P).dequantize()


def _on_e4m3_cache(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Problem:
    problem = Problem(q, k, v, options)
    if q.dtype not in _HALF:
        raise TypeError(f"q is {q.dtype}, but this model takes fp16 or bf16: use tiled.attention")
    for name, cache in (("k", k), ("v", v)):
        if cache.dtype != E4M3:
            raise TypeError(f"{name} is {cache.dtype}, not e4m3: pass it through quantize_kv")
    return problem


@torch.no_grad()
def _quantize_heads(side: str, x: Tensor, heads_kv: int | None, options: Options) -> Quantized:
    name = "q" if side == "q" else "x"
    _check_wide(name, x)
    layout = layout_of(side, x, options)
    heads, dim = x.shape[-2:]
    heads_kv = heads if heads_kv is None else heads_kv
    if heads == 0 or dim == 0:
        raise ValueError(f"{name} {tuple(x.shape)} needs heads and a head dim")
    if heads_kv < 1 or heads % heads_kv:
        raise ValueError(f"{heads} query heads cannot share {heads_kv} KV heads evenly")

    sequence, position = layout.tokens()
    at = layout.locate(sequence, position)
    rows = x[at].float().reshape(-1, heads_kv, heads // heads_kv * dim)
    amax = _largest(rows.abs().amax(-1), sequence, len(layout.lengths))
    if wrong := (~amax.isfinite()).nonzero().tolist():
        raise ValueError("sequence {}, KV head {} holds NaN or an infinity".format(*wrong[0]))
    if layout.page_table is not None:
        amax = _agree_on_shared_pages(amax, sequence, page=at[0], pages=len(x))

    descale = (amax / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny).masked_fill(amax == 0, 1)
    values = torch.zeros(x.shape, dtype=E4M3, device=x.device)
    values[at] = (rows / descale[sequence, :, None]).reshape(-1, heads, dim).to(E4M3)
    return Quantized(values, descale)


def _agree_on_shared_pages(amax: Tensor, sequence: Tensor, page: Tensor, pages: int) -> Tensor:
    """A page is stored once, so all who read it need one descale. Spread the largest among them."""
    while True:
        of_page = _largest(amax[sequence], page, pages)
        spread = _largest(of_page[page], sequence, len(amax))
        if torch.equal(spread, amax):
            return amax
        amax = spread


def _largest(amax: Tensor, owner: Tensor, owners: int) -> Tensor:
    """From `(tokens, heads)` to `(owners, heads)`: the largest over each owner's tokens, or 0."""
    largest = amax.new_zeros(owners, amax.shape[1])
    return largest.scatter_reduce(0, owner[:, None].expand_as(amax), amax, "amax")


def _for_each_value(scales: Tensor, values: Tensor) -> Tensor:
    return scales.float().repeat_interleave(_BLOCK, -1)[..., : values.shape[-1]]


def _check_wide(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (*_HALF, torch.float32, torch.float64):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of floats of 16 bits or more, not {found}")
