"""The images and audio that warm-up's prompts come with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.media import inputs, made_up
from gaudi_compile.integrations.media.inputs import AudioSource, ImageSource, Media
from gaudi_compile.report.events import warn_once


@dataclass(frozen=True)
class Sample:
    media: Media
    processor: Any
    tokens: int = 0  # of its shortest prompt, if the model reads text
    _made: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # for the latest batch

    def inputs(
        self, model: Any, batch: int, length: int = 0, is_padded: bool = False
    ) -> dict[str, Tensor]:
        whole = getattr(model, "_orig_mod", model)
        if batch in self._made:
            made = self._made[batch]
        elif self.processor is None:
            made = made_up.inputs_for(whole, self.media, batch)
        else:
            made = inputs.inputs_for(whole, self.processor, self.media, ["a"] * batch)
        self._made.clear()
        self._made[batch] = made
        if self.tokens:
            made = inputs.lengthened(made, max(length, self.tokens + is_padded))
            made["attention_mask"][0, 0] = not is_padded
        return made


def samples_for(
    model: Any,
    images: Sequence[ImageSource | list[ImageSource]],
    audio: Sequence[AudioSource | list[AudioSource]],
    processor: object,
) -> list[Sample]:
    given = []
    for name, entries in (("images", images), ("audio", audio)):
        if not isinstance(entries, list | tuple):
            raise ConfigError(f"{name} must be a list, not {entries!r}")
        given += [Media(**{name: x if isinstance(x, list) else [x]}) for x in entries]
    if given and processor is None:
        name = model.name_or_path
        processor, lack = inputs.load_processor(name) if name else (None, "the model has no name")
        if lack:
            warn_once(f"{lack}, so warm-up reads shapes from the config; pass processor=")
    samples = [Sample(media, processor) for media in given]
    return [replace(each, tokens=_tokens(each, model)) for each in samples]


def _tokens(sample: Sample, model: Any) -> int:
    ids = sample.inputs(model, 1).get("input_ids")
    return 0 if ids is None else ids.shape[1]
