"""Takes a model through prefill and one decode step, for ``dump`` and ``explain``."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gaudi_compile.backend import gaudi
from gaudi_compile.cli import dry_run, loading, media, terminal
from gaudi_compile.cli.flags import Loading
from gaudi_compile.compat import fakes
from gaudi_compile.errors import ConfigError, GaudiCompileWarning
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.decode_loop import CACHE_NAMES
from gaudi_compile.integrations.media.chain import NEEDS_WEIGHTS
from gaudi_compile.integrations.media.inputs import Media, lengthened
from gaudi_compile.options import Options
from gaudi_compile.quant import observers
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets import memory
from gaudi_compile.targets.machine import Machine

_INPUT_BYTES = 24  # for each token: its id, its position and its entry in the mask


def load(
    name: str,
    how: Loading,
    machine: Machine,
    no_weights: bool,
    options: Options,
    with_towers: bool = False,
) -> Any:
    """A ``loading.Function`` or a model of transformers."""
    options.check_outputs()
    if no_weights and loading.is_function(name):
        raise ConfigError("--no-weights needs a model with a config, not file.py:function")
    is_measuring = options.quant_config and options.quant_config.mode == "measure"
    if no_weights and (options.verify or is_measuring):
        raise ConfigError("--verify and measuring for fp8 need the weights")
    if loading.is_function(name):
        return loading.load_function(name, how, machine.device)
    quant_config = None if options.verify else options.quant_config  # it compares with the original
    if no_weights:
        return loading.load_blank(name, how, machine, quant_config, with_towers)
    return loading.load_model(name, how, machine.device, quant_config, with_towers=with_towers)


def _needs_values(options: Options) -> bool:
    return options.verify or options.quant_config is not None


@contextmanager
def inspecting(what: str) -> Iterator[None]:
    """Made-up inputs must not end up in fp8 measurements, and the report has the warnings."""
    with terminal.working(what), torch.no_grad(), observers.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", GaudiCompileWarning)
        yield


def is_decoder(subject: Any) -> bool:
    """Whether it is a language model with no encoder."""
    is_model = not isinstance(subject, loading.Function)
    return is_model and subject.can_generate() and not subject.config.is_encoder_decoder


def prompt_shape(model: Any, inputs: Mapping[str, torch.Tensor]) -> tuple[int, int]:
    """That of the decoder, which after an encoder starts from one token."""
    first = inputs.get("input_ids", next(iter(inputs.values())))
    return len(first), first.shape[1] if is_decoder(model) else 1


def media_inputs(
    subject: Any, name: str, how: Loading, given: Media, batch: int
) -> dict[str, torch.Tensor] | None:
    if not (given := media.or_usual(given, subject)):
        return None
    return media.example(name, how, subject, given, [media.PROMPT] * batch).encode()


def trace(
    subject: Any,
    options: dict[str, Any],
    batch: int,
    length: int,
    given: dict[str, torch.Tensor] | None = None,
) -> Any:
    """Returns a language model's cache. ``given`` are inputs with media, if there are any."""
    parsed = Options.parse(options)
    is_fake = not isinstance(subject, loading.Function) and fakes.are_in_use(subject.parameters())
    backend = gaudi if _needs_values(parsed) and not is_fake else dry_run.backend
    if isinstance(subject, loading.Function):
        with inspecting("tracing"):
            compiled = torch.compile(subject.call, backend=backend, options=options)
            compiled(*subject.args, **subject.kwargs)
        return None
    check_positions(subject.config, length, 1)
    what = f"a batch of {batch} with {length} tokens"
    advice = "use a smaller --batch_size or --max_input_tokens"
    memory.check(batch * length * _INPUT_BYTES, torch.device("cpu"), what, advice)
    if not is_decoder(subject):
        return _trace_encoder(
            torch.compile(subject, backend=backend, options=options), batch, length, given
        )
    if not is_fake:
        traffic.check_memory(
            subject.config, parsed, subject.dtype, subject.device, batch, length, 1
        )
    compiled, cache = torch.compile(subject, backend=backend, options=options), new_cache(subject)
    if given:
        given = lengthened(given, length := max(length, given["input_ids"].shape[1]))
    prefill = step_inputs(subject, batch, 0, length, cache)
    if given:  # the model works out the positions of its images
        prefill = {**prefill, **given, "position_ids": None}
    with inspecting("tracing prefill"):
        try:
            compiled(**prefill)
        except fakes.NEEDS_VALUES:
            raise ConfigError(NEEDS_WEIGHTS) from None
    with inspecting("tracing decode"):
        compiled(**step_inputs(subject, batch, length, 1, cache))
    return cache


def _trace_encoder(
    compiled: Any, batch: int, length: int, given: dict[str, torch.Tensor] | None
) -> None:
    """And then the first two steps of its decoder, if it has one."""
    from transformers import EncoderDecoderCache

    ids = torch.ones(batch, length, dtype=torch.int64).to(compiled.device)
    given = given or {"input_ids": ids, "attention_mask": ids.clone()}
    if not compiled.config.is_encoder_decoder:
        with inspecting("tracing"):
            compiled(**given)
        return
    with inspecting("tracing the encoder"):
        encoded = compiled.get_encoder()(**given, return_dict=True)
    step = {
        "encoder_outputs": encoded,
        "attention_mask": given.get("attention_mask"),
        "decoder_input_ids": ids[:, :1].clone(),
        "use_cache": True,
        **dict.fromkeys(CACHE_NAMES, EncoderDecoderCache(new_cache(compiled), new_cache(compiled))),
    }
    accepted = inspect.signature(compiled._orig_mod.forward).parameters
    for name in ("prefill", "decode"):
        with inspecting(f"tracing {name}"):
            compiled(**{key: value for key, value in step.items() if key in accepted})


def check_positions(config: Any, length: int, new_tokens: int) -> None:
    """A model with a table of positions would fail on an index, deep inside. A rotary one may
    generate past its limit."""
    traffic.check_prompt(config, length, "the prompt")
    limit, tokens = traffic.positions(config), length + new_tokens
    if limit and tokens > limit:
        message = f"the model has {limit} positions, and these sizes need {tokens}"
        if not getattr(config.get_text_config(), "rope_parameters", None):
            raise ConfigError(message)
        warn_once(message)


def new_cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config.get_text_config(decoder=True))


def step_inputs(model: Any, batch: int, past: int, new: int, cache: Any) -> dict[str, Any]:
    """What ``generate`` passes, which cannot itself run on fake tensors. As there, a single
    prompt has no padding and so no mask."""
    positions = torch.arange(past, past + new).repeat(batch, 1)
    inputs = {
        "input_ids": torch.ones(batch, new, dtype=torch.int64).to(model.device),
        "position_ids": positions.to(model.device),
        **dict.fromkeys(CACHE_NAMES, cache),
        "use_cache": True,
        "logits_to_keep": 1,
    }
    if batch > 1:
        inputs["attention_mask"] = torch.ones(batch, past + new, dtype=torch.int64).to(model.device)
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
