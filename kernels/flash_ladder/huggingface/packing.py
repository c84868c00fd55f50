"""Keep packed sequences apart, wherever `position_ids` or `cu_seq_lens_q` show them.

transformers puts them in the mask only if there is no cache and no `attention_mask`. Its
FlashAttention path reads them in each layer instead, and so does this module.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface.pattern import Pattern


def keep_apart(pattern: Pattern, starts: Tensor) -> Pattern | None:
    """Hide from each query the keys of other sequences. Return None if they are hidden already.

    `starts` is `(batch, tokens)`, and True where a token ends the sequence before it. The tokens
    are those of this forward pass, and the queries are the last of them. Cached keys belong to the
    first sequence.
    """
    _, queries, keys = pattern.shape
    if pattern.diagonal is None or not starts.shape[1] <= pattern.diagonal + queries <= keys:
        raise UnsupportedError("the queries are packed, but nothing says which keys are whose")
    stop = pattern.diagonal + queries
    sequence = pad(starts, (stop - starts.shape[1], keys - stop)).cumsum(1)
    seen = pattern.dense()
    apart = seen & (sequence[:, stop - queries : stop, None] == sequence[:, None])
    if torch.equal(apart, seen):
        return None
    if pattern.is_chunked:
        raise UnsupportedError(
            "chunked attention takes packed sequences only as position_ids, "
            "with use_cache=False and no attention_mask"
        )
    return replace(pattern, seen=apart)


def starts(pattern: Pattern, arguments: dict[str, Any]) -> Tensor | None:
    """Mark the tokens that end the sequence before them, or return None if no row is packed."""
    batch, queries, _ = pattern.shape
    positions = _text_positions(arguments.get("position_ids"), batch, queries)
    offsets, tokens = (
        arguments.get("cu_seq_lens_q"),
        queries if positions is None else positions.shape[1],
    )
    is_token = _is_token(pattern, tokens)
    if offsets is not None:
        found = _from_offsets(offsets.to(pattern.device), is_token)
    elif positions is not None and tokens > 1:
        found = _from_positions(positions.to(pattern.device), is_token)
    else:
        return None
    found &= is_token & (is_token.cumsum(1) > 1)
    return found if found.any() else None


def _text_positions(positions: Any, batch: int, queries: int) -> Tensor | None:
    """Return `position_ids` as `(batch, tokens)`, or None if they are not places in a text.

    Multimodal RoPE has three rows, for time, height and width, which restart within a sequence.
    To show packing, transformers puts the text's own positions before them as a fourth.
    """
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    fits = positions.ndim == 2 and len(positions) in (1, batch) and positions.shape[1] >= queries
    return positions.expand(batch, -1) if fits else None


def _is_token(pattern: Pattern, tokens: int) -> Tensor:
    """Say which of this forward pass's `tokens` are not padding."""
    batch, queries, keys = pattern.shape
    if pattern.is_token is not None:
        # A mask that does not say where its queries lie is taken to end with them.
        stop = keys if pattern.diagonal is None else pattern.diagonal + queries
        if tokens <= stop <= keys:
            return pattern.is_token[:, stop - tokens : stop].expand(batch, -1)
    return torch.ones(batch, tokens, dtype=torch.bool, device=pattern.device)


def _from_offsets(offsets: Tensor, is_token: Tensor) -> Tensor:
    """Find the starts in `cu_seq_lens_q`, which counts through the batch, with padding or not."""
    bounds, everything = offsets.tolist(), is_token.numel()
    totals = sorted({everything, int(is_token.sum())})
    if not bounds or bounds[0] != 0 or bounds != sorted(bounds) or bounds[-1] not in totals:
        raise ValueError(
            "cu_seq_lens_q must rise from 0 to the number of tokens, "
            f"{' or '.join(map(str, totals))}, but it is {offsets}"
        )
    counted = torch.ones_like(is_token) if bounds[-1] == everything else is_token
    index = counted.flatten().cumsum(0).view(counted.shape) - 1
    sequence = torch.bucketize(index, offsets.long(), right=True)
    return sequence != _previous(sequence, is_token)


def _from_positions(positions: Tensor, is_token: Tensor) -> Tensor:
    """Find the starts in `position_ids`: where they go back to 0, or to the row's first position.

    RoBERTa counts from 2, and gives padding a 1. Positions that merely jump start nothing. A first
    position that repeats is a sequence of one token only if the rest of the row counts up by ones,
    because the patches of an image may also share a position.
    """

    def anywhere(condition: Tensor) -> Tensor:
        return (condition & is_token).any(1, keepdim=True)

    step = positions - _previous(positions, is_token)
    first = positions.gather(1, is_token.int().argmax(1, keepdim=True))
    at_origin = positions == first.where(~anywhere(positions == 0), 0)
    falls = at_origin & (step < 0)
    counts_up = anywhere(step == 1) & ~anywhere(~at_origin & (step != 1) & (is_token.cumsum(1) > 1))
    return falls | (at_origin & counts_up & (anywhere(falls) | (first == 0)))


def _previous(values: Tensor, is_token: Tensor) -> Tensor:
    """Give each token the value of the token before it, passing over padding."""
    index = torch.arange(values.shape[1], device=values.device)
    latest = (index * is_token).cummax(1).values
    before = values.gather(1, pad(latest, (1, -1)))
    return before.where(is_token.cumsum(1) > 1, values)
