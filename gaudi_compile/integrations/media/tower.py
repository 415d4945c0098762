"""Runs a tower, whose Python follows each image's size, as a few bucketed graphs.

A module that can be traced is not run when it is called. It gives blank tensors of the right
shapes, and joins a chain that runs as one graph once a value is needed. Any other module is *glue*:
it runs as plain Python, and its own modules and matmuls join the chain in turn. So no graph ever
sees an image's height, its width or the list of images.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import module_calls
from gaudi_compile.compat.module_calls import CompiledModel
from gaudi_compile.compat.module_hooks import has_users_hooks
from gaudi_compile.compat.patching import replaced
from gaudi_compile.integrations.media import patches, steps, torch_calls
from gaudi_compile.integrations.media.chain import Chain, Misforecast
from gaudi_compile.integrations.media.forecast import (
    Forecast,
    Unforeseeable,
    likely_to_vary,
    pictures_in,
    sizes_of,
)
from gaudi_compile.integrations.media.steps import Function, Step
from gaudi_compile.report import events

MOST_FORECASTS = 32  # for one form of a call


@dataclass
class _Known:
    """What has been learnt of one form of a call."""

    forecasts: list[Forecast] = field(default_factory=list)
    why_glue: str | None = None


# By the module, or for torch's functions by the whole model.
_known = CACHES.add("forecasts", weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Known]]())


class Tower(TorchFunctionMode):
    def __init__(self, model: CompiledModel) -> None:
        self._model, self._chain = model, Chain(model)
        self._is_watched = False  # by a hook, which may do anything with a blank

    def run(self, method: Callable[[], object]) -> object:
        """``method`` must change nothing, since it is called again after a stale forecast."""
        try:
            return self._run(method)
        except Misforecast:
            _known.clear()
            return self._run(method)

    def _run(self, method: Callable[[], object]) -> object:
        with module_calls.taken_by(self.call_module), self:
            result = method()
        self._chain.run()
        return result

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is self or torch_calls.reads_no_values(func):
            return func(*args, **kwargs)
        if not self._chain and not torch_calls.is_product(func):
            return func(*torch_calls.for_fakes(func, args), **kwargs)
        step = Step.of(func, args, kwargs)
        is_waiting = any(map(self._chain.will_make, step.tensors))
        if is_waiting and torch_calls.changes_nothing(func, args):
            return args[0]
        if torch_calls.is_product(func) or (is_waiting and torch_calls.takes_no_size(step)):
            step = torch_calls.on_one_device(step)
            try:
                return self._add(step, self._forecast(step))
            except Unforeseeable:
                pass
        if is_waiting or torch_calls.may_write(func, kwargs):
            self._chain.run()
        return func(*torch_calls.for_fakes(func, args), **kwargs)

    def call_module(
        self, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        path = self._model.path(module)
        if not path or _has_foreign_hooks(module):
            events.glue_ran(".".join(path or ()), "it or a part of it has a hook")
            return self.call_as_glue(module, args, kwargs)

        def put_off(function: Function, *args: object, **kwargs: object) -> object:
            # This is how torch lets a mode's own work run outside it.
            step = Step.of(function, args, kwargs, module, path)
            return handle_torch_function(self._put_off, (), module, step)

        step = Step.of(steps.calling(steps.collected_so_far()), args, kwargs, module, path)
        try:
            if len(step.leaves) == len(step.tensors) == 1 and patches.cuts(module, *step.tensors):
                on_rows = functools.partial(put_off, patches.on_rows)
                return patches.convolve(module, step.tensors[0], on_rows)
            return handle_torch_function(self._put_off, (), module, step)
        except Unforeseeable as error:
            reason = str(error)
        result = module_calls.call_stock(module, args, kwargs)
        self._known(step).why_glue = reason  # only now, since it was no bad input
        _report_glue(step, reason)
        return result

    def call_as_glue(
        self, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if not has_users_hooks(module):
            return module_calls.call_stock(module, args, kwargs)
        handle_torch_function(self._catch_up, ())
        with replaced(self, "_is_watched", True):
            return module_calls.call_stock(module, args, kwargs)

    def _catch_up(self) -> None:
        self._chain.run()

    def _add(self, step: Step, forecast: Forecast) -> object:
        result = self._chain.add(step, forecast)
        if self._is_watched:
            self._chain.run()
        return result

    def call_now(self, module: nn.Module, given: tuple[object, object]) -> object:
        self._chain.run()
        return self._model.call(module, None, *given)

    def _put_off(self, module: nn.Module, step: Step) -> object:
        if not step.is_plain:
            return self.call_now(module, step.arguments(step.leaves))
        if self._chain.calls(module):  # as in a loop over images, whose number must not matter
            self._chain.run()
        forecast = self._forecast(step)
        result, collected = cast(steps.Called, self._add(step, forecast))
        if forecast.writes or module.training:
            self._chain.run()
        for name, more in collected.items():
            cast(list[object], steps.collector()[name]).extend(more)
        return result

    def _known(self, step: Step) -> _Known:
        owner = self._model.root if step.module is None else step.module
        return _known.setdefault(owner, {}).setdefault(step.form, _Known())

    def _forecast(self, step: Step) -> Forecast:
        known, sizes = self._known(step), sizes_of(step)
        if known.why_glue:
            raise Unforeseeable(known.why_glue)
        if found := next((each for each in known.forecasts if each.holds_for(sizes)), None):
            return found
        likely = likely_to_vary(step).union(*(each.likely for each in known.forecasts))
        earlier = itertools.chain.from_iterable(each.fixed.items() for each in known.forecasts)
        likely |= {place for place, size in earlier if sizes[place] != size}
        if step.module is not None and pictures_in(step) and patches.has_cutter(step.module):
            patches.require_one_size(step, likely)
        known.forecasts[MOST_FORECASTS - 1 :] = []
        known.forecasts.insert(0, Forecast.of(step, likely))
        return known.forecasts[0]


def _has_foreign_hooks(module: nn.Module) -> bool:
    """They would see fake tensors."""
    return any(map(has_users_hooks, module.modules()))


def _report_glue(step: Step, reason: str) -> None:
    name = ".".join(step.path)
    events.glue_ran(name, reason)
    if step.path[-1:] and step.path[-1].isdigit():
        events.warn_once(f"a layer is compiled in pieces, since {reason}: {name}", key="glue")
