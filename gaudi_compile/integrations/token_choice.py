"""From logits to a token and the stop test, by transformers' own processors and criteria."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gaudi_compile.compiler.endings import Ending, Setting
from gaudi_compile.errors import StockStep
from gaudi_compile.ir import aten
from gaudi_compile.targets import Target
from gaudi_compile.targets.driver import Driver

if TYPE_CHECKING:
    from transformers import GenerationConfig

NAN_ERROR = "probability tensor contains either `inf`, `nan` or element < 0"  # as torch words it

Rule = Callable[..., Tensor]  # a logits processor or a stopping criterion
Draw = Callable[[Tensor], Tensor]  # from probabilities to tokens


def is_from_library(thing: object) -> bool:
    """Whether it is one of transformers' own, with no method replaced."""
    kind = type(thing)
    is_patched = any(callable(getattr(kind, name, None)) for name in getattr(thing, "__dict__", ()))
    return kind.__module__.startswith("transformers.generation.") and not is_patched


def draw_on(target: Target, weights: Tensor, *args: object, **kwargs: object) -> Tensor:
    """``torch.multinomial``, or the target's way round it."""
    if safe := target.safe_ops.get(aten.multinomial.default):
        if weights.isnan().any():
            raise RuntimeError(NAN_ERROR)
        return safe(weights, *args, **kwargs)
    stock: Callable[..., Tensor] = torch.multinomial
    return stock(weights, *args, **kwargs)


class HostCriterion:
    """A base for stopping criteria of our own that read no token and change no model."""


class TokenChoice:
    """Raises ``StockStep`` if a processor or a criterion could do what a trace would not show."""

    def __init__(
        self, processors: Sequence[Rule], criteria: Sequence[Rule], settings: GenerationConfig
    ) -> None:
        from transformers import MaxLengthCriteria, MaxTimeCriteria

        self._samples = bool(settings.do_sample)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad: Tensor | None = vars(settings)["_pad_token_tensor"] if pads else None
        self._processors = _with_temperature(processors) if self._samples else list(processors)
        # These read no token, so the host can ask them before the step has run.
        limits = (MaxLengthCriteria, MaxTimeCriteria)
        self._limits = [
            c
            for c in criteria
            if isinstance(c, HostCriterion) or (type(c) in limits and is_from_library(c))
        ]
        self._criteria = [criterion for criterion in criteria if criterion not in self._limits]
        for rule in (*processors, *self._criteria):
            _refuse_odd_rule(rule)

    def is_last(self, length: int) -> bool:
        """Whether generation stops once the ids are this long, whatever they are."""
        ids = torch.empty((), device="cpu").expand(1, length)
        return any([limit(ids, None) for limit in self._limits])

    def watch(self) -> Callable[[], bool]:
        """Gives a function that says whether the rules' attributes are still what they are now."""
        rules = [*self._processors, *self._criteria]
        twins = list(map(copy.copy, rules))  # which keep the values alive, and so their ids
        return lambda: _attributes(rules) == _attributes(twins)

    def choose(
        self, logits: Tensor, ids: Tensor, unfinished: Tensor, draw: Draw
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gives the scores, the tokens, the ids with them, and the rows that go on."""
        scores = logits
        for processor in self._processors:
            scores = processor(ids, scores)
        tokens = draw(scores.softmax(-1)) if self._samples else scores.argmax(-1)
        if self._pad is not None:
            tokens = torch.where(unfinished > 0, tokens, self._pad.to(tokens.device))
        ids = torch.cat([ids, tokens[:, None]], -1)
        for criterion in self._criteria:
            unfinished = unfinished & ~criterion(ids, None)
        return scores, tokens, ids, unfinished

    def ending(self, driver: Driver, keeps_scores: bool) -> Ending:
        """``choose``, as a function of the rules' numbers and tensors."""
        rules = [*self._processors, *self._criteria]
        slots = [(at, name) for at, rule in enumerate(rules) for name in _settings_of(rule)]
        settings: list[Setting] = [_plain(vars(rules[at])[name]) for at, name in slots]

        def function(
            logits: Tensor, ids: Tensor, status: Tensor, noise: Tensor, *given: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            twin, twins = copy.copy(self), list(map(copy.copy, rules))
            for (at, name), value in zip(slots, given, strict=False):
                vars(twins[at])[name] = value
            count = len(self._processors)
            twin._processors, twin._criteria = twins[:count], twins[count:]
            twin._pad = None if self._pad is None else given[-1]
            before, is_faulty = _attributes(twins), [torch.zeros_like(status[:, 2])]

            def draw(probabilities: Tensor) -> Tensor:
                is_faulty.append(probabilities[:, 0].isnan().long())  # one NaN spreads to all
                return (probabilities / driver.as_exponential(noise)).argmax(-1)

            scores, tokens, ids, unfinished = twin.choose(
                logits[:, -1].float(), ids, status[:, 1], draw
            )
            if _attributes(twins) != before:
                raise RuntimeError("it changes its own attributes at each step")
            goes_on = (unfinished > 0).any().long().expand_as(tokens)
            return torch.stack([tokens, unfinished, is_faulty[-1], goes_on], 1), scores.clone(), ids

        kind = (tuple(map(_kind, rules)), len(self._processors), self._samples, self._pad is None)
        pad = [] if self._pad is None else [self._pad]
        return Ending(function, kind, settings + pad, keeps_scores)


def _settings_of(rule: Rule) -> Iterator[str]:
    return (name for name, x in vars(rule).items() if type(_plain(x)) in (int, float, Tensor))


def _plain(setting: Setting) -> Setting:
    return float(setting) if isinstance(setting, float) else setting  # NumPy has a subclass


def _kind(rule: Rule) -> Hashable:
    settings = set(_settings_of(rule))
    return type(rule), *((name, name in settings or repr(x)) for name, x in vars(rule).items())


def _attributes(rules: Sequence[Rule]) -> list[dict[str, int]]:
    return [{name: id(value) for name, value in vars(rule).items()} for rule in rules]


def _refuse_odd_rule(rule: Rule) -> None:
    name = getattr(rule, "__name__", type(rule).__name__)
    if not is_from_library(rule):
        raise StockStep(f"{name} is the caller's own callback, which may change anything")
    for key, value in vars(rule).items():
        items = value if isinstance(value, tuple) else [value]
        if type(value) is not Tensor and not all(
            isinstance(x, int | float | str | None) for x in items
        ):
            raise StockStep(f"{name} cannot be traced, since its {key} is a {type(value).__name__}")


def _with_temperature(processors: Sequence[Any]) -> list[Rule]:
    """transformers leaves out a temperature of 1, which would make it a program of its own."""
    from transformers import TemperatureLogitsWarper

    if any(type(processor) is TemperatureLogitsWarper for processor in processors):
        return list(processors)
    warpers = (at for at, each in enumerate(processors) if type(each).__name__.endswith("Warper"))
    first = next(warpers, len(processors))
    return [*processors[:first], TemperatureLogitsWarper(1.0), *processors[first:]]
