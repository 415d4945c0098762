"""Compares compiled with stock generation for every type in transformers that writes text.

    python benchmarks/all_models.py              go on from where the last run stopped
    python benchmarks/all_models.py llama gpt2   run these again
    python benchmarks/all_models.py image/llava  the groups are image/, speech/ and seq2seq/
    python benchmarks/all_models.py speech/      run a whole group again
    python benchmarks/all_models.py --retry      run again all that fall short in any way
    python benchmarks/all_models.py --real       also download and run four trained models

Each model runs on the emulator, in a process of its own. Results are kept in
benchmarks/results/models.json, with full reports and tracebacks in build/all_models/, and
docs/models.md is written from them. The exit status is 1 if any model is wrong or crashes.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import re
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gaudi_compile
from gaudi_compile import emulator

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import all_models_configs as configs  # noqa: E402
import all_models_media as media  # noqa: E402
import all_models_media_blocks as media_blocks  # noqa: E402
import all_models_page as page  # noqa: E402
import all_models_real as real  # noqa: E402
import all_models_special as special  # noqa: E402

import helpers  # noqa: E402
import zoo  # noqa: E402

PROMPT_LENGTHS, FINAL_LENGTH, BUCKET_SIZE = [9, 12, 5], 19, 16
OTHER_LENGTHS = [14, 6, 10, 8]  # another length and batch, in the same buckets
MEMORY_LIMIT, MOST_PARAMETERS = 6 * 2**30, 100_000_000
HEAVY_OPS = re.compile("conv|mm|^linear|softmax|attention|sdpa")  # not upsample_bilinear2d
DETAILS = ROOT / "build" / "all_models"
Run = Callable[..., torch.Tensor]  # takes a model, and 0 or 1 for one of two requests


class AttentionCounter(torch.overrides.TorchFunctionMode):
    """Counts the attention blocks of a stock call, so that one which no pattern saw is noticed."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        if name == "softmax" and result.ndim >= 3:
            queries, keys = result.shape[-2:]  # a few models add a token or two of their own
            self.count += 0 <= queries - max(PROMPT_LENGTHS) <= 2 and keys >= queries
        self.count += name == "scaled_dot_product_attention"
        return result


def small_model(model_type: str) -> tuple[Any, Run, int]:
    """The model, a function from it to logits, and its number of attention blocks."""
    *smaller, largest = configs.candidates(model_type)
    for settings in smaller:
        with contextlib.suppress(Exception):  # the last candidate's failure is reported
            return _built(model_type, settings)
    return _built(model_type, largest)


def _draw(model: Any, path: str, old: torch.Tensor, seed: int, draw: Any = zoo._draw) -> Any:
    """The zoo's initialisation, but a kind of parameter that it does not know stays as it is."""
    try:
        return draw(model, path, old, seed)
    except (AttributeError, IndexError, NotImplementedError):
        return old


def _from_config(model_type: str, config: dict[str, Any]) -> Any:
    if special.is_audio_decoder(model_type):
        return special.audio_decoder(model_type)
    small = {"vocab_size": zoo.VOCAB_SIZE, "pad_token_id": zoo.PAD_TOKEN_ID, **config}
    with torch.device("meta"):
        config_only = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(small))
        size = transformers.AutoModelForCausalLM.from_config(config_only).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"the shrunken config still has {size / 1e6:.0f} million parameters")
    return zoo.build(model_type, config)


