"""From a step's logits to its tokens, by transformers' own processors, in a program of its own.

So other sampling settings never trace or compile the model again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from gaudi_compile.compat.module_calls import own_copy
from gaudi_compile.compat.tensors import with_varying_rows
from gaudi_compile.integrations.serving.engine import Computed
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets import Target
from gaudi_compile.targets.driver import Driver

_INPUTS = ("temperature", "top_p", "min_p")  # whose values are not compiled in

# Settings that need a request's earlier tokens or its length, each with its value when it is off.
_UNSUPPORTED = {
    "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0,
    "guidance_scale": 1, "num_beams": 1, "sequence_bias": None, "bad_words_ids": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None, "watermarking_config": None, "stop_strings": None,
}  # fmt: skip


def only_supported(settings: GenerationConfig) -> GenerationConfig:
    """Warns of the others. They are not refused, since many checkpoints come with one."""
    names = [n for n, off in _UNSUPPORTED.items() if getattr(settings, n, None) not in (None, off)]
    if settings.max_length and not settings.max_new_tokens:
        warn_once("continuous batching ignores the setting max_length; use max_new_tokens")
    if not names:
        return settings
    warn_once(f"continuous batching ignores {', '.join(names)}, so tokens differ from generate's")
    settings = copy.copy(settings)
    vars(settings).update(dict.fromkeys(names))
    return settings


def _choose(
    processors: Any,
    driver: Driver,
    logits: Tensor,
    given: Tensor,
    noise: Tensor | None,
    with_logprobs: bool,
) -> tuple[Tensor, Tensor | None]:
    """``given`` has each row's last token, and then its own settings."""
    scores = processors(given[:, 0], logits.float(), given[:, 1:].T)
    ranked = scores if noise is None else scores.softmax(-1) / driver.as_exponential(noise)
    tokens = ranked.argmax(-1)
    if not with_logprobs:
        return tokens, None
    return tokens, scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


class Choice:
    def __init__(
        self,
        processors: Any,
        samples: bool,
        with_logprobs: bool,
        target: Target,
        options: Mapping[str, object] | None,
    ) -> None:
        self._stock, self._samples, self._with_logprobs = processors, samples, with_logprobs
        self._device, self._driver = target.device, target.driver()
        self._options: dict[str, Any] = {**(options or {}), "quant_config": NO_FP8}
        self._compiled: Callable[..., tuple[Tensor, Tensor | None]] | None = None
        self._traced = copy.copy(processors)
        self._traced.logits_processor = list(map(self._with_inputs, processors.logits_processor))

    def _with_inputs(self, processor: object) -> object:
        twin = copy.copy(processor)
        for name in vars(twin).keys() & _INPUTS:
            value = torch.tensor(vars(twin)[name], dtype=torch.float32)
            vars(twin)[name] = value.to(self._device)
        return twin

    def __call__(self, computed: Computed, states: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """Tokens and their log-probabilities. ``states`` are the scheduler's, for the runs."""
        if not (self._samples or self._with_logprobs or self._stock.do_processing):
            return computed.greedy, None
        logits, noise = with_varying_rows(computed.logits), None
        given = torch.zeros(1 + self._stock.tensors_required, len(logits), dtype=torch.int32)
        given[0, : len(computed.runs)] = torch.tensor([run.ids[-1] for run in computed.runs])
        self._stock.fill_defaults(given[1:])
        self._stock.prepare_tensor_args(states, given[1:])
        if self._samples:
            noise = with_varying_rows(torch.empty_like(logits, dtype=torch.float32))
            self._driver.draw(noise)
        by_row = with_varying_rows(
            given.T.clone(memory_format=torch.contiguous_format).to(self._device)
        )
        if self._compiled is None:
            own = own_copy(_choose, f"choose_from_{logits.shape[1]}")
            self._compiled = torch.compile(own, backend="gaudi", options=self._options)
        return self._compiled(
            self._traced, self._driver, logits, by_row, noise, self._with_logprobs
        )
