"""transformers' batch processor, with the model's step replaced by the engine's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.requests import FutureRequestState, RequestState

from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.serving.blocks import Blocks
from gaudi_compile.integrations.serving.choice import Choice
from gaudi_compile.integrations.serving.engine import Engine, Run

_RANGES = {"temperature": (1e-30, 1e30), "top_p": (0, 1), "top_k": (0, 2**31 - 1)}


class _Step:
    """Stands in for ``ContinuousBatchingIOs``, whose masks and indices grow with the cache."""

    compute_stream = None

    def __init__(self, cache: Blocks) -> None:
        self._tables = [allocator.block_table for allocator in cache.cache_allocators.values()]
        self.reset()

    def reset(self) -> None:
        self.requests: Sequence[FutureRequestState] = []
        self.runs: list[Run] = []
        self.chosen: dict[int, tuple[int, float]] = {}  # by a request's place in the step
        self.has_logprobs = False

    def prepare_batch_tensors(self, requests_in_batch: Sequence[Any], **_: object) -> None:
        self.reset()
        self.requests = requests_in_batch
        for number, request in enumerate(requests_in_batch):
            state, wanted = request.state, number if request.has_new_token else None
            blocks = [table[state.request_id] for table in self._tables]
            self.runs.append(Run(wanted, state.tokens_to_process, state.position_offset, blocks))
            state.position_offset += request.query_length

    def prepare_batch_update(self) -> tuple[Sequence[Any], list[int], list[float] | None]:
        chosen = [self.chosen[number] for number in sorted(self.chosen)]
        logprobs = [logprob for _, logprob in chosen] if self.has_logprobs else None
        return self.requests, [token for token, _ in chosen], logprobs


class PagedProcessor(ContinuousBatchProcessor):
    def attach(self, engine: Engine, choice: Choice, vocabulary: int) -> None:
        self.engine, self.choice, self.inputs_and_outputs = engine, choice, _Step(self.cache)
        self.model_runner.inputs_and_outputs = None
        admit = self.scheduler.add_waiting_request

        def admit_if_sound(state: RequestState) -> None:
            _check(state, vocabulary)
            admit(state)

        self.scheduler.add_waiting_request = admit_if_sound

    def warmup(self, model: torch.nn.Module) -> None:
        """transformers asks for this at each call. Only ``gaudi_compile.warmup`` knows limits."""

    @torch.inference_mode(False)  # so that one trace serves callers in both modes
    @torch.no_grad()
    def _generation_step(self, model: torch.nn.Module) -> None:
        step, started = self.inputs_and_outputs, []
        for computed in self.engine.step(step.runs):
            numbers = [run.number for run in computed.runs]
            if states := [step.requests[number] for number in numbers if number is not None]:
                started.append((numbers, *self.choice(computed, states)))
        for numbers, tokens, logprobs in started:  # only now does the host wait
            step.has_logprobs = logprobs is not None
            found = tokens.tolist()
            values = found if logprobs is None else logprobs.tolist()
            pairs = zip(numbers, zip(found, values, strict=True), strict=False)
            step.chosen |= {number: pair for number, pair in pairs if number is not None}


def _check(state: RequestState, vocabulary: int) -> None:
    """A request that fails in a step would take all the others with it."""
    if not state.initial_tokens:
        raise ConfigError("the prompt is empty")
    for token in state.initial_tokens:
        if not hasattr(token, "__index__") or not 0 <= token < vocabulary:
            raise ConfigError(
                f"the prompt has the token {token!r}, and ids go up to {vocabulary - 1}"
            )
    most = state.max_new_tokens
    if most is not None and (not hasattr(most, "__index__") or most < 1):
        raise ConfigError(f"max_new_tokens must be a whole number, at least 1, not {most!r}")
    for name, value in state.logit_processor_kwargs.items():
        low, high = _RANGES.get(name, (None, None))
        if low is not None and high is not None and not low <= value <= high:
            raise ConfigError(f"{name} must be from {low} to {high}, not {value!r}")
