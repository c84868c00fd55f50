"""What the tensors hold. Gaussian noise averages faults away, so most kinds have structure.

Each kind edits Gaussian tensors of shape `(batch, seqlen, heads, dim)` in place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..tolerance import unit


@dataclass(frozen=True, eq=False)
class Draft:
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    dtype: torch.dtype
    generator: torch.Generator

    @property
    def progress(self) -> Tensor:
        """Each key's position, scaled to run from 0 at the first key to 1 at the last."""
        return torch.linspace(0, 1, self.k.shape[1])[:, None]

    def add_to_scores(self, bias: Tensor | float) -> None:
        """Spend dim 0 on a term that, at the default scale, adds about `bias` to a key's score."""
        self.q[..., 0] = 16
        self.k[..., 0] = bias * math.sqrt(self.q.shape[-1]) / 16


def _gaussian(draft: Draft) -> None:
    """Leave the tensors Gaussian, as most attention tests do."""


def _peaked(draft: Draft, by: float = 2) -> None:
    """A few keys carry each row, so a wrong K, scale or head changes out by its own size."""
    draft.q.mul_(by)
    draft.k.mul_(by)


def _marked(draft: Draft) -> None:
    """Scores are equal and each key marks one column of V, so out lists the keys that were seen.

    A column holds few enough marks that one more or less stands clear of the rounding. If that
    leaves keys without a mark, those at the ends and at the edges of tiles come first.
    """
    half, (len_k, _, dim_v) = draft.q.shape[-1] // 2, draft.v.shape[1:]
    draft.q[..., half:] = 0  # Q and K are at right angles, but dQ and dK are not zero
    draft.k[..., :half] = 0
    key = torch.arange(len_k)
    rank = torch.rand(len_k, generator=draft.generator)
    rank += 1.0 * ((key + 1) % 64 <= 1) + 2.0 * ((key < 8) | (key >= len_k - 8))
    marked = rank.topk(min(len_k, dim_v * int(min(0.25 / unit(draft.dtype), 2**20)))).indices
    height = 1 + torch.rand(draft.v.shape[:-1], generator=draft.generator)  # unlike for each head
    marked, column = marked.sort().values, torch.arange(len(marked)) % dim_v
    draft.v.zero_()
    draft.v[:, marked, :, column] = height[:, marked].transpose(0, 1)


def _sunken(draft: Draft) -> None:
    """As `_marked`, but every score is near -20, so one unmasked key of padding outweighs all."""
    _marked(draft)
    draft.add_to_scores(-20)


def _shifted(draft: Draft, by: float) -> None:
    draft.add_to_scores(by)


def _abyss(draft: Draft) -> None:
    """Equal scores far below any finite number that stands in for -inf."""
    _marked(draft)
    draft.q.zero_()
    draft.q[..., 0], draft.k[..., 0] = 448, -512


def _equal(draft: Draft, value: float) -> None:
    """As `_marked`, but all of Q and K equal `value`. Out is the mean of V, however huge S is."""
    _marked(draft)
    draft.q.fill_(value)
    draft.k.fill_(value)


def _all_equal(draft: Draft, value: float) -> None:
    for tensor in (draft.q, draft.k, draft.v):
        tensor.fill_(value)


def _slope(draft: Draft, by: float) -> None:
    """The maximum rises in every tile, for a kernel that walks the keys one way."""
    draft.add_to_scores(by * (draft.progress - 0.5))


def _spike(draft: Draft, at: float) -> None:
    """One key towers over the rest, and every sum before it must be rescaled to nothing."""
    is_spike = torch.arange(draft.k.shape[1]) == round(at * (draft.k.shape[1] - 1))
    draft.add_to_scores(30.0 * is_spike[:, None])


def _offset(draft: Draft) -> None:
    """V and dO have one sign. Nothing cancels, so the bounds are a few roundings of out and dV."""
    draft.v.add_(8)
    draft.dout.abs_()


def _flat(draft: Draft) -> None:
    """Near-uniform scores over V with a mean: a narrow accumulator stops growing."""
    draft.q.div_(8)
    draft.v.add_(4)


def _nearly_flat(draft: Draft) -> None:
    """Scores so close that every P rounds the same way, over a V whose mean shows it."""
    draft.q.div_(300)
    draft.v.add_(1)


def _faint(draft: Draft) -> None:
    """The first key outweighs each other one by far, but adds nothing to column 0 of out."""
    draft.q.fill_(1)
    draft.k.zero_()
    draft.k[:, 0], draft.v[:, 0, :, 0] = 3, 0


def _aligned(draft: Draft) -> None:
    """dS has the sign of K, and O is near zero: nothing cancels in dQ or dK either."""
    sign = (1 - 2 * (torch.arange(draft.k.shape[1]) % 2))[:, None, None]
    half = draft.q.shape[-1] // 2
    draft.q.abs_()[..., half:] = 0
    draft.k.abs_().mul_(sign)[..., :half] = 0
    draft.v.copy_(sign.expand_as(draft.v))
    draft.dout.abs_()


def _masked_nan(draft: Draft) -> None:
    """Under a causal mask, only the last query sees the last key."""
    draft.v[:, -1:] = math.nan


INPUTS: dict[str, Callable[[Draft], None]] = {
    "gaussian": _gaussian,
    "peaked": _peaked,
    "marked": _marked,
    "sunken": _sunken,
    "huge": partial(_peaked, by=16),
    "high": partial(_shifted, by=300),
    "low": partial(_shifted, by=-300),
    "abyss": _abyss,
    "equal_100": partial(_equal, value=100),
    "equal_1000": partial(_equal, value=1000),
    "equal_50000": partial(_equal, value=50_000),
    "all_133120": partial(_all_equal, value=133_120),
    "rising": partial(_slope, by=60),
    "falling": partial(_slope, by=-60),
    "creeping_up": partial(_slope, by=8),  # slower than a lazy rescale's threshold
    "creeping_down": partial(_slope, by=-8),
    "spike_first": partial(_spike, at=0),
    "spike_last": partial(_spike, at=1),
    "offset": _offset,
    "flat": _flat,
    "aligned": _aligned,
    "masked_nan": _masked_nan,
    # No family uses the rest. They are for cases of your own, such as for a kernel in e4m3.
    **{f"equal_{n}": partial(_equal, value=float(n)) for n in ("200", "3e6", "1e7", "1e12")},
    "rising_steeply": partial(_slope, by=200),
    "falling_steeply": partial(_slope, by=-200),
    "nearly_flat": _nearly_flat,
    "faint": _faint,
}
