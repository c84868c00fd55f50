"""Keep packed sequences apart, wherever `position_ids` or `cu_seq_lens_q` show them.

transformers puts them in the mask only if there is no cache and no `attention_mask`. Its
FlashAttention path reads them whatever else is given, and so does this module.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_ladder.errors import UnsupportedError
from flash_ladder.huggingface.pattern import Pattern, is_readable
from flash_ladder.huggingface.running import Given

_UNPLACED = "the queries are packed, but nothing says which keys are whose"


def keep_apart(pattern: Pattern, given: Given) -> Pattern | None:
    """Hide from each query the keys of other sequences. Return None if no row is packed.

    Cached keys belong to the first sequence.
    """
    found = starts(pattern, given)
    if found is None:
        return None
    keys, tokens, stop = pattern.shape[2], found.shape[1], pattern.stop
    if not isinstance(stop, Tensor) and not tokens <= stop <= keys:
        raise UnsupportedError(_UNPLACED)
    if pattern.chunk is not None and pattern.seen is not None:
        raise UnsupportedError("chunked attention with a further mask takes no packed sequences")
    offsets, offsets_k = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    if offsets is not None and offsets_k is not None and offsets is not offsets_k:
        are_equal = offsets.shape == offsets_k.shape and _holds((offsets == offsets_k).all())
        if not are_equal:
            raise UnsupportedError("cu_seq_lens_k differs from cu_seq_lens_q")

    key = pattern.indices(keys)
    found = pad(found, (1, 1))[:, (key - (stop - tokens) + 1).clamp(0, tokens + 1)]
    if pattern.places is not None:  # each sequence's chunks count from its own start
        latest = (key * found).cummax(1).values
        pattern = replace(pattern, places=(key - latest).where(latest > 0, pattern.places))
    return replace(pattern, starts=found if pattern.starts is None else found | pattern.starts)


def may_show(given: Given, shape: tuple[int, int, int]) -> bool:
    """Say, without reading them, whether these arguments could show packed sequences."""
    positions = _text_positions(given.get("position_ids"), *shape[:2])
    return "cu_seq_lens_q" in given or (positions is not None and positions.shape[1] > 1)


def starts(pattern: Pattern, given: Given) -> Tensor | None:
    """Mark the tokens that end the sequence before them, or return None if no row is packed.

    The tokens are those of this forward pass, and the queries are the last of them. In a graph,
    any row may be packed.
    """
    batch, queries, _ = pattern.shape
    positions = _text_positions(given.get("position_ids"), batch, queries)
    tokens = queries if positions is None else positions.shape[1]
    if tokens == 1 or not may_show(given, pattern.shape):
        return None
    is_token = _is_token(pattern, tokens)
    if "cu_seq_lens_q" in given:
        found = _from_offsets(given["cu_seq_lens_q"].to(pattern.device), is_token)
    else:
        assert positions is not None
        found = _from_positions(positions.to(pattern.device), is_token)
    found = found & is_token & (is_token.cumsum(1) > 1)
    return None if shows_none(found) else found


def shows_none(found: Tensor) -> bool:
    """Say whether the host can tell that no token is marked."""
    return is_readable() and not found.any()


def refuse_any(pattern: Pattern, given: Given) -> None:
    """Refuse packed sequences in a layer that could not keep them apart."""
    if (found := starts(pattern, given)) is not None and not _holds(~found.any()):
        raise UnsupportedError(_UNPLACED)


def _holds(condition: Tensor) -> bool:
    """Read a check of the caller's arguments. A graph cannot, so there it becomes an assertion."""
    if torch.compiler.is_compiling():
        assert condition, "bad cu_seq_lens or position_ids: run without torch.compile to see why"
        return True
    return bool(condition)


def _text_positions(positions: Any, batch: int, queries: int) -> Tensor | None:
    """Return `position_ids` as `(batch, tokens)`, or None if they are not places in a text.

    Multimodal RoPE has three rows, for time, height and width, which restart within a sequence.
    To show packing, transformers puts the text's own positions before them as a fourth.
    """
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and positions.shape[0] == 4:
        positions = positions[0]
    if positions.ndim != 2 or positions.shape[1] < queries:
        return None
    rows = positions.shape[0]
    return positions.expand(batch, -1) if rows == 1 or rows == batch else None


def _is_token(pattern: Pattern, tokens: int) -> Tensor:
    """Say which of this forward pass's `tokens` are not padding."""
    (batch, _, keys), stop = pattern.shape, pattern.stop
    if pattern.is_token is not None and (isinstance(stop, Tensor) or tokens <= stop <= keys):
        return pattern.is_token[:, (pattern.indices(tokens) + stop - tokens).clamp(0, keys - 1)]
    return torch.ones(batch, tokens, dtype=torch.bool, device=pattern.device)


def _from_offsets(offsets: Tensor, is_token: Tensor) -> Tensor:
    """Find the starts in `cu_seq_lens_q`, which counts through the batch, with padding or not."""
    counts_padding, counts_tokens = offsets[-1:] == is_token.numel(), offsets[-1:] == is_token.sum()
    rises = (offsets[:1] == 0).all() & (offsets.diff() >= 0).all()
    if not _holds(rises & (counts_padding | counts_tokens).any()):
        totals = sorted({is_token.numel(), int(is_token.sum())})
        raise ValueError(
            "cu_seq_lens_q must rise from 0 to the number of tokens, "
            f"{' or '.join(map(str, totals))}, but it is {offsets}"
        )
    counted = is_token | counts_padding
    index = counted.flatten().cumsum(0).view(counted.shape) - 1
    sequence = torch.bucketize(index, offsets.long(), right=True)
    return sequence != previous(sequence, is_token)


def _from_positions(positions: Tensor, is_token: Tensor) -> Tensor:
    """Find the starts in `position_ids`: where they go back to 0, or to the row's first position.

    RoBERTa counts from 2, and gives padding a 1. Positions that merely jump start nothing. A first
    position that repeats is a sequence of one token only if the rest of the row counts up by ones,
    because the patches of an image may also share a position.
    """

    def anywhere(condition: Tensor) -> Tensor:
        return (condition & is_token).any(1, keepdim=True)

    step = positions - previous(positions, is_token)
    first = positions.gather(1, is_token.int().argmax(1, keepdim=True))
    at_origin = positions == first.where(~anywhere(positions == 0), 0)
    falls = at_origin & (step < 0)
    counts_up = anywhere(step == 1) & ~anywhere(~at_origin & (step != 1) & (is_token.cumsum(1) > 1))
    return falls | (at_origin & counts_up & (anywhere(falls) | (first == 0)))


def previous(values: Tensor, is_token: Tensor) -> Tensor:
    """Give each token the value of the token before it, passing over padding."""
    index = torch.arange(values.shape[1], device=values.device)
    latest = (index * is_token).cummax(1).values
    before = values.gather(1, pad(latest, (1, -1)))
    return before.where(is_token.cumsum(1) > 1, values)
