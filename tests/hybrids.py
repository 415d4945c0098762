"""Small hybrid and state-space models: one recurrent layer and, in a hybrid, one that attends.

Their states decay slowly, so that a token still moves the logits hundreds of tokens later.
"""

import zlib
from unittest import mock

import torch

import zoo

_DELTA = {
    **zoo.GQA,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 48}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
# For each type: its scan, its attention blocks, its blocks of experts, and its settings.
TYPES = {
    "qwen3_5": ("delta_rule", 1, 0, _DELTA),
    "qwen3_5_moe": ("delta_rule", 1, 2, _DELTA | _SHARED),
    "qwen3_next": ("delta_rule", 1, 2, _DELTA | _SHARED),
    "kimi_linear": ("delta_rule", 1, 1, zoo.MHA | {
        "num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 12,
        "qk_rope_head_dim": 8, "linear_head_dim": 16, "linear_num_heads": 4,
        "layer_types": ["linear_attention", "full_attention"], "num_local_experts": 8,
        "mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
    }),
    "granitemoehybrid": ("ssd_scan", 1, 2, zoo.GQA | _MAMBA | {
        "layer_types": ["mamba", "attention"], "shared_intermediate_size": 48,
    }),
    "nemotron_h": ("ssd_scan", 1, 1, {
        "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 8,
        "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16,
        "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 48,
    }),
    "falcon_h1": ("ssd_scan", 1, 0, zoo.GQA | _MAMBA | {
        "num_hidden_layers": 1, "mamba_d_ssm": 128, "mamba_rms_norm": True,
    }),
    "jamba": ("selective_scan", 1, 1, zoo.GQA | {
        "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 8, "mamba_d_state": 8,
    }),
    "mamba2": ("ssd_scan", 0, 0, {
        "hidden_size": 64, "num_hidden_layers": 1, "num_heads": 8, "head_dim": 16,
        "state_size": 8, "n_groups": 2, "chunk_size": 16,
    }),
}  # fmt: skip


def _draw(model, path, old, seed, draw=zoo._draw):
    rng = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{path}".encode()))
    noise = torch.randn(old.shape, generator=rng)
    if path.endswith("A_log"):
        return 1.5 * noise - 4.0
    if path.endswith(".D") or ("conv" in path and old.ndim == 3):
        return 0.5 * noise
    return draw(model, path, old, seed)


def tiny(model_type, dtype=torch.float32, **settings):
    settings = {**TYPES[model_type][3], **settings}
    if model_type in ("qwen3_5", "qwen3_5_moe"):  # whose causal LM is that of their text config
        model_type += "_text"
    with mock.patch.object(zoo, "_draw", _draw):
        return zoo.build(model_type, settings, dtype=dtype)


def counts(model_type):
    """The rewrites in each of its graphs."""
    scan, attention, moe, _ = TYPES[model_type]
    return {scan: 1, "attention": attention, "kv_append": 2 * attention, "moe": moe}
