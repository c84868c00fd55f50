"""A pattern says what transformers' mask says, and its route does what the pattern says."""

import itertools
import random
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import flash_oracle
from flash_ladder.huggingface import mask_function, masks, routing
from flash_ladder.huggingface.pattern import Pattern

transformers = pytest.importorskip("transformers")
masking = transformers.masking_utils

CPU = torch.device("cpu")


def drawn(*rows):
    return torch.tensor([[c == "x" for c in row] for row in rows])


def random_pattern(rng):
    queries, keys = rng.choice([(1, 5), (3, 5), (5, 5), (5, 5), (5, 3)])
    diagonal = rng.choice([0, 0, keys - queries, rng.randint(0, max(keys - queries, 0))])
    fields = {"window": rng.choice([(None, None), (None, 0), (None, 0), (1, 0), (0, 0), (1, 1)])}
    if 0 <= diagonal <= keys - queries and rng.random() < 0.2:  # a static cache
        diagonal = torch.tensor(diagonal)
    rows = rng.choice(
        [
            None,
            ["x" * keys] * 2,
            [("x" * rng.randint(0, keys)).ljust(keys, ".") for _ in range(2)],
            [("x" * rng.randint(0, keys)).rjust(keys, ".") for _ in range(2)],
            [("x" * rng.randint(0, keys)).rjust(keys, ".") for _ in range(2)],
            [rng.choices("xx.", k=keys) for _ in range(2)],
        ]
    )
    if 0 <= diagonal <= keys - queries and rng.random() < 0.4:
        fields["starts"] = drawn(*(rng.choices("x..", k=keys) for _ in range(2)))
    if 0 <= diagonal <= keys - queries and rng.random() < 0.1:
        fields |= {"chunk": 2, "places": torch.arange(keys) - torch.tensor([[0], [1]])}
    return Pattern((2, queries, keys), CPU, diagonal, is_token=rows and drawn(*rows), **fields)


def as_eager_attention(seen, q, k, v, sink):
    k, v = (each.repeat_interleave(2, dim=2) for each in (k, v))
    S = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5
    S = S.where(seen[:, None], -1e300)
    if sink is not None:
        S = torch.cat([S, sink[:, None, None].expand(*S.shape[:3], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", S.softmax(-1)[..., : k.shape[1]], v)


@pytest.mark.parametrize("is_readable", [True, False])
def test_every_route_gives_what_its_pattern_says(is_readable, monkeypatch):
    monkeypatch.setattr(routing, "is_readable", lambda: is_readable)
    rng, kinds = random.Random(0), Counter()
    torch.manual_seed(0)
    for _ in range(500):
        pattern = random_pattern(rng)
        _, queries, keys = pattern.shape
        q = torch.randn(2, queries, 4, 8, dtype=torch.float64)
        k, v = torch.randn(2, 2, 2, keys, 8, dtype=torch.float64).transpose(2, 3)  # as in a cache
        if rng.random() < 0.3:
            k, v = k.contiguous(), v.contiguous()
        sink = rng.choice([None, torch.randn(4, dtype=torch.float64)])
        route = routing.choose(pattern, torch.float64)
        for mode in (torch.enable_grad, torch.no_grad):  # the second may read the cache as pages
            out = mode()(route.attend)(flash_oracle.attention, q, k, v, sink=sink)
            assert_close(out, as_eager_attention(pattern.dense(), q, k, v, sink), msg=repr(pattern))
        kinds[type(route).__name__, "bias" in route.options] += 1
    assert len(kinds) == 4 + is_readable, kinds


@pytest.mark.parametrize(
    ("rows", "kind", "tables"),
    [
        (["xxxx", "xxxx"], "Route", set()),
        (["xxxx", "xx.."], "Route", {"seqused_k"}),
        (["xxxx", "..xx"], "LeftPadded", set()),
        (["xxxx", "x.xx"], "Route", {"bias"}),
    ],
)
def test_only_unusual_padding_needs_a_bias(rows, kind, tables):
    route = routing.choose(Pattern((2, 4, 4), CPU, 0, (None, 0), drawn(*rows)), torch.float32)
    assert type(route).__name__ == kind
    assert {name for name, each in route.options.items() if torch.is_tensor(each)} == tables


POSITIONS = torch.tensor([[2, 3, 4, 5, 0, 1], [0, 1, 2, 3, 4, 9]])
BLOCKS = torch.tensor([[-1, 0, 0, -1, 1, 1]] * 2)
KNOWN = {
    "causal": masking.causal_mask_function,
    "bidirectional": masking.bidirectional_mask_function,
    "sliding": masking.sliding_window_causal_mask_function(3),
    "local": masking.sliding_window_bidirectional_mask_function(1),
    "chunked": masking.chunked_causal_mask_function(3, torch.tensor([0, 1])),
    "two windows": masking.and_masks(*map(masking.sliding_window_causal_mask_function, (2, 4))),
}
OTHERS = {
    "images": masking.or_masks(KNOWN["causal"], masking.blockwise_overlay(BLOCKS)),
    "scattered sequences": masking.packed_sequence_mask_function(BLOCKS),
    "other positions": masking.remap_positions_for_packed_sequence(KNOWN["causal"], POSITIONS),
    "future": lambda b, h, q, kv: q <= kv,
    "strict": lambda b, h, q, kv: kv <= q - 1,
    "strided": lambda b, h, q, kv: (q - kv) % 2 == 0,
    "a torch function": lambda b, h, q, kv: torch.logical_or(kv <= q, kv == 5),
    "a tensor": lambda b, h, q, kv: kv > q - torch.tensor(2),
}


def packed(function):
    sequences = masking.find_packed_sequence_indices(POSITIONS)
    return masking.and_masks(
        masking.remap_positions_for_packed_sequence(function, POSITIONS),
        masking.packed_sequence_mask_function(sequences),
    )


def assert_is_eager_attentions(function, queries=6, keys=6, first_query=0, first_key=0):
    arguments = {"batch_size": 2, "q_length": queries, "kv_length": keys, "mask_function": function}
    arguments |= {"q_offset": first_query, "kv_offset": first_key}
    for is_token in (None, drawn("xxxxx.", ".xx.xx")):
        ours = masks.make(config=transformers.LlamaConfig(), attention_mask=is_token, **arguments)
        assert torch.equal(ours, masking.eager_mask(attention_mask=is_token, **arguments))


@pytest.mark.parametrize("name", KNOWN)
def test_transformers_own_mask_functions_are_understood(name):
    for function in (KNOWN[name], packed(KNOWN[name])):
        assert mask_function.read(function) is not None
        assert_is_eager_attentions(function)
    for queries, first_query in itertools.product((1, 2), (4, torch.tensor(4))):
        assert_is_eager_attentions(KNOWN[name], queries, 8, first_query)  # a static cache
        assert_is_eager_attentions(KNOWN[name], queries, 2 + queries, first_query, first_key=2)


def test_text_with_no_images_is_plain_causal():
    no_images = masking.blockwise_overlay(torch.full((2, 6), -1))
    assert mask_function.read(masking.or_masks(KNOWN["causal"], no_images)).window == (None, 0)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_mask_function_is_evaluated(name):
    assert mask_function.read(OTHERS[name]) is None
    assert_is_eager_attentions(OTHERS[name])
