"""Contenders, how they are timed, and how their outputs are compared."""

import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from transformers import GenerationMixin

import gaudi_compile

OURS, EAGER, STOCK_COMPILED = "gaudi_compile", "stock eager", "stock compiled"


@dataclass(frozen=True)
class Settings:
    device: str
    rounds: int
    prepare: bool
    tiny: bool

    def size(self, full: int) -> int:
        return max(4, full // 16) if self.tiny else full


@dataclass(frozen=True)
class Run:
    """One call of ``generate``. Times are in seconds."""

    tokens: Tensor
    logits: Tensor | None  # of the first row at each step, unless they are in fp32
    total: float
    prefill: float
    step: float  # the mean


Result = dict[str, Any]
Case = Callable[[Settings], Result]
Contender = Callable[[], Run]
Timed = TypeVar("Timed")


class NothingToRecord(Exception):
    """Ends a case that has only been asked to compile, or does not apply to the device."""


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *args).result()
        except NothingToRecord:
            return None


def generate(model: Any, ids: Tensor, new_tokens: int, **settings: Any) -> Run:
    """A callback would change how the loop runs, so only the prefill's end is noted."""
    prefill, ends = GenerationMixin._prefill, []

    def timed_prefill(*args: Any, **kwargs: Any) -> Any:
        outputs = prefill(*args, **kwargs)
        outputs.logits[0, -1, 0].item()
        ends.append(time.perf_counter())
        return outputs

    with mock.patch.object(GenerationMixin, "_prefill", timed_prefill):
        start = time.perf_counter()
        result = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=model.dtype != torch.float32,
            **settings,
        )
        new = result.sequences[:, ids.shape[1] :].cpu()
        end = time.perf_counter()
    logits = torch.stack([rows[0] for rows in result.logits]).cpu() if result.logits else None
    return Run(new, logits, end - start, ends[0] - start, (end - ends[0]) / max(new_tokens - 1, 1))


def ours(model: Any, options: Mapping[str, Any] | None = None) -> Any:
    return gaudi_compile.compile(model, **(options or {}))


def stock_compiled(model: Any, ids: Tensor, new_tokens: int) -> Contender:
    """``model.compile()`` with a static cache: Inductor on a CPU, ``hpu_backend`` on a card."""
    twin = copy.copy(model)  # the same weights
    twin.compile(backend="hpu_backend" if ids.device.type == "hpu" else "inductor")
    return lambda: generate(twin, ids, new_tokens, cache_implementation="static")


def take_turns(
    contenders: Mapping[str, Callable[[], Timed]], settings: Settings
) -> dict[str, list[Timed]]:
    """Warm each up in the order given, then time them in turn."""
    # All contenders' graphs hang on one function, and past the limit it would run eagerly.
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    for name, contender in contenders.items():
        if not (settings.prepare and name == EAGER):
            print(f"  warming up {name}", flush=True)
            contender()
    if settings.prepare:
        raise NothingToRecord
    print("  timing", flush=True)
    runs: dict[str, list[Timed]] = {name: [] for name in contenders}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for _ in range(settings.rounds):
        for name, contender in contenders.items():
            runs[name].append(contender())
    if torch._dynamo.utils.counters["stats"]["unique_graphs"] != graphs:
        raise RuntimeError("a contender compiled again while it was being timed")
    return runs


def summary(runs: list[Run]) -> dict[str, Any]:
    speeds = [run.tokens.numel() / run.total for run in runs]
    return {
        "tokens_per_s": statistics.median(speeds),
        "tokens_per_s_by_round": speeds,
        "prefill_ms": 1e3 * statistics.median(run.prefill for run in runs),
        "step_ms": 1e3 * statistics.median(run.step for run in runs),
    }


def same_tokens(*runs: Run) -> bool:
    return all(torch.equal(run.tokens, runs[0].tokens) for run in runs)


def agreement(model: Any, ids: Tensor, runs: Mapping[str, list[Run]]) -> Result:
    """In fp32 the tokens must be stock eager's. In bf16 near ties fall either way, so each run's
    logits are compared with fp32's on its own tokens, and may be 1.5 times as far
    from them as stock eager's are."""
    last = {name: turns[-1] for name, turns in runs.items()}
    if model.dtype == torch.float32:
        return {"agrees": same_tokens(*last.values())}
    exact = copy.deepcopy(model).float()

    @torch.no_grad()
    def error(run: Run) -> float:
        text = torch.cat([ids[:1], run.tokens[:1, :-1].to(ids.device)], 1)
        expected = exact(text, logits_to_keep=len(run.logits)).logits[0].cpu()
        return float((run.logits - expected).abs().mean())

    errors = {name: error(run) for name, run in last.items()}
    judged = [value for name, value in errors.items() if name != STOCK_COMPILED]
    agrees = all(value <= 1.5 * errors[EAGER] for value in judged)
    return {"agrees": agrees, "mean_logit_error": errors}


def figure(
    name: str, value: float, at_least: float | None = None, at_most: float | None = None
) -> Result:
    if at_least is not None:
        return {"name": name, "value": value, "goal": f">= {at_least:g}", "met": value >= at_least}
    if at_most is not None:
        return {"name": name, "value": value, "goal": f"<= {at_most:.3g}", "met": value <= at_most}
    return {"name": name, "value": value}
