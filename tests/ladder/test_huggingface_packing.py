"""Sequences that are packed into one row must give what each gives alone."""

import pytest
import torch

from flash_ladder.huggingface import packing
from flash_ladder.huggingface.pattern import Pattern
from twin_models import assert_same, batch, counting, on_tokens, one_by_one, tiny, twins

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_thread_and_one_seed")


@pytest.mark.parametrize(
    "extras",
    [
        {"use_cache": False},
        {"use_cache": True},
        {"attention_mask": torch.ones(1, 10)},
        {"attention_mask": torch.ones(1, 1, 10, 10).tril().log(), "use_cache": False},
        {"cu_seq_lens_q": torch.tensor([0, 6, 7, 10]), "use_cache": True},
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_sequences_do_not_see_each_other(kind, extras):
    (ours, eager), tokens = twins(tiny(kind)), torch.randint(64, (1, 10))
    packed = ours(tokens, position_ids=counting(6, 1, 3), **extras).logits
    assert_same(packed, one_by_one(eager, tokens, [6, 1, 3]))


def test_packed_sequences_in_a_padded_batch_with_a_window():
    (ours, eager), inputs = twins(tiny("gemma2")), batch(["..xxxxxxxx", "xxxxxxx..."])
    positions = torch.tensor([[1, 1, 0, 1, 2, 3, 4, 5, 0, 1], [0, 0, 1, 2, 3, 4, 5, 0, 0, 0]])
    alone = one_by_one(eager, inputs["input_ids"][inputs["input_ids"] > 0][None], [6, 2, 1, 6])[0]
    assert_same(on_tokens(ours, inputs | {"position_ids": positions}), alone)
    for offsets in ([0, 8, 10, 11, 20], [0, 6, 8, 9, 15]):  # counting the padding, and not
        # RoPE depends only on distances, so the positions need not restart.
        assert_same(on_tokens(ours, inputs | {"cu_seq_lens_q": torch.tensor(offsets)}), alone)


def test_packed_sequences_after_cached_tokens():
    (ours, eager), tokens = twins(tiny("llama")), torch.randint(64, (1, 9))
    cache = transformers.StaticCache(config=ours.config, max_cache_len=12)
    ours(tokens[:, :3], cache=cache)
    packed = ours(tokens[:, 3:], position_ids=counting(5, 4)[:, 3:], cache=cache).logits
    assert_same(packed, one_by_one(eager, tokens, [5, 4])[:, 3:])


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "modernbert"])  # ModernBERT tells its layers nothing
def test_packed_sequences_stay_apart_when_layers_are_recomputed(kind, reentrant):
    (ours, eager), tokens = twins(tiny(kind, "AutoModel")), torch.randint(64, (1, 10))
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    weights = torch.randn(10, 32)
    (ours(tokens, torch.ones(1, 10), counting(6, 4))[0] * weights).mean().backward()
    (one_by_one(eager, tokens, [6, 4]) * weights).mean().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (ours, eager)))


@pytest.mark.parametrize(
    ("positions", "tokens", "starts"),
    [
        ([0, 1, 2, 0, 0, 1], "xxxxxx", [3, 4]),
        ([0, 0, 1, 2, 3, 4], "xxxxxx", [1]),
        ([7, 8, 9, 0, 1, 2], "xxxxxx", [3]),  # the first sequence was cut
        ([0, 1, 5, 0, 1, 2], "xxxxxx", [3]),
        ([2, 3, 2, 2, 3, 1], "xxxxx.", [2, 3]),  # RoBERTa, packed
        ([2, 3, 4, 1, 1, 1], "xxxxxx", []),  # RoBERTa's padding, with no mask
        ([1, 1, 1, 2, 3, 4], "xxxxxx", []),
        ([1, 1, 0, 1, 2, 3], "..xxxx", []),
        ([0, 0, 0, 1, 2, 3], "..xxxx", []),
        ([0, 1, 0, 0, 2, 3], "xx..xx", []),
        ([0, 1, 2, 0, 0, 0], "xxx...", []),
        ([0, 1, 2, 7, 8, 9], "xxxxxx", []),
        ([0, 0, 0, 0, 2, 3], "xxxxxx", []),  # the patches of an image share a time
        ([0, 0, 0, 0, 0, 0], "xxxxxx", []),
        ([[[0, 1, 0, 1, 2, 3]]] * 3, "xxxxxx", []),  # multimodal RoPE
        ([[[0, 1, 2, 3, 0, 1]]] + [[[0, 1, 0, 1, 0, 1]]] * 3, "xxxxxx", [4]),
    ],
)
def test_which_positions_are_packing(positions, tokens, starts):
    is_token = batch([tokens])["attention_mask"].bool()
    pattern = Pattern((1, 6, 6), torch.device("cpu"), is_token=is_token)
    found = packing.starts(pattern, {"position_ids": torch.atleast_2d(torch.tensor(positions))})
    assert ([] if found is None else found[0].nonzero().flatten().tolist()) == starts


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ({"cu_seq_lens_q": [0, 2, 5]}, "number of tokens, 6"),
        ({"cu_seq_lens_q": [0, 4, 2, 6]}, "must rise from 0"),
        ({"cu_seq_lens_q": [0, 2, 6], "cu_seq_lens_k": [0, 3, 6]}, "cu_seq_lens_k differs"),
    ],
)
def test_bad_offsets_are_refused(offsets, message):
    ours, _ = twins(tiny("llama"))
    with pytest.raises(ValueError, match=message):
        ours(torch.ones(1, 6).long(), **{name: torch.tensor(o) for name, o in offsets.items()})


@pytest.mark.parametrize("extras", [{"use_cache": False}, {"use_cache": True}])
def test_chunks_count_from_the_start_of_each_packed_sequence(extras):
    sizes = {"attention_chunk_size": 3, "intermediate_size_mlp": 32, "num_local_experts": 2}
    (ours, eager), tokens = twins(tiny("llama4_text", **sizes)), torch.randint(64, (1, 12))
    packed = ours(tokens, position_ids=counting(4, 8), **extras).logits
    assert_same(packed, one_by_one(eager, tokens, [4, 8]))
