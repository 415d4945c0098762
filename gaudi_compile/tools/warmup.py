"""Builds ahead of time every graph and program that some stated traffic can need."""

from __future__ import annotations

import bisect
import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.compiled_options import compiled_options
from gaudi_compile.compat.distributed import local
from gaudi_compile.compiler.bucketing import Warmed
from gaudi_compile.compiler.buckets import Ladder, batch_ladder, length_ladder, prompt_ladder
from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.media.inputs import AudioSource, ImageSource
from gaudi_compile.integrations.media.samples import Sample, samples_for
from gaudi_compile.options import MAX_SIZE, Options, check_size, check_sizes
from gaudi_compile.quant import observers
from gaudi_compile.report.progress import counted
from gaudi_compile.runtime.owners import Owner, owner_of
from gaudi_compile.runtime.requests import is_rehearsal, rehearses_stock_loop
from gaudi_compile.runtime.runner import MOST_BUCKETS

_FIRST_STEPS = 4  # a cache's first sizes, and those around a window, may be Dynamo graphs apart


@dataclass(frozen=True)
class Request:
    batch: int
    length: int
    is_padded: bool  # generate drops a mask of all ones, and Dynamo then traces another graph
    new_tokens: int


@dataclass(frozen=True)
class Rehearsal:
    request: Request
    settings: dict[str, Any]
    media: Sample | None = None


_rehearsed = CACHES.add("rehearsals", weakref.WeakKeyDictionary[Owner, list[Rehearsal]]())


def warmup(
    model: Any,
    batch_sizes: Sequence[int] = (1,),
    prompt_lengths: Sequence[int] = (128,),
    max_new_tokens: int = 128,
    *,
    serving: object = False,
    images: Sequence[ImageSource | list[ImageSource]] = (),
    audio: Sequence[AudioSource | list[AudioSource]] = (),
    processor: object = None,
    **generate_kwargs: Any,
) -> None:
    """Run ``model.generate`` on made-up prompts, so that real ones wait for no compile.

    A prompt length stands for every length in its bucket. ``generate_kwargs`` are the settings that
    real requests will have, such as ``do_sample``, ``top_p``, ``num_beams`` or
    ``cache_implementation``.

    Each entry of ``images`` or ``audio`` is what one kind of prompt comes with: a file or a size,
    or a list of those. ``processor`` defaults to the checkpoint's.

    With ``serving``, True or a ``ContinuousBatchingConfig``, it is continuous batching that is
    warmed up, for all traffic up to the largest of these sizes.
    """
    given = compiled_options(model)
    if given is None or not hasattr(model, "generate"):
        raise ConfigError('warmup needs a model with generate(), compiled with backend="gaudi"')
    options = Options.parse(**given)
    batches = check_sizes("batch_sizes", batch_sizes)
    lengths = check_sizes("prompt_lengths", prompt_lengths)
    check_size("max_new_tokens", max_new_tokens)
    traffic.check_prompt(model.config, lengths[-1], "the longest of prompt_lengths")
    limit = traffic.positions(model.config)
    steps = min(max_new_tokens, limit - lengths[-1] + 1) if limit else max_new_tokens
    samples = samples_for(model, images, audio, processor)
    if serving is not False and samples:
        raise ConfigError("continuous batching takes text only, so leave out images and audio")
    if serving is not False:
        return _for_serving(model, serving, batches[-1], lengths[-1] + steps, generate_kwargs)
    lengths = tuple(sorted({*lengths, *(sample.tokens for sample in samples if sample.tokens)}))
    _check_memory(model, options, batches[-1], lengths[-1], steps, generate_kwargs)
    requests = requests_for(options, model.config, batches, lengths, max_new_tokens)
    rehearsals = _with_media(
        requests, samples, generate_kwargs, length_ladder(options), max_new_tokens
    )
    console = _console()
    console.print(
        f"gaudi_compile: warming up batch sizes {list(batches)}, prompts in the buckets "
        f"{sorted(set(map(prompt_ladder(options), lengths)))} and {max_new_tokens} new tokens, "
        f"with {len(rehearsals)} requests"
    )
    if steps < max_new_tokens:
        console.print(f"gaudi_compile: warm-up stops at the model's {limit} positions")
    if options.release_weights:  # the first call changes the weights, and so its own graph
        rehearsals.insert(0, replace(rehearsals[0], request=Request(1, 2, False, 1)))
    tops = tuple(map(prompt_ladder(options), lengths))
    warmed = Warmed(batches, tops, min(tops[-1] + max_new_tokens, limit or MAX_SIZE))
    rehearsals = _expect(model, warmed, rehearsals)
    loops = (True, False) if options.decode_loop else (True,)
    _mark(model, is_warm=False)
    with observers.paused(), torch.random.fork_rng(devices=[]), _holding(is_rehearsal, True):
        for rehearsal in track(rehearsals, "warm-up", console=console):
            for is_stock in loops if rehearsal.request.new_tokens > 1 else (True,):
                with _holding(rehearses_stock_loop, is_stock):
                    _run(model, rehearsal, is_stock)
    _mark(model, is_warm=True)


def _with_media(
    requests: list[Request],
    samples: Sequence[Sample],
    settings: dict[str, Any],
    ladder: Ladder,
    new_tokens: int,
) -> list[Rehearsal]:
    """A sample leaves out the prompts that are too short for it. One with no text needs one."""
    found = [] if samples else [Rehearsal(request, settings) for request in requests]
    for sample in samples:
        if not sample.tokens:
            own = [
                Request(n, 1, False, new_tokens) for n in sorted({each.batch for each in requests})
            ]
        else:
            own = [each for each in requests if ladder(each.length) >= ladder(sample.tokens)]
        found += [Rehearsal(request, settings, sample) for request in own]
    return found


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, quiet=not is_first_rank())


