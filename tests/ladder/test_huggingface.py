"""Models must give what transformers' own eager attention gives."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import flash_ladder
import flash_oracle
from flash_ladder import UnsupportedError, huggingface
from flash_ladder.huggingface import packing
from flash_ladder.huggingface.pattern import Pattern

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # scores far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks
}
PADDING = {
    "none": ["xxxxxxxxx", "xxxxxxxxx"],
    "left": ["xxxxxxxxx", "......xxx"],
    "right": ["xxxxxxx..", "xx......."],
    "both": ["..xxxxxx.", ".xxx....."],
}


@pytest.fixture(autouse=True)
def _one_thread_and_one_seed():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def twins(eager, oracle=True):
    ours = copy.deepcopy(eager.eval())
    ours.set_attn_implementation(name := huggingface.register(oracle=oracle))
    assert ours.config._attn_implementation == name
    return ours, eager


def tiny(kind, auto="AutoModelForCausalLM", implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(kind, **TINY | DECODERS.get(kind, {}) | changes)
    return getattr(transformers, auto).from_config(config, attn_implementation=implementation)


def batch(rows, device="cpu"):
    mask = torch.tensor([[int(c == "x") for c in row] for row in rows], device=device)
    return {"input_ids": torch.randint_like(mask, 1, 64) * mask, "attention_mask": mask}


def on_tokens(model, inputs):
    return model(**inputs)[0][inputs["attention_mask"].bool()]


def generated(model, inputs, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True}
    return torch.stack(model.generate(**inputs, **options, return_dict_in_generate=True).logits)


def assert_same(ours, eager):
    """Eager attention works in fp32 and the oracle in float64."""
    assert_close(ours, eager, rtol=1e-4, atol=1e-4)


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


def counting(*lengths, start=0):
    return torch.cat([torch.arange(n) + start for n in lengths])[None]


def one_by_one(eager, tokens, lengths):
    return torch.cat([eager(part)[0] for part in tokens.split(lengths, 1)], 1)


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


@pytest.mark.parametrize("extras", [{"use_cache": False}, {"use_cache": True}])
def test_chunks_count_from_the_start_of_each_packed_sequence(extras):
    sizes = {"attention_chunk_size": 3, "intermediate_size_mlp": 32, "num_local_experts": 2}
    (ours, eager), tokens = twins(tiny("llama4_text", **sizes)), torch.randint(64, (1, 12))
    packed = ours(tokens, position_ids=counting(4, 8), **extras).logits
    assert_same(packed, one_by_one(eager, tokens, [4, 8]))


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


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_compiled_model(padding):
    (ours, eager), inputs = twins(tiny("llama", num_hidden_layers=1)), batch(PADDING[padding])
    assert_same(on_tokens(torch.compile(ours, backend="eager"), inputs), on_tokens(eager, inputs))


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


@pytest.mark.parametrize("kind", DECODERS)
def test_some_stage_takes_every_call(kind, monkeypatch):
    stages = set()

    def attention(q, k, v, **options):
        stages.add(flash_ladder.explain(q, k, v, arch="sm_80", **options).forward)
        return flash_oracle.attention(q, k, v, **options)

    monkeypatch.setattr(flash_ladder.api, "attention", attention)
    ours, _ = twins(tiny(kind).bfloat16(), oracle=False)
    for rows in (PADDING["none"], ["xxxxxxxxx", "........x"]):  # a window of 4 reaches the padding
        generated(ours, batch(rows), cache_implementation="static")
    assert stages == {"sm80_fwd", "sm120_fwd"}  # left-padded decoding steps go as pages


def assert_no_worse_than_eager(run):
    """In bf16, through the kernels and through eager attention, each against eager in fp32."""
    exact = tiny("llama", hidden_size=256, head_dim=64, initializer_range=0.08).cuda()
    exact = exact.bfloat16().float().eval()
    ours, eager = twins(copy.deepcopy(exact).bfloat16(), oracle=False)
    wanted = run(exact)
    assert (run(ours) - wanted).norm() <= 2 * (run(eager) - wanted).norm()


@pytest.mark.parametrize("padding", PADDING)
def test_a_llama_through_the_kernels(gpu, padding):
    inputs = batch(["".join(c * 30 for c in row) for row in PADDING[padding]], "cuda")

    def gradient(model):
        loss = on_tokens(model, inputs).float().logsumexp(-1).mean()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    assert_no_worse_than_eager(lambda model: on_tokens(model, inputs))
    assert_no_worse_than_eager(gradient)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_llama_generates_through_the_kernels(gpu, padding, cache):
    inputs = batch(PADDING[padding], "cuda")
    options = {"cache_implementation": cache, "disable_compile": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens)]  # one text for all
    assert_no_worse_than_eager(lambda model: generated(model, inputs, **options))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_packed_llama_through_the_kernels(gpu, padding):
    ours, _ = twins(tiny("llama", hidden_size=256, head_dim=64).cuda().bfloat16(), oracle=False)
    inputs = batch(["".join(c * 30 for c in row) for row in PADDING[padding]], "cuda")
    inputs["position_ids"] = counting(200, 70).cuda()
    before = ours(**inputs).logits
    inputs["input_ids"][:, :200] = 1  # the second sequence must not notice
    after = ours(**inputs).logits
    assert torch.equal(before[:, 200:], after[:, 200:])
    assert not torch.equal(before[:, 180:200], after[:, 180:200])


_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "v_head_dim": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "head_dim": 64,
    "first_k_dense_replace": 2,
}
OPEN_MODELS = {
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 4,
        "vocab_size_per_layer_input": 64,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 4, "index_n_heads": 16, "index_head_dim": 128},
}


def trained_and_generated(model, inputs):
    loss = on_tokens(model, inputs).float().logsumexp(-1).mean()
    gradient = torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]
    one_text = {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens)]}
    return on_tokens(model, inputs), gradient, generated(model, inputs, **one_text)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", OPEN_MODELS)
def test_models_with_wide_or_latent_heads(kind, padding):
    models, inputs = twins(tiny(kind, **OPEN_MODELS[kind])), batch(PADDING[padding])
    for ours, eager in zip(*(trained_and_generated(each, inputs) for each in models), strict=True):
        assert (ours - eager).norm() < 1e-3 * eager.norm()


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", OPEN_MODELS)
def test_those_models_through_the_kernels(gpu, kind, padding):
    """In bf16, the kernels and eager attention are each held against eager attention in fp32."""
    changes = OPEN_MODELS[kind] | {"initializer_range": 0.05}
    exact = tiny(kind, **changes).cuda().bfloat16().float().eval()
    inputs = batch(["".join(c * 6 for c in row) for row in PADDING[padding]], "cuda")
    models = *twins(copy.deepcopy(exact).bfloat16(), oracle=False), exact
    results = (trained_and_generated(each, inputs) for each in models)
    for ours, eager, wanted in zip(*results, strict=True):
        assert (ours - wanted).norm() <= 2 * (eager - wanted).norm()
