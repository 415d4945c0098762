"""What compiling costs: time with empty caches, and memory."""

import ctypes
import functools
import gc
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import measure
import psutil
import subjects
import torch
from measure import Case, NothingToRecord, Result, Settings, figure, generate
from subjects import SMOLLM2

from gaudi_compile.runtime.graph import CompiledGraph
from gaudi_compile.targets.cpu import kernels


def _cold(function: Callable[..., Result], *args: Any) -> Result:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TORCHINDUCTOR_CACHE_DIR": empty, "PT_HPU_RECIPE_CACHE_CONFIG": empty}
        with mock.patch.dict(os.environ, caches):
            return dict(measure.in_new_process(function, *args))


def _first_stock(settings: Settings) -> Result:
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    ids = subjects.prompt(model, 1, settings.size(128))
    run = measure.stock_compiled(model, ids, settings.size(64))()
    return {"first": run.total, "tokens": run.tokens.tolist()}


def _first_ours(settings: Settings, half_the_layers: bool) -> Result:
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    if half_the_layers:
        model.config.num_hidden_layers //= 2
        del model.model.layers[model.config.num_hidden_layers :]
    compiled, call, spent = measure.ours(model), CompiledGraph.__call__, []

    def timed(*args: Any) -> Any:
        """All of the backend's work happens inside its graphs' calls."""
        start = time.perf_counter()
        results = call(*args)
        spent.append(time.perf_counter() - start)
        return results

    ids, new = subjects.prompt(model, 1, settings.size(128)), settings.size(64)
    with mock.patch.object(CompiledGraph, "__call__", timed):
        first = generate(compiled, ids, new)
        generate(compiled, ids, new)
    after_trace = sum(spent[:new]) - sum(spent[new:])
    result = {"first": first.total, "tokens": first.tokens.tolist(), "after_trace": after_trace}
    if not half_the_layers:
        longer = subjects.prompt(model, 1, 200)  # a new bucket for prefill only
        cold, warm = (generate(compiled, longer, 4).total for _ in range(2))
        result["further_bucket"] = cold - warm
    return result


def cold_start(settings: Settings) -> Result:
    if settings.device == "cpu":
        kernels.load()  # built once per machine, so it is not counted
    if settings.prepare:
        raise NothingToRecord
    stock = _cold(_first_stock, settings)
    ours, half = _cold(_first_ours, settings, False), _cold(_first_ours, settings, True)
    return {
        "title": "SmolLM2-135M fp32, 1 x 128/64, empty compile caches",
        "figures": [
            figure("stock compiled, first generate, s", stock["first"]),
            figure("our first generate, s", ours["first"]),
            figure("ours over stock's", ours["first"] / stock["first"], at_most=0.5),
            figure("a further bucket, s", ours["further_bucket"]),
            figure(
                "a further bucket over stock's first generate",
                ours["further_bucket"] / stock["first"],
                at_most=0.1,
            ),
            figure("time after Dynamo's trace, s", ours["after_trace"]),
            figure(
                "time after Dynamo's trace, 30 over 15 layers",
                ours["after_trace"] / half["after_trace"],
                at_most=2,
            ),
        ],
        "agrees": ours["tokens"] == stock["tokens"],
    }


def _resident_mb() -> float:
    return float(psutil.Process().memory_info().rss / 1e6)


def resting_mb() -> float:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed memory
        trim(0)
    return _resident_mb()


def _working_mb(run: Callable[[], Any]) -> float:
    """How far resident memory rises during ``run``, sampled every millisecond."""
    samples, done = [resting_mb()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_resident_mb())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        run()
    finally:
        done.set()
        thread.join()
    return max(samples) - samples[0]


def memory(settings: Settings) -> Result:
    """The compiler's fixed cost is all that stays resident after compiling."""
    if settings.device != "cpu":
        print("  skipped: it measures the host's memory")
        raise NothingToRecord
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    prompts = {n: subjects.prompt(model, 1, settings.size(n)) for n in (128, 1280)}

    def working(model: Any) -> dict[int, float]:
        runs = {n: functools.partial(generate, model, ids, 8) for n, ids in prompts.items()}
        for run in runs.values():
            run()
        return {n: _working_mb(run) for n, run in runs.items()}

    eager, loaded = working(model), resting_mb()
    compiled = measure.ours(model)
    ours, fixed = working(compiled), resting_mb() - loaded
    if settings.prepare:
        raise NothingToRecord
    figures = [
        figure("process with the model loaded, MB", loaded),
        figure("the compiler's fixed cost, MB", fixed),
    ]
    for n in prompts:
        ratio = (loaded + ours[n]) / (loaded + eager[n])
        figures += [
            figure(f"{n} tokens: KV cache, MB", subjects.cache_bytes(model, 1, n) / 1e6),
            figure(f"{n} tokens: eager's working memory, MB", eager[n]),
            figure(f"{n} tokens: our working memory, MB", ours[n]),
            figure(f"{n} tokens: peak without the fixed cost, over eager's", ratio, at_most=1.15),
        ]
    return {"title": "SmolLM2-135M fp32, batch 1, resident memory", "figures": figures}


CASES: dict[str, Case] = {"cold-start": cold_start, "memory": memory}