def _built(model_type: str, config: dict[str, Any]) -> tuple[Any, Run, int]:
    with mock.patch.object(zoo, "_draw", _draw), special.without_timm():
        model = _from_config(model_type, config).to("hpu")
    requests = [helpers.batch(lengths, "hpu") for lengths in (PROMPT_LENGTHS, OTHER_LENGTHS)]
    settings = {"do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}

    def generate(model: Any, request: int, steps: int = 0) -> torch.Tensor:
        steps = steps or FINAL_LENGTH - requests[request]["input_ids"].shape[1]
        return torch.stack(helpers.generate(model, requests[request], steps, **settings).logits)

    run = special.drafting(model, requests) if model_type in special.DRAFTERS else generate
    with AttentionCounter() as attention:
        run(model, 0, steps=1)
    return model, run, attention.count


def _rows(*logits: torch.Tensor) -> torch.Tensor:
    return torch.cat([each.cpu().flatten(0, -2) for each in logits])


def _loaded(name: str) -> tuple[Any, Run, int | list[int]]:
    if name in media.NAMES:
        return media.load(name)
    return real.load(name) if name in real.MODELS else small_model(name)


def _stock(model: Any, run: Run) -> torch.Tensor:
    stock, again = _rows(run(model, 0), run(model, 1)), _rows(run(model, 0))
    if stock.isnan().any() or not torch.equal(stock[: len(again)], again):
        raise ValueError("the stock logits are NaN or differ from run to run")
    return stock


def _stock_of_media(name: str, model: Any, run: Run) -> tuple[torch.Tensor, dict[str, str]]:
    """Moves the model to the emulator. If that refuses an op, the CPU gives the reference."""
    model.to("hpu")
    try:
        return _stock(model, run), {}
    except Exception as failure:  # noqa: BLE001
        return _stock(media.load(name)[0], run), {"stock_on_cpu": _reason(failure)}


def _reason(failure: Exception) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".split())


def compare(name: str, save: Callable[[dict[str, Any]], None]) -> None:
    """``save`` is first told what it would mean if the process died in the next step."""
    outcome, is_media = "unbuilt", name in media.NAMES
    found: dict[str, Any] = {}
    try:
        save({"outcome": outcome, "reason": "the stock model ran out of time or memory"})
        model, run, blocks = _loaded(name)
        stock, found = _stock_of_media(name, model, run) if is_media else (_stock(model, run), {})
        outcome = "crash"
        save({"outcome": outcome, "reason": "it died or ran out of time"})
        compiled = helpers.compiled(
            model, bucket_size=media.bucket_size(name) if is_media else BUCKET_SIZE
        )
        with gaudi_compile.record() as report:
            first = run(compiled, 0)
        # The first run also holds the kernels' self-checks.
        with emulator.count() as counts, gaudi_compile.record() as later:
            second = run(compiled, 1)
        if is_media:
            found["fused_blocks"] = media_blocks.fused(lambda steps: run(compiled, 1, steps))
        ours = _rows(first, second)
        loose = sorted(filter(HEAVY_OPS.search, counts.eager_ops))
        error = torch.where(ours == stock, 0, ours - stock).abs().max().item()
    except Exception as failure:  # noqa: BLE001  (whatever a model raises is its result)
        found |= {"reason": _reason(failure), "traceback": traceback.format_exc()}
        save({"outcome": outcome, **found})
        return
    is_exact = error <= helpers.TOLERANCE and torch.equal(ours.argmax(-1), stock.argmax(-1))
    outcome = "exact" if is_exact else "wrong"
    found |= {"error": error, "attention_blocks": blocks, "op_by_op": loose}
    found |= {"new_recipes": counts.recipes_compiled, "left_recipe": counts.left_recipe}
    found["new_graphs"] = later.to_dict()["graphs"]
    save({"outcome": outcome, **found, **report.to_dict()})


def _child(name: str, seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    compare(name, lambda result: _details(name).write_text(json.dumps(result, indent=1)))


def _details(name: str) -> Path:
    return DETAILS / f"{name.replace('/', '--')}.json"


def in_children(names: Sequence[str], jobs: int, seconds: int) -> Iterator[str]:
    """Gives each name once its details are written."""
    waiting, fork = list(names), multiprocessing.get_context("fork")
    running: dict[str, tuple[multiprocessing.process.BaseProcess, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name = waiting.pop(0)
            child = fork.Process(target=_child, args=(name, seconds), daemon=True)
            child.start()
            running[name] = child, time.monotonic() + 5 * seconds  # one that hangs uses no CPU time
        multiprocessing.connection.wait([child.sentinel for child, _ in running.values()], seconds)
        for name, (child, deadline) in list(running.items()):
            if not child.is_alive() or time.monotonic() > deadline:
                child.kill()
                child.join()
                del running[name]
                yield name


def prepare() -> None:
    """Do once, before forking, the imports that a first compilation makes."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    emulator.install()
    compare("llama", lambda result: None)
    torch.compiler.reset()
    gc.freeze()
    gc.set_threshold(200_000)  # tracing makes many objects and little garbage


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="model types or groups to run again")
    parser.add_argument("--retry", action="store_true")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="models to run at once")
    parser.add_argument("--seconds", type=int, default=300, help="CPU time limit for one model")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/models.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "models.md")
    args = parser.parse_args()

    types = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    asked = [each for name in args.names for each in media.GROUPS.get(name, [name])]
    if unknown := set(asked) - {*types, *media.NAMES, *real.MODELS}:
        parser.error(f"unknown model types: {', '.join(sorted(unknown))}")
    results = json.loads(args.out.read_text()) if args.out.exists() else {}

    def save() -> None:
        lines = [f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results)]
        args.out.with_suffix(".partial").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        args.out.with_suffix(".partial").replace(args.out)
        groups = {"causal": types, **media.GROUPS, "trained": list(real.MODELS)}
        found = {group: {name: results.get(name) for name in groups[group]} for group in groups}
        args.page.write_text(page.render(found))

    names = asked or [
        name
        for name in [*types, *media.NAMES, *(real.MODELS if args.real else ())]
        if name not in results or (args.retry and not page.is_complete(results[name]))
    ]
    if names:
        DETAILS.mkdir(parents=True, exist_ok=True)
        prepare()
    for name in in_children(names, args.jobs, args.seconds):
        results[name] = page.summary(json.loads(_details(name).read_text()))
        print(page.row(name, results[name]), flush=True)
        save()
    save()
    return any(found["outcome"] in ("wrong", "crash") for found in results.values())


if __name__ == "__main__":
    sys.exit(main())
