"""Published models give the stock greedy tokens. These download about 4 GB."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

import gaudi_compile

from helpers import assert_all_fused, compiled, opt_in

pytestmark = [opt_in, pytest.mark.codegen]

PROMPTS = ["The three laws of motion, in the order in which Newton gave them, are", "Paris is"]


@pytest.mark.parametrize(
    ("name", "attention", "moe"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 0),
        ("openai-community/gpt2", 12, 0),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 24, 24),
    ],
)
def test_greedy_tokens(name, attention, moe):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = {**tokenizer(PROMPTS, padding=True, return_tensors="pt"), "max_new_tokens": 24}
    with gaudi_compile.record() as report:
        ours = compiled(model).generate(**settings, do_sample=False)
    assert ours.tolist() == model.generate(**settings, do_sample=False).tolist()
    assert_all_fused(report.to_dict(), attention=attention, kv_append=2 * attention, moe=moe)


def test_a_vision_language_model_gives_the_stock_text():
    from PIL import Image, ImageDraw

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    ours = compiled(model)
    for colour, size in (("red", (300, 200)), ("blue", (240, 320))):
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).ellipse((40, 30, 180, 170), colour)
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "Which color?"}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True,
            return_dict=True, return_tensors="pt",
        )  # fmt: skip
        stock = processor.batch_decode(model.generate(**inputs, max_new_tokens=24))
        with gaudi_compile.record() as report:
            assert processor.batch_decode(ours.generate(**inputs, max_new_tokens=24)) == stock
        assert colour in stock[0].lower()
        if colour == "red":
            assert_all_fused(report.to_dict())
    assert report.to_dict()["programs"] == 0
