"""What a start costs: with empty caches, in a second process, and for a further bucket."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import measure
import subjects
import torch
from measure import Case, NothingToRecord, Result, Settings, figure, generate
from subjects import SMOLLM2
from transformers import AutoConfig, AutoModelForCausalLM

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.compat import backends
from gaudi_compile.targets.cpu import kernels

_SMALL = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def _starts(count: int, function: Callable[..., Result], *args: Any) -> list[Result]:
    """Processes in a row, of which the first finds every cache empty."""
    with tempfile.TemporaryDirectory() as empty:
        names = ("TORCHINDUCTOR_CACHE_DIR", "PT_HPU_RECIPE_CACHE_CONFIG", "GAUDI_COMPILE_CACHE")
        with mock.patch.dict(os.environ, {name: f"{empty}/{name}" for name in names}):
            return [dict(measure.in_new_process(function, *args)) for _ in range(count)]


@contextmanager
def _stopwatch() -> Iterator[Result]:
    """The block's seconds, and those that are not ``hpu_backend``'s."""
    times: Result = {}
    stock, spent = backends.hpu_backend, []

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        compiled = stock(*args)
        spent.append(time.perf_counter() - start)
        return compiled

    with mock.patch.object(backends, "hpu_backend", timed), gaudi_compile.record() as report:
        start = time.perf_counter()
        yield times
        times["all"] = time.perf_counter() - start
    times |= {"own": times["all"] - sum(spent), "misses": report.to_dict()["cache"]["misses"]}


def _further(compiled: Any, length: int, new_tokens: int, settings: Settings) -> float:
    """What a request's first call takes beyond its second."""
    ids, runs = subjects.prompt(compiled, 1, length), []
    for _ in range(2):
        with _stopwatch() as times:
            generate(compiled, ids, new_tokens)
        runs.append(times["own" if settings.device == "cpu" else "all"])
    return float(runs[0] - runs[1])


def _first(compiled: Any, settings: Settings) -> Result:
    ids = subjects.prompt(compiled, 1, settings.size(128))
    with _stopwatch() as result:
        result["tokens"] = generate(compiled, ids, settings.size(64)).tokens.tolist()
    return result


def _first_and_further(model: Any, settings: Settings) -> Result:
    compiled = measure.ours(model)
    return _first(compiled, settings) | {"further": _further(compiled, 200, 4, settings)}


def _stock(settings: Settings) -> Result:
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    ids = subjects.prompt(model, 1, settings.size(128))
    run = measure.stock_compiled(model, ids, settings.size(64))()
    return {"all": run.total, "tokens": run.tokens.tolist()}


def _ours(settings: Settings) -> Result:
    return _first_and_further(subjects.pretrained(SMOLLM2, torch.float32, settings), settings)


def _with_layers(settings: Settings, layers: int) -> Result:
    config = subjects.pretrained(SMOLLM2, torch.float32, settings).config
    config.num_hidden_layers = 2 if settings.tiny else layers
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    return _first_and_further(model.to(settings.device), settings)


def cold_start(settings: Settings) -> Result:
    if settings.device == "cpu":
        kernels.load()  # built once per machine, so it is not counted
    if settings.prepare:
        raise NothingToRecord
    (stock, stock_again), (ours, again) = (_starts(2, each, settings) for each in (_stock, _ours))
    few, many = (_starts(1, _with_layers, settings, n)[0]["further"] for n in (4, 32))
    further = ours["further"]
    return {
        "title": "SmolLM2-135M fp32, 1 x 128/64, first generate",
        "figures": [
            figure("empty caches: stock compiled, s", stock["all"]),
            figure("empty caches: ours, s", ours["all"]),
            figure("empty caches: ours over stock's", ours["all"] / stock["all"], at_most=0.4),
            figure("second process: stock compiled, s", stock_again["all"]),
            figure("second process: ours, s", again["all"]),
            figure(
                "second process: ours over stock's", again["all"] / stock_again["all"], at_most=0.25
            ),
            figure("a further bucket, s", further),
            figure(
                "a further bucket over stock's first generate", further / stock["all"], at_most=0.1
            ),
            figure("a further bucket, 32 over 4 layers", many / few, at_most=1.5),
        ],
        "agrees": ours["tokens"] == again["tokens"] == stock["tokens"] and not again["misses"],
    }


def _emulated(settings: Settings, layers: int, with_further_buckets: bool) -> Result:
    emulator.install("gaudi2")
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=2 if settings.tiny else layers, **_SMALL
    )
    model = AutoModelForCausalLM.from_config(config).eval().to("hpu")
    model.generation_config.eos_token_id = None
    compiled = measure.ours(model)
    result, lengths = _first(compiled, settings), (260, 390, 520)
    if with_further_buckets:  # each length is a prefill bucket, and then with steps a decode bucket
        for stage, new_tokens in (("prefill", 1), ("decode", 3)):
            times = [_further(compiled, n, new_tokens, settings) for n in lengths]
            result[stage] = statistics.median(times)
    return result


def emulated_start(settings: Settings) -> Result:
    """The host's share of a start on a card, without Intel's."""
    if settings.prepare or settings.device != "cpu":
        raise NothingToRecord
    first, second = _starts(2, _emulated, settings, 8, False)
    few, many = (_starts(1, _emulated, settings, n, True)[0] for n in (4, 32))
    return {
        "title": "A Llama of negligible size on the emulator, without hpu_backend's time",
        "figures": [
            figure("8 layers, first generate: first process, s", first["own"]),
            figure("8 layers, first generate: second process, s", second["own"]),
            figure("second over first", second["own"] / first["own"], at_most=0.2),
            figure("a further prefill bucket, 32 layers, s", many["prefill"]),
            figure(
                "a further prefill bucket, 32 over 4 layers",
                many["prefill"] / few["prefill"],
                at_most=1.5,
            ),
            figure("a further decode bucket, 32 layers, s", many["decode"]),
            figure(
                "a further decode bucket, 32 over 4 layers",
                many["decode"] / few["decode"],
                at_most=1.5,
            ),
        ],
        "agrees": first["tokens"] == second["tokens"] and not second["misses"],
    }


CASES: dict[str, Case] = {"cold-start": cold_start, "emulated-start": emulated_start}
