"""Requests for a model with a tower or an encoder, as its processor would make them.

Each row has one image or one clip. The form of the tensors is told from the names of the arguments
of ``forward``, and the number of placeholder tokens from a run of the stock tower.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import all_models_media_audio as audio
import all_models_media_images as images
import torch
from all_models_media_configs import FIRST_SPECIAL_TOKEN, PLACEHOLDERS
from torch.nn.utils.rnn import pad_sequence

Inputs = dict[str, Any]
_TEXT_LENGTHS = ([9, 12, 10], [14, 10, 11, 9])
_SOURCE_LENGTHS = ([19, 22, 13], [27, 14, 20, 18])
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")


def modality(group: str, model: Any) -> str:
    if group == "image":
        return "image"
    takes_audio = {"input_features", "input_values"} & _arguments(model.forward)
    takes_audio = takes_audio or hasattr(model, "codec_model")
    return "audio" if takes_audio else "text"


def request(model: Any, kind: str, which: int, content: int) -> Inputs:
    """``which`` is 0 or 1 and sets the sizes. ``content`` seeds the pixels, audio or source."""
    names = _arguments(model.forward)
    torch.manual_seed(content)
    if kind == "text":
        return _padded([_words(length) for length in _SOURCE_LENGTHS[which]], "right")
    form = images if kind == "image" else audio
    sizes = form.SIZES[which]
    inputs = form.tensors(model, names, sizes)
    is_encoder_decoder = model.config.is_encoder_decoder
    if model.config.model_type == "kyutai_speech_to_text" or (
        is_encoder_decoder and "bbox" not in names and not _has_placeholders(model, kind)
    ):
        return inputs
    counts = [_tokens(model, kind, form.tensors(model, names, [size])) for size in sizes]
    torch.manual_seed(100 + which)
    rows = [_row(model, kind, *both) for both in zip(_TEXT_LENGTHS[which], counts, strict=True)]
    inputs |= _padded(rows, "right" if is_encoder_decoder else "left")
    is_media = inputs["input_ids"] == PLACEHOLDERS[kind]
    inputs |= {name: is_media.long() for name in _TOKEN_TYPES if name in names}
    return inputs | form.beside_text(model, names, inputs)


def _arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _has_placeholders(model: Any, kind: str) -> bool:
    config, names = model.config, (f"{kind}_token_id", f"{kind}_patch_id", "vocabulary_map")
    return any(getattr(config, name, None) is not None for name in names)


def _is_video(config: Any) -> bool:
    return bool(config.model_type == "instructblipvideo")


def _words(length: int) -> torch.Tensor:
    return torch.randint(3, FIRST_SPECIAL_TOKEN, (length,))


def _row(model: Any, kind: str, length: int, placeholders: int) -> torch.Tensor:
    def marks(end: str) -> list[int]:
        names = (f"{kind}_{end}_token_id", *([f"vision_{end}_token_id"] * (kind == "image")))
        return [getattr(model.config, name) for name in names if hasattr(model.config, name)][:1]

    words = _words(length).tolist()
    token = PLACEHOLDERS["video" if _is_video(model.config) else kind]
    media = [*marks("start"), *[token] * placeholders, *marks("end")]
    return torch.tensor(words[:-3] + media + words[-3:])  # within reach of a sliding window


def _padded(rows: Sequence[torch.Tensor], side: str) -> Inputs:
    ids = pad_sequence(list(rows), batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@torch.no_grad()
def _tokens(model: Any, kind: str, inputs: Inputs) -> int:
    """The placeholders that one image or clip takes."""
    config = model.config
    if queries := getattr(config, "num_query_tokens", getattr(config, "latent_query_num", 0)):
        return int(queries * (inputs["pixel_values"].shape[1] if _is_video(config) else 1))
    if config.model_type in audio.TOKENS:
        return int(audio.TOKENS[config.model_type](model, inputs))
    method = f"get_{kind}_features"
    owners = [part for part in model.modules() if hasattr(part, method)]
    if not owners or not _has_placeholders(model, kind):
        return 0
    tower = getattr(model.base_model if model.base_model in owners else owners[0], method)
    names = _arguments(tower)
    found = tower(**{name: x for name, x in inputs.items() if name in names}, return_dict=True)
    features = found.get("pooler_output", found.get("last_hidden_state"))
    if features is None:
        features = found.deepstack_features[0][1]
    return sum(each.numel() // each.shape[-1] for each in features)
