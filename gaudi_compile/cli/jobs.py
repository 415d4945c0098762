"""What ``generate`` times: a model on prompts, or whatever ``file.py:function`` returned."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gaudi_compile.cli import loading, terminal, timing, tracing
from gaudi_compile.cli.flags import Loading
from gaudi_compile.cli.generate_flags import Decoding, Workload
from gaudi_compile.cli.machine import Machine
from gaudi_compile.errors import ConfigError


@dataclass(frozen=True)
class Job:
    subject: Any
    run: Callable[[Any], timing.Run]  # takes the compiled subject
    prompts: list[str]
    cached_tokens: int | None = None


def load(name: str, work: Workload, decoding: Decoding, how: Loading, machine: Machine) -> Job:
    settings = {**decoding.settings(), "max_new_tokens": work.max_new_tokens}
    if loading.is_function(name):
        if work.prompt or work.use_chat_template or decoding.bad_words:
            raise ConfigError(
                "--prompt, --use_chat_template and --bad_words need a tokenizer, "
                "and file.py:function has none"
            )
        if work.batch_size != 1 or work.max_input_tokens:
            terminal.notice("--batch_size and --max_input_tokens have no effect on given inputs")
        return _of_function(loading.load_function(name, how, machine.device), machine, settings)

    tokenizer, prompts = loading.load_tokenizer(name, how), work.prompts()

    def encode() -> Any:
        return work.encode(tokenizer, prompts).to(machine.device)

    if not encode()["attention_mask"].any(1).all():
        raise ConfigError("a --prompt is empty")
    settings["pad_token_id"] = tokenizer.pad_token_id
    if words := decoding.bad_words:
        settings["bad_words_ids"] = tokenizer(words, add_special_tokens=False).input_ids
    decode = functools.partial(tokenizer.batch_decode, skip_special_tokens=True)
    model = loading.load_model(name, how, machine.device)
    return _generating(model, prompts, encode, decode, machine, settings)


def _of_function(function: loading.Function, machine: Machine, settings: dict[str, Any]) -> Job:
    """A language model generates from its example token ids. Anything else is just called."""
    call, args, kwargs = function.call, function.args, function.kwargs
    inputs = {"input_ids": args[0], **kwargs} if len(args) == 1 else kwargs
    if hasattr(call, "generate") and "input_ids" in inputs:
        prompts = _spelt(inputs["input_ids"])
        return _generating(call, prompts, lambda: inputs, _spelt, machine, settings)
    terminal.notice("this is no language model with input_ids, so each run is one call of it")
    return Job(call, lambda compiled: timing.call(lambda: compiled(*args, **kwargs), machine), [])


def _spelt(tokens: torch.Tensor) -> list[str]:
    return [" ".join(map(str, row)) for row in tokens.tolist()]


def _generating(
    model: Any,
    prompts: list[str],
    encode: Callable[[], Any],
    decode: Callable[[torch.Tensor], list[str]],
    machine: Machine,
    settings: dict[str, Any],
) -> Job:
    tokens = encode()["input_ids"].shape[1] + settings["max_new_tokens"]
    tracing.check_fits(model, tokens)

    def run(compiled: Any) -> timing.Run:
        return timing.generation(compiled, encode, decode, machine, settings)

    return Job(model, run, prompts, cached_tokens=tokens - 1)
