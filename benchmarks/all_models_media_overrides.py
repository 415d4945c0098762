"""Settings for the types whose fields constrain one another in ways that names do not show."""

from __future__ import annotations

from typing import Any

# Parts that a default config leaves out.
PARTS: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
}
# Types for which there is no request that runs a tower through ``generate``.
LEFT_OUT = {
    "image/diffusion_gemma": "its generate denoises random tokens, and gives no logits to compare",
    "image/mistral4": "it is a text model, with no tower",
    "image/pi0": "it samples a robot's actions, and has no generate",
    "image/pi05": "it samples a robot's actions, and has no generate",
}

_TWO = {"num_hidden_layers": 2}
_CROSS = {"decoder": {"is_decoder": True, "add_cross_attention": True}, "pad_token_id": 0}
_CODES, _LETTERS = range(32), str.maketrans("0123456789", "ABCDEFGHIJ")
_CHAMELEON = {f"IMGIMG{str(code).translate(_LETTERS)}Z": 210 + code for code in _CODES}
_EMU3 = {f"<|visual token {code:06}|>": 210 + code for code in _CODES} | {"<|extra_200|>": 250}
_SAM = {"image_size": 32, "downsample_channels": [32, 64]}
_GOT = {"image_size": 32}
_MOLMO = {"adapter_config": {"vision_feature_layer": [0, -1]}, "image_patch_id": 255}
_POINTS = ("point_subpatch_id", "point_loc_id", "seg_mask_id", "image_low_res_id")
_PER_LAYER = ("kv_source_layers", "layer_types", "mlp_layer_types", "indexer_types")
_LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
}
_LATENT |= {"head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 16}
_OMNI = {"vision_start_token_id": 250, "vision_end_token_id": 251}
_GRANITE = {"window_size": 15, "encoder_config": {"context_size": 20, "max_pos_emb": 32}}
_BY_FOUR = {
    "intermediate_size": 256
}  # the projector joins four frames or patches, and has this width
_MINICPM = {"insert_layer_id": 0, "vision_config": {**_TWO, "insert_layer_id": 0}}
_MUSE = {"out_hidden_size": 256}
_NO_HEAD = {"vision_use_head": False}  # no language model reads the pooling head
_UNITS = {"t2u_vocab_size": 256}

# By the type of a whole model or of a part.
OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 288},
    "apertus1p5_text": {"vocab_size": 320},
    "apertus1p5_vision_tokenizer": {"codebook_size": 32},
    "aria": {"projector_patch_to_query_dict": {36: 6}},
    "bigbird_pegasus": {"block_size": 2, "num_random_blocks": 1},  # or it attends in full
    "chameleon": {"vocabulary_map": _CHAMELEON | {"<image>": 255}},
    "chameleon_vqgan": {"num_embeddings": 32, "resolution": 12},
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 0}
    },
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": {**_TWO, "mlp_layer_types": ["dense", "sparse"]},
    "dia": {"delay_pattern": [0, 0]},
    "dia_decoder": {
        "num_channels": 2,
        "eos_token_id": 253,
        "pad_token_id": 254,
        "bos_token_id": 255,
    },
    "dots3_note_text": {f"swa_{name}": size for name, size in _LATENT.items()},
    "dots3_note_vision_encoder": {**_TWO, "pyramid_num_routed": [-1, 4]},
    "emu3": {"vocabulary_map": _EMU3 | {"<image>": 255}},
    "emu3_vqgan": {"codebook_size": 32, "hidden_size": 32, "embed_dim": 4},
    "encoder-decoder": _CROSS,
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [48, 32],
    },
    "florence_vision": {
        **{"depths": [1], "embed_dim": [64], "num_heads": [4], "num_groups": [4], "window_size": 4},
        **{"patch_size": [3], "patch_stride": [2], "patch_padding": [1], "patch_prenorm": [False]},
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "fun_asr_nano_encoder": {"num_mel_bins": 8, "num_stacked_frames": 2},
    "gemma4_vision": {"pooling_kernel_size": 2, "position_embedding_size": 32},
    "gemma4_unified_vision": {"pooling_kernel_size": 1},
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0},
    "glmasr_encoder": _BY_FOUR,
    "got_ocr2_vision": _GOT,
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0],
        "downsample_rate": "1/2",
    },
    "granite_docling_text": {"embedding_multiplier": 1.0},
    "granite_docling_vision": {"scale_factor": 2},
    "granite_speech": _GRANITE,
    "granite_speech_plus": _GRANITE,
    "hy_v4_vl_text": {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    "lfm2": {**_TWO, "layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "inkling_vision": _TWO,
    "llama4_text": {**_TWO, "moe_layers": [1], "no_rope_layers": [1, 0], "layer_types": None},
    "llama4_vision_model": _BY_FOUR | {"vision_output_dim": 64},
    "mimi": {
        **{"upsample_groups": 64, "codebook_size": 32, "codebook_dim": 16, "num_quantizers": 2},
        **{"vector_quantization_hidden_dimension": 16, "upsampling_ratios": [8, 6, 5]},
    },
    "kyutai_speech_to_text": {
        **{"num_codebooks": 2, "codebook_vocab_size": 33, "frame_size": 480},
        **{"audio_bos_token_id": 32, "audio_pad_token_id": 0},
    },
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mistral_large4_text": {**_TWO, **dict.fromkeys(_PER_LAYER), "no_rope_layers": [1, 0]},
    "mllama_text_model": {**_TWO, "cross_attention_layers": [1]},
    "mllama_vision_model": {
        **{"intermediate_layers_indices": [0], "vision_output_dim": 128, "max_num_tiles": 2},
        "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]],
    },
    "molmo2": _MOLMO,
    "molmo2_text": {"num_hidden_layers": 1, "layer_types": None, "rope_scaling_layers": [0]},
    "molmo3": _MOLMO | {name: 240 + at for at, name in enumerate(_POINTS)},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "muse_spark_audio": {"hidden_sizes": [8] * 4, "depths": [1] * 4},
    "nemotron3_5_transcribe_word_timestamp": {"blank_token_id": 0, "num_key_value_heads": 4},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron3_diarization_audio": {"num_key_value_heads": 4},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1},
    "pixtral": {"image_size": 128},
    "pop2piano": {"composer_vocab_size": 1},
    "pp_chart2table_vision": _GOT,
    "pp_formulanet_vision": {f"post_conv_{at}_channels": 32 for at in ("in", "mid", "out")},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_asr": {"eos_token_id": 1},
    "qwen3_omni_moe_thinker": _OMNI,
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 32},
    "seamless_m4t": _UNITS,
    "seamless_m4t_v2": _UNITS,
    "siglip_vision_model": _NO_HEAD,
    "siglip2_vision_model": _NO_HEAD,
    "speech-encoder-decoder": _CROSS,
    "step3p5": {"sliding_window": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "unlimited_ocr_sam_vision_model": _SAM,
    "vibevoice": {"eos_token_id": 1},
    "vibevoice_acoustic_tokenizer": {"downsampling_ratios": [8, 16], "depths": [1, 1, 1]},
    "vibevoice_acoustic_tokenizer_encoder": {"downsampling_ratios": [8, 16], "depths": [1, 1, 1]},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "vision-encoder-decoder": _CROSS,
    "voxtral_encoder": _BY_FOUR,
    "wavtokenizer_encoder": {"codebook_size": 32, "codebook_dim": 64},
}
# What a checkpoint's generation_config.json would give.
GENERATION = {"pop2piano": {"composer_to_feature_token": {"composer1": 3}}}
# Each image gives 145 features, whatever the config says, so four fill more than the usual bucket.
BUCKET_SIZES = {"image/deepseek_ocr2": 1024}
# These have tiles or blocks as well as tokens, and 512 of each would not fit in memory.
BUCKET_SIZES |= {"image/mllama": 64, "seq2seq/pegasus_x": 32}
# Their generate needs the token that ends a reply.
OWN_ENDING = {"blip", "dia"}
