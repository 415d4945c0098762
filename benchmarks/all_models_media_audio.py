"""The forms in which models take audio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

Inputs = dict[str, Any]
# The length of each row's clip, in frames of a spectrogram.
SIZES = ([72, 56, 41], [88, 50, 64, 77])
_FEATURES = 16
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")
# These take the features first, and most pad every clip to one length as Whisper does.
_WHISPERS = {"whisper", "voxtral", "qwen2_audio", "audioflamingo3", "musicflamingo"}
_WHISPERS |= {"moss_transcribe_diarize"}
_WIDTHS = dict.fromkeys(_WHISPERS, 96) | {"glmasr": 96, "qwen3_asr": 100, "voxtral_realtime": 0}
_MULTIPLES = {"moonshine_streaming": 80, "nemo_speechlm": 8, "vibevoice": 128, "vibevoice_asr": 128}
_WITH_CHANNEL = {"kyutai_speech_to_text", "omniasr", "vibevoice", "vibevoice_asr"}


def _pooled_twice(model: Any, inputs: Inputs) -> int:
    mask = inputs.get("feature_attention_mask", inputs.get("input_features_mask"))
    return int(model.model.audio_tower._get_feat_extract_output_lengths(mask.sum())[1])


# The placeholders of one clip, where the tower cannot be run without the prompt or takes none.
TOKENS = {
    "qwen2_audio": _pooled_twice,
    "musicflamingo": _pooled_twice,
    "voxtral_realtime": lambda model, inputs: 0,
}


def tensors(model: Any, names: set[str], sizes: Sequence[int]) -> Inputs:
    config, lengths = model.config, torch.tensor(sizes)
    kind = config.model_type
    is_waveform = "input_values" in names or kind in _WITH_CHANNEL
    if is_waveform:  # the longest clips have 3100 and 3300 samples
        lengths = 2200 + lengths * 25 // 2
    if kind == "voxtral_realtime":  # each token of the prompt and of the reply takes 8 frames
        lengths = lengths // 8 * 8 + 96
    multiple = _MULTIPLES.get(kind, 1)
    padded = _WIDTHS.get(kind) or -(-int(lengths.max()) // multiple) * multiple
    mask = (torch.arange(padded) < lengths[:, None]).long()
    inputs: Inputs = {name: mask for name in _MASKS if name in names}
    if config.is_encoder_decoder:
        inputs["attention_mask"] = mask
    if kind == "cohere_asr_v2":  # its prompt gives the language
        inputs["decoder_input_ids"] = torch.tensor([[2, 5, 9]] * len(sizes))
    if "sample" in names:  # or the tower adds noise
        inputs["sample"] = False
    if is_waveform:
        samples = torch.randn(mask.shape) * mask
        return inputs | {"input_values": samples[:, None] if kind in _WITH_CHANNEL else samples}
    if kind.startswith("granite_speech"):  # its mask is of tokens, which come 3 to each 15 frames
        tokens = (lengths + 14) // 15 * 3
        inputs["input_features_mask"] = torch.arange(tokens.max()) < tokens[:, None]
    width = config.d_model if kind == "pop2piano" else _FEATURES
    features = torch.randn(*mask.shape, width) * mask[..., None]
    return inputs | {"input_features": features.mT.contiguous() if kind in _WIDTHS else features}


def beside_text(model: Any, names: set[str], inputs: Inputs) -> Inputs:
    """The tensors whose shapes follow the prompt's."""
    return {}
