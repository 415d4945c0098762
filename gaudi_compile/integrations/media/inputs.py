"""Makes a model's inputs from images or audio, for the command line and for warm-up."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from gaudi_compile.errors import ConfigError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from transformers import PreTrainedModel, ProcessorMixin

File = str | os.PathLike[str]
ImageSource = File | tuple[int, int]  # or a height and a width, in pixels
AudioSource = File | float  # or a number of seconds
MOST_PIXELS, MOST_SECONDS, MOST_ITEMS = 2**26, 4 * 3600, 1024
_KEYWORDS = {"image": "images", "audio": "audio"}  # of a processor
_PARTS = {"image": "image_processor", "audio": "feature_extractor"}
EXTRA = 'pip install "gaudi-compile[media]"'


@dataclass(frozen=True)
class Media:
    """What each prompt comes with."""

    images: Sequence[ImageSource] = ()
    audio: Sequence[AudioSource] = ()

    def __post_init__(self) -> None:
        if len(self.images) + len(self.audio) > MOST_ITEMS:
            raise ConfigError(f"a prompt may have at most {MOST_ITEMS} images and sounds")
        for source in (*self.images, *self.audio):
            if isinstance(source, str | os.PathLike) and not os.path.isfile(source):
                raise ConfigError(f"there is no file {os.fspath(source)}")
        for size in (x for x in self.images if not isinstance(x, str | os.PathLike)):
            is_pair = isinstance(size, Sequence) and [type(n) for n in size] == [int, int]
            if not is_pair or min(size) < 1 or size[0] * size[1] > MOST_PIXELS:
                raise ConfigError(
                    f"an image is a file, or a height and a width of up to {MOST_PIXELS} pixels in "
                    f"all, not {size!r}"
                )
        for length in (x for x in self.audio if not isinstance(x, str | os.PathLike)):
            if not isinstance(length, int | float) or not 0 < length <= MOST_SECONDS:
                raise ConfigError(
                    f"audio is a file, or up to {MOST_SECONDS} seconds, not {length!r}"
                )

    def __bool__(self) -> bool:
        return bool(self.images or self.audio)

    def check_fits(self, model: PreTrainedModel) -> None:
        if not self and not reads_text(model):
            raise ConfigError(f"a {type(model).__name__} needs an image or audio")
        for kind, given in (("image", self.images), ("audio", self.audio)):
            if given and kind not in modalities(model):
                raise ConfigError(f"a {type(model).__name__} takes no {kind}")


def reads_text(model: PreTrainedModel) -> bool:
    return "input_ids" in inspect.signature(model.forward).parameters


def modalities(model: PreTrainedModel) -> set[str]:
    stated = getattr(model, "input_modalities", ())
    by_input = {"pixel_values": "image", "input_features": "audio", "input_values": "audio"}
    found = {stated} if isinstance(stated, str) else set(stated)
    return found | {by_input.get(model.main_input_name, "text")}


def picture(source: ImageSource) -> Image:
    """A size gives noise, since some towers skip a blank image."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ConfigError(f"images need an optional extra: {EXTRA}") from error
    if not isinstance(source, str | os.PathLike):
        return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8))
    try:
        with Image.open(source) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot read the image {os.fspath(source)}: {error}") from error


def sound(source: AudioSource, rate: int) -> NDArray[np.float32]:
    if not isinstance(source, str | os.PathLike):
        return (
            np.random.default_rng(0).normal(0, 0.1, max(int(source * rate), 1)).astype(np.float32)
        )
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise ConfigError(f"audio files need an optional extra: {EXTRA}") from error
    try:
        samples, own_rate = soundfile.read(source, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:  # the latter for a headerless file
        raise ConfigError(f"cannot read the audio {os.fspath(source)}: {error}") from error
    if not len(samples):
        raise ConfigError(f"{os.fspath(source)} has no samples")
    return soxr.resample(samples.mean(1), own_rate, rate)


def inputs_for(
    model: PreTrainedModel, processor: ProcessorMixin, media: Media, prompts: Sequence[str]
) -> dict[str, Tensor]:
    """One row for each prompt, on the model's device. A model that reads no text gets none."""
    media.check_fits(model)
    rate = getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", 16000)
    given: dict[str, list[object]] = {
        "image": [picture(source) for source in media.images],
        "audio": [sound(source, rate) for source in media.audio],
    }
    given = {kind: items for kind, items in given.items() if items}
    try:
        made = _processed(model, processor, given, prompts, rate)
    except ValueError as error:
        raise ConfigError(f"the model's processor refuses this input: {error}") from error
    return on_device(made, model)


def on_device(made: Mapping[str, object], model: PreTrainedModel) -> dict[str, Tensor]:
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in made.items()
        if isinstance(x, Tensor)
    }


def load_processor(name: str, **hub: object) -> tuple[ProcessorMixin | None, str]:
    """Or else why there is none."""
    from transformers import AutoProcessor, PreTrainedTokenizerBase

    try:
        processor = AutoProcessor.from_pretrained(name, **hub)
    except (ImportError, OSError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()).partition(". ")[0]
        return None, f"the model's processor cannot be loaded ({cause})"
    if isinstance(processor, PreTrainedTokenizerBase):
        return None, "the model has a tokenizer but no processor"
    return processor, ""


def _processed(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    given: dict[str, list[object]],
    prompts: Sequence[str],
    rate: int,
) -> dict[str, object]:
    if not reads_text(model):
        ((kind, items),) = given.items()
        if len(items) > 1:
            raise ConfigError(f"a {type(model).__name__} takes one {kind} at a time")
        more = {"sampling_rate": rate} if kind == "audio" else {}
        part = getattr(processor, _PARTS[kind], processor)
        if kind == "audio" and len(cast(Sized, items[0])) > getattr(part, "n_samples", np.inf):
            raise ConfigError(
                f"a {type(model).__name__} takes {part.n_samples / rate:g} seconds of audio at a "
                "time; transformers' pipeline transcribes longer audio"
            )
        return part(items * len(prompts), return_tensors="pt", **more)
    processor.tokenizer.padding_side = "left"
    if processor.chat_template:
        parts = [{"type": kind, kind: item} for kind, items in given.items() for item in items]
        chats = [
            [{"role": "user", "content": [*parts, {"type": "text", "text": p}]}] for p in prompts
        ]
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return processor.apply_chat_template(
            chats, return_tensors="pt", processor_kwargs={"padding": True}, **settings
        )
    marks = "".join(str(getattr(processor, f"{k}_token", "")) * len(x) for k, x in given.items())
    media = {_KEYWORDS[kind]: items * len(prompts) for kind, items in given.items()}
    return processor(text=[marks + p for p in prompts], padding=True, return_tensors="pt", **media)


def lengthened(inputs: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    """With more text at the start of each prompt, so that it has ``length`` tokens."""
    shape = inputs["input_ids"].shape
    longer = dict(inputs)
    for name, x in inputs.items():
        if x.shape == shape and name.endswith(("input_ids", "attention_mask", "token_type_ids")):
            fill = 0 if name.endswith("token_type_ids") else 1
            longer[name] = torch.cat([x.new_full((len(x), length - shape[1]), fill), x], 1)
    return longer
