"""Trained encoder, encoder-decoder and vision models, whose attention is not causal or crosses
sequences. Inputs are seeded noise: only agreement with the stock model is checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

import helpers

# The auto class, and the attention blocks of the largest graph.
MODELS = {
    "distilbert/distilbert-base-uncased": ("AutoModelForMaskedLM", 6),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", 12),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", 8),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", 12),
}


def load(name: str) -> tuple[Any, Callable[[Any, int], torch.Tensor], int]:
    auto_class, blocks = MODELS[name]
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    if model.main_input_name == "input_ids":
        requests = [helpers.batch(n, "hpu", side="right") for n in ([9, 14, 5], [13, 6, 10, 8])]
    else:
        sizes = (3, 224, 224) if model.main_input_name == "pixel_values" else (80, 3000)
        requests = [{model.main_input_name: torch.randn(n, *sizes).to("hpu")} for n in (3, 4)]

    @torch.no_grad()
    def run(model: Any, request: int) -> torch.Tensor:
        inputs = requests[request]
        if not model.can_generate():
            return model(**inputs).logits
        return torch.stack(helpers.generate(model, inputs, 5, min_new_tokens=5)["logits"])

    return model.eval().to("hpu"), run, blocks
