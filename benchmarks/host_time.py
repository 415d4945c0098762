"""The host's work per decode step, and what that leaves of a simulated card's time.

Both use a 32-layer model whose tensors are too small to matter, so the host does for it what it
does for Llama 3.1 8B. A steady step is the difference between a long request and a short one.
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import measure
import subjects
import torch
from measure import Case, Result, Settings, figure, in_new_process

from gaudi_compile import emulator
from gaudi_compile.compiler.program import Program
from gaudi_compile.targets import cpu

SIZES = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 128, "num_hidden_layers": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
BOUNDS = Path(__file__).parent / "results" / "gaudi-bounds.json"
LOOP, STOCK_LOOP = "decode loop", "decode_loop=False"


def _contenders(model: Any, **options: Any) -> dict[str, Any]:
    return {
        LOOP: measure.ours(model, options),
        STOCK_LOOP: measure.ours(model, {**options, "decode_loop": False}),
    }


def _request(model: Any, ids: torch.Tensor, new_tokens: int) -> list[list[int]]:
    return model.generate(input_ids=ids, max_new_tokens=new_tokens, do_sample=False).tolist()


def host_time(settings: Settings) -> Result:
    model = subjects.random_model("llama", torch.float32, settings, **SIZES)
    ids, in_programs, run = subjects.prompt(model, 1, 40), [0.0], Program.__call__

    def timed_program(*args: Any) -> Any:
        start = time.perf_counter()
        results = run(*args)
        in_programs[0] += time.perf_counter() - start
        return results

    def outside_programs(subject: Any, new_tokens: int) -> float:
        start, in_programs[0] = time.perf_counter(), 0.0
        _request(subject, ids, new_tokens)
        return time.perf_counter() - start - in_programs[0]

    with (
        # The program's time is left out, since on a card it is one launch.
        mock.patch.object(cpu, "cpu_target", lambda: cpu.CpuTarget(generates_code=False)),
        mock.patch.object(Program, "__call__", timed_program),
    ):
        contenders = {**_contenders(model, bucket_size=128), measure.EAGER: model}
        tokens = [_request(subject, ids, 84) for subject in contenders.values()]
        turns = [
            [outside_programs(each, 84) - outside_programs(each, 4) for each in contenders.values()]
            for _ in range(settings.rounds)
        ]
    step = dict(
        zip(contenders, (statistics.median(t) / 80 for t in zip(*turns, strict=True)), strict=True)
    )
    eager = step[measure.EAGER]
    return {
        "title": "Host time per steady decode step, 32 layers",
        "agrees": all(each == tokens[0] for each in tokens),
        "figures": [
            figure(f"{LOOP}, over stock eager's", step[LOOP] / eager, at_most=0.1),
            figure(f"{STOCK_LOOP}, over stock eager's", step[STOCK_LOOP] / eager),
            *(figure(f"{name}, ms", 1e3 * seconds) for name, seconds in step.items()),
        ],
    }


def _on_a_simulated_card(settings: Settings, is_lazy: bool, step_seconds: float) -> list[Result]:
    emulator.install("gaudi3", is_lazy)
    model = subjects.random_model("llama", torch.bfloat16, settings, **SIZES).to("hpu")
    ids, new = subjects.prompt(model, 1, settings.size(128)), settings.size(128)
    mode, figures = "lazy mode" if is_lazy else "default mode", []

    def decoding(subject: Any, read: Callable[[Any, Any], tuple[float, ...]]) -> list[float]:
        """What a whole request takes beyond one that ends with its first token."""
        readings = []
        for limit in (None, 0.0):
            with emulator.count() as counts, emulator.clock(step_seconds) as clock:
                subject.generate(
                    input_ids=ids, max_new_tokens=new, do_sample=False, max_time=limit
                ).tolist()
            readings.append(read(clock, counts))
        return [whole - first for whole, first in zip(*readings, strict=True)]

    for name, subject in _contenders(model).items():
        decoding(subject, lambda *_: ())  # which compiles
        turns = [
            decoding(
                subject,
                lambda clock, counts: (clock.device_busy, clock.elapsed, counts.eager_ops.total()),
            )
            for _ in range(settings.rounds)
        ]
        busy, is_ours = (
            statistics.median(busy / elapsed for busy, elapsed, _ in turns),
            name == LOOP,
        )
        figures += [
            figure(
                f"{mode}, {name}: share of decode that the card is busy",
                busy,
                at_least=0.95 if is_ours else None,
            ),
            figure(
                f"{mode}, {name}: device ops per step outside the program",
                turns[-1][2] / (new - 1),
                at_most=4 if is_ours else None,
            ),
        ]
    return figures


def simulated_card(settings: Settings) -> Result:
    """Each launch takes the cost model's time for a step of the full-size model."""
    if settings.device != "cpu":
        raise measure.NothingToRecord
    rows = json.loads(BOUNDS.read_text())["gaudi3 Llama 3.1 8B bf16"]
    (seconds,) = (row["bound"]["step"]["seconds"] for row in rows if row["sizes"] == "1 x 128/128")
    figures = [figure("modelled step, ms", 1e3 * seconds)]
    for is_lazy in (False, True):  # the emulator takes over a process
        figures += in_new_process(_on_a_simulated_card, settings, is_lazy, seconds)
    return {
        "title": "Simulated Gaudi 3, Llama 3.1 8B bf16, 1 x 128/128 (modelled)",
        "figures": figures,
    }


CASES: dict[str, Case] = {"host-time": host_time, "simulated-card": simulated_card}
