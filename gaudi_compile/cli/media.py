"""The flags for images and audio, and the inputs that they give a model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from torch import Tensor

from gaudi_compile.cli import loading, terminal
from gaudi_compile.cli.flags import Loading, flag
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.media import inputs, made_up
from gaudi_compile.integrations.media.inputs import Media

_USUAL = {"image": Media(images=[(448, 448)]), "audio": Media(audio=[1.0])}
PROMPT = "Describe this."


@dataclasses.dataclass(frozen=True)
class Flags:
    image: Annotated[
        list[str] | None, flag("--image", "For each prompt; may be repeated.", "FILE|HxW")
    ] = None
    audio: Annotated[
        list[str] | None, flag("--audio", "For each prompt; may be repeated.", "FILE|SECONDS")
    ] = None

    def given(self, model: str) -> Media:
        if loading.is_function(model) and (self.image or self.audio):
            raise ConfigError("--image and --audio need a model, and a function has its own inputs")
        sizes = ((x, re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", x)) for x in self.image or ())
        return Media(
            [(int(size[1]), int(size[2])) if size else text for text, size in sizes],
            [float(x) if re.fullmatch(r"[0-9]*\.?[0-9]+", x) else x for x in self.audio or ()],
        )


def or_usual(media: Media, model: Any) -> Media:
    """A model that is not also a plain language model gets an image or a sound unasked."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = getattr(model, "config", None)
    if media or config is None:
        return media
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return media
    return next((_USUAL[kind] for kind in _USUAL if kind in inputs.modalities(model)), media)


@dataclasses.dataclass(frozen=True)
class Example:
    encode: Callable[[], dict[str, Tensor]]
    decode: Callable[[Tensor], list[str]] | None  # if there is a tokenizer


def example(name: str, how: Loading, model: Any, media: Media, prompts: Sequence[str]) -> Example:
    with loading.explained(name):
        processor, lack = inputs.load_processor(name, **loading.hub_settings(how))
    if processor is None:
        terminal.notice(f"{lack}, so the inputs are noise, in shapes that are read from the config")
        return Example(lambda: made_up.inputs_for(model, media, len(prompts)), None)

    def decode(tokens: Tensor) -> list[str]:
        return processor.batch_decode(tokens, skip_special_tokens=True)

    can_decode = hasattr(processor, "batch_decode")
    return Example(
        lambda: inputs.inputs_for(model, processor, media, prompts), decode if can_decode else None
    )
