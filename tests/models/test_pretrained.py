"""Published models give the stock greedy tokens. These download about 4 GB."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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
