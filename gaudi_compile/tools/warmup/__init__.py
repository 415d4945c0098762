"""Builds ahead of time every graph and program that some stated traffic can need."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.compiled_options import compiled_options
from gaudi_compile.compat.distributed import local
from gaudi_compile.compiler.bucketing import Warmed
from gaudi_compile.compiler.buckets import prompt_ladder
from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.media.inputs import AudioSource, ImageSource
from gaudi_compile.integrations.media.samples import Sample, samples_for
from gaudi_compile.options import MAX_SIZE, Options, check_size, check_sizes
from gaudi_compile.quant import observers
from gaudi_compile.runtime.owners import Owner, owner_of
from gaudi_compile.tools.warmup.generating import Rehearser, Traffic
from gaudi_compile.tools.warmup.rehearsing import Programme
from gaudi_compile.tools.warmup.requests import walks

_rehearsed = CACHES.add("rehearsals", weakref.WeakKeyDictionary[Owner, list[Traffic]]())


def warmup(
    model: Any,
    batch_sizes: Sequence[int] = (1,),
    prompt_lengths: Sequence[int] = (128,),
    max_new_tokens: int = 128,
    *,
    chats: bool = True,
    serving: object = False,
    images: Sequence[ImageSource | list[ImageSource]] = (),
    audio: Sequence[AudioSource | list[AudioSource]] = (),
    processor: object = None,
    **generate_kwargs: Any,
) -> None:
    """Build the programs for some traffic, so that real requests wait for no compile.

    A prompt length stands for every length in its bucket. ``generate_kwargs`` are the settings that
    real requests will have, such as ``do_sample``, ``top_p``, ``num_beams`` or
    ``cache_implementation``.

    With ``chats``, all shorter prompts are covered too, and so are turns that continue from a kept
    cache, until it holds the longest prompt and its new tokens, or ``max_length``.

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
        sizes = batches[-1], lengths[-1] + steps
        return _for_serving(model, serving, *sizes, generate_kwargs, options.verify)
    lengths = tuple(sorted({*lengths, *(sample.tokens for sample in samples if sample.tokens)}))
    _check_memory(model, options, batches[-1], lengths[-1], steps, generate_kwargs)
    walks(options, model.config, batches, lengths, max_new_tokens)  # which refuses too many
    tops = sorted(set(map(prompt_ladder(options), lengths)))
    console = _console()
    console.print(
        f"gaudi_compile: warming up batch sizes {list(batches)}, prompts in the buckets {tops} and "
        f"{max_new_tokens} new tokens; tracing the model",
        soft_wrap=True,
    )
    if steps < max_new_tokens:
        console.print(f"gaudi_compile: warm-up stops at the model's {limit} positions")
    media: Sequence[Sample | None] = [*samples] or [None]
    kinds = [
        Traffic(batches, lengths, max_new_tokens, generate_kwargs, sample, chats)
        for sample in media
    ]
    warmed = Warmed(batches, tuple(tops), min(tops[-1] + max_new_tokens, limit or MAX_SIZE))
    has_turns = chats or kinds[0].setting(model, "prefill_chunk_size")
    if has_turns and kinds[0].has_strokes(model, options):
        context = min(max(warmed.final_length, options.max_length or 0), limit or MAX_SIZE)
        warmed = replace(warmed, context=context)
    warmed, kinds = _expect(model, warmed, kinds)
    programme = Programme(console, model.device.type == "hpu")
    with _warming(model):
        for kind in kinds:
            Rehearser(model, options, kind, programme).survey(warmed)
        programme.build()


@contextmanager
def _warming(model: Any) -> Iterator[None]:
    _mark(model, is_warm=False)
    with observers.paused(), torch.random.fork_rng(devices=[]):
        yield
    _mark(model, is_warm=True)


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, quiet=not is_first_rank())


def _for_serving(
    model: Any,
    serving: object,
    requests: int,
    longest: int,
    settings: dict[str, Any],
    is_checked: bool,
) -> None:
    from transformers import ContinuousBatchingConfig

    if serving is not True and not isinstance(serving, ContinuousBatchingConfig):
        raise ConfigError(f"serving must be True or a ContinuousBatchingConfig, not {serving!r}")
    batching: Any = ContinuousBatchingConfig() if serving is True else copy.copy(serving)
    batching.max_requests_per_batch = batching.max_requests_per_batch or requests
    generation = copy.deepcopy(settings.pop("generation_config", None) or model.generation_config)
    if unknown := generation.update(**settings):
        raise ConfigError(f"{min(unknown)} is not a setting of generation")
    manager = model.init_continuous_batching(generation, batching)
    if not hasattr(manager, "rehearsals"):
        raise ConfigError("this version of transformers has no continuous batching to warm up")
    console = _console()
    console.print(
        f"gaudi_compile: warming up {batching.max_requests_per_batch} requests at once, of up to "
        f"{longest} tokens; tracing the model",
        soft_wrap=True,
    )
    programme = Programme(console, model.device.type == "hpu")
    with _warming(model):
        (programme.run_in_full if is_checked else programme.survey)(manager.rehearsals(longest))
        programme.build()
    manager.destroy()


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


def _expect(model: Any, warmed: Warmed, kinds: list[Traffic]) -> tuple[Warmed, list[Traffic]]:
    """Gives all that is warmed, and what to rehearse. New traffic can change earlier buckets."""
    owners = [owner_of(local(weight)) for weight in model.parameters()]
    earlier = _rehearsed.get(owners[0], [])
    is_same = all(o.warmed and o.warmed.joined(warmed) == o.warmed for o in owners)
    for owner in owners:
        owner.warmed = owner.warmed.joined(warmed) if owner.warmed else warmed
    _rehearsed[owners[0]] = earlier + kinds
    return owners[0].warmed or warmed, kinds if is_same else earlier + kinds


def _mark(model: Any, is_warm: bool) -> None:
    for weight in model.parameters():
        owner_of(local(weight)).is_warm = is_warm
