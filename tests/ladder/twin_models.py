"""Tiny models in twins, ours and eager, and their batches. Without transformers, tests skip."""

import copy

import pytest
import torch
from torch.testing import assert_close

from flash_ladder import huggingface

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


def counting(*lengths, start=0):
    return torch.cat([torch.arange(n) + start for n in lengths])[None]


def one_by_one(eager, tokens, lengths):
    return torch.cat([eager(part)[0] for part in tokens.split(lengths, 1)], 1)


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
