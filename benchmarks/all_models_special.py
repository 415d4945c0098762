"""Small models of the types that cannot be built from their config alone, or cannot generate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers

import zoo

DRAFTERS = ("gemma4_assistant", "gemma4_unified_assistant")
_AUDIO_DECODERS = {"musicgen": "Musicgen", "musicgen_melody": "MusicgenMelody"}
_AUDIO_SIZES = {"hidden_size": 64, "ffn_dim": 96, "num_attention_heads": 4, "num_hidden_layers": 1}


def is_audio_decoder(model_type: str) -> bool:
    return model_type in _AUDIO_DECODERS


def audio_decoder(model_type: str) -> Any:
    """The causal LM takes the decoder's config, and not the one that its type is registered for."""
    name, tokens = _AUDIO_DECODERS[model_type], zoo.VOCAB_SIZE
    config = getattr(transformers, f"{name}DecoderConfig")(
        vocab_size=tokens, num_codebooks=1, pad_token_id=tokens, bos_token_id=tokens, **_AUDIO_SIZES
    )
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    model.generation_config.decoder_start_token_id = tokens
    model.generation_config.num_return_sequences = 1
    zoo.reinitialise(model, 0)
    return model.eval()


def without_timm() -> Any:
    """Leaves out a vision tower that needs timm. Text never reaches it."""
    build = transformers.AutoModel.from_config

    def tower(config: Any, **settings: Any) -> Any:
        needs_timm = config.model_type == "gemma3n_vision"
        return torch.nn.Identity() if needs_timm else build(config, **settings)

    return mock.patch.object(transformers.AutoModel, "from_config", tower)


def drafting(drafter: Any, requests: list[dict[str, torch.Tensor]]) -> Callable[..., torch.Tensor]:
    """A drafter has no cache and no ``generate``: it reads another model's keys and values."""
    config, calls = drafter.config.get_text_config(), []
    torch.manual_seed(0)
    for request in requests:
        mask, shared = request["attention_mask"], {}
        for kind, layer in zip(config.layer_types, drafter.model.layers, strict=True):
            heads = config.num_attention_heads // layer.self_attn.num_key_value_groups
            sizes = (len(mask), heads, mask.shape[1], layer.self_attn.head_dim)
            shared[kind] = tuple(torch.randn(sizes).to(mask.device) for _ in "kv")
        embeds = torch.randn(len(mask), 1, 2 * drafter.backbone_hidden_size).to(mask.device)
        call = {"inputs_embeds": embeds, "position_ids": mask.sum(1, keepdim=True)}
        calls.append({**call, "attention_mask": mask, "shared_kv_states": shared})

    @torch.no_grad()
    def run(model: Any, request: int, steps: int = 1) -> torch.Tensor:
        return model(**calls[request]).logits.transpose(0, 1)

    return run
