"""Pick the call to `attention` that follows a pattern exactly.

    no padding                        a window
    padding on the right              and seqused_k
    padding on the left               and cu_seqlens_k, which skips it
    packed sequences, or chunks       and cu_seqlens_q
    any other padding                 and a bias of one number for each key
    anything else                     a bias of one number for each pair

Telling the kinds of padding apart takes one read of the device. A graph cannot branch on that, so
there all padding is "any other".
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_ladder.huggingface.pattern import UNBOUNDED, Pattern, is_readable
from flash_ladder.huggingface.routes import LeftPadded, Packed, Route


def choose(pattern: Pattern, dtype: torch.dtype) -> Route:
    """Return the quickest route. `dtype` is that of its bias, if it needs one."""
    _, queries, keys = pattern.shape
    borders = pattern.borders()
    is_band = borders is None and pattern.seen is None
    if queries == 1 and is_readable() and not (is_band and pattern.is_token is None):
        if is_band and pattern.window in (UNBOUNDED, (None, 0)):
            return _padded(pattern, dtype)
        # Whatever hides a key from a lone query may as well be padding.
        is_seen = pattern.dense()[:, 0]
        return _padded(
            Pattern(pattern.shape, pattern.device, pattern.diagonal, is_token=is_seen), dtype
        )
    if is_band and pattern.is_token is not None and is_readable() and _band(pattern) is not None:
        return _padded(pattern, dtype)
    is_square = queries == keys and _starts_together(pattern)
    if borders is not None and pattern.seen is None and is_square:
        return _packed(pattern, borders, dtype)
    return in_place(pattern, dtype)


def in_place(pattern: Pattern, dtype: torch.dtype) -> Route:
    """Return a route that keeps the batch's shape, and is right whatever the tensors hold."""
    band = _band(pattern)
    if band is None or pattern.seen is not None or pattern.borders() is not None:
        return Route({"bias": bias_of(pattern.dense()[:, None], dtype)}, may_see_nothing=True)
    if pattern.is_token is None:
        return Route(band)
    bias = bias_of(pattern.is_token[:, None, None], dtype)
    return Route(band | {"bias": bias}, may_see_nothing=True)


def bias_of(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `seen` is True, and -inf elsewhere."""
    return seen.new_zeros((), dtype=dtype).where(seen, -math.inf)


def _starts_together(pattern: Pattern) -> bool:
    """Say whether the host knows that the first query is the first key."""
    return not isinstance(pattern.diagonal, Tensor) and pattern.diagonal == 0


def _band(pattern: Pattern) -> dict[str, Any] | None:
    """Return the options that put the window on the pattern's diagonal, or None if none can."""
    (batch, _, keys), window, stop = pattern.shape, pattern.window, pattern.stop
    if window == UNBOUNDED:
        return {}
    # The plain causal mask is asked for by name, since every stage takes that.
    band: dict[str, Any] = {"causal": True} if window == (None, 0) else {"window": window}
    if isinstance(stop, Tensor):
        return band | {"seqused_k": stop.int().repeat(batch)} if window[1] == 0 else None
    if stop == keys and pattern.diagonal >= 0:
        return band
    if pattern.diagonal == 0 and stop < keys:
        return band | {"align": "top_left"}
    if window[1] == 0 and pattern.diagonal > 0 and stop < keys:
        used = torch.full((batch,), stop, dtype=torch.int32, device=pattern.device)
        return band | {"seqused_k": used}
    return None


def _padded(pattern: Pattern, dtype: torch.dtype) -> Route:
    """Read where the padding lies, and give it to the kernels as lengths if that can be done."""
    assert pattern.is_token is not None
    (_, queries, keys), (left, right) = pattern.shape, pattern.window
    # A decoding step is bound by the host, and Python's bytes take less of it than launches.
    stop, marks = int(pattern.diagonal) + queries, pattern.is_token.numpy(force=True)
    rows = [row.tobytes() for row in marks[:, : max(stop, 0) if right == 0 else keys]]
    before, tokens = [max(row.find(1), 0) for row in rows], [row.count(1) for row in rows]
    ends = [row.rfind(1) + 1 for row in rows]
    most_on_left, fewest = max(before), min(tokens)

    if any(a + n != end for a, n, end in zip(before, tokens, ends, strict=True)):  # holes
        return in_place(pattern, dtype)
    # A static cache keeps its table even when it is full, or its last step would compile anew.
    if fewest == keys and not isinstance(pattern.diagonal, Tensor):
        return in_place(replace(pattern, is_token=None), dtype)
    first, count = torch.tensor([before, tokens], dtype=torch.int32, device=pattern.device).unbind()
    sees_every_token = left is None and (right is None or (right == 0 and queries == 1))
    window = {"window": UNBOUNDED if sees_every_token else pattern.window}
    if sees_every_token or set(ends) == {stop}:
        may_see_nothing = fewest < (1 if right is None else queries - right) or fewest == 0
        if most_on_left:
            return LeftPadded(window, may_see_nothing, first=first, count=count)
        return Route(window | {"seqused_k": count}, may_see_nothing)
    if _starts_together(pattern) and not most_on_left:
        may_see_nothing = fewest == 0 or (left is not None and fewest + left < queries)
        return Route(window | {"seqused_k": count, "align": "top_left"}, may_see_nothing)
    return in_place(pattern, dtype)


def _packed(pattern: Pattern, borders: Tensor, dtype: torch.dtype) -> Route:
    """Cut the batch at its borders. Counting them waits for the GPU, in a graph too."""
    is_token, key = pattern.is_token, pattern.indices(pattern.shape[2])
    borders = borders | (key == 0)
    if is_token is not None and pattern.window[1] == 0:  # padding on the left sees nothing
        borders = borders | (is_token & (is_token.cumsum(1) == 1))
    within = borders.flatten()[1:].nonzero()[:, 0].int() + 1
    offsets = pad(pad(within, (1, 0)), (0, 1), value=borders.numel())
    options = {"window": pattern.window, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    if is_token is None:
        return Packed(options)

    if is_readable():
        follows_padding = is_token[:, 1:] & ~is_token[:, :-1] & ~borders[:, 1:]
        has_holes, has_padding = torch.stack([follows_padding.any(), ~is_token.all()]).tolist()
        if not has_padding:
            return Packed(options)
        if not has_holes:
            used = pad(is_token.flatten().cumsum(0), (1, 0))[offsets].diff().int()
            return Packed(options | {"seqused_k": used, "align": "top_left"}, may_see_nothing=True)
    # A packed call's bias has a row for each sequence. A graph must know whether there is only one
    # row, which would broadcast, so an empty sequence makes that at least two.
    offsets = pad(offsets, (1, 0))
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    by_sequence = pad(is_token.flatten(), (0, key.shape[0]))[offsets[:-1, None] + key]
    bias = bias_of(by_sequence[:, None, None], dtype)
    return Packed(options | {"bias": bias}, may_see_nothing=True)
