"""Serves questions of mixed lengths with continuous batching, and compares each with generate."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import gaudi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {  # each with the most tokens of its answer
    "Why is the sky blue?": 40,
    "Name a prime number.": 8,
    "Explain, to someone who has never programmed, what a compiler does and why one is needed.": 24,
}


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)  # .to("hpu") on a Gaudi
    model = torch.compile(stock, backend="gaudi")
    chats = {question: [{"role": "user", "content": question}] for question in QUESTIONS}
    prompts = {
        question: tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for question, chat in chats.items()
    }
    greedy = GenerationConfig(do_sample=False, eos_token_id=tokenizer.eos_token_id)

    answers = {}
    with gaudi_compile.record() as report, model.continuous_batching_context_manager(greedy) as m:
        for question, most in QUESTIONS.items():
            m.add_request(prompts[question], question, max_new_tokens=most, streaming=True)
        for result in m:  # one for each new token of each request
            if result.is_finished():
                answers[result.request_id] = result.generated_tokens
                print(f"{result.request_id}\n  {tokenizer.decode(result.generated_tokens)}")
            if len(answers) == len(QUESTIONS):
                break

    def alone(question: str) -> list[int]:
        ids = torch.tensor([prompts[question]], device=stock.device)
        made = stock.generate(ids, max_new_tokens=QUESTIONS[question], do_sample=False)
        return made[0, ids.shape[1] :].tolist()

    is_same = all(answers.get(question) == alone(question) for question in QUESTIONS)
    print(f"\n{report}\nSame tokens as stock: {is_same}")
    return int(not is_same)


if __name__ == "__main__":
    sys.exit(main())