def _for_serving(
    model: Any, serving: object, requests: int, longest: int, settings: dict[str, Any]
) -> None:
    from transformers import ContinuousBatchingConfig

    if serving is not True and not isinstance(serving, ContinuousBatchingConfig):
        raise ConfigError(f"serving must be True or a ContinuousBatchingConfig, not {serving!r}")
    batching: Any = ContinuousBatchingConfig() if serving is True else copy.copy(serving)
    batching.max_requests_per_batch = batching.max_requests_per_batch or requests
    generation = copy.deepcopy(settings.pop("generation_config", None) or model.generation_config)
    if unknown := generation.update(**settings):
        raise ConfigError(f"{min(unknown)} is not a setting of generation")
    _mark(model, is_warm=False)
    manager = model.init_continuous_batching(generation, batching)
    if not hasattr(manager, "rehearsals"):
        raise ConfigError("this version of transformers has no continuous batching to warm up")
    console = _console()
    with observers.paused(), torch.random.fork_rng(devices=[]):
        rehearsals = manager.rehearsals(longest)
        console.print(
            f"gaudi_compile: warming up {batching.max_requests_per_batch} requests at once, of up "
            f"to {longest} tokens, with {len(rehearsals)} programs"
        )
        for rehearse in counted("gaudi_compile: program", rehearsals, console):
            rehearse()
    manager.destroy()
    _mark(model, is_warm=True)


@contextmanager
def _holding(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def _check_memory(
    model: Any, options: Options, batch: int, length: int, steps: int, settings: dict[str, Any]
) -> None:
    beams = check_size("num_beams", settings.get("num_beams") or 1)
    if settings.get("use_cache") is False or settings.get("cache_implementation"):
        steps = 0  # the cache is not in slabs
    if chunk := settings.get("prefill_chunk_size"):
        length, steps = min(length, chunk), steps and steps + max(length - chunk, 0)
    traffic.check_memory(
        model.config, options, model.dtype, model.device, batch * beams, length, steps
    )


def _expect(model: Any, traffic: Warmed, rehearsals: list[Rehearsal]) -> list[Rehearsal]:
    """Gives those to run. New traffic can change the buckets of what was warmed up before."""
    owners = [owner_of(local(weight)) for weight in model.parameters()]
    earlier = _rehearsed.get(owners[0], [])
    is_same = all(o.warmed and o.warmed.joined(traffic) == o.warmed for o in owners)
    for owner in owners:
        owner.warmed = owner.warmed.joined(traffic) if owner.warmed else traffic
    _rehearsed[owners[0]] = earlier + rehearsals
    return rehearsals if is_same else earlier + rehearsals


def _mark(model: Any, is_warm: bool) -> None:
    for weight in model.parameters():
        owner_of(local(weight)).is_warm = is_warm


def requests_for(
    options: Options, config: Any, batches: Iterable[int], lengths: Iterable[int], new_tokens: int
) -> list[Request]:
    """For each bucket: its edges, the lengths around a window, and one walk through all that its
    prompts can grow to."""
    ladder = length_ladder(options)
    special = {2, 3} | {w + d for w in traffic.windows(config) for d in range(-3, 3)}
    longest = traffic.positions(config) or torch.iinfo(torch.int64).max
    # Batch 1 is never padded, and is a graph of its own.
    # Past 8, the default bucket of a batch depends on the model.
    rounded = {
        n: batch_ladder(options)(n) if options.batch_buckets or n <= 8 else n for n in batches
    }
    sizes = {(size == 1, bucket): size for size, bucket in rounded.items()}
    requests = []
    for batch, is_padded in itertools.product(sizes.values(), (False, True)):
        for top in sorted(set(map(prompt_ladder(options), lengths))):
            low, top = max(_bottom(ladder, ladder(top)), 1 + is_padded), min(top, longest - 1)
            if low == longest:  # its bucket holds no other length, and has room for no step
                requests.append(Request(batch, low, is_padded, 1))
            starts = {low, top} | {length for length in special if low <= length <= top}
            for length in sorted(start for start in starts if is_padded < start < longest):
                steps = top - low + new_tokens if length == low else min(new_tokens, _FIRST_STEPS)
                requests.append(Request(batch, length, is_padded, min(steps, longest - length)))
    _check_count(ladder, len(sizes), requests)
    return requests


def _check_count(ladder: Ladder, batch_buckets: int, requests: Sequence[Request]) -> None:
    """Programs past the limit would push out those that were built first."""
    visited: set[int] = set()
    for start, steps in {(request.length, request.new_tokens) for request in requests}:
        bucket = start - 1
        while bucket < start + steps - 1:
            visited.add(bucket := ladder(bucket + 1))
            if len(visited) * batch_buckets > MOST_BUCKETS:
                raise ConfigError(
                    f"these sizes need more than the {MOST_BUCKETS} programs that a graph keeps; "
                    "use fewer, larger buckets"
                )


def _bottom(ladder: Ladder, top: int) -> int:
    """The shortest length in a bucket."""
    return bisect.bisect_left(range(top), top, lo=1, key=ladder)


def _run(model: Any, rehearsal: Rehearsal, is_stock: bool) -> None:
    """The stock loop's programs serve any settings. The decode loop's are for the given ones."""
    request = rehearsal.request
    ids = torch.ones(request.batch, request.length, dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[0, 0] = not request.is_padded
    given = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
    if rehearsal.media:
        given = rehearsal.media.inputs(model, request.batch, request.length, request.is_padded)
    settings = {"pad_token_id": 0, **rehearsal.settings, "max_new_tokens": request.new_tokens}
    if is_stock:
        settings |= {"min_new_tokens": request.new_tokens, "do_sample": False}
    model.generate(**settings | given)
