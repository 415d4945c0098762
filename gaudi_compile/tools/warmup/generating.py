"""Rehearses one kind of traffic through a model's own ``generate``."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat.patching import holding, replaced
from gaudi_compile.compiler.bucketing import Ladders, Warmed
from gaudi_compile.compiler.buckets import length_ladder, prompt_ladder
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.integrations import generation, traffic
from gaudi_compile.integrations.media.samples import Sample
from gaudi_compile.options import MAX_SIZE, Options
from gaudi_compile.report.events import warn_once
from gaudi_compile.runtime.requests import is_rehearsal, rehearses_stock_loop
from gaudi_compile.targets import attempt
from gaudi_compile.tools.warmup.rehearsing import Call, Programme
from gaudi_compile.tools.warmup.requests import Request, Strokes, batches_for, bottom, walks

# With these, a step's sizes follow from the results of earlier ones.
_NEED_RESULTS = (
    "cache_implementation",
    "assistant_model",
    "prompt_lookup_num_tokens",
    "custom_generate",
)
_FOR_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
)  # greedy search warns of them


@dataclass(frozen=True)
class Traffic:
    batches: Sequence[int]
    lengths: Sequence[int]
    new_tokens: int
    settings: Mapping[str, Any]
    sample: Sample | None
    chats: bool

    def setting(self, model: Any, name: str) -> Any:
        defaults = self.settings.get("generation_config") or model.generation_config
        return self.settings.get(name, getattr(defaults, name, None))

    def needs_results(self, model: Any, options: Options) -> bool:
        return options.verify or any(self.setting(model, name) for name in _NEED_RESULTS)

    def has_strokes(self, model: Any, options: Options) -> bool:
        """Whether a prompt fills the cache that decode steps read."""
        has_cache = self.setting(model, "use_cache") is not False
        reads_text = not model.config.is_encoder_decoder and not (
            self.sample and not self.sample.tokens
        )
        return has_cache and reads_text and not self.needs_results(model, options)


class Rehearser:
    def __init__(self, model: Any, options: Options, given: Traffic, programme: Programme) -> None:
        self._model, self._options, self._given = model, options, given
        self._programme, self._rehearsal = programme, programme.rehearsal
        self._least = given.sample.tokens if given.sample else 0

    def survey(self, warmed: Warmed) -> None:
        model, options, given = self._model, self._options, self._given
        if given.has_strokes(model, options):
            if options.release_weights:  # the first call changes the weights, and so its own graph
                with replaced(self._rehearsal, "is_wanted", lambda: False):
                    self._programme.survey(self._calls([Request(1, 2, False, 1)]))
            batches = batches_for(options, given.batches)
            for batch, is_padded in itertools.product(batches, (False, True)):
                if not self._rehearsal.needs_results:
                    self._by_strokes(warmed, Request(batch, 0, is_padded, 1))
        if self._rehearsal.needs_results or not given.has_strokes(model, options):
            self._programme.run_in_full(self._calls(self._walks()))

    def _walks(self) -> list[Request]:
        options, given, ladder = self._options, self._given, length_ladder(self._options)
        found = walks(options, self._model.config, given.batches, given.lengths, given.new_tokens)
        if given.sample and not self._least:
            return [
                Request(n, 1, False, given.new_tokens) for n in sorted({x.batch for x in found})
            ]
        first = [Request(1, 2, False, 1)] * options.release_weights
        return first + [each for each in found if ladder(each.length) >= ladder(self._least)]

    def _prompts(self, is_padded: bool) -> list[range]:
        ladder, given = length_ladder(self._options), self._given
        least, most = (
            max(self._least, 1) + is_padded,
            traffic.positions(self._model.config) or MAX_SIZE,
        )
        tops = sorted(set(map(prompt_ladder(self._options), given.lengths)))
        spans = [(1, tops[-1])] if given.chats else [(bottom(ladder, ladder(n)), n) for n in tops]
        return [x for low, top in spans if (x := range(max(low, least), min(top, most) + 1))]

    def _by_strokes(self, warmed: Warmed, like: Request) -> None:
        model, given, survey = self._model, self._given, self._programme.survey
        if not (prompts := self._prompts(like.is_padded)):
            return
        own = warmed if given.chats else replace(warmed, context=0)
        strokes = Strokes(self._options, model.config, own, prompts, given.new_tokens, like)
        self._rehearsal.ladders.clear()
        with replaced(self._rehearsal, "is_wanted", lambda: False):
            survey(self._calls([Request(like.batch, prompts[0].start, like.is_padded, 1)]))
        if self._rehearsal.needs_results:
            return
        survey(self._calls(strokes.first()))
        survey(self._calls(strokes.prefills(self._ladders("prefill"))))
        if given.new_tokens > 1:
            survey(self._calls(strokes.decodes(self._ladders("decode"))))
        if size := given.setting(model, "prefill_chunk_size"):
            survey(self._calls(replace(strokes, warmed=warmed).chunks(size)))
        is_one_row = all(
            (given.setting(model, x) or 1) == 1 for x in ("num_beams", "num_return_sequences")
        )
        if given.chats and is_one_row and not (given.sample and given.sample.media):
            try:
                _, fault = attempt(lambda: survey(self._calls(strokes.turns())))
            except GaudiCompileError as error:  # it is an error only for those who chat
                fault = str(error)
            if fault:
                warn_once(f"warm-up does not cover chats that keep their cache: {fault}")

    def _ladders(self, stage: str) -> list[Ladders]:
        return [x for (_, its_stage), x in self._rehearsal.ladders.items() if its_stage == stage]

    def _calls(self, requests: Sequence[Request]) -> list[Call]:
        """The stock loop's programs serve any settings, and the decode loop's the given ones."""
        loops = (True, False) if self._options.decode_loop else (True,)
        return [
            functools.partial(self._run, request, is_stock)
            for request in requests
            for is_stock in (loops if request.new_tokens > 1 else (True,))
            if request.new_tokens == 1 or self._given.new_tokens > 1
        ]

    def _run(self, request: Request, is_stock: bool) -> None:
        wanted = self._rehearsal.is_wanted
        settings = {"pad_token_id": 0, **self._given.settings, "max_new_tokens": request.new_tokens}
        if is_stock:
            settings = {name: x for name, x in settings.items() if name not in _FOR_SAMPLING}
            settings |= {"min_new_tokens": request.new_tokens, "do_sample": False}
        with holding(is_rehearsal, True), holding(rehearses_stock_loop, is_stock):
            if request.cached:
                earlier = self._inputs(request, request.cached) | {"return_dict_in_generate": True}
                with replaced(self._rehearsal, "is_wanted", lambda: False):
                    settings |= generation.cache_of(self._model.generate(**settings | earlier))
            if request.is_for_decode:
                wanted = _is_past_prefill
            with replaced(self._rehearsal, "is_wanted", wanted):
                self._model.generate(**settings | self._inputs(request, request.length))

    def _inputs(self, request: Request, length: int) -> dict[str, Any]:
        if sample := self._given.sample:
            return sample.inputs(self._model, request.batch, length, request.is_padded)
        ids: Tensor = torch.ones(request.batch, length, dtype=torch.int64)
        mask = torch.ones_like(ids)
        mask[0, 0] = not request.is_padded
        return {
            "input_ids": ids.to(self._model.device),
            "attention_mask": mask.to(self._model.device),
        }


def _is_past_prefill() -> bool:
    return not generation.is_in_prefill()
