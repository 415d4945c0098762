"""Continuous batching: its speed on mixed lengths, the server under load, and a card's bytes."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import subjects
import torch
from gaudi_bounds import CONFIGS
from measure import Case, Result, Settings, figure
from subjects import SMOLLM2
from transformers import AutoConfig, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import gaudi_compile

Requests = list[tuple[list[int], int]]  # a prompt, and the length of its answer
Answers = tuple[list[list[int]], list[float], list[float]]  # with first-token times, and gaps
_PADDED_BATCHES = (2, 4, 8, 16, 32, 64)


def _requests(model: Any, settings: Settings) -> Requests:
    rng, vocabulary = random.Random(0), range(100, model.config.vocab_size)
    lengths = [(rng.randint(16, 512), rng.randint(16, 128)) for _ in range(settings.size(64))]
    return [(rng.choices(vocabulary, k=settings.size(n)), settings.size(new)) for n, new in lengths]


def _continuously(model: Any, requests: Requests, **settings: int) -> Answers:
    """What ``generate_batch`` does, but with a length for each answer."""
    batching = ContinuousBatchingConfig(max_requests_per_batch=len(requests), **settings)
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(greedy, True, None, batching) as manager:
        names = [
            manager.add_request(prompt, max_new_tokens=new, record_timestamps=True)
            for prompt, new in requests
        ]
        found = {result.request_id: result for result in (manager.get_result() for _ in names)}
    results = [found[name] for name in names]
    first = [result.timestamps[0] - result.created_time for result in results]
    gaps = [b - a for r in results for a, b in zip(r.timestamps, r.timestamps[1:], strict=False)]
    return [result.generated_tokens for result in results], first, gaps


def _padded(model: Any, requests: Requests, batch: int) -> Answers:
    """In the order of arrival. Each batch runs until its longest answer is complete."""
    tokens = []
    for start in range(0, len(requests), batch):
        prompts, lengths = zip(*requests[start : start + batch], strict=True)
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
        made = model.generate(
            input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=max(lengths),
            do_sample=False, pad_token_id=0,
        )  # fmt: skip
        tokens += [row[:n] for row, n in zip(made[:, width:].tolist(), lengths, strict=True)]
    return tokens, [], []


def _timed(contender: Callable[[], Answers]) -> tuple[float, Answers]:
    start = time.perf_counter()
    answers = contender()
    return time.perf_counter() - start, answers


def throughput(settings: Settings) -> Result:
    """Each padded batch size is timed once, and the best then takes its turns with the others."""
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    requests, compiled = _requests(model, settings), gaudi_compile.compile(model)
    # Left alone, transformers would fill 60% of the memory with zeros, inside the timed call.
    blocks = {"num_blocks": 4 * len(requests)}
    seconds = {}
    for batch in _PADDED_BATCHES:
        for _ in range(2):
            seconds[batch], _ = _timed(lambda: _padded(compiled, requests, batch))  # noqa: B023
        print(f"  padded batches of {batch}: {seconds[batch]:.1f} s", flush=True)
    best = min(seconds, key=seconds.__getitem__)
    contenders: dict[str, Callable[[], Answers]] = {
        "ours": lambda: _continuously(compiled, requests, **blocks),
        "stock": lambda: _continuously(model, requests, **blocks),
        "padded": lambda: _padded(compiled, requests, best),
    }
    contenders["ours"]()
    turns = [
        {name: _timed(run) for name, run in contenders.items()} for _ in range(settings.rounds)
    ]
    took = {name: statistics.median(turn[name][0] for turn in turns) for name in contenders}
    answers = {name: found for name, (_, found) in turns[-1].items()}
    figures = [
        figure("tokens/s over stock continuous batching", took["stock"] / took["ours"], 2.5),
        figure(
            f"over our padded generate, at its best batch of {best}",
            took["padded"] / took["ours"],
            1.5,
        ),
        figure("tokens/s", sum(new for _, new in requests) / took["ours"]),
    ]
    for name in ("ours", "stock"):
        _, first, gaps = answers[name]
        figures.append(figure(f"median s to the first token, {name}", statistics.median(first)))
        figures.append(figure(f"median ms between tokens, {name}", 1e3 * statistics.median(gaps)))
    return {
        "title": "SmolLM2-135M fp32, 64 requests of 16-512/16-128",
        "figures": figures,
        "agrees": answers["ours"][0] == answers["padded"][0] == answers["stock"][0],
        "padded_seconds": seconds,
    }


def card_bytes(settings: Settings) -> Result:
    """The ideal step reads each weight but the embeddings, and each cached token, once."""
    from gaudi_compile.cli import dry_run, flags, loading
    from gaudi_compile.cli.choose_machine import choose_machine
    from gaudi_compile.compat import fakes
    from gaudi_compile.integrations.serving.engine import Run

    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**CONFIGS["Llama 3.1 8B"]).save_pretrained(folder)
        model = loading.load_blank(folder, flags.Loading(bf16=True), choose_machine("gaudi2"))
    manager = torch.compile(
        model, backend=dry_run.backend, options={"strict": True}
    ).init_continuous_batching()
    rng, figures = random.Random(0), []
    mixes = [[rng.randint(100, 4000) for _ in range(64)] for _ in range(8)]
    for page in (128, 256):
        with fakes.mode_of(model.parameters()):
            pools = manager._kept.layout.allocate([2**19 // page], page)
        engine, ratios = manager._engine(pools, [2**19 // page]), []
        for lengths in mixes:
            engine.places[0].reset()
            runs = [Run(0, [1], n - 1, [engine.places[0].take(-(-n // page))]) for n in lengths]
            with dry_run.pricing() as calls, torch.no_grad():
                list(engine.step(runs))
            ideal = subjects.weight_bytes(model, 64) + subjects.cache_bytes(model, 1, sum(lengths))
            ratios.append(sum(call.cost.work.bytes for call in calls) / ideal)
        name = f"bytes over the ideal, pages of {page}, worst of {len(mixes)} mixes"
        figures.append(figure(name, max(ratios), at_most=1.15))
    return {"title": "Llama 3.1 8B decode, 64 requests of 100-4,000, modelled", "figures": figures}


@contextmanager
def _server(log: Path) -> Iterator[tuple[str, psutil.Process]]:
    line = [sys.executable, "-m", "gaudi_compile", "serve", SMOLLM2, "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen([*line, "--max_length", "512"], stdout=file, stderr=file)
    try:
        while "Application startup complete" not in (said := log.read_text()):
            if process.poll() is not None:
                raise RuntimeError(said)
            time.sleep(1)
        yield said.partition(f"{SMOLLM2} at ")[2].split()[0], psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def _questions(settings: Settings) -> list[tuple[list[dict[str, str]], int, str]]:
    """Each with a length for its answer, and stock ``generate``'s text. Half share a long start."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    rules = {"role": "system", "content": "You answer briefly, and you name your sources. " * 16}
    topics = ["the moon", "bread", "rain", "chess", "Rome", "bees", "steel", "sleep"]
    found = []
    for number, topic in enumerate(topics * 4):
        asked = {"role": "user", "content": f"Tell me {number // 8 + 1} things about {topic}."}
        messages, new = [rules] * (number % 2) + [asked], 8 + number
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        made = model.generate(
            **ids, max_new_tokens=new, do_sample=False, eos_token_id=tokenizer.eos_token_id
        )
        text = tokenizer.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
        found.append((messages, new, text))
    return found


