"""What ``generate`` times: a model on prompts, or whatever ``file.py:function`` returned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gaudi_compile.cli import loading, media, sharding, terminal, timing, tracing
from gaudi_compile.cli.flags import Loading
from gaudi_compile.cli.generate_flags import Decoding, Models, Workload
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.media.inputs import Media
from gaudi_compile.options import Options
from gaudi_compile.targets import memory
from gaudi_compile.targets.machine import Machine

# The least that a tokenizer holds.
_BYTES_PER_PROMPT, _BYTES_PER_TOKEN = 1024, 64


@dataclass(frozen=True)
class Job:
    subject: Any
    run: Callable[[Any, Any], timing.Run]  # takes the subject and the assistant, compiled
    prompts: list[str]
    cached_tokens: int | None = None
    assistant: torch.nn.Module | None = None


def load(
    name: str,
    work: Workload,
    decoding: Decoding,
    models: Models,
    how: Loading,
    machine: Machine,
    options: Options,
    given: Media,
) -> Job:
    settings = {**decoding.settings(), "max_new_tokens": work.max_new_tokens}
    if loading.is_function(name):
        if work.prompt or work.use_chat_template or decoding.bad_words:
            raise ConfigError(
                "--prompt, --use_chat_template and --bad_words need a tokenizer, "
                "and file.py:function has none"
            )
        if models.peft_model or models.assistant_model:
            raise ConfigError("--peft_model and --assistant_model need a model, not a function")
        if work.batch_size != 1 or work.max_input_tokens:
            terminal.notice("--batch_size and --max_input_tokens have no effect on given inputs")
        function = loading.load_function(name, how, machine.device)
        return _of_function(function, machine, settings, options)

    if given:
        return _with_media(name, work, models, how, machine, settings, options, given)
    if models.assistant_model and (work.batch_size, decoding.num_beams) != (1, 1):
        raise ConfigError("--assistant_model needs --batch_size 1 and --num_beams 1")
    if models.parallel_strategy != "none" and sharding.count(how.ranks, has_weights=True) == 1:
        terminal.notice("--parallel_strategy has no effect in one process; use torchrun")
    tokenizer, config = loading.load_tokenizer(name, how), loading.load_config(name, how)
    # Before any prompt is made, with the least length that they can have.
    least = max(work.max_input_tokens, 1)
    _check(config, how.dtype, (work.batch_size, least), machine, settings, options)
    what = f"tokenizing a batch of {work.batch_size}"
    needed = work.batch_size * (_BYTES_PER_PROMPT + least * _BYTES_PER_TOKEN)
    memory.check(needed, torch.device("cpu"), what, "use a smaller --batch_size")
    prompts = work.prompts()

    def encode() -> Any:
        return work.encode(tokenizer, prompts).to(machine.device)

    mask = encode()["attention_mask"]
    if not mask.any(1).all():
        raise ConfigError("a --prompt is empty")
    _check(config, how.dtype, mask.shape, machine, settings, options)
    tracing.check_positions(config, mask.shape[1], work.max_new_tokens)
    settings["pad_token_id"] = tokenizer.pad_token_id
    if words := decoding.bad_words:
        settings["bad_words_ids"] = tokenizer(words, add_special_tokens=False).input_ids
    decode = functools.partial(tokenizer.batch_decode, skip_special_tokens=True)
    # An adapter is merged before the weights are quantized.
    quant_config = None if models.peft_model else options.quant_config
    model = loading.load_model(name, how, machine.device, quant_config, models.parallel_strategy)
    if models.peft_model:
        model = loading.with_adapter(model, models.peft_model, how)
    job = _generating(model, prompts, encode, decode, machine, settings)
    if not models.assistant_model:
        return job
    assistant = loading.load_model(
        models.assistant_model, replace(how, model_revision=None), machine.device
    )
    return replace(job, assistant=assistant, cached_tokens=None)


def _with_media(
    name: str,
    work: Workload,
    models: Models,
    how: Loading,
    machine: Machine,
    settings: dict[str, Any],
    options: Options,
    given: Media,
) -> Job:
    """The prompt is a user's turn, and is never cut."""
    if models.assistant_model:
        raise ConfigError("--assistant_model cannot be used with --image or --audio")
    if work.max_input_tokens > 0:
        terminal.notice("--max_input_tokens has no effect with --image or --audio")
    _check(
        loading.load_config(name, how), how.dtype, (work.batch_size, 1), machine, settings, options
    )
    quant_config = None if models.peft_model else options.quant_config
    model = loading.load_model(
        name, how, machine.device, quant_config, models.parallel_strategy, with_towers=True
    )
    prompts = replace(work, prompt=work.prompt or [media.PROMPT]).prompts()
    example = media.example(name, how, model, given, prompts)
    shape = tracing.prompt_shape(model, example.encode())
    _check(model.config, how.dtype, shape, machine, settings, options)
    if models.peft_model:
        model = loading.with_adapter(model, models.peft_model, how)
    return _generating(model, prompts, example.encode, example.decode or _spelt, machine, settings)


def _check(
    config: Any,
    dtype: torch.dtype,
    shape: Sequence[int],
    machine: Machine,
    settings: dict[str, Any],
    options: Options,
) -> None:
    (batch, length), new_tokens = shape, settings["max_new_tokens"]
    batch *= max(settings["num_beams"], settings["num_return_sequences"])
    traffic.check_prompt(config, length, "the prompt")
    traffic.check_memory(config, options, dtype, machine.device, batch, length, new_tokens)


def _of_function(
    function: loading.Function, machine: Machine, settings: dict[str, Any], options: Options
) -> Job:
    """A language model generates from its example token ids. Anything else is just called."""
    call, args, kwargs = function.call, function.args, function.kwargs
    inputs = {"input_ids": args[0], **kwargs} if len(args) == 1 else kwargs
    if hasattr(call, "generate") and "input_ids" in inputs:
        _check(call.config, call.dtype, inputs["input_ids"].shape, machine, settings, options)
        tracing.check_positions(
            call.config, inputs["input_ids"].shape[1], settings["max_new_tokens"]
        )
        prompts = _spelt(inputs["input_ids"])
        return _generating(call, prompts, lambda: inputs, _spelt, machine, settings)
    terminal.notice("this is no language model with input_ids, so each run is one call of it")
    return Job(
        call, lambda compiled, _: timing.call(lambda: compiled(*args, **kwargs), machine), []
    )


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
    tokens = tracing.prompt_shape(model, encode())[1] + settings["max_new_tokens"]

    def run(compiled: Any, assistant: Any) -> timing.Run:
        given = settings if assistant is None else {**settings, "assistant_model": assistant}
        return timing.generation(compiled, encode, decode, machine, given)

    return Job(model, run, prompts, cached_tokens=tokens - 1)
