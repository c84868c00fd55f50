"""What `tiny_models` cannot guess: fields that must fit together, and inputs of a model's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn, tensor

BATCH, TOKENS, VOCABULARY = 2, 12, 256
GRIDS = [[1, 4, 4], [1, 2, 4]]  # two images, in frames, rows and columns: 24 patches in all

_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_DETR = {"backbone_config": _RESNET | {"out_features": ["stage4"]}, "num_queries": 7}
_RT_DETR = {"decoder_in_channels": [64] * 3, "num_queries": 7}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_IMAGE_TOKEN = {"image_token_index": VOCABULARY - 1, "num_query_tokens": 4}

FIELDS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blip-2": _IMAGE_TOKEN,
    "blt": {"num_hidden_layers": 4},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}},
    },
    "conditional_detr": _DETR,
    "d_fine": _RT_DETR,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deformable_detr": _DETR,
    "deimv2": _RT_DETR,
    "detr": _DETR,
    "dia": {"delay_pattern": [0]},
    "dia_decoder": {"num_channels": 1},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16, "hidden_size": 128},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4_audio": {"subsampling_conv_channels": [64, 32]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2] * 4}},
    "instructblip": _IMAGE_TOKEN,
    "janus": {"vq_config": {"base_channels": 32, "num_embeddings": 16}},
    "kosmos-2": {"latent_query_num": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 4096},
    "mimi": {"upsample_groups": 64, "num_filters": 4},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
    },
    "mllama_vision_model": {"intermediate_layers_indices": [1], "vision_output_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron_h": {"n_groups": 1},
    "phi4_multimodal_audio": {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64},
    "opt": {"word_embed_proj_dim": 64},
    "paligemma": {"projection_dim": 64},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "pp_doclayout_v3": _RT_DETR,
    "pp_doclayout_v4": _RT_DETR,
    "qwen2_5_omni_audio_encoder": {"max_source_positions": 100},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1]},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [1]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "rt_detr": _RT_DETR,
    "rt_detr_v2": _RT_DETR,
    "sam2_hiera_det_model": {"image_size": [128, 128], "hidden_size": 96},
    "sam2_prompt_encoder": {"image_size": 128},
    "sam2_vision_model": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "sapiens2": {"out_features": None, "out_indices": None},
    "siglip2_text_model": {"projection_size": 64},
    "step3p5": {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"] * 2},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "xclip": {"projection_dim": 64},
    "xclip_vision_model": {"num_frames": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [1, 3],
    },
}
"""They replace the shrunk fields of that type's config, also where it is a part of another's."""


def _text() -> Tensor:
    return torch.randint(11, 30, (BATCH, TOKENS))


def _prompt(config: Any, count: int = 4, types: str = "") -> dict[str, Tensor]:
    """Text in which `count` tokens stand for an image. The input called `types` marks those."""
    tokens = torch.cat([_text(), _text()], 1)
    tokens[:, -count - 2 : -2] = config.image_token_id
    marks = {types: (tokens == config.image_token_id).long()} if types else {}
    return {"input_ids": tokens} | marks


def _image(config: Any, *outer: int) -> Tensor:
    side = getattr(config, "vision_config", config).image_size
    return randn(BATCH, *outer, 3, side, side)


def _is_before(length: int, *ends: int) -> Tensor:
    return (torch.arange(length) < tensor(ends)[:, None]).long()


def _siglip2(config: Any) -> dict[str, Tensor]:
    return {
        "pixel_values": randn(BATCH, 12, 768),
        "pixel_attention_mask": _is_before(12, 12, 6),
        "spatial_shapes": tensor([[3, 4], [2, 3]]),
    }


def _pix2struct(config: Any) -> dict[str, Tensor]:
    places = torch.randint(1, 5, (BATCH, TOKENS, 2))
    patches = torch.cat([places, randn(BATCH, TOKENS, 64)], 2)
    return {"flattened_patches": patches, "attention_mask": _is_before(TOKENS, TOKENS, 5)}


def _qwen_audio(config: Any) -> dict[str, Tensor]:
    frames = tensor([250, 90])
    lengths = {"feature_lens": frames, "aftercnn_lens": (frames + 1) // 2}
    return {"input_features": randn(128, 340)} | lengths


def _qwen_image(config: Any) -> dict[str, Tensor]:
    return {
        **_prompt(config, types="mm_token_type_ids"),
        "pixel_values": randn(BATCH * 16, 6 * config.vision_config.patch_size**2),
        "image_grid_thw": tensor([[1, 4, 4], [1, 2, 8]]),
    }


def _time_series(config: Any) -> dict[str, Tensor]:
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": randn(BATCH, past),
        "past_observed_mask": torch.ones(BATCH, past),
        "past_time_features": randn(BATCH, past, 0),
        "future_values": randn(BATCH, config.prediction_length),
        "future_time_features": randn(BATCH, config.prediction_length, 0),
    }


INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "blip-2": lambda c: _prompt(c) | {"pixel_values": _image(c)},
    "clap_audio_model": lambda c: {"input_features": randn(BATCH, 1, 64, c.num_mel_bins)},
    "decision_transformer": lambda c: {
        "states": randn(BATCH, 4, c.state_dim),
        "actions": randn(BATCH, 4, c.act_dim),
        "returns_to_go": randn(BATCH, 4, 1),
        "timesteps": torch.arange(4).expand(BATCH, -1),
    },
    "dia": lambda c: {"input_ids": _text(), "decoder_input_ids": _text()[:, :7, None]},
    "florence_vision": lambda c: {"hidden_states": randn(BATCH, 3, 64, 64)},
    "gemma4_audio": lambda c: {"input_features": randn(BATCH, 64, 64)},
    "granite_speech5_encoder": lambda c: {"input_features": randn(BATCH, 64, 320)},
    "idefics": lambda c: {
        "input_ids": _text(),
        "pixel_values": _image(c, 2),
        "image_attention_mask": torch.randint(2, (BATCH, TOKENS, 2)),
    },
    "idefics2_perceiver": lambda c: {
        "context": randn(BATCH, TOKENS, c.hidden_size),
        "attention_mask": _is_before(TOKENS, TOKENS, 5),
    },
    "informer": _time_series,
    "instructblip": lambda c: {
        **_prompt(c),
        "pixel_values": _image(c),
        "qformer_input_ids": _text(),
        "qformer_attention_mask": _is_before(TOKENS, TOKENS, 5),
    },
    "kimi_k25_vision": lambda c: {
        "pixel_values": randn(24, 3, c.patch_size, c.patch_size),
        "grid_thw": tensor(GRIDS),
    },
    "kosmos-2": lambda c: {
        "input_ids": _text(),
        "pixel_values": _image(c),
        "image_embeds_position_mask": _is_before(TOKENS, 4, 4),
    },
    "minicpmv4_6_vision": lambda c: {
        "pixel_values": randn(1, 3, c.patch_size, 48 * c.patch_size),
        "target_sizes": tensor([[4, 8], [4, 4]], dtype=torch.int32),
    },
    "mllama_vision_model": lambda c: {
        "pixel_values": _image(c, 1, 4),
        "aspect_ratio_ids": tensor([[6], [2]]),
        "aspect_ratio_mask": _is_before(4, 4, 2)[:, None],
    },
    "molmo2_vision": lambda c: {"pixel_values": randn(BATCH, 729, 588)},
    "molmo3_vision": lambda c: {"pixel_values": randn(BATCH, 729, 588)},
    "paddleocr_vl_vision": lambda c: {
        "pixel_values": randn(1, 24, 3, c.patch_size, c.patch_size),
        "grid_thw": tensor(GRIDS),
    },
    "phi4_multimodal_audio": lambda c: {
        "hidden_states": randn(BATCH, 64, c.input_size),
        "mask": _is_before(64, 64, 24),
    },
    "pix2struct": lambda c: _pix2struct(c) | {"decoder_input_ids": _text()},
    "pix2struct_vision_model": _pix2struct,
    "qwen2_5_omni_audio_encoder": _qwen_audio,
    "qwen3_asr_encoder": lambda c: {
        "input_features": randn(BATCH, 128, 200),
        "input_features_mask": _is_before(200, 200, 90),
    },
    "qwen3_omni_moe_audio_encoder": _qwen_audio,
    "sam2": lambda c: {
        "pixel_values": randn(BATCH, 3, 128, 128),
        "input_points": 99 * torch.rand(BATCH, 1, 2, 2),
    },
    "siglip2": lambda c: _siglip2(c) | {"input_ids": _text()},
    "siglip2_vision_model": _siglip2,
    "time_series_transformer": _time_series,
    "timesfm": lambda c: {
        "past_values": randn(BATCH, 256),
        "past_values_padding": _is_before(256, 0, 100),
        "freq": torch.zeros(BATCH, 1, dtype=torch.long),
    },
    "timesfm2_5": lambda c: {
        "past_values": randn(BATCH, 256),
        "past_values_padding": _is_before(256, 0, 100),
    },
    "video_llama_3_vision": lambda c: {
        "pixel_values": randn(24, 3 * c.patch_size**2),
        "grid_thw": tensor(GRIDS),
        "merge_sizes": tensor([1, 1]),
    },
    "xclip": lambda c: {"input_ids": _text(), "pixel_values": _image(c, 2)},
}
"""Each takes the shrunk config."""

WITH_IMAGES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "gemma3": lambda c: _prompt(c, types="token_type_ids") | {"pixel_values": _image(c)},
    "idefics3": lambda c: _prompt(c) | {"pixel_values": _image(c, 1)},
    "llama4": lambda c: _prompt(c) | {"pixel_values": _image(c)},
    "llava": lambda c: _prompt(c, 16) | {"pixel_values": _image(c)},
    "mistral3": lambda c: {
        **_prompt(c),
        "pixel_values": randn(BATCH, 3, 56, 56),
        "image_sizes": tensor([[56, 56]] * BATCH),
    },
    "mllama": lambda c: {
        **INPUTS["mllama_vision_model"](c),
        "input_ids": _text(),
        "cross_attention_mask": _is_before(4, 4, 2)[:, None, None].repeat(1, TOKENS, 1, 1),
    },
    "paligemma": lambda c: _prompt(c, 16, "token_type_ids") | {"pixel_values": _image(c)},
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), _qwen_image),
}
"""Further inputs, for models that also run on text alone. An image can change the text's mask."""
