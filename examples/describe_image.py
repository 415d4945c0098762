"""Describes images with a compiled vision-language model, and compares that with stock.

pip install "gaudi-compile[media]"
python examples/describe_image.py [FILE ...]
"""

import sys

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import gaudi_compile

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing() -> Image.Image:
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), "red")
    return image


def main() -> int:
    processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    compiled = torch.compile(model, backend="gaudi")  # on a Gaudi, first model.to("hpu")

    images = [Image.open(path) for path in sys.argv[1:]] or [drawing()]
    content = [{"type": "image", "image": image} for image in images]
    content.append({"type": "text", "text": "What do you see?"})
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)

    stock = model.generate(**inputs, max_new_tokens=32)
    with gaudi_compile.record() as report:
        ours = compiled.generate(**inputs, max_new_tokens=32)
    text = processor.decode(ours[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{text.strip()}\n\n{report}\nSame tokens as stock: {ours.equal(stock)}")
    return int(not ours.equal(stock))


if __name__ == "__main__":
    sys.exit(main())
