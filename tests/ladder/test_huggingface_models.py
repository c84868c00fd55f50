"""Models must give what transformers' own eager attention gives."""

import copy
import subprocess
import sys

import pytest
import torch

import flash_ladder
import flash_oracle
from flash_ladder import UnsupportedError, huggingface
from twin_models import (
    DECODERS,
    OPEN_MODELS,
    PADDING,
    assert_same,
    batch,
    counting,
    generated,
    on_tokens,
    one_by_one,
    tiny,
    trained_and_generated,
    twins,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_thread_and_one_seed")


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is the city of", "Hello"]
    return *twins(model), lambda side: tokenizer(
        texts, padding=True, padding_side=side, return_tensors="pt"
    )


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_a_pretrained_model(distilgpt2, side):
    ours, eager, encode = distilgpt2
    assert_same(on_tokens(ours, encode(side)), on_tokens(eager, encode(side)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pretrained_model_generates(distilgpt2, cache):
    ours, eager, encode = distilgpt2
    inputs = encode("left")
    assert_same(generated(ours, inputs, cache_implementation=cache), generated(eager, inputs))


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("kind", DECODERS)
def test_logits_and_gradients(kind, padding):
    inputs, results = batch(PADDING[padding]), []
    for model in twins(tiny(kind)):
        logits = on_tokens(model.train(), inputs)
        logits.square().mean().backward()
        results.append([logits, {name: p.grad for name, p in model.named_parameters()}])
    assert_same(*results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, padding, cache):
    (ours, eager), inputs = twins(tiny(kind)), batch(PADDING[padding])
    assert_same(generated(ours, inputs, cache_implementation=cache), generated(eager, inputs))


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("llama", PADDING["none"]),
        ("mistral", PADDING["left"]),
        ("mistral", ["xxxxxxxxx", "xxxxxx..."]),
        ("llama", ["xxxx..xxx", ".x.xx.xx."]),
    ],
)
def test_a_prompt_in_two_chunks(kind, rows):
    (ours, eager), inputs = twins(tiny(kind)), batch(rows)
    (first, second), mask = inputs["input_ids"].split([4, 5], 1), inputs["attention_mask"]
    cache = transformers.DynamicCache(config=ours.config)
    chunks = [ours(first, mask[:, :4], cache=cache).logits, ours(second, mask, cache=cache).logits]
    assert_same(torch.cat(chunks, 1)[mask.bool()], on_tokens(eager, inputs))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_layers_that_share_keys_and_get_only_the_last_queries(padding):
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"vocab_size_per_layer_input": 64, "global_head_dim": 8, "sliding_window": 4}
    model = tiny(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, **sizes
    )
    (ours, eager), inputs = twins(model), batch(PADDING[padding])
    assert_same(ours(**inputs, logits_to_keep=3).logits, eager(**inputs).logits[:, -3:])
    assert_same(generated(ours, inputs, cache_implementation="static"), generated(eager, inputs))
    tokens = torch.randint(64, (1, 9))
    packed = ours(tokens, position_ids=counting(7, 2), logits_to_keep=4).logits
    assert_same(packed, one_by_one(eager, tokens, [7, 2])[:, -4:])


@pytest.mark.parametrize("flag", [False, True])
def test_a_model_can_ask_for_determinism_but_not_turn_it_off(flag, monkeypatch):
    asked = set()

    def attention(q, k, v, deterministic=None, **options):
        asked.add(deterministic)
        return flash_oracle.attention(q, k, v, **options)

    model = tiny("modernbert", "AutoModel", deterministic_flash_attn=flag)
    monkeypatch.setattr(flash_ladder.api, "attention", attention)
    for oracle in (False, True):
        twins(model, oracle)[0](torch.ones(1, 3).long())
    assert asked == {flag or None}


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize(
    ("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 4})]
)
def test_encoders(kind, changes, padding):
    (ours, eager), inputs = twins(tiny(kind, "AutoModel", **changes)), batch(PADDING[padding])
    assert_same(on_tokens(ours, inputs), on_tokens(eager, inputs))


@pytest.mark.parametrize("padding", ["none", "right"])
def test_cross_attention(padding):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.BartConfig(vocab_size=64, d_model=32, init_std=0.3, **both)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    (ours, eager), inputs = twins(model), batch(PADDING[padding])
    target = {"decoder_input_ids": torch.randint(64, (2, 9))}  # as long as the source
    assert_same(ours(**inputs, **target).logits, eager(**inputs, **target).logits)
    assert_same(generated(ours, inputs), generated(eager, inputs))


@pytest.mark.parametrize("padding", PADDING)
def test_a_position_bias(padding):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    ours, eager = (
        transformers.AutoModelForSeq2SeqLM.from_config(copy.copy(config), attn_implementation=name)
        for name in (huggingface.register(oracle=True), "eager")
    )
    ours.load_state_dict(eager.state_dict())
    inputs, target = batch(PADDING[padding]), {"decoder_input_ids": torch.randint(64, (2, 5))}
    results = []
    for model in (ours.eval(), eager.eval()):
        logits = model(**inputs, **target).logits
        logits.square().mean().backward()
        results.append(
            [logits, *(each.grad for each in model.parameters()), generated(model, inputs)]
        )
    assert_same(*results)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_compiled_model(padding):
    (ours, eager), inputs = twins(tiny("llama", num_hidden_layers=1)), batch(PADDING[padding])
    assert_same(on_tokens(torch.compile(ours, backend="eager"), inputs), on_tokens(eager, inputs))


def test_what_cannot_be_expressed_is_refused():
    name, tokens = huggingface.register(oracle=True), torch.ones(1, 3).long()
    for kind in ("llama", "gpt2"):
        with pytest.raises(UnsupportedError, match="output_attentions"):
            tiny(kind, implementation=name).eval()(tokens, output_attentions=True)
    for kind in ("bloom", "trocr", "git", "gpt_neo"):
        with pytest.raises(UnsupportedError, match="attention code of its own"):
            tiny(kind, implementation=name, attention_types=[[["global"], 2]]).eval()(tokens)


def test_transformers_is_not_imported_until_it_is_needed():
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "from flash_ladder import huggingface; huggingface.register()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith("install flash-ladder[transformers]")


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", OPEN_MODELS)
def test_models_with_wide_or_latent_heads(kind, padding):
    models, inputs = twins(tiny(kind, **OPEN_MODELS[kind])), batch(PADDING[padding])
    for ours, eager in zip(*(trained_and_generated(each, inputs) for each in models), strict=True):
        assert (ours - eager).norm() < 1e-3 * eager.norm()
