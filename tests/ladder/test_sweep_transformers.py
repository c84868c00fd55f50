"""A sample of the sweep over transformers' model types, and the sweep's power to find a fault."""

import pytest
import torch

pytest.importorskip("transformers")

import flash_ladder
import flash_oracle
import sweep_transformers
from flash_ladder.huggingface import packing

SAMPLE = {
    "gemma4_text": ["unpadded, logits_to_keep", "unpadded, static cache", "packed, use_cache"],
    "bigbird_pegasus": ["left", "right"],  # its encoder adds the mask to scores of its own
    "mllama_text_model": ["unpadded"],  # cross attention with no mask and no is_causal
    "modernbert": ["packed"],  # its layers are not given position_ids
    "qwen2_vl_text": ["left", "packed, attention_mask"],  # multimodal RoPE
    "roberta": ["left", "right"],
    "clip": ["left"],  # it may pool a row of padding
    "gemma3": ["images, left", "images, left, static cache"],  # an image's tokens see each other
    "bamba": ["left, dynamic cache"],  # attention between recurrent layers
    "deepseek_v32": ["left"],  # each query picks four keys
    "vit": ["unpadded"],
    "t5": ["left", "right, static cache"],  # a bias on the scores
}


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_matches(model_type, device):
    result = sweep_transformers.sweep(model_type, device)
    assert result.verdict == "matches", result
    assert result.scenarios.keys() >= set(SAMPLE[model_type])


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_model_matches_eager_attention(model_type):
    assert_matches(model_type, "cpu")


@pytest.mark.parametrize("model_type", ["gemma4_text", "modernbert"])
def test_the_kernels_take_a_models_calls(gpu, model_type):
    assert_matches(model_type, "cuda")


def test_a_model_is_refused_by_name():
    result, name = sweep_transformers.sweep("git"), "GitSelfAttention"
    assert result.verdict == "refused"
    assert all(outcome.startswith(f"refused: {name}") for outcome in result.scenarios.values())


def test_the_sweep_fails_if_packing_is_ignored(monkeypatch, capsys):
    monkeypatch.setattr(packing, "starts", lambda *_: None)
    assert sweep_transformers.main(["llama"]) == 1
    assert "packed, use_cache differs" in capsys.readouterr().out


def test_the_sweep_checks_a_kernel_against_the_oracle(monkeypatch):
    q, k, v = torch.randn(3, 1, 5, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()

    def never_causal(q, k, v, **_):
        out, lse = flash_oracle.attention(q, k, v)
        return out.bfloat16(), lse.float()

    monkeypatch.setattr(flash_ladder.api, "attention", never_causal)
    sweep_transformers.CheckedAttention("cpu").check_kernel(q, k, v, causal=False)
    with pytest.raises(AssertionError, match="the kernel differs"):
        sweep_transformers.CheckedAttention("cpu").check_kernel(q, k, v, causal=True)
