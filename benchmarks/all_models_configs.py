"""Config settings that make a small model of any causal-LM type.

A type's default config is shrunk by the names of its fields. ``OVERRIDES`` covers the types whose
fields constrain one another in ways that names do not show.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

_MOST_LAYERS = 4
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
    num_decoder_layers num_encoder_layers depth num_blocks""".split()  # noqa: SIM905
# An indexer keeps 16 heads: with fewer its ReLU leaves scores tied at 0, and `topk` may take any.
_SMALL = {
    64: """hidden_size_global backbone_hidden_size
        hidden_size n_embd d_model n_embed emb_dim embedding_size embed_dim word_embed_proj_dim
        attention_hidden_size lru_width embedding_dim input_embedding_size output_embedding_size
        out_hidden_size mamba_d_ssm adapter_in_dim adapter_input_size adapter_out_dim""",
    96: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size d_ff
        prefix_dense_intermediate_size""",
    48: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        linear_num_value_heads swa_num_attention_heads linear_num_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_topk moe_k moe_top_k
        top_k_experts linear_num_key_heads swa_num_key_value_heads
        num_experts_per_token""",
    16: """head_dim d_head dim_head kv_channels qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim global_head_dim hidden_size_per_layer_input index_head_dim
        swa_head_dim linear_head_dim attention_head_dim index_n_heads index_num_heads
        indexer_n_heads""",
    32: "kv_lora_rank q_lora_rank",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim
        sliding_window attention_chunk_size window_size attention_window_size mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size sliding_window_size index_topk
        indexer_budget""",
    1: "n_shared_experts n_group topk_group mamba_n_groups n_groups",
    0: """num_kv_shared_layers num_nextn_predict_layers first_k_dense_replace num_dense_layers
        moe_layer_start_index""",
    256: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab unpadded_vocab_size",
}
SMALL = {name: value for value, names in _SMALL.items() for name in names.split()}
# A field whose default is None is usually derived from the others, but these are needed.
_NEEDED = {"num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"}
_NEEDED |= {"num_key_value_heads", "n_group", "topk_group", "head_dim", "n_shared_experts"}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}

_TWO = {"num_hidden_layers": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_DRAFTER = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DRAFTER |= {"enable_moe_block": False, "use_double_wide_mlp": False}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, **_TWO, "attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 1, "use_cache": False},
    "codegen": {"n_ctx": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "cpmant": {"prompt_length": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 8},
    },
    "dory": {"n_input_layers": 0, "n_output_layers": 0},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "gemma4_assistant": {"text_config": _DRAFTER},
    "gemma4_unified_assistant": {"text_config": _DRAFTER},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, **_TWO, "layer_types": ["mamba", "attention"]},
    "jamba": {**_TWO, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        **_TWO,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": None,
        "index_num_heads": 2,
        "kv_source_layers": None,
    },
    "lfm2_moe": {**_TWO, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {**_TWO, "block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def candidates(model_type: str) -> Iterator[dict[str, Any]]:
    """Settings to try in turn. Tracing is slow, so layers that repeat are left out at first."""
    overrides = OVERRIDES.get(model_type, {})
    parts = {name: part for name, part in overrides.items() if name == "text_config"}
    default = AutoConfig.for_model(model_type, **copy.deepcopy(parts))
    for fewest in (1, 2, 4):
        small = shrunk(default, fewest)
        yield small | overrides | {name: small[name] | part for name, part in parts.items()}


def shrunk(config: PreTrainedConfig, fewest_layers: int) -> dict[str, Any]:
    fields = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    depth = next((fields[name] for name in _DEPTHS if fields.get(name)), None)
    per_layer = {
        name: list(value)
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) == depth
    }
    kept = _one_of_each_kind(per_layer, fewest_layers)
    small: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = shrunk(value, fewest_layers)
            if value.model_type:
                small[name] |= {
                    "model_type": value.model_type,
                    **OVERRIDES.get(value.model_type, {}),
                }
        elif name in _TOKENS:
            small[name] = _TOKENS[name]
        elif name in _DEPTHS and type(value) is int:
            small[name] = len(kept)
        elif name in per_layer:
            small[name] = [SMALL.get(name, value[layer]) for layer in kept]
        elif name in SMALL and (type(value) is int or (value is None and name in _NEEDED)):
            small[name] = SMALL[name]
    if "is_decoder" in fields:
        small["is_decoder"] = True
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = SMALL["num_attention_heads"]
        if "head_dim" in small:
            small["head_dim"] = SMALL["qk_rope_head_dim"]
    return small


def _one_of_each_kind(per_layer: dict[str, list[Any]], fewest: int) -> list[int]:
    """The last layers that between them show every value of every per-layer setting."""
    seen: set[tuple[str, str]] = set()
    kept: list[int] = []
    for layer, values in reversed(list(enumerate(zip(*per_layer.values(), strict=True)))):
        kinds = set(zip(per_layer, map(repr, values), strict=True))
        if not kinds <= seen and len(kept) < _MOST_LAYERS:
            kept.insert(0, layer)
            seen |= kinds
    return (kept or [0]) + (kept or [0])[-1:] * (fewest - max(len(kept), 1))