def soak(settings: Settings) -> Result:
    import openai

    questions = _questions(settings)
    # What is wrong with a request, and what its error must say.
    bad: list[tuple[dict[str, Any], str]] = [
        ({"messages": [{"content": "no role"}]}, "lacks 'role'"),
        ({"messages": 7}, "malformed"),
        ({"max_tokens": 0}, "at least 1"),
        ({"model": "another"}, "pinned"),
        ({"messages": [{"role": "user", "content": "long " * 600}]}, "at most 512"),
    ]

    def ask(number: int) -> str:
        messages, new, text = questions[number * 7 % len(questions)]
        body: dict[str, Any] = {"model": SMOLLM2, "messages": messages, "max_tokens": new}
        create = client.chat.completions.create
        if number % 10 == 0:
            changed, cause = bad[number // 10 % len(bad)]
            try:
                create(**body | changed)
            except openai.BadRequestError as error:
                return "refused" if cause in str(error) else "unclear"
            return "unclear"
        if number % 2:
            return "right" if create(**body).choices[0].message.content == text else "wrong"
        with create(**body, stream=True) as stream:
            pieces = (chunk.choices[0].delta.content or "" for chunk in stream)
            if number % 10 == 2:
                return "dropped" if text.startswith(next(filter(None, pieces))) else "wrong"
            return "right" if "".join(pieces) == text else "wrong"

    outcomes, held = Counter[str](), []
    with tempfile.TemporaryDirectory() as folder, _server(log := Path(folder, "log")) as found:
        client = openai.OpenAI(base_url=found[0], api_key="none", max_retries=0)
        with ThreadPoolExecutor(32) as clients:
            for done, outcome in enumerate(clients.map(ask, range(1000)), 1):
                outcomes[outcome] += 1
                if done in (200, 1000):
                    held.append(sum(p.memory_info().rss for p in (found[1], *found[1].children())))
        misses = log.read_text().count("warm-up did not cover")
    return {
        "title": "serve, 32 clients and 1,000 requests",
        "figures": [
            figure("right answers, of 800", outcomes["right"], at_least=800),
            figure("bad requests refused with their cause, of 100", outcomes["refused"], 100),
            figure("streams dropped midway, of 100", outcomes["dropped"], at_least=100),
            figure("compiles after warm-up", misses, at_most=0),
            figure("MB of memory gained over the last 800", (held[1] - held[0]) / 1e6, at_most=50),
        ],
    }


CASES: dict[str, Case] = {"serving": throughput, "serving-soak": soak, "serving-bytes": card_bytes}
