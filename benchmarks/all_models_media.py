"""Small models of the types that read an image, audio or a source text, and their two requests."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import all_models_media_blocks as blocks
import all_models_media_configs as configs
import all_models_media_requests as requests
import torch
import towers
import transformers
from all_models_media_overrides import BUCKET_SIZES, GENERATION, LEFT_OUT, OWN_ENDING
from torch.nn.functional import normalize
from transformers.models.auto import modeling_auto

import helpers

# Every length of both requests is below the bucket size, but for waveforms, which share a bucket.
_BUCKET_SIZE, STEPS = 512, 4
MOST_PARAMETERS, LEAST_EFFECT = 20_000_000, 20 * helpers.TOLERANCE
_CLASSES = {
    "image": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
GROUPS = {
    f"{group}/": [f"{group}/{name}" for name in sorted(_CLASSES[group])] for group in _CLASSES
}
NAMES = [name for names in GROUPS.values() for name in names]
_GREEDY = {"do_sample": False, "num_beams": 1, "forced_eos_token_id": None}


Run = Callable[..., torch.Tensor]
Subject = tuple[Any, Run, list[int]]


def load(name: str) -> Subject:
    """The model on the CPU, a function from it to logits, and its numbers of attention blocks."""
    if name in LEFT_OUT:
        raise NotImplementedError(LEFT_OUT[name])
    with contextlib.suppress(Exception):  # the failure with two layers is reported
        return _built(name, fewest_layers=1)
    return _built(name, fewest_layers=2)


def bucket_size(name: str) -> int:
    return BUCKET_SIZES.get(name, _BUCKET_SIZE)


def _built(name: str, fewest_layers: int) -> Subject:
    group, model_type = name.split("/")
    model_class = getattr(transformers, _CLASSES[group][model_type])
    model = _model(model_class, model_type, fewest_layers)
    kind = requests.modality(group, model)
    first, second = (requests.request(model, kind, which, content=which) for which in (0, 1))
    changed = requests.request(model, kind, 0, content=2)
    effect = (_logits(model, first, 2) - _logits(model, changed, 2)).nan_to_num().abs()
    effect = effect.amax((0, -1)).min()
    if not effect > LEAST_EFFECT:
        raise ValueError(f"another {kind} moves the stock logits by only {effect:.2g}")

    def run(model: Any, request: int, steps: int = STEPS) -> torch.Tensor:
        return _logits(model, (first, second)[request], steps)

    unused = _model(model_class, model_type, fewest_layers)  # a run may leave tensors on the CPU
    return unused, run, blocks.in_stock(lambda steps: run(model, 1, steps))


def _model(model_class: Any, model_type: str, fewest_layers: int) -> Any:
    has_grid = "image_grid_thw" in inspect.signature(model_class.forward).parameters
    config = configs.small_config(model_type, has_grid, fewest_layers)
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"the shrunken config still has {size / 1e6:.0f} million parameters")
    torch.manual_seed(0)
    model = model_class(config).float()
    vars(model.generation_config).update(GENERATION.get(model_type, {}))
    towers.reinitialise(model)
    for path, tensor in model.state_dict().items():
        if path.endswith(("embed_sum", "quantize.embedding.weight")):
            tensor.copy_(normalize(torch.randn_like(tensor)))  # or one code is nearest to all
    return model


def _logits(model: Any, request: dict[str, Any], steps: int) -> torch.Tensor:
    inputs = {
        name: x.to(model.device, copy=True) if torch.is_tensor(x) else x
        for name, x in request.items()
    }
    torch.manual_seed(0)  # a model that speaks draws noise
    ending = {} if model.config.model_type in OWN_ENDING else {"eos_token_id": None}
    logits = torch.stack(helpers.generate(model, inputs, steps, **_GREEDY, **ending)["logits"])
    if len(logits) != steps:
        raise ValueError(f"it generated {len(logits)} tokens of {steps}")
    return logits
