"""Compiles SmolLM2, then prints its text, what was fused and the speed against eager."""

import argparse
import importlib.util
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gaudi_compile


@contextmanager
def recording_with_progress() -> Iterator[Any]:
    done, start = threading.Event(), time.perf_counter()

    def show() -> None:
        while not done.wait(5):
            so_far = str(report).splitlines()[0]
            print(f"  {time.perf_counter() - start:3.0f} s: {so_far}", flush=True)

    with gaudi_compile.record() as report:
        threading.Thread(target=show, daemon=True).start()
        try:
            yield report
        finally:
            done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain in a paragraph what a compiler does.")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    device = "hpu" if importlib.util.find_spec("habana_frameworks") else "cpu"

    print(f"Loading {args.model} on the {device.upper()}", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    chat = [{"role": "user", "content": args.prompt}]
    batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def generate(model: Any) -> tuple[str, float]:
        start = time.perf_counter()
        ids = model.generate(**batch.to(device), max_new_tokens=args.tokens, do_sample=False)
        new = ids[0, batch["input_ids"].shape[1] :].tolist()
        speed = len(new) / (time.perf_counter() - start)
        return tokenizer.decode(new, skip_special_tokens=True), speed

    print("Compiling; the first run on a machine takes a minute or two", flush=True)
    compiled = torch.compile(model, backend="gaudi")
    with recording_with_progress() as report:
        text, _ = generate(compiled)
    print(f"\n> {args.prompt}\n{text}\n\n{report}\n", flush=True)

    rounds = [(generate(model)[1], generate(compiled)[1]) for _ in range(2)]
    eager, ours = map(max, zip(*rounds, strict=True))
    print(f"bf16 on the {device.upper()}, prefill included:")
    print(f"  stock eager    {eager:6.1f} tokens/s")
    print(f"  gaudi_compile  {ours:6.1f} tokens/s ({ours / eager:.1f} times eager)")


if __name__ == "__main__":
    main()
