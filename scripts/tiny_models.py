"""A small model with random weights, and inputs for it, for a model type of transformers."""

import copy
import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from model_hints import BATCH, FIELDS, GRIDS, INPUTS, TOKENS, VOCABULARY

MOST_PARAMETERS = 30_000_000
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")

# Each maps a pattern of config fields to the most that they may be.
_DEPTH = {
    r"(.*_)?(num|n)_(.*_)?(layers?|blocks)|(.*coder_|.*_hidden_)layers|(.*_)?depth": 4,
    r"first_k_dense_replace": 1,
}
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r".*intermediate_size.*|.*(ffn|mlp|ff)_(hidden_)?(dim|size)|d_ff|d_inner|n_inner|dff": 64,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r".*experts_per_tok.*|moe_(top_?)?k|top_k_experts": 2,
    r"(n|num|topk)_group": 1,
    r"(mamba|ssm)_(d_state|state_size|chunk_size)|.*hash.*vocab": 16,
    r"sliding_window(_size)?|local_attention|attention_chunk_size|attention_window_size": 6,
    # Fewer than the tokens, or sparse attention would see them all.
    r"index_topk|indexer_budget": 4,
    r"index_(topk_blocks|block_size|kpool|num_(local|sink)_tokens)|indexer_compress_ratio": 2,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions": 32,
}
# What some default configs leave unset, though their models need it.
_NEEDED = {
    "vocab_size": VOCABULARY,
    "moe_intermediate_size": 64,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
    "prediction_length": 4,
    **dict.fromkeys(("num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "n_shared_experts"), 2),
}
_WIDTH = r"(.*_)?(hidden_(size|dim)|embed_dim|d_model|embedding_(size|dim))|n_embd|dim|emb_dim"
_QUERY_HEADS = r"(.*_)?(attention_heads|num_heads|n_heads?)"
_KEY_HEADS = r".*(key_value|kv)_heads"


def variants(model_type: str) -> Iterator[tuple[Any, dict[str, Tensor]]]:
    """Yield eager models of this type and their inputs, smallest first. Some will not run."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    model_class = _model_class(config_class)
    widths = (_narrow_heads, _two_heads, partial(_two_heads, dim=64), _same_width)
    for deep, narrow in itertools.product((False, True), widths):
        try:
            config = config_class.from_dict(_shrunk(config_class(), narrow, deep))
            with torch.device("meta"):
                size = build(model_class, config, "eager").num_parameters()
            if size > MOST_PARAMETERS:
                continue
            model = build(model_class, config, "eager")
        except Exception:  # these sizes do not fit together, and the next ones may
            continue
        _randomize(model)
        for inputs in _inputs(model):
            yield model, inputs


def build(model_class: Any, config: Any, implementation: str) -> Any:
    """Build a model as `from_config` does, leaving `config` as it was."""
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def _model_class(config_class: type) -> Any:
    """Pick a class that generates if there is one, and else the base model."""
    for name in [*(f"MODEL_FOR_{head}_MAPPING" for head in _HEADS), "MODEL_MAPPING"]:
        try:
            found = getattr(transformers, name)[config_class]
        except (KeyError, ValueError):  # the latter if the class that it names is not exported
            continue
        found = found[0] if isinstance(found, tuple) else found
        if found.config_class is not config_class:
            continue
        if name == "MODEL_FOR_CAUSAL_LM_MAPPING" and not _is_decoder_only(config_class):
            continue
        return found
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    for each in vars(module).values():  # a part of a composite model has no auto class
        if getattr(each, "config_class", None) is config_class and "forward" in vars(each):
            return each
    raise LookupError("no model class")


def _is_decoder_only(config_class: Any) -> bool:
    """BERT and BART have causal heads too, but they are not what those models are used as."""
    is_encoder = config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not is_encoder and not config_class.is_encoder_decoder


def _narrow_heads(fields: dict[str, Any]) -> dict[str, int]:
    dims = {r".*head_dim|d_kv|kv_channels|.*lora_rank": 16, r"qk_head_dim": 32, "rotary_dim": 8}
    mamba = {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_head": 16}
    return {_WIDTH: 64, _QUERY_HEADS: 4, _KEY_HEADS: 4 // _group(fields)} | dims | mamba


def _two_heads(fields: dict[str, Any], dim: int = 128) -> dict[str, int]:
    """Keep a usual head dim, on which the sections of a multimodal RoPE depend."""
    width = 2 * (fields.get("head_dim") or dim)
    return {_WIDTH: width, _QUERY_HEADS: 2, _KEY_HEADS: 2 // _group(fields), r".*lora_rank": 16}


def _same_width(fields: dict[str, Any]) -> dict[str, int]:
    return {}


def _group(fields: dict[str, Any]) -> int:
    """Return 2 if query heads share their keys, and else 1."""
    heads = fields.get("num_attention_heads")
    return 1 if fields.get("num_key_value_heads") in (None, heads) else 2


def _shrunk(config: Any, narrow: Any, deep: bool) -> dict[str, Any]:
    """Return a config's fields with their sizes cut. `deep` keeps the number of layers."""
    fields = config.to_dict()
    if fields.pop("per_layer_config", None) and config.model_type.startswith("gemma4"):
        fields["global_head_dim"] = fields["head_dim"]  # else 512, which no kernel takes
    limits = ({} if deep else _DEPTH) | _SIZES | narrow(fields)
    layers = fields.get("num_hidden_layers", fields.get("num_layers"))
    shrunk = dict(fields)
    for name, value in fields.items():
        most = [most for pattern, most in limits.items() if re.fullmatch(pattern, name)]
        if name in config.sub_configs and value is not None:
            shrunk[name] = _shrunk(getattr(config, name), narrow, deep)
        elif value is None and most and name in ("head_dim", "num_key_value_heads"):
            shrunk[name] = most[-1]
        elif value is None:
            shrunk[name] = _NEEDED.get(name)
        elif type(value) is int and most:
            shrunk[name] = min(value, most[-1])
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value >= VOCABULARY:
            shrunk[name] = VOCABULARY - 1 - value % 97
        elif isinstance(value, list):
            if not deep and len(value) == layers and layers > 4:  # keep each kind of layer
                kinds = [each for i, each in enumerate(value) if each not in value[:i]]
                value = (kinds * 4)[:4]
            shrunk[name] = [min(n, most[-1]) if type(n) is int and most else n for n in value]
    side, patch = fields.get("image_size"), fields.get("patch_size")
    if type(side) is type(patch) is int and not deep:
        shrunk["image_size"] = min(side, max(4 * patch, 64))
    if "num_kv_shared_layers" in fields and not deep:  # off by default, but on in checkpoints
        shrunk["num_kv_shared_layers"] = 2
    return shrunk | copy.deepcopy(FIELDS.get(config.model_type, {}))


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Make scores far from uniform, and open the gates that start shut, so that faults show."""
    for parameter in model.parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        if parameter.ndim > 1:
            parameter.normal_(std=max(parameter[0].numel(), 1) ** -0.5)
        elif parameter.abs().max() < 0.01:
            parameter.uniform_(0.1, 0.3)


def _inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield the model's text with each other input that it takes, then each of them alone."""
    if known := INPUTS.get(model.config.model_type):
        yield known(model.config)
    takes = inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(3, 30, (BATCH, TOKENS))} if "input_ids" in takes else {}
    target = {}
    if "decoder_input_ids" in takes:
        target["decoder_input_ids"] = torch.randint(3, 30, (BATCH, TOKENS - 5))
    others = [{name: torch.randn(shape)} for name, shape in _shapes(model.config) if name in takes]
    others += [each for each in _patches(model.config, takes) if each.keys() <= takes.keys()]
    for other in others:
        if "input_features_mask" in takes and "input_features" in other:
            frames = max(other["input_features"].shape[1:])
            other["input_features_mask"] = torch.ones(BATCH, frames, dtype=torch.long)
    if "bbox" in takes:
        text["bbox"] = torch.randint(50, (BATCH, TOKENS, 4)).sort().values
    with_text = [text | other for other in others if "inputs_embeds" not in other]
    for inputs in [*with_text, text, *others]:
        if inputs:
            yield inputs | target


def _patches(config: Any, takes: Any) -> list[dict[str, Tensor]]:
    """Guess the inputs of a vision tower that takes images of any size, cut into patches."""
    side = getattr(config, "patch_size", None)
    if type(side) is not int:
        return []
    flat = torch.randn(24, 3 * getattr(config, "temporal_patch_size", 1) * side**2)
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
    return [
        {next(iter(takes)): flat, "grid_thw": torch.tensor(GRIDS)},
        {"pixel_values": torch.randn(BATCH, 36, 3 * side**2), "pixel_position_ids": places},
    ]


def _shapes(config: Any) -> list[tuple[str, tuple[int, ...]]]:
    """Guess the shapes of images, sound and the like. A wrong guess fails in eager attention."""

    def field(default: int, *names: str) -> int:
        parts = [getattr(config, name, None) for name in config.sub_configs]
        values = [getattr(each, name, None) for each in [config, *parts] for name in names]
        values = [each[0] if each and isinstance(each, list | tuple) else each for each in values]
        return next((each for each in values if type(each) is int), default)

    side, frames = field(64, "image_size"), field(2, "num_frames")
    image = (field(3, "num_channels"), side, side)
    mels = field(80, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    width = field(64, "hidden_size")
    return [
        ("pixel_values", (BATCH, *image)),
        ("pixel_values", (BATCH, frames, *image)),
        ("pixel_values_videos", (BATCH, frames, *image)),
        ("input_features", (BATCH, mels, 2 * field(32, "max_source_positions"))),
        ("input_features", (BATCH, 64, mels)),
        ("input_values", (BATCH, 4000)),
        ("input_values", (BATCH, 1, 4000)),
        ("input_values", (BATCH, field(64, "max_length"), mels)),
        ("past_values", (BATCH, field(64, "context_length"), field(1, "num_input_channels"))),
        ("cross_attention_states", (BATCH, 5, width)),
        ("hidden_states", (BATCH, TOKENS, width)),
        ("inputs_embeds", (BATCH, TOKENS, width)),
    ]
