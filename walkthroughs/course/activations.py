"""A real language model, and Q, K and V from it."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

MODEL = "distilbert/distilgpt2"

TEXT = (
    "A ladder leans on the wall of the barn. The farmer climbs the ladder, one rung at a time, and "
    "the farmer never looks down. At the top of the ladder there is a nest. In the nest there are "
    "three blue eggs, and the farmer leaves the eggs in the nest, and climbs down the ladder again."
)


class Activations(NamedTuple):
    tokens: list[str]
    q: Tensor
    k: Tensor
    v: Tensor


def pretrained() -> tuple[Any, Any]:
    """The tokenizer and the model. The first call downloads them, which is about 350 MB."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(MODEL)


@torch.no_grad()
def of_layer(layer: int, text: str = TEXT, length: int = 64) -> Activations:
    """What enters one of the six layers' attention: bf16, `(1, length, 12, 64)`."""
    tokenizer, whole = pretrained()
    model = whole.base_model

    projected: list[Tensor] = []
    model.h[layer].attn.c_attn.register_forward_hook(lambda _, __, qkv: projected.append(qkv))
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :length]
    model(ids)
    q, k, v = projected[0].bfloat16().unflatten(-1, (3, model.config.n_head, -1)).unbind(2)
    return Activations([str(tokenizer.decode(token)) for token in ids[0]], q, k, v)
