"""What compiling costs in memory."""

import ctypes
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

import measure
import psutil
import subjects
import torch
from measure import Case, NothingToRecord, Result, Settings, figure, generate
from subjects import SMOLLM2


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


CASES: dict[str, Case] = {"memory": memory}
