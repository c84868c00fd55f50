"""How the operators take DTensors: each rank attends to its own sequences, or to its own heads.

This module is slow to import, so `ops` does that only once it has met a DTensor.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from flash_ladder.abi import DESCALES
from flash_ladder.runtime.options import TABLES, flatten, unflatten

Strategy = tuple[list[Any], list[Any]]
"""On one mode of the mesh: a placement for each result, and those of the inputs that give them."""


class Cut(NamedTuple):
    """One way to share a call among ranks, as the placements of each kind of tensor."""

    queries: Placement
    keys: Placement
    lse: Placement
    dsink: Placement
    tables: dict[str, Placement]
    """Any other is replicated."""


def as_dtensors(arguments: Sequence[Any]) -> list[Any]:
    """An operator's arguments, with each plain tensor taken to be the same on every rank."""
    if not all(isinstance(each, DTensor) for each in arguments[:3]):
        raise TypeError("q, k and v must all be DTensors, or none of them")
    mesh = arguments[0].device_mesh

    def replicated(value: Any) -> Any:
        if isinstance(value, list):
            return [replicated(each) for each in value]
        is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
        return DTensor.from_local(value, mesh) if is_plain else value

    q, k, v, (tables, options) = *arguments[:3], unflatten(arguments[3:])
    if tables.seed is not None:
        tables = tables._replace(seed=_numbered(tables.seed, q, tables.cu_seqlens_q))
    return [replicated(each) for each in (q, k, v, *flatten(tables, options))]


def _numbered(seed: Any, q: Any, offsets: Tensor | None) -> DTensor:
    """`(seed, sequence, head)` for each head of each sequence, with the first rank's seed.

    A cut takes this along. So each rank knows which heads it has, and drops what one card would.
    """
    if not isinstance(seed, DTensor):
        seed = DTensor.from_local(seed.clone(), q.device_mesh, run_check=True)
    sizes = q.shape[0] if offsets is None else offsets.shape[0] - 1, q.shape[-2]
    sequence, head = (torch.arange(size, device=seed.device) for size in sizes)
    numbers = torch.broadcast_tensors(seed.full_tensor(), sequence[:, None], head)
    return DTensor.from_local(torch.stack(numbers, dim=-1), q.device_mesh)


def _forward(q: Any, k: Any, v: Any, *rest: Any) -> list[Strategy]:
    strategies = []
    for cut in _cuts(q, k, [v], rest):
        row_max = cut.lse if unflatten(rest)[1].return_max_logit else Replicate()
        inputs = [cut.queries, cut.keys, cut.keys, *_of_tables(cut, rest)]
        strategies.append(([cut.queries, cut.lse, row_max], inputs))
    return strategies


def _backward(
    dout: Any, dlse: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, *rest: Any
) -> list[Strategy]:
    strategies = []
    for cut in _cuts(q, k, [v, dout, dlse, out, lse], rest):
        qkv = cut.queries, cut.keys, cut.keys
        results = cut.queries, None if dlse is None else cut.lse, cut.queries, cut.lse
        dsink = Replicate() if unflatten(rest)[0].sink is None else cut.dsink
        strategies.append(([*qkv, dsink, Replicate()], [*results, *qkv, *_of_tables(cut, rest)]))
    return strategies


def _cuts(q: Any, k: Any, others: list[Any], rest: Sequence[Any]) -> list[Cut]:
    """The ways that give the right result. DTensor picks the one that moves the least data."""
    tables, options = unflatten(rest)
    cuts = [Cut(Replicate(), Replicate(), Replicate(), Replicate(), {})]
    if options.mods:  # a mod is given each sequence's and head's number, which a cut would change
        return cuts

    descales = [
        name for name in DESCALES if math.prod(getattr(getattr(tables, name), "shape", ())) > 1
    ]
    if tables.cu_seqlens_q is tables.cu_seqlens_k is tables.page_table is None:
        by_sequence: dict[str, Placement] = dict.fromkeys(
            ("seqused_q", "seqused_k", "key_indices", "seed", *descales), Shard(0)
        )
        cuts.append(Cut(Shard(0), Shard(0), Shard(0), Partial(), by_sequence))
    if _keeps_groups_whole(q, k, [each for each in others if each is not None]):
        by_head: dict[str, Placement] = {
            "sink": Shard(0),
            "key_indices": Shard(q.ndim - 2),
            **dict.fromkeys(("seed", *descales), Shard(1)),
        }
        cuts.append(Cut(Shard(q.ndim - 2), Shard(k.ndim - 2), Shard(q.ndim - 3), Shard(0), by_head))
    return cuts


def _keeps_groups_whole(q: Any, k: Any, others: list[Any]) -> bool:
    """Whether a cut by heads gives every rank the KV heads that its query heads need.

    A mode of the mesh on which all tensors are already replicated, or cut by sequence, stays so.
    """
    by_mode = zip(q.mesh.shape, *(each.placements for each in (q, k, *others)), strict=True)
    settled = ({Replicate()}, {Shard(0)}) if q.ndim == k.ndim == 4 else ({Replicate()},)
    ranks = math.prod(size for size, *placements in by_mode if set(placements) not in settled)
    return q.shape[-2] == k.shape[-2] or k.shape[-2] % ranks == 0


def _of_tables(cut: Cut, rest: Sequence[Any]) -> list[Placement]:
    """The placements of the options that are tensors."""
    tables, _ = unflatten(rest)
    given = [name for name in TABLES if getattr(tables, name) is not None]
    return [cut.tables.get(name, Replicate()) for name in given] + [Replicate()] * len(
        tables.captured
    )


register_sharding(torch.ops.flash_ladder.forward.default)(_forward)
register_sharding(torch.ops.flash_ladder.backward.default)(_backward)
