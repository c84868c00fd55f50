"""Ways to turn Gaussian, contiguous inputs into ones that break kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from flash_ladder.tools.workload import Edit, Inputs


def peaked(x: Inputs) -> Inputs:
    """A few keys carry each row, so one wrong key shows in out, and the maximum moves often."""
    return replace(x, q=4 * x.q)


def huge_scores(x: Inputs) -> Inputs:
    return replace(x, q=30 * x.q, k=30 * x.k)


def v_with_a_mean(x: Inputs) -> Inputs:
    return replace(x, v=x.v + 8)


def ramp(x: Inputs) -> Inputs:
    """Q = K = 0 and V[j] = j + 1: out is the mean of the visible j + 1, and LSE their log count."""
    steps = torch.arange(1, x.v.shape[1] + 1, device=x.v.device)[:, None, None]
    return replace(x, q=x.q.zero_(), k=x.k.zero_(), v=x.v.copy_(steps.expand_as(x.v)))


def far_below_zero(x: Inputs) -> Inputs:
    x = ramp(x)
    x.q[..., 0], x.k[..., 0] = 448, -512
    return x


def all_equal(value: float) -> Edit:
    """Every score is the same, and huge. The row's maximum must be rounded just as they are."""
    return lambda x: replace(x, q=x.q.fill_(value), k=x.k.fill_(value))


def faint(x: Inputs) -> Inputs:
    """At dim 64 the first key outweighs each other by about 2 ** 17, but in one column adds 0."""
    x.q[:], x.k[:], x.v[:, 0, :, 0] = 1, 0, 0
    x.k[:, 0] = 1.5
    return x


def sloped(first: float, last: float) -> Edit:
    """Scores that climb or fall steadily along the keys."""

    def edit(x: Inputs) -> Inputs:
        x.q[..., 0] = 8
        x.k[..., 0] = torch.linspace(first, last, x.k.shape[1], device=x.k.device)[:, None]
        return x

    return edit


def loss_on_lse_alone(x: Inputs) -> Inputs:
    return replace(x, dout=x.dout.zero_())


def fused(x: Inputs) -> Inputs:
    q, k, v = torch.cat(x.qkv, dim=-2).split([t.shape[-2] for t in x.qkv], dim=-2)
    return replace(x, q=q, k=k, v=v)


def stored_with_swapped(a: int, b: int) -> Edit:
    return lambda x: x.map(lambda t: t.transpose(a, b).contiguous().transpose(a, b))


def broadcast(x: Inputs) -> Inputs:
    """A stride of zero in each mode somewhere. The dO of `out.sum()` has it in all four."""
    q, k, v = x.q[:, :1].expand_as(x.q), x.k[:1].expand_as(x.k), x.v[:, :, :1].expand_as(x.v)
    return replace(x, q=q, k=k, v=v, dout=x.dout.new_ones(()).expand_as(x.dout))


def among_nans(margin: int) -> Edit:
    """Views into the middle of tensors that hold NaN all round them."""

    def embed(tensor: Tensor) -> Tensor:
        room = tensor.new_full([size + 2 * margin for size in tensor.shape], torch.nan)
        return room[(slice(margin, -margin),) * tensor.ndim].copy_(tensor)

    return lambda x: x.map(embed)


def far_apart(x: Inputs) -> Inputs:
    """Rows 2 ** 23 elements apart, so that offsets pass 2 ** 31."""
    room = x.q.new_empty(x.q.shape[-3], 2**23)
    places = iter(room.split(2**12, dim=1))
    return x.map(lambda t: next(places)[:, : t.shape[-2] * t.shape[-1]].view(t.shape).copy_(t))


def nan_in_unused_rows(x: Inputs) -> Inputs:
    x = peaked(x)
    for side, tensors in (("q", (x.q, x.dout)), ("k", (x.k, x.v))):
        offsets, used = (x.options.get(f"{name}_{side}") for name in ("cu_seqlens", "seqused"))
        rows = torch.arange(tensors[0].shape[-3], device=x.q.device)
        if offsets is not None:
            ends = offsets[1:] if used is None else offsets[:-1] + used
            in_use = ((rows >= offsets[:-1, None]) & (rows < ends[:, None])).any(0)
        elif used is not None:
            in_use = rows < used[:, None]
        else:
            continue
        for tensor in tensors:
            tensor[~in_use] = torch.nan
    return x


def nan_in_unused_pages(x: Inputs) -> Inputs:
    """And in the tail of each last page. The table's unused entries lead far outside the cache."""
    x, table, used = peaked(x), x.options["page_table"], x.options["seqused_k"]
    keys = torch.arange(table.shape[1] * x.k.shape[1], device=used.device)
    unused = keys.view(table.shape[1], -1) >= used[:, None, None]
    for cache in (x.k, x.v):
        cache[table] = cache[table].masked_fill(unused[..., None, None], torch.nan)
    table.masked_fill_(unused[..., 0], 2**30)
    return x


def evicted_pages(x: Inputs) -> Inputs:
    """Pages wholly behind the window have been freed, and now hold NaN."""
    x, table, page_size = peaked(x), x.options["page_table"], x.k.shape[1]
    freed = (table.shape[1] * page_size - x.q.shape[1] - x.options["window"][0]) // page_size
    for cache in (x.k, x.v):
        cache[table[:, :freed]] = torch.nan
    return x


def nearly_flat(x: Inputs) -> Inputs:
    """Scores that all round the same way, on a V whose mean shows it."""
    return replace(x, q=x.q / 300, v=x.v + 1)
