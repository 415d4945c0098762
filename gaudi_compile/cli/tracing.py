"""Takes a model through prefill and one decode step, for ``dump`` and ``explain``."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gaudi_compile.backend import gaudi
from gaudi_compile.cli import dry_run, loading, terminal
from gaudi_compile.cli.flags import Loading
from gaudi_compile.cli.machine import Machine
from gaudi_compile.errors import ConfigError, GaudiCompileWarning
from gaudi_compile.fp8 import observers
from gaudi_compile.options import Options


def load(name: str, how: Loading, machine: Machine, no_weights: bool, options: Options) -> Any:
    """A ``loading.Function`` or a language model."""
    if no_weights and loading.is_function(name):
        raise ConfigError("--no-weights needs a model with a config, not file.py:function")
    if no_weights and _needs_values(options):
        raise ConfigError("--verify and fp8 (--quant_config, QUANT_CONFIG) need the weights")
    if loading.is_function(name):
        return loading.load_function(name, how, machine.device)
    return loading.load_model(name, how, machine.device, weights=not no_weights)


def _needs_values(options: Options) -> bool:
    return options.verify or options.quant_config is not None


@contextmanager
def inspecting(what: str) -> Iterator[None]:
    """Made-up inputs must not end up in fp8 measurements, and the report has the warnings."""
    with terminal.working(what), torch.no_grad(), observers.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", GaudiCompileWarning)
        yield


def trace(subject: Any, options: dict[str, Any], batch: int, length: int) -> Any:
    """Returns a language model's cache."""
    backend = gaudi if _needs_values(Options.parse(options)) else dry_run.backend
    if isinstance(subject, loading.Function):
        with inspecting("tracing"):
            compiled = torch.compile(subject.call, backend=backend, options=options)
            compiled(*subject.args, **subject.kwargs)
        return None
    check_fits(subject, length + 1)
    compiled, cache = torch.compile(subject, backend=backend, options=options), _cache(subject)
    for name, past, new in (("prefill", 0, length), ("decode", length, 1)):
        with inspecting(f"tracing {name}"):
            compiled(**_inputs(subject, batch, past, new, cache))
    return cache


def check_fits(model: Any, tokens: int) -> None:
    """A model with a table of positions would fail on an index, deep inside."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if limit and tokens > limit and not getattr(config, "rope_parameters", None):
        raise ConfigError(f"the model has {limit} positions, and these sizes need {tokens}")


def _cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _inputs(model: Any, batch: int, past: int, new: int, cache: Any) -> dict[str, Any]:
    """What ``generate`` passes, which cannot itself run on fake tensors. As there, a single
    prompt has no padding and so no mask."""
    positions = torch.arange(past, past + new).repeat(batch, 1)
    inputs = {
        "input_ids": torch.ones(batch, new, dtype=torch.int64).to(model.device),
        "position_ids": positions.to(model.device),
        **dict.fromkeys(("cache", "past_key_values", "cache_params"), cache),  # by release
        "use_cache": True,
        "logits_to_keep": 1,
    }
    if batch > 1:
        inputs["attention_mask"] = torch.ones(batch, past + new, dtype=torch.int64).to(model.device)
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
