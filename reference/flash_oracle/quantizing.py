"""From 16-bit Q, K and V to e4m3, with two ways to lose less on the way.

Neither changes the softmax, because for a vector `m` and an orthogonal matrix `R`

    (q R) . ((k - m) R)  =  q . k  -  q . m

and the last term is the same for all of a query's keys. *Smoothing* takes K's mean for `m`, so
that e4m3's four bits go to what tells keys apart. *Rotating* takes a Hadamard matrix for `R`, which
spreads an outlier over many columns, whose rounding errors then partly cancel.

Whatever sees a score itself, and not a difference of two, does notice `q . m`: LSE, a softcap, a
sink, a `score_mod` and the largest logit. So smoothing is off unless it is asked for.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import Layout
from .precision import E4M3
from .problem import Problem

_LARGEST = torch.finfo(E4M3).max
_SEE_THE_MEAN = {"softcap": None, "sink": None, "score_mod": None, "return_max_logit": False}


class QuantizedInputs(NamedTuple):
    """Q, K and V in e4m3, for `attention(x.q, x.k, x.v, **x.options)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]
    """The three descales, and any tables that were given. If K is smoothed, the options that
    would then be wrong are here too, switched off, so that passing one as well is a TypeError."""
    k_mean: Tensor | None
    """What smoothing took off K, before any rotation: fp32, `(batch, heads_kv, dim)`."""

    @staticmethod
    def of(
        values: list[Tensor], descales: list[Tensor], k_mean: Tensor | None, tables: dict[str, Any]
    ) -> "QuantizedInputs":
        options = {f"{name}_descale": each for name, each in zip("qkv", descales, strict=True)}
        options |= {name: table for name, table in tables.items() if table is not None}
        q, k, v = values
        return QuantizedInputs(q, k, v, options | ({} if k_mean is None else _SEE_THE_MEAN), k_mean)

    @torch.no_grad()
    def restore_lse(self, lse: Tensor, q: Tensor, scale: float | None = None) -> Tensor:
        """The LSE of the unsmoothed keys, from attention's. Only such LSEs can be merged.

        `q` is the tensor that was quantized, and `scale` is the one that attention was given.
        """
        rows, heads = self.q.shape[:-2], self.q.shape[-2]
        if q.shape != self.q.shape or q.dtype == E4M3:
            raise ValueError(f"q must be what was quantized, not {q.dtype} of {tuple(q.shape)}")
        if lse.shape != (shape := (*rows[:-1], heads, rows[-1])):
            raise ValueError(f"lse must have shape {shape}, not {tuple(lse.shape)}")
        if self.k_mean is None or len(self.k_mean) == 0:
            return lse

        if (offsets := self.options.get("cu_seqlens_q")) is None:
            mean = self.k_mean[:, None]
        else:
            tokens = torch.arange(len(q), device=q.device)
            mean = self.k_mean[torch.bucketize(tokens, offsets[1:-1].to(tokens), right=True)]
        shift = (q.unflatten(-2, (mean.shape[-2], -1)) * mean[..., None, :]).sum(-1).flatten(-2)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return torch.where(lse == -math.inf, lse, lse + scale * shift.mT.to(lse.dtype))


@torch.no_grad()
def quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    smooth_k: bool = False,
    rotate: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> QuantizedInputs:
    """Q, K and V as e4m3, with a descale for each sequence and KV head.

    `smooth_k` takes each head's mean off K, which leaves out as it is but shifts LSE. `rotate`
    multiplies Q and K by `rotation(dim)`. Unused rows are not read, and come out as zeros. A head
    of zeros gets a descale of 1. One that holds NaN or an infinity is NaN, as is its descale.
    """
    check_flags(smooth_k=smooth_k, rotate=rotate)
    tables = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    tables |= {"seqused_q": seqused_q, "seqused_k": seqused_k}
    problem = Problem(q, k, v, tables)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.itemsize == 1:
            raise TypeError(f"{name} is {tensor.dtype} already")

    q8, q_descale, _ = _quantize(q, problem.queries, problem.heads_kv, False, rotate)
    k8, k_descale, mean = _quantize(k, problem.keys, problem.heads_kv, smooth_k, rotate)
    v8, v_descale, _ = _quantize(v, problem.keys, problem.heads_kv, False, False)
    descales = [q_descale, k_descale, v_descale]
    return QuantizedInputs.of([q8, k8, v8], descales, mean if smooth_k else None, tables)


def rotation(dim: int) -> Tensor:
    """An orthogonal float64 matrix: fixed signs, then Hadamard blocks as large as divide `dim`.

    A Hadamard matrix alone would gather a constant row into one column. Under Rudin and Shapiro's
    signs, which count the pairs of neighbouring ones in a column's number, it stays spread out.
    """
    H = torch.ones(1, 1, dtype=torch.float64)
    while dim % (2 * len(H)) == 0 and len(H) < dim:
        H = torch.kron(H.new_tensor([[1, 1], [1, -1]]), H)
    signs = H.new_tensor([(-1) ** (column & column >> 1).bit_count() for column in range(dim)])
    return signs[:, None] * torch.block_diag(*[H] * (dim // len(H))) / math.sqrt(len(H))


def check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")


def _quantize(
    x: Tensor, layout: Layout, heads_kv: int, smooth: bool, rotate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One tensor's values, descales and means."""
    batch, dim = len(layout.lengths), x.shape[-1]
    values = x.new_zeros(x.shape, dtype=E4M3)
    descales = x.new_ones((batch, heads_kv), dtype=torch.float32)
    means = x.new_zeros((batch, heads_kv, dim), dtype=torch.float32)
    block, R = (dim & -dim, rotation(dim).to(x.device)) if rotate else (1, None)

    for sequence in layout.lengths.nonzero()[:, 0]:
        at = layout.locate(sequence, torch.arange(int(layout.lengths[sequence]), device=x.device))
        rows = x[at].double().unflatten(1, (heads_kv, -1))  # (tokens, heads_kv, group, dim)
        if smooth:
            means[sequence] = rows.mean((0, 2)).float()
        mean = means[sequence, None, :, None].double()

        descales[sequence] = _descale((_peak(rows, block) + _peak(mean, block)).float())
        rows = rows - mean if R is None else (rows - mean) @ R
        values[at] = (rows / descales[sequence, :, None, None]).flatten(1, 2).to(E4M3)
    return values, descales, means


def _peak(rows: Tensor, block: int) -> Tensor:
    """For each KV head, a magnitude that no value can pass once its block is rotated.

    A bound can be found in the same reading as the mean, and without rotating. It costs no digits,
    since e4m3 has as many at 4 as at 448. With blocks of one it is the largest magnitude itself.
    """
    return rows.abs().unflatten(-1, (-1, block)).sum(-1).amax((0, 2, 3)) / math.sqrt(block)


def _descale(peak: Tensor) -> Tensor:
    descale = (peak / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    return descale.masked_fill(peak == 0, 1).masked_fill(~peak.isfinite(), math.nan)
