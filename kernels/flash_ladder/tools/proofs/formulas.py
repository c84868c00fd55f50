"""What the kernels are proved equal to.

Tensors are the kernels' own arguments, with one sequence and one KV head. The verifier works in
real arithmetic, but wants each rounding written where the kernel has it.
"""

import math

import torch
from torch import Tensor

NO_MAX = torch.finfo(torch.float32).min  # where a row's maximum starts
LN_2 = torch.tensor(math.log(2)).item()  # as fp32 has it


def gemm(A: Tensor, B: Tensor, A_flipped: bool, B_flipped: bool) -> Tensor:
    left, right = A.T if A_flipped else A, B if B_flipped else B.T
    return (left.float() @ right.float()).to(A.dtype)


def dQ_dK_dV(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    dO: Tensor,
    statistics: Tensor,
    scale: float,
    to_log2: float,
    low: int,
    high: int,
) -> tuple[Tensor, ...]:
    """dQ is before its scale, and in the order of `common.Accumulator`."""
    dQ, dK, dV = _gradients(Q, K, V, dO, statistics, to_log2, low, high)
    blocks, dim = len(dQ) // 16, dQ.shape[1]
    in_order = dQ.reshape(blocks, 2, 8, dim // 8, 4, 2).permute(0, 3, 1, 5, 2, 4)
    return in_order.reshape(1, 1, blocks, 16 * dim), _rows(dK * scale, Q), _rows(dV, Q)


def gradients(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    dO: Tensor,
    statistics: Tensor,
    scale: float,
    to_log2: float,
    low: int,
    high: int,
) -> tuple[Tensor, ...]:
    """All three, as the caller gets them."""
    dQ, dK, dV = _gradients(Q, K, V, dO, statistics, to_log2, low, high)
    return _rows(dQ * scale, Q), _rows(dK * scale, Q), _rows(dV, Q)


def dK_dV(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    dO: Tensor,
    statistics: Tensor,
    scale: float,
    to_log2: float,
    low: int,
    high: int,
) -> tuple[Tensor, ...]:
    _, dK, dV = _gradients(Q, K, V, dO, statistics, to_log2, low, high)
    return _rows(dK * scale, Q), _rows(dV, Q)


def _gradients(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    dO: Tensor,
    statistics: Tensor,
    to_log2: float,
    low: int,
    high: int,
) -> tuple[Tensor, ...]:
    q, k, v, do = (tensor[0, :, 0].float() for tensor in (Q, K, V, dO))
    LSE, sum_OdO = statistics[0, 0, 0, :, None], statistics[0, 0, 1, :, None]
    P = _masked((q @ k.T * to_log2 - LSE).exp2(), low, high)
    dS = (P * (do @ v.T - sum_OdO)).to(Q.dtype).float()
    return dS @ k, dS.T @ q, P.to(Q.dtype).float().T @ do


def _masked(P: Tensor, low: int, high: int) -> Tensor:
    """Row `i` keeps its columns from `i + low` to `i + high`, both included."""
    rows, columns = (torch.arange(size, device=P.device) for size in P.shape)
    if high < len(columns) - 1:
        P = torch.where(columns[None, :] <= rows[:, None] + high, P, 0.0)
    if low > 1 - len(rows):
        P = torch.where(columns[None, :] >= rows[:, None] + low, P, 0.0)
    return P


def online_softmax(
    Q: Tensor, K: Tensor, V: Tensor, to_log2: float, tile_k: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """Attention by tiles, from the last, with the count of steps in place of the maximum.

    The verifier matches sums term by term, so each of a row's four lanes keeps its own sum.
    """
    q, k, v = _matrices(Q, K, V)
    O, row_max = None, q.new_zeros(len(q), 1)
    sums = [row_max] * 4
    for key in reversed(range(0, len(k), tile_k)):
        S = q @ k[key : key + tile_k].T
        old_max, row_max = row_max, row_max + 1
        row_scale = (old_max - row_max).exp2()
        P = _masked((S * to_log2 - row_max).exp2(), low - key, high - key)
        for lane in range(4):
            mine = [P[:, c : c + 1] for c in range(P.shape[1]) if c // 2 % 4 == lane]
            sums[lane] = sum(mine, sums[lane] * row_scale)
        PV = P.to(Q.dtype).float() @ v[key : key + tile_k]
        O = PV if O is None else O * row_scale + PV
    assert O is not None
    return _finished(Q, O, row_max, sum(sums[1:], sums[0]))


def plain_softmax(Q: Tensor, K: Tensor, V: Tensor, to_log2: float) -> tuple[Tensor, Tensor]:
    q, k, v = _matrices(Q, K, V)
    S = q @ k.T
    row_max = S.amax(-1, keepdim=True) * to_log2
    P = (S * to_log2 - row_max).exp2()
    return _finished(Q, P.to(Q.dtype).float() @ v, row_max, P.sum(-1, keepdim=True))


def one_step(
    Q: Tensor, K: Tensor, V: Tensor, to_log2: float, rescale_threshold: float
) -> tuple[Tensor, Tensor]:
    """Softmax as the kernels write it, on one tile."""
    q, k, v = _matrices(Q, K, V)
    S, no_max = q @ k.T, q.new_ones(len(q), 1) * NO_MAX
    tile_max = S.amax(-1, keepdim=True) * to_log2
    if rescale_threshold == 0:
        # The compiler turns the choice below into a `max`. The verifier cannot tell they are equal.
        row_max = tile_max.clamp(min=NO_MAX)
    else:
        row_max = torch.where(tile_max - no_max > rescale_threshold, tile_max, no_max)
    P = (S * to_log2 - row_max).exp2()
    row_sum = q.new_zeros(len(q), 1) * (no_max - row_max).exp2() + P.sum(-1, keepdim=True)
    return _finished(Q, P.to(Q.dtype).float() @ v, row_max, row_sum)


def many_steps(
    Q: Tensor, K: Tensor, V: Tensor, to_log2: float, tile_k: int
) -> tuple[Tensor, Tensor]:
    """The forward's loop round `changes.SIMPLER_SOFTMAX`."""
    q, k, v = _matrices(Q, K, V)
    O = None
    for key in reversed(range(0, len(k), tile_k)):
        P = (q @ k[key : key + tile_k].T * to_log2).exp2()
        row_sum, PV = P.sum(-1, keepdim=True), P.to(Q.dtype).float() @ v[key : key + tile_k]
        O = PV if O is None else O * row_sum + PV
    assert O is not None
    return _finished(Q, O, q.new_zeros(len(q), 1), row_sum)


def _matrices(Q: Tensor, K: Tensor, V: Tensor) -> tuple[Tensor, ...]:
    """Q has a row for each token and head. If K and V have pages, they lie from last to first."""
    k, v = (torch.cat([t[i, :, 0] for i in reversed(range(len(t)))]).float() for t in (K, V))
    return Q.reshape(-1, Q.shape[-1]).float(), k, v


def _finished(Q: Tensor, O: Tensor, row_max: Tensor, row_sum: Tensor) -> tuple[Tensor, Tensor]:
    """The verifier's tracer knows no `log2`, so LSE is compared with that one step left out."""
    _, rows, heads, _ = Q.shape
    O = O * torch.where(row_sum == 0, 0.0, 1 / row_sum)
    LSE = (row_max + row_sum) * LN_2
    return O.to(Q.dtype).reshape(1, rows, heads, -1), LSE.reshape(rows, heads).T[None]


def _rows(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.to(like.dtype)[None, :, None]
