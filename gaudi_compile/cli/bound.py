"""The bound that the cost model puts on one ``generate``, found on fake tensors.

The model goes through its prefill, its first decode step, its last, and those on either side of
where a window fills. Each is lowered and counted. A step's work is linear in the rows that it
reads, which gives the steps in between.
"""

from __future__ import annotations

import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gaudi_compile.cli import dry_run, tracing
from gaudi_compile.cli.dry_run import Priced
from gaudi_compile.compat import fakes
from gaudi_compile.integrations import traffic
from gaudi_compile.ir import spec
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.runtime import requests
from gaudi_compile.runtime.memory import size_of
from gaudi_compile.targets import ChipFigures
from gaudi_compile.targets.cost import Work

NOTE = "a bound from a model, not a measurement"
_COSTLIEST = 3


class NoBound(Exception):
    """The message says why."""


def bound(
    model: Any, options: dict[str, Any], chip: ChipFigures, batch: int, length: int, new_tokens: int
) -> dict[str, Any]:
    """docs/cli.md lists the keys."""
    steps, lengths = new_tokens - 1, range(length + 1, length + max(new_tokens, 2))
    final = traffic.rows_to_reserve(model.config, length + new_tokens)
    prefill, marked = _priced_calls(model, options, batch, lengths, final)
    on_prompt, last = _work(prefill), marked[lengths[-1]]
    by_step = _steps(marked, batch, lengths, final)
    count = sum(times for _, times in by_step)
    mean = sum((work * (times / count) for work, times in by_step), Work())
    step_seconds = sum(work.seconds(chip) * times for work, times in by_step) / count
    seconds = on_prompt.seconds(chip) + steps * step_seconds
    return {
        "note": NOTE,
        "tokens_per_second": batch * new_tokens / seconds,
        "prefill": {
            **_phase(prefill, on_prompt, on_prompt.seconds(chip), chip),
            "parts": max(map(_parts, prefill)),
        },
        "step": _phase(last, mean, step_seconds, chip),
        "memory": _memory(prefill, marked, lengths, chip),
    }


def _priced_calls(
    model: Any, options: dict[str, Any], batch: int, lengths: range, final: int
) -> tuple[list[Priced], dict[int, list[Priced]]]:
    """Those of the prefill, and of some steps by their ``lengths``."""
    compiled, cache = (
        torch.compile(model, backend=dry_run.backend, options=options),
        tracing.new_cache(model),
    )
    weights = list(model.parameters())
    has_real_weights = not fakes.are_in_use(weights)

    def run(past: int, new: int) -> list[Priced]:
        given = tracing.step_inputs(model, batch, past, new, cache)
        if has_real_weights:  # or the original graph would really run, at full size
            given = {k: fakes.like(v, ()) if torch.is_tensor(v) else v for k, v in given.items()}
        with dry_run.pricing() as calls, requests.stating(requests.Request(final, True)):
            compiled(**given)
        if not calls:
            raise NoBound("none of its graphs becomes a program")
        return calls

    edges = {window + side for window in traffic.windows(model.config) for side in (-1, 1)}
    past = lengths[0] - 1
    prefill, marked = run(0, past), {}
    for mark in sorted({lengths[0], lengths[-1], *filter(lengths.__contains__, edges)}):
        skipped = mark - 1 - past
        for layer in cache.layers if skipped else ():
            if (keys := getattr(layer, "keys", None)) is not None and keys.ndim == 4:
                rows = [
                    x.new_empty(*x.shape[:2], skipped, x.shape[3]) for x in (keys, layer.values)
                ]
                layer.update(*rows)
        marked[mark], past = run(mark - 1, 1), mark
    return prefill, marked


def _parts(priced: Priced) -> int:
    call = priced.call
    return math.ceil(call.opened[0].sizes.batch / call.rows) if call.rows else 1


def _work(calls: Sequence[Priced]) -> Work:
    return sum((priced.cost.work * _parts(priced) for priced in calls), Work())


