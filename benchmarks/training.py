"""Steps of LoRA on batches of mixed lengths: their time, and the peak memory of the process."""

import functools
import random
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import measure
import psutil
import subjects
import torch
from measure import EAGER, OURS, STOCK_COMPILED, Case, Result, Settings, figure
from torch import Tensor

BATCHES, ROWS, LONGEST = 4, 4, 256


def _batches(model: Any, settings: Settings) -> list[dict[str, Tensor]]:
    """The lengths are log-normal with a median of 55, and a batch is padded to its longest."""
    rng, found = random.Random(0), []
    for _ in range(BATCHES):
        lengths = [min(round(rng.lognormvariate(4, 0.5)), LONGEST) for _ in range(ROWS)]
        lengths = list(map(settings.size, lengths))
        ids = subjects.prompt(model, ROWS, max(lengths))
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(ids)
        found.append(
            {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
        )
    return found


def _contender(
    name: str, dtype: torch.dtype, settings: Settings
) -> Callable[[], tuple[float, list[float]]]:
    """It takes a step on each batch, and gives the mean time and the losses."""
    import peft

    base = subjects.pretrained(subjects.SMOLLM2, dtype, settings)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    batches, run = _batches(base, settings), model
    if name == STOCK_COMPILED:
        backend = "hpu_backend" if settings.device == "hpu" else "inductor"
        run = torch.compile(model, backend=backend, dynamic=True)
    elif name == OURS:
        run = measure.ours(model)

    def steps() -> tuple[float, list[float]]:
        start, losses = time.perf_counter(), []
        for batch in batches:
            loss = run(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return (time.perf_counter() - start) / len(batches), losses

    return steps


def _peak_bytes(name: str, dtype: torch.dtype, settings: Settings) -> int:
    """The most that a process with only this contender holds, from its start on."""
    steps, process, seen = _contender(name, dtype, settings), psutil.Process(), [0]
    worker = threading.Thread(target=lambda: (steps(), steps()))
    worker.start()
    while worker.is_alive():
        seen.append(process.memory_info().rss)
        worker.join(0.005)
    return max(seen)


def lora(dtype: torch.dtype, goal: float, settings: Settings) -> Result:
    contenders = {name: _contender(name, dtype, settings) for name in (STOCK_COMPILED, OURS, EAGER)}
    runs = measure.take_turns(contenders, settings)
    seconds = {name: statistics.median(each for each, _ in runs[name]) for name in runs}
    ratio = min(seconds[EAGER], seconds[STOCK_COMPILED]) / seconds[OURS]
    figures = [figure("speed over the faster peer's", ratio, at_least=goal)]
    figures += [figure(f"seconds a step, {name}", seconds[name]) for name in runs]
    if settings.device == "cpu":
        ours, eager = (
            measure.in_new_process(_peak_bytes, x, dtype, settings) for x in (OURS, EAGER)
        )
        figures += [figure("peak memory over stock eager's", ours / eager, at_most=1.1)]
    losses = [torch.tensor(runs[name][-1][1]) for name in (OURS, EAGER)]
    return {
        "title": f"LoRA on SmolLM2-135M, {'fp32' if dtype == torch.float32 else 'bf16'}",
        "figures": figures,
        "agrees": torch.allclose(*losses, rtol=0.01),
    }


CASES: dict[str, Case] = {
    "lora-fp32": functools.partial(lora, torch.float32, 1),
    "lora-bf16": functools.partial(lora, torch.bfloat16, 2),
}
