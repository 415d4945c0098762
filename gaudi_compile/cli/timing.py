"""Times text generation, and reports it with the labels of ``run_generation.py``."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gaudi_compile.cli import terminal
from gaudi_compile.integrations.token_choice import HostCriterion
from gaudi_compile.targets.machine import Machine


@dataclass(frozen=True)
class Run:
    """Times are in seconds, and include tokenizing. A plain call has only a total."""

    total: float
    texts: list[str] = field(default_factory=list)
    steps: int = 0
    first_token: float = 0.0
    rest_token: float = 0.0


class _FirstToken(HostCriterion):
    """A stopping criterion that never stops: ``generate`` calls it after each token."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.at, self.length = machine, 0.0, 0

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        if not self.length:
            self.machine.synchronize()
            self.at, self.length = time.perf_counter(), ids.shape[1]
        return ids.new_zeros(len(ids), dtype=torch.bool)


def generation(
    model: Any,
    encode: Callable[[], Mapping[str, Any]],
    decode: Callable[[torch.Tensor], list[str]],
    machine: Machine,
    settings: Mapping[str, Any],
) -> Run:
    first, start = _FirstToken(machine), time.perf_counter()
    inputs = encode()
    given = {**settings, **inputs, "stopping_criteria": [first]}
    if model.config.is_encoder_decoder:  # only so does each of them keep the decoder's prompt
        tokens = model.generate(**given, return_dict_in_generate=True)["sequences"].cpu()
    else:
        tokens = model.generate(**given).cpu()
    is_assisted = "assistant_model" in settings  # a first step may then give several tokens
    steps = tokens.shape[1] - (inputs["input_ids"].shape[1] if is_assisted else first.length - 1)
    rest = (time.perf_counter() - first.at) / max(steps - 1, 1)
    texts = decode(tokens)
    return Run(time.perf_counter() - start, texts, steps, first.at - start, rest)


@torch.no_grad()
def call(function: Callable[[], Any], machine: Machine) -> Run:
    start = time.perf_counter()
    function()
    machine.synchronize()
    return Run(time.perf_counter() - start)


def summarise(runs: list[Run], batch_size: int) -> dict[str, Any]:
    per_token = {
        "throughput": batch_size * sum(r.steps for r in runs) / sum(r.total for r in runs),
        "avg_first_token_latency": statistics.fmean(r.first_token for r in runs),
        "avg_rest_token_latency": statistics.fmean(r.rest_token for r in runs),
    }
    return {
        **(per_token if runs[0].steps else dict.fromkeys(per_token)),
        "avg_e2e_latency": statistics.fmean(r.total for r in runs),
    }


# The key in the results, the label, the factor and the unit.
_STATS = (
    ("throughput", "Throughput (including tokenization)", 1, "tokens/second"),
    ("avg_first_token_latency", "Average first token latency", 1000, "ms"),
    ("avg_rest_token_latency", "Average rest token latency", 1000, "ms"),
    ("avg_e2e_latency", "Average end to end latency", 1000, "ms"),
    ("hpu_graphs", "Number of HPU graphs", 1, ""),
    ("memory_allocated_gb", "Memory allocated", 1, "GB"),
    ("max_memory_allocated_gb", "Max memory allocated", 1, "GB"),
    ("total_memory_available_gb", "Total memory available", 1, "GB"),
    ("compilation_seconds", "Graph compilation duration", 1, "seconds"),
)


def show(results: dict[str, Any]) -> None:
    if results["input"]:
        terminal.say("Input/outputs:")
    for number, prompt in enumerate(results["input"]):
        each = len(results["output"]) // len(results["input"])
        terminal.say(f"input {number + 1}: {prompt!r}")
        for index, text in enumerate(results["output"][number * each : (number + 1) * each]):
            terminal.say(f"output {number + 1}.{index + 1}: {text!r}")
    lines = [
        f"{label:<35} = {round(results[key] * factor, 2)} {unit}".rstrip()
        for key, label, factor, unit in _STATS
        if results.get(key) is not None
    ]
    rule = "-" * max(map(len, lines))
    terminal.say("\n".join(["", "Stats:", rule, *lines, rule]))