def _steps(
    marked: Mapping[int, Sequence[Priced]], batch: int, lengths: range, final: int
) -> list[tuple[Work, int]]:
    """The work of each bucket that the steps visit, with the number of steps in it."""
    marks, works = list(marked), list(map(_work, marked.values()))
    runner = max(marked[marks[-1]], key=lambda priced: len(priced.call.opened)).runner

    def place(length: int) -> tuple[int, float]:
        """The next mark, and how far the step is on the way to it from the one before."""
        above = bisect.bisect_left(marks, length)
        between = (marks[max(above - 1, 0)], length, marks[above])
        low, rows, high = (runner.rows_read(batch, n, final) for n in between)
        return above, (rows - low) / (high - low) if high > low else 1.0

    visits = Counter(map(place, lengths))
    return [
        (works[at - 1] * (1 - share) + works[at] * share, n) for (at, share), n in visits.items()
    ]


def _phase(
    calls: Sequence[Priced], work: Work, seconds: float, chip: ChipFigures
) -> dict[str, Any]:
    limits = work.seconds_by_limit(chip)
    by_op = defaultdict[tuple[str, str], float](float)
    for priced in calls:
        for op, runs in priced.cost.ops:
            in_any_layer = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", op.module)
            by_op[op.op, in_any_layer] += op.work.seconds(chip) * runs
    costliest = sorted(by_op.items(), key=lambda item: -item[1])[:_COSTLIEST]
    return {
        "seconds": seconds,
        "limited_by": max(limits, key=limits.__getitem__),
        "flops": work.flops + work.fp8_flops,
        "bytes": work.bytes,
        "network_bytes": work.network_bytes,
        "launches": sum(priced.cost.launches * _parts(priced) for priced in calls),
        "largest_temporary_bytes": max(op.made for priced in calls for op, _ in priced.cost.ops),
        "costliest": [
            {"op": op, "module": module, "share": part / sum(by_op.values())}
            for (op, module), part in costliest
        ],
    }


def _slab_bytes(calls: Sequence[Priced], after: bool) -> int:
    """While the calls run, or ``after`` them."""
    opened = [slabs for priced in calls for slabs in priced.call.opened]
    return sum(size_of(s.specs(s.next_capacity if after else s.capacity)) for s in opened)


def _state_bytes(priced: Priced) -> int:
    given, states = inputs(priced.runner.plan.graph), priced.call.bucket.shapes.states
    return size_of([spec(given[at]).like(sizes) for at, sizes in states.items()])


def _bytes_left_behind(calls: Sequence[Priced], lengths: range) -> int:
    """Of the slabs that these calls' ones have replaced. Both are held while the rows move."""
    opened = [slabs for priced in calls for slabs in priced.call.opened]
    return sum(size_of(s.specs(s.earlier_capacity(lengths[0] - 1, len(lengths)))) for s in opened)


def _memory(
    prefill: Sequence[Priced],
    marked: Mapping[int, Sequence[Priced]],
    lengths: range,
    chip: ChipFigures,
) -> dict[str, Any]:
    last = marked[lengths[-1]]
    weights, cache = sum(p.runner.resident_bytes for p in last), _slab_bytes(last, after=False)
    is_split = any(priced.call.rows for priced in prefill)
    if is_split:  # each part has slabs of its own
        at_prefill = _slab_bytes(prefill, True) + sum(p.call.part_bytes for p in prefill)
    else:
        at_prefill = max(_slab_bytes(prefill, after) for after in (False, True))
    peaks = [at_prefill + max(priced.cost.peak for priced in prefill)]
    for calls in marked.values():
        beside = max(_bytes_left_behind(calls, lengths), *(priced.cost.peak for priced in calls))
        peaks.append(_slab_bytes(calls, after=False) + beside)
    states = sum(map(_state_bytes, last))
    return {
        "weight_bytes": weights,
        "kv_bytes": cache + states,
        "activation_bytes": max(peaks) - cache,
        "device_bytes": chip.memory,
        "fits": weights + states + max(peaks) <= chip.memory,
    }
