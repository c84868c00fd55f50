"""A mask, whether ours or the caller's, must act as it does in eager attention."""

import pytest
import torch

from flash_ladder import UnsupportedError, huggingface
from twin_models import PADDING, assert_same, batch, counting, tiny, twins

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_thread_and_one_seed")


def test_a_layer_with_no_mask_sees_every_key_unless_it_is_marked_causal():
    attend = transformers.AttentionInterface()[huggingface.register(oracle=True)]
    layer, (q, k, v) = torch.nn.Module(), torch.randn(3, 1, 2, 5, 8)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    assert_same(attend(layer, q, k, v, None)[0], wanted)
    layer.is_causal = True
    with pytest.raises(UnsupportedError, match="marked causal, but the model gave it no mask"):
        attend(layer, q, k, v, None)


def test_queries_that_see_nothing_get_what_eager_attention_gives_them():
    (ours, eager), inputs = twins(tiny("llama")), batch(PADDING["left"])
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


OWN_MASKS = {
    "band": torch.ones(1, 1, 6, 6).tril(1).triu(-2).log(),
    "no band": torch.eye(6).flip(0)[None, None].log(),
    "bias": torch.arange(36.0).view(1, 1, 6, 6).sin(),
    "by head": torch.stack([torch.ones(6, 6).tril(n) for n in range(4)])[None].log(),
    "by key": torch.tensor([0, -1e9, 0, 0, -1e4, 0]).view(1, 1, 1, 6),
    "a row hidden": torch.ones(1, 1, 6, 6).triu() * torch.finfo().min,
}


@pytest.mark.parametrize("name", OWN_MASKS)
def test_a_callers_own_mask_is_followed(name):
    (ours, eager), tokens, mask = twins(tiny("llama")), torch.randint(64, (2, 6)), OWN_MASKS[name]
    wanted = eager(tokens, mask).logits
    assert_same(ours(tokens, mask).logits, wanted)
    if name != "bias":
        assert_same(ours(tokens, mask == 0).logits, wanted)


def test_a_callers_mask_that_knows_of_the_restarts_has_the_last_word():
    """Two contexts share their positions and do not see each other. The question sees both."""
    (ours, eager), tokens = twins(tiny("llama")), torch.randint(64, (1, 8))
    mask = torch.ones(1, 1, 8, 8).tril()
    mask[..., 3:6, :3] = 0
    inputs = {"attention_mask": mask.log(), "position_ids": counting(3, 5)}
    assert_same(ours(tokens, **inputs).logits, eager(tokens, **inputs).logits)


def test_a_mask_that_the_model_writes_to_is_followed():
    (ours, eager), inputs = twins(tiny("llama")), batch(PADDING["left"])
    embeddings = torch.empty(2, 9, 0)
    make = transformers.masking_utils.create_causal_mask
    mask = make(ours.config, embeddings, inputs["attention_mask"], None).fill_(0)
    tokens = inputs["input_ids"]
    assert_same(ours(tokens, mask).logits, eager(tokens, torch.zeros(mask.shape)).logits)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_mask_acts_as_eager_attentions(padding):
    make, is_token = transformers.masking_utils.create_causal_mask, batch(PADDING[padding])
    for use in (
        lambda mask: torch.ones(9) + mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: mask[:, :, -4:, :].clone(),
        lambda mask: mask[:, :, 2:5, :7],
        lambda mask: mask.to(torch.float64),
        lambda mask: torch.add(torch.ones(9), other=mask.contiguous().to("cpu")),
    ):
        ours, eager = (
            make(model.config, torch.empty(2, 9, 0), is_token["attention_mask"], None)
            for model in twins(tiny("llama", num_hidden_layers=0))
        )
        assert torch.equal(use(ours), use(eager))


def test_a_mask_moves_to_another_device_without_being_stored():
    (ours, _), is_token = twins(tiny("llama")), batch(PADDING["left"])["attention_mask"]
    make = transformers.masking_utils.create_causal_mask
    mask = make(ours.config, torch.empty(2, 9, 0), is_token, None)
    moved = mask.to("meta")
    assert mask.stored is moved.stored is None
    assert all(each.is_meta for each in (moved, moved.prepared.route.first, moved + 1))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 1, 3, 3).long(), "not bools or floats"),
        (torch.zeros(1, 1, 3, 2), r"\(batch, queries, keys\) is \(1, 3, 3\)"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    ours, _ = twins(tiny("llama"))
    with pytest.raises(ValueError, match=message):
        ours(torch.ones(1, 3).long(), mask)
