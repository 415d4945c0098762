"""Compiles SmolLM2 with a LoRA adapter, and compares it with the same model uncompiled.

pip install peft
"""

import sys

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gaudi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    torch.manual_seed(0)
    # A random adapter stands in for peft.PeftModel.from_pretrained(base, "your/adapter").
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config).eval()

    batch = tokenizer("A low-rank adapter is", return_tensors="pt")
    stock = model.generate(**batch, max_new_tokens=16, do_sample=False)
    with gaudi_compile.record() as report:
        compiled = torch.compile(model, backend="gaudi")
        ours = compiled.generate(**batch, max_new_tokens=16, do_sample=False)
    print(f"{tokenizer.decode(ours[0])}\n\n{report}\nSame tokens as stock: {ours.equal(stock)}")
    return int(not ours.equal(stock))


if __name__ == "__main__":
    sys.exit(main())
