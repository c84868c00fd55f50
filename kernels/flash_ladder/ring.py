"""Ring attention: one sequence spread over several ranks of `torch.distributed`.

Each rank keeps its queries. Keys and values travel round the ring, and the results against each
rank's keys are merged by their LSE. In the backward, dK and dV travel with them and come home.

Under a causal mask the rank with the last queries would do the most work. So the sequence is cut
into two chunks for each rank, and rank `r` has the r-th from the front and the r-th from the back:

    rank    0  1  2  3  3  2  1  0

Every other rank's keys then cost the same: half a block, with no mask.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

import flash_oracle
from flash_ladder import api
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime import ops, options, plan

__all__ = ["attention", "gather", "shard"]

Group = dist.ProcessGroup | None

_OPTIONS = ("scale", "softcap", "stage", "deterministic")


def shard(tensor: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """This rank's part of a whole sequence. Positions and labels are sharded the same way."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if tensor.shape[dim] == 0 or tensor.shape[dim] % (2 * ranks):
        raise ValueError(
            f"{ranks} ranks need a positive multiple of {2 * ranks} rows, not {tensor.shape[dim]}"
        )
    chunks = tensor.chunk(2 * ranks, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def gather(part: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """The whole sequence, on every rank, from each one's part. It has no gradient."""
    mine = _sendable(part.detach(), group)
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, mine, group)
    fronts, backs = zip(*(each.chunk(2, dim) for each in parts), strict=True)
    return torch.cat([*fronts, *reversed(backs)], dim).to(part.device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    causal: bool = False,
    oracle: bool = False,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` for this rank's queries against all ranks' keys. Both are differentiable.

    Every rank calls this with its `shard` of q, k and v, and with the same shapes and options.
    `oracle=True` computes each block with `flash_oracle`, on any device, in place of the kernels.
    """
    if others := sorted(given.keys() - _OPTIONS):
        raise UnsupportedError(
            f"ring attention does not take {others[0]}, only causal, {', '.join(_OPTIONS)}"
        )
    # Whatever is wrong must be refused before the first send, or the other ranks would hang.
    q, k, v = api.autocast(q, k, v)
    plan.result_shapes(q, k, v, options.NO_TABLES)
    if q.shape[1] != k.shape[1] or q.shape[1] == 0 or q.shape[1] % 2:
        raise ValueError(
            f"q has {q.shape[1]} rows and k has {k.shape[1]}, but both must be `shard`s of one "
            "sequence: the same positive, even number"
        )
    if oracle:
        given = {name: given[name] for name in given.keys() & {"scale", "softcap"}}
        flash_oracle.attention(q[:, :0], k[:, :0], v[:, :0], causal=causal, **given)
    else:
        api.explain(q, k, v, causal=causal, **given)
    return _Ring.apply(q, k, v, _Settings(group, causal, _ORACLE if oracle else _KERNELS, given))


class _Local(NamedTuple):
    """Attention on one rank. The backward takes the merged out and LSE, not the block's own."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., Sequence[Tensor]]


def _kernels_backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    *qkv: Tensor,
    stage: Any = None,
    **given: Any,
) -> Sequence[Tensor]:
    rest = options.flatten(*options.parse(stage, given))
    return ops.backward_op(dout, dlse, out, lse, *qkv, *rest)[:3]


def _oracle_backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **given: Any,
) -> Sequence[Tensor]:
    grads = flash_oracle.attention_backward(dout, q, k, v, out, lse, dlse, **given)
    return grads.dq, grads.dk, grads.dv


_KERNELS = _Local(api.attention, _kernels_backward)
_ORACLE = _Local(flash_oracle.attention, _oracle_backward)


class _Settings(NamedTuple):
    group: Group
    causal: bool
    local: _Local
    options: dict[str, Any]


class _Block(NamedTuple):
    """Which of our queries see which of a visiting rank's keys."""

    queries: slice
    keys: slice
    causal: bool


def _block(rank: int, source: int, rows: int, causal: bool) -> _Block:
    whole, front, back = slice(0, rows), slice(0, rows // 2), slice(rows // 2, rows)
    if not causal or source == rank:
        return _Block(whole, whole, causal)
    return _Block(whole, front, False) if source < rank else _Block(back, whole, False)


def _visitors(k: Tensor, v: Tensor, settings: _Settings) -> Iterator[tuple[_Block, Tensor, Tensor]]:
    """Each rank's K and V in turn, our own first. The next pair travels while this one is used."""
    rank, ranks = dist.get_rank(settings.group), dist.get_world_size(settings.group)
    for step in range(ranks):
        arrive = _pass_on([k, v], settings.group) if step + 1 < ranks else None
        block = _block(rank, (rank - step) % ranks, k.shape[1], settings.causal)
        yield block, k[:, block.keys], v[:, block.keys]
        if arrive:
            k, v = arrive()


def _pass_on(tensors: list[Tensor], group: Group) -> Callable[[], list[Tensor]]:
    """Start sending to the next rank. What this returns waits for the tensors of the one before."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks == 1:
        return lambda: tensors
    leaving = [_sendable(tensor, group) for tensor in tensors]
    arriving = [torch.empty_like(tensor) for tensor in leaving]
    sends = [dist.P2POp(dist.isend, t, group=group, group_peer=(rank + 1) % ranks) for t in leaving]
    receives = [
        dist.P2POp(dist.irecv, t, group=group, group_peer=(rank - 1) % ranks) for t in arriving
    ]
    requests = dist.batch_isend_irecv(sends + receives)

    def arrive() -> list[Tensor]:
        for request in requests:
            request.wait()
        return [new.to(old.device) for new, old in zip(arriving, tensors, strict=True)]

    return arrive


def _sendable(tensor: Tensor, group: Group) -> Tensor:
    """gloo sends from host memory only."""
    return (tensor.cpu() if dist.get_backend(group) == "gloo" else tensor).contiguous()


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        out = _wide_zeros(q[..., :1].expand(*q.shape[:-1], v.shape[-1]))
        lse = out.new_full((q.shape[0], q.shape[2], q.shape[1]), -torch.inf)
        for (rows, _, causal), K, V in _visitors(k, v, settings):
            new_out, new_lse = settings.local.forward(
                q[:, rows], K, V, causal=causal, **settings.options
            )
            # Every query sees a key of every block that it is in, so no new LSE is -inf.
            lse[..., rows] = torch.logaddexp(lse[..., rows], new_lse)
            share = (new_lse - lse[..., rows]).exp().transpose(1, 2)[..., None]
            out[:, rows] += share * (new_out - out[:, rows])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = settings
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), settings = ctx.saved_tensors, ctx.settings
        dq, zeros = _wide_zeros(q), [_wide_zeros(k), _wide_zeros(v)]
        arrive = None
        for (rows, keys, causal), K, V in _visitors(k, v, settings):
            saved = dout[:, rows], dlse[..., rows], out[:, rows], lse[..., rows]
            parts = settings.local.backward(
                *saved, q[:, rows], K, V, causal=causal, **settings.options
            )
            dk, dv = arrive() if arrive else zeros  # what the ranks before us have summed
            for total, part in zip((dq[:, rows], dk[:, keys], dv[:, keys]), parts, strict=True):
                total += part
            arrive = _pass_on([dk, dv], settings.group)
        assert arrive is not None
        dk, dv = arrive()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None
