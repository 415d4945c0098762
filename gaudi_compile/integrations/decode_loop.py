"""Greedy and sampled decoding for a compiled model, with each steady step as one program.

It stands in for transformers' ``_sample``, and calls the model's own methods for the prefill and
for the inputs of each checked step. A step that cannot be one program is taken as the stock loop
takes it.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gaudi_compile.compat.module_hooks import hooks_run_by
from gaudi_compile.errors import StockStep
from gaudi_compile.integrations.step_inputs import only_passes_on
from gaudi_compile.integrations.token_choice import NAN_ERROR, TokenChoice, draw_on, is_from_library
from gaudi_compile.report import events
from gaudi_compile.runtime import requests
from gaudi_compile.runtime.steady_steps import Start, SteadySteps, Step
from gaudi_compile.targets import Target

if TYPE_CHECKING:
    from transformers import GenerationConfig
    from transformers.generation import BaseStreamer

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and by model
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_POSITION_OFFSET = 4  # some models start to count their positions at 2
_TOKEN_TYPES = "token_type_ids"  # how such names end; all new tokens get the same type
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def _is_static(cache: object) -> bool:
    """transformers also calls a cache compileable if it has recurrent states alone."""
    layers = getattr(cache, "layers", None)
    has_keys = layers is None or any(hasattr(layer, "keys") for layer in layers)
    return has_keys and getattr(cache, "is_compileable", False)


class DecodeLoop:
    """One request. Raises ``StockStep``, before anything has run, if it needs the stock loop."""

    def __init__(
        self,
        model: Any,
        ids: Tensor,
        choice: TokenChoice,
        settings: GenerationConfig,
        streamer: BaseStreamer | None,
        kwargs: dict[str, Any],
        target: Target,
    ) -> None:
        self._model, self._ids, self._choice, self._settings = model, ids, choice, settings
        self._streamer, self._kwargs, self._target = streamer, kwargs, target
        self._request = requests.current(target)
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._names = [prefix + name for name in ("input_ids", "attention_mask", "position_ids")]
        self._has_callback = streamer is not None and not is_from_library(streamer)
        self._refuse_odd_request()
        is_dict = bool(settings.return_dict_in_generate)
        self._keeps_scores = is_dict and bool(settings.output_scores)
        self._keeps_logits = is_dict and bool(settings.output_logits)
        self._scores: list[Tensor | None] = []
        self._logits: list[Tensor | None] = []
        self._unfinished = torch.ones(len(ids), dtype=torch.int64, device=ids.device)
        self._is_done = self._is_refused = False

    def _refuse_odd_request(self) -> None:
        from transformers import GenerationMixin

        model, settings = self._model, self._settings
        for name in _STEP_METHODS:
            is_stock = inspect.getattr_static(model, name) is vars(GenerationMixin)[name]
            if not is_stock and not (name == _STEP_METHODS[0] and self._only_passes_on()):
                raise StockStep(f"the model has its own {name}(), which may do anything at a step")
        if hooks_run_by(model):
            raise StockStep("the model has a forward hook, which may change anything")
        if settings.is_assistant:
            raise StockStep("the model is drafting for assisted decoding")
        if not self._kwargs.get("use_cache"):
            raise StockStep("use_cache is off")
        if settings.output_attentions or settings.output_hidden_states:
            raise StockStep("the request asks for attentions or hidden states")
        if (
            self._ids.ndim != 2
            or self._ids.dtype != torch.int64
            or self._ids.device != model.device
        ):
            raise StockStep("the ids are not a matrix of int64 on the model's device")
        if any(name.endswith("cache_position") for name in self._kwargs):
            raise StockStep("an input other than the ids, the mask and the positions grows")
        if any(_is_static(self._kwargs.get(name)) for name in CACHE_NAMES):
            raise StockStep("the cache is a static one, which a step past the end would write to")
        if self._has_callback and self._request.is_callers_cache:
            raise StockStep("the caller's own streamer may look at the caller's cache")

    def _only_passes_on(self) -> bool:
        changing = [name for name in (*self._names[1:], *CACHE_NAMES) if name in self._kwargs]
        changing += [name for name in self._kwargs if name.endswith(_TOKEN_TYPES)]
        return only_passes_on(self._model, self._kwargs, changing)

    def run(self) -> object:
        outputs = self._model._prefill(
            self._ids, self._settings, self._kwargs, is_first_iteration=True
        )
        self._finish_as_stock(outputs)
        del outputs  # a prefill's logits may be large
        while not self._is_done:
            self._go_on()
        if self._streamer is not None:
            self._streamer.end()
        return self._result()

    def _inputs(self) -> dict[str, object]:
        return self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=1, **self._kwargs
        )

    def _call_model(self, inputs: Mapping[str, object]) -> Any:
        return self._model(**inputs, return_dict=True)

    def _grow_kwargs(self, outputs: Mapping[str, object], count: int) -> None:
        self._kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self._kwargs, self._model.config.is_encoder_decoder, num_new_tokens=count
        )

    def _go_on(self) -> None:
        """Take one step through the model's own call, and then as many as can follow it."""
        inputs = self._inputs()
        types = (x for name, x in inputs.items() if name.endswith(_TOKEN_TYPES))
        if any(isinstance(x, Tensor) and x.shape[-1] != 1 for x in types):
            events.stock_loop_ran("an input other than the ids, the mask and the positions grows")
            self._is_refused = True
        if self._is_refused or hooks_run_by(self._model):
            self._finish_as_stock(self._call_model(inputs))
            return
        ending = self._choice.ending(self._target.driver(), self._keeps_scores)
        tokens, mask, positions = self._names
        start = Start(
            inputs, tokens, mask, positions, self._ids, self._unfinished, ending,
            self._keeps_logits, not self._has_callback,
        )  # fmt: skip
        steps = SteadySteps(start, self._request)
        outputs = steps.check(functools.partial(self._call_model, inputs))
        if steps.refusal:
            events.stock_loop_ran(str(steps.refusal))
            self._is_refused = steps.refusal.is_lasting
            self._finish_as_stock(outputs)
        else:
            self._follow(steps, outputs)

    def _finish_as_stock(self, outputs: Any) -> None:
        self._grow_kwargs(outputs, 1)
        logits = outputs.logits[:, -1].to(self._ids.device, torch.float32, copy=True)
        scores, tokens, self._ids, self._unfinished = self._choice.choose(
            logits,
            self._ids,
            self._unfinished,
            lambda weights: draw_on(self._target, weights, 1)[:, 0],
        )
        self._keep(scores, logits)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        self._is_done = self._choice.is_last(self._ids.shape[1]) or self._ends(
            self._unfinished.tolist()
        )

    def _keep(self, scores: Tensor | None, logits: Tensor | None) -> None:
        self._scores += [scores] * self._keeps_scores
        self._logits += [logits] * self._keeps_logits

    def _ends(self, unfinished: list[int]) -> bool:
        return not any(unfinished) and not requests.is_rehearsal.get()

    def _follow(self, steps: SteadySteps, outputs: Mapping[str, object]) -> None:
        """The checked step has been launched. Each step's tokens are read once the next is too."""
        assert steps.last is not None
        kept, (batch, length) = steps.last, self._ids.shape
        pending, is_last = deque([kept]), self._choice.is_last(length + 1)
        check = self._full_check(steps, outputs) if self._has_callback and not is_last else None
        status: list[list[int]] = []
        columns: list[list[int]] = []
        safe_steps = self._safe_steps()
        try:
            while not self._is_done:
                lead = steps.lead if len(columns) < safe_steps else 0
                while len(pending) <= lead and not is_last and (call := steps.next_call()):
                    if check and not check():
                        break
                    pending.append(steps.launch(call))
                    is_last = self._choice.is_last(length + 1 + pending[-1].number)
                if not pending:
                    break
                kept = pending.popleft()
                status = self._accept(kept, batch)
                columns.append(status[0])
                self._is_done = self._ends(status[1]) or (is_last and not pending)
        finally:
            steps.settle(kept, has_ended=bool(status) and not any(status[1]))
        new = torch.tensor(columns, device="cpu").T.contiguous().to(self._ids.device)
        self._ids = torch.cat([self._ids, new], 1)
        if self._is_done:
            self._kwargs |= {name: outputs[name] for name in outputs if name in CACHE_NAMES}
        else:
            self._unfinished = torch.tensor(status[1], device=self._ids.device)
            self._grow_kwargs(outputs, len(columns))

    def _safe_steps(self) -> float:
        """How many more steps may be taken on trial. One too many could index past a table."""
        mask = self._kwargs.get(self._names[1])
        position = max(self._ids.shape[1], 0 if mask is None else mask.shape[-1])
        config = self._model.config.get_text_config(decoder=True)
        limits = (getattr(config, name, None) or 0 for name in _POSITION_LIMITS)
        return min((n for n in limits if n > 0), default=math.inf) - position - _POSITION_OFFSET

    def _accept(self, step: Step, batch: int) -> list[list[int]]:
        """Gives the columns of the step's status."""
        tokens, unfinished, is_faulty, _ = map(list, zip(*step.read()[:batch], strict=True))
        if any(is_faulty) and not requests.is_rehearsal.get():
            raise RuntimeError(NAN_ERROR)
        self._keep(step.scores, step.logits)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        return [tokens, unfinished]

    def _full_check(self, steps: SteadySteps, outputs: Mapping[str, object]) -> Callable[[], bool]:
        """The caller's streamer may change the model, so all guards are checked after each call."""
        model = self._model
        kwargs = model._update_model_kwargs_for_generation(
            outputs, dict(self._kwargs), model.config.is_encoder_decoder
        )
        inputs = model.prepare_inputs_for_generation(self._ids, next_sequence_length=1, **kwargs)
        call = functools.partial(self._call_model, inputs)
        is_same_choice = self._choice.watch()
        return lambda: is_same_choice() and not hooks_run_by(model) and steps.guards_pass(call)

    def _result(self) -> object:
        from transformers import generation

        if not self._settings.return_dict_in_generate:
            return self._ids
        kind: Any = generation.GenerateDecoderOnlyOutput
        if self._model.config.is_encoder_decoder:
            kind = generation.GenerateEncoderDecoderOutput
        cache = next((self._kwargs[name] for name in CACHE_NAMES if name in self._kwargs), None)
        field = next(name for name in CACHE_NAMES if name in kind.__dataclass_fields__)
        return kind(
            sequences=self._ids,
            scores=tuple(self._scores) if self._keeps_scores else None,
            logits=tuple(self._logits) if self._keeps_logits else None,
            **{field: cache},
        )
