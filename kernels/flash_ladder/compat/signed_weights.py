"""FlashAttention-2's `S_dmask`, which shows tests what dropout did. No kernel stores it.

It is computed here in torch, with the seed that the kernel had. It holds every pair, so it is slow.
"""

import math

import torch
from torch import Tensor

from flash_ladder import torch_internals
from flash_ladder.errors import UnsupportedError
from flash_ladder.runtime.as_mods import Given
from flash_ladder.runtime.options import parse
from flash_oracle.dropout import Dropout

_PADDED_TO = 128


@torch_internals.disable_dynamo
@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, given: Given, slopes: Tensor | None) -> Tensor:
    """`exp(score - the row's largest)`, negated where it was dropped.

    Its shape is `(batch, heads, queries, keys)`, the last two rounded up to multiples of 128.
    """
    if "page_table" in given:
        raise UnsupportedError("return_attn_probs with dropout does not take a block_table")
    _, options = parse(None, given)
    dropout = Dropout(options.dropout, int(given["seed"]))
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    queries, keys = (_sequences(t, given.get(f"cu_seqlens_{s}")) for t, s in ((q, "q"), (k, "k")))
    heads, group = q.shape[-2], q.shape[-2] // k.shape[-2]
    longest = (
        max([given.get(f"max_seqlen_{s}", 0), *map(len, each)])
        for s, each in (("q", queries), ("k", keys))
    )
    weights = q.new_zeros(
        len(queries), heads, *(math.ceil(n / _PADDED_TO) * _PADDED_TO for n in longest)
    )

    for b, (Q, K) in enumerate(zip(queries, keys, strict=True)):
        if not (len(Q) and len(K)):
            continue
        h, i, j = (torch.arange(n, device=q.device) for n in (heads, len(Q), len(K)))
        h, i = h[:, None, None], i[:, None]
        S = scale * torch.einsum("ihd,jhd->hij", Q.float(), K.float().repeat_interleave(group, 1))
        S = options.softcap * (S / options.softcap).tanh() if options.softcap else S
        ahead = j - i - (len(K) - len(Q))
        if slopes is not None:
            S -= slopes.expand(len(queries), heads)[b, h] * ahead.abs()
        S.masked_fill_((ahead < -options.left) | (ahead > options.right), -math.inf)
        P = (S - S.amax(-1, keepdim=True)).exp().nan_to_num(0.0)
        weights[b, :, : len(Q), : len(K)] = P.where(dropout.keeps(h.new_tensor(b), h, i, j), -P)
    return weights


def _sequences(rows: Tensor, offsets: Tensor | None) -> list[Tensor]:
    return list(rows if offsets is None else rows.tensor_split(offsets.tolist())[1:-1])
