"""The config of a small model with a tower or an encoder.

Each part is shrunk as a causal LM is, and then by the names of the fields that towers and encoders
add. All parts get the same width, so that most of those that feed one another fit.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import all_models_configs as causal
from all_models_media_overrides import OVERRIDES, PARTS
from transformers import AutoConfig, PreTrainedConfig

Settings = dict[str, Any]
PATCH, IMAGE_SIZE, FIRST_SPECIAL_TOKEN = 2, 12, 200
PLACEHOLDERS = {"image": 255, "video": 254, "audio": 253}
_SMALL = {
    64: """encoder_hidden_size text_hidden_size projection_dim image_text_hidden_size output_dim
        vision_hidden_size projector_input_dim projector_output_dim decoder_hidden_size hidden_dim
        projection_hidden_size cross_hidden_size mm_embed_dim output_proj_dims moe_hidden_size
        audio_hidden_size""",
    96: """projector_hidden_size projection_intermediate_size alignment_intermediate_size mlp_dim
        projection_hidden_dim speech_encoder_intermediate_size""",
    32: "output_channels base_channels latent_channels conv_channels max_image_size mel_vocab_size",
    16: """d_kv resampler_head_dim resampler_dim_head num_mel_bins input_feat_per_channel
        feature_projection_input_dim input_dim query_pre_attn_scalar cross_head_dim""",
    8: """subsampling_conv_channels downsample_hidden_size num_conv_pos_embeddings attention_window
        block_size local_radius""",
    6: """num_query_tokens latent_query_num resampler_n_latents resampler_num_latents pos_emb_height
        pos_emb_width posemb_grid_size num_global_tokens""",
    4: """resampler_n_heads resampler_heads speech_encoder_attention_heads global_block_size
        encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
        decoder_num_key_value_heads num_conv_pos_embedding_groups num_filters
        num_sliding_attention_heads""",
    1: """layers resampler_depth num_global_layers speech_encoder_layers encoder_num_hidden_layers
        decoder_num_hidden_layers num_res_blocks num_adapter_layers aligner_num_add_layers
        num_timestamp_prediction_layers""",
    -1: "vision_feature_layer",
    36: "num_position_embeddings num_patches",
    9: "mm_tokens_per_image",
    48: "max_source_positions",
    256: "src_vocab_size tgt_vocab_size decoder_vocab_size",
    PATCH: "patch_size",
}
SMALL = {name: value for value, names in _SMALL.items() for name in names.split()}
SMALL |= {"image_size": IMAGE_SIZE, "patch_embed_hidden_size": 3 * PATCH**2}
_LISTS = {
    "fullatt_block_indexes": [0],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0],
    "image_grid_pinpoints": [[IMAGE_SIZE, 2 * IMAGE_SIZE], [2 * IMAGE_SIZE, IMAGE_SIZE]],
    "image_size": [IMAGE_SIZE] * 2,
    "patch_size": [PATCH] * 2,
    "channel_multiplier": [1, 1],
    "conv_dim": [16] * 7,
    "begin_suppress_tokens": None,
}
_TOKEN = re.compile(r"(_token_id|_token_index|_patch_id|^im_\w+_id)$")


def small_config(model_type: str, has_grid: bool, fewest_layers: int) -> PreTrainedConfig:
    """``has_grid`` says that the text's rotary positions may have three axes."""
    default = AutoConfig.for_model(model_type, **copy.deepcopy(PARTS.get(model_type, {})))
    settings = _shrunk(default, fewest_layers, {})
    if has_grid and "text_config" in settings:
        rope = _three_axes(getattr(default.text_config, "rope_parameters", None))
        settings = _merged({"text_config": {"rope_parameters": rope}} if rope else {}, settings)
    settings.pop("model_type", None)
    return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def _shrunk(config: PreTrainedConfig, fewest_layers: int, tokens: dict[str, int]) -> Settings:
    small = causal.shrunk(config, fewest_layers)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            small[name] = _shrunk(value, fewest_layers, tokens)
        elif name == "is_decoder":
            small[name] = value
        elif _TOKEN.search(name) and name not in small:
            own = PLACEHOLDERS.get(_TOKEN.sub("", name))
            small[name] = own or tokens.setdefault(name, FIRST_SPECIAL_TOKEN + len(tokens))
        elif name in SMALL and type(value) is int:
            small[name] = SMALL[name]
        elif name in _LISTS and isinstance(value, list | tuple):
            small[name] = _LISTS[name]
    if config.is_encoder_decoder:
        small["decoder_start_token_id"] = 2
    if "global_attn_indexes" in small:  # a layer with windows, and one without
        small |= {"num_hidden_layers": 2, "window_size": 4}
    if "fullatt_block_indexes" in small:
        small |= {"depth": 2, "fullatt_block_indexes": [1]}
    if config.model_type:
        small["model_type"] = config.model_type
    if not config.sub_configs and not config.is_encoder_decoder:
        small |= causal.OVERRIDES.get(config.model_type, {})
    return _merged(small, OVERRIDES.get(config.model_type, {}))


def _three_axes(rope: Settings | None) -> Settings | None:
    """Shares the frequencies of a head of 16 among time, height and width."""
    if not rope or "rope_type" not in rope:
        return None
    if rope.get("partial_rotary_factor", 1) < 1:
        return rope | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    return rope | {"mrope_section": [4, 2, 2]}


def _merged(settings: Settings, changes: Settings) -> Settings:
    both = [name for name in changes if isinstance(settings.get(name), dict) and changes[name]]
    return settings | changes | {name: _merged(settings[name], changes[name]) for name in both}
