"""Scores SmolLM2 with lm-eval, stock and compiled, on two small local tasks.

pip install "lm-eval[hf]"
"""

import sys
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import gaudi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Australia": "Canberra"}
CAPITALS |= {"Egypt": "Cairo", "Canada": "Ottawa", "New Zealand": "Wellington", "Peru": "Lima"}


def questions(**_: Any) -> dict[str, datasets.Dataset]:
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    return {"test": datasets.Dataset.from_list(rows)}


COMMON = {
    "custom_dataset": questions,
    "test_split": "test",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_target": "city",
}
BY_LIKELIHOOD = {
    "task": "capitals_by_likelihood",
    "output_type": "multiple_choice",
    "doc_to_choice": list(CAPITALS.values()),
    "metric_list": [{"metric": "acc"}],
}
BY_GENERATION = {
    "task": "capitals_by_generation",
    "output_type": "generate_until",
    "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
}


def score(model: Any, tokenizer: Any) -> tuple[list[float], list[str], torch.Tensor]:
    """The two scores, the generated answers, and each choice's log-likelihood."""
    tasks = [{**COMMON, **task} for task in (BY_LIKELIHOOD, BY_GENERATION)]
    client = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=4)
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(client, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    chosen, written = (found["samples"][task["task"]] for task in tasks)
    first, second = (found["results"][task["task"]] for task in tasks)
    return (
        [float(first["acc,none"]), float(second["exact_match,none"])],
        [sample["filtered_resps"][0] for sample in written],
        torch.tensor([[value for value, _ in sample["filtered_resps"]] for sample in chosen]),
    )


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    stock = score(model, tokenizer)
    with gaudi_compile.record() as report:
        ours = score(torch.compile(model, backend="gaudi"), tokenizer)
    difference = (ours[2] - stock[2]).abs().max()
    print(f"{report}\nAccuracy by likelihood and by generation: stock {stock[0]}, ours {ours[0]}")
    print(f"Same answers: {ours[1] == stock[1]}. Log-likelihoods differ by {difference:.1e}.")
    return int(ours[:2] != stock[:2] or difference > 1e-3)


if __name__ == "__main__":
    sys.exit(main())
