"""FlashAttention-3's `qv`, whose scores are `q . k + qv . v`.

That is latent attention with its keys in two tensors: Q is `[qv, q]`, K is `[v, k]`, and V is K's
first columns. If the caller's `v` and `k` already lie side by side in one buffer, as in a server's
cache, they are read in place. Otherwise they are copied into one.
"""

import torch
from torch import Tensor

from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import ops, shapes
from flash_ladder.runtime.arguments import check_tensor

QKV = tuple[Tensor, Tensor, Tensor]


def check(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, *descales: Tensor | None) -> None:
    """`descales` are K's and V's."""
    shapes.check_kinds(q, k, v)
    check_tensor("qv", qv, (*q.shape[:-1], v.shape[-1]), (q.dtype,), q.device)
    if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype:
        raise ValueError("with qv, k and v must agree in their dtype and in all but the head dim")
    if k.dtype == torch.float8_e4m3fn and descales[0] is not descales[1]:
        raise UnsupportedError("with qv, give one tensor as both k_descale and v_descale")


def joined(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> QKV:
    """Return the q, k and v of the same attention with no `qv`."""
    if qv is None:
        return q, k, v
    wants_gradient = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    if wants_gradient or ops.is_watched(q, k, v) or not _are_side_by_side(v, k):
        keys = torch.cat([v, k], dim=-1)
    else:
        keys = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([qv, q], dim=-1), keys, keys[..., : v.shape[-1]]


def like_joined(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> QKV:
    """Tensors that can be planned for as `joined`'s would be. Nothing is copied."""
    if qv is None:
        return q, k, v
    dim = k.shape[-1] + v.shape[-1]
    queries, keys = (each.new_empty(dim).expand(*each.shape[:-1], dim) for each in (q, k))
    return queries, keys, keys[..., : v.shape[-1]]


def _are_side_by_side(left: Tensor, right: Tensor) -> bool:
    return (
        left.untyped_storage() is right.untyped_storage()
        and left.stride() == right.stride()
        and right.storage_offset() == left.storage_offset() + left.shape[-1] * left.stride(-1)
    )
