"""Teaches SmolLM2 a few sentences with LoRA, under transformers' Trainer.

pip install peft accelerate
"""

import sys
import tempfile

import peft
import torch
import transformers

import gaudi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    f"The house at number {n} has {'a red door and ' * (n % 4)}{n + 2} windows." for n in range(40)
]


def main() -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder, gaudi_compile.record() as report:
        arguments = transformers.TrainingArguments(
            folder,
            torch_compile_backend="gaudi",
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            max_steps=10,
            logging_steps=1,
        )
        trainer = transformers.Trainer(
            peft.get_peft_model(base, config),
            arguments,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[tokenizer(text) for text in TEXTS],
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"{report}\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return int(losses[-1] >= losses[0])


if __name__ == "__main__":
    sys.exit(main())
