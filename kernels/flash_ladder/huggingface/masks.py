"""The mask function that transformers calls, once in a forward for each kind of layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_ladder.huggingface import mask_function, refusals, running
from flash_ladder.huggingface.lazy_mask import LazyMask
from flash_ladder.huggingface.mask_function import Rule
from flash_ladder.huggingface.pattern import Pattern, is_readable
from flash_ladder.huggingface.prepared import Prepared


def make(
    *, config: Any = None, dtype: torch.dtype = torch.float32, **arguments: Any
) -> Tensor | None:
    """Build a model's mask from the arguments that transformers gives every mask function."""
    refusals.check_config(config)
    pattern = _pattern(config, arguments)
    is_skipped = _eager_gets_none(pattern, arguments)
    if is_skipped:
        pattern = Pattern(pattern.shape, pattern.device, pattern.diagonal)
    prepared = Prepared.of(pattern, dtype, running.given())
    return None if is_skipped and not prepared.is_packed else LazyMask.of(prepared)


def _eager_gets_none(pattern: Pattern, arguments: dict[str, Any]) -> bool:
    """Say whether eager attention would get no mask, which is so in an encoder with no padding."""
    local_size = arguments.get("local_size")
    if not arguments.get("allow_is_bidirectional_skip"):
        return False
    if local_size is not None and pattern.shape[2] >= local_size:
        return False
    return pattern.is_token is None or (is_readable() and bool(pattern.is_token.all()))


def _pattern(config: Any, arguments: dict[str, Any]) -> Pattern:
    # Dynamo in torch 2.11 cannot import from transformers itself, which is a lazy module.
    from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

    shape = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    (batch, _, keys), first_key = shape, arguments.get("kv_offset", 0)
    is_token = prepare_padding_mask(arguments.get("attention_mask"), keys, first_key)
    if is_token is not None and (first_key or is_token.shape != (batch, keys)):
        is_token = is_token[:batch, first_key : first_key + keys].expand(batch, keys)
    is_token = None if is_token is None else is_token.bool()
    # This makes a new tensor of a static cache's length, which the first layer adds to in place.
    diagonal = arguments.get("q_offset", 0) - first_key
    device = torch.device(arguments.get("device", "cpu"))
    pattern = Pattern(shape, device, diagonal, is_token=is_token)

    function = arguments.get("mask_function", causal_mask_function)
    rule = Rule(rights=[0]) if function is causal_mask_function else mask_function.read(function)
    if rule is not None:
        # transformers forbids the skip in a step that it may compile. With the diagonal on the
        # device, all steps of a sliding cache take the same kind of route, and share a graph.
        is_step = shape[1] == 1 and not arguments.get("allow_is_causal_skip", True)
        if is_step and rule.rights == [0] and isinstance(diagonal, int) and 0 <= diagonal < keys:
            pattern = replace(pattern, diagonal=torch.full((), diagonal, device=device))
        return _following(rule, pattern, first_key)
    arguments = arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    seen = sdpa_mask(**arguments)
    assert seen is not None
    chunk = getattr(config, "attention_chunk_size", None)
    is_chunked = chunk is not None and chunk == arguments.get("local_size")
    return replace(pattern, seen=seen[:, 0], chunk=chunk if is_chunked else None)


def _following(rule: Rule, pattern: Pattern, first_key: int) -> Pattern:
    """Add the rule's conditions to a pattern that has only its padding."""
    keys, (left, right) = pattern.shape[2], rule.window
    if left is not None and not isinstance(pattern.stop, Tensor) and left >= pattern.stop - 1:
        left = None  # it reaches the first key from every query
    pattern = replace(pattern, window=(left, right))
    if rule.sequences:
        pattern = replace(pattern, starts=_starts(rule.sequences[0]))
    if rule.chunks:
        (size, origin), positions = rule.chunks[0], rule.positions[0]
        places = pattern.indices(keys) + first_key if positions is None else positions
        pattern = replace(pattern, chunk=size, places=places - origin[:, None])
    return pattern


def _starts(sequences: Tensor) -> Tensor | None:
    """Mark where transformers' numbering of the packed sequences changes.

    In a graph it numbers them whether or not there are several. If the model was left to make its
    own positions there are not, so the graph only asserts that, and keeps the plain route.
    """
    starts, given = pad(sequences.diff() != 0, (1, 0)), running.given()
    if torch.compiler.is_dynamo_compiling() and given is not None and "position_ids" not in given:
        assert ~starts.any(), "the model packs sequences itself, so it cannot be compiled"
        return None
    return starts
