"""Steps that have been put off. They run as one compiled function when a result is needed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import dynamic_axes, fakes
from gaudi_compile.compat.module_calls import CompiledModel
from gaudi_compile.compat.tensors import become
from gaudi_compile.compat.trees import tree_unflatten
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.media.forecast import Forecast, Place, sizes_of
from gaudi_compile.integrations.media.steps import Step
from gaudi_compile.report.events import warn_once
from gaudi_compile.runtime import requests

# A value in a chain: the number of the step that makes it, or -1 for an input, and which of those.
Value = tuple[int, int]
_functions = CACHES.add("chains", dict[Hashable, dict[Hashable, Callable[..., list[Tensor]]]]())
NEEDS_WEIGHTS = "this tower reads its own results, so it needs the weights"


class Misforecast(Exception):
    """A module has been changed since its forecast was made."""


@dataclass(frozen=True)
class _Link:
    step: Step  # without its tensors, so that those which the caller drops are freed
    form: Hashable
    forecast: Forecast
    sources: dict[int, Value]  # for the leaves that are not constants
    sizes: dict[Place, int]


class Chain:
    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._a_weight = list(itertools.islice(model.root.parameters(), 1))
        self._links: list[_Link] = []
        self._inputs: list[object] = []
        self._blanks = WeakIdKeyDictionary()  # each with its Value

    def __bool__(self) -> bool:
        return bool(self._links)

    def will_make(self, tensor: Tensor) -> bool:
        return tensor in self._blanks

    def calls(self, module: nn.Module) -> bool:
        return any(link.step.module is module for link in self._links)

    def add(self, step: Step, forecast: Forecast) -> object:
        """Gives the step's result, whose tensors get their values when the chain runs."""
        sources = {
            at: self._value(leaf)
            for at, leaf in enumerate(step.leaves)
            if isinstance(leaf, Tensor) or step.is_count(leaf)
        }
        constants = [None if at in sources else leaf for at, leaf in enumerate(step.leaves)]
        bare = Step(step.function, step.module, step.path, constants, step.tree)
        result, blanks = forecast.blanks(sizes := sizes_of(step), self._a_weight)
        self._blanks.update({x: (len(self._links), at) for at, x in enumerate(blanks)})
        self._links.append(_Link(bare, step.form, forecast, sources, sizes))
        return result

    def _value(self, leaf: object) -> Value:
        if isinstance(leaf, Tensor):
            if leaf in self._blanks:
                return self._blanks[leaf]
            if same := [at for at, x in enumerate(self._inputs) if x is leaf]:
                return -1, same[0]
        self._inputs.append(leaf)
        return -1, len(self._inputs) - 1

    def run(self) -> None:
        """Only the results that someone still holds are handed out."""
        held = sorted(self._blanks.items(), key=operator.itemgetter(1))
        links, inputs, wanted = self._links, self._inputs, tuple(value for _, value in held)
        self._links, self._inputs, self._blanks = [], [], WeakIdKeyDictionary()
        if not any(link.forecast.writes for link in links):
            if not held:
                return
            inputs = list(map(_plain, inputs))
        exact = frozenset(link.sizes[place] for link in links for place in link.forecast.exact)
        steps = tuple((x.form, tuple(x.sources.values()), tuple(x.forecast.keys)) for x in links)
        by_size = _functions.setdefault((steps, wanted), {})
        if exact not in by_size:
            if by_size:
                warn_once(
                    "a tower is compiled anew for each size, since it works out others in floats"
                )
            by_size[exact] = _function(links, wanted, exact)
        with requests.stating(requests.Request(is_for_tower=True)):
            made = self._model.run(by_size[exact], self._model.root, *inputs)
        for (blank, _), real in zip(held, made, strict=True):
            if (blank.shape, blank.dtype) != (real.shape, real.dtype):
                raise Misforecast
            if fakes.is_fake(real) and not fakes.is_fake(blank):
                raise ConfigError(NEEDS_WEIGHTS)
            if not fakes.is_fake(blank):
                become(blank, real)


def _plain(x: object) -> object:
    """Dynamo would trace again for other strides, or for a view of another tensor."""
    return x.contiguous().detach() if type(x) is Tensor else x


def _function(
    links: list[_Link], wanted: tuple[Value, ...], exact: frozenset[int]
) -> Callable[..., list[Tensor]]:
    """It takes the whole model, so that modules keep their names, and then the inputs."""
    graph = fx.Graph()
    root = graph.placeholder("module")
    varying: dict[Value, set[int | None]] = {}
    for link in links:
        for at, value in link.sources.items():
            places = (place for place in link.forecast.likely if link.sizes[place] not in exact)
            axes = {axis for leaf, axis in places if leaf == at}
            varying.setdefault(value, set()).update(axes)
    nodes = {
        value: graph.placeholder(dynamic_axes.name_with(axes, f"input{value[1]}"))
        for value, axes in sorted(varying.items())
        if value[0] < 0
    }
    for number, link in enumerate(links):
        given = [
            nodes[link.sources[at]] if at in link.sources else x
            for at, x in enumerate(link.step.leaves)
        ]
        result = _call(graph, root, link.step, given)
        for at, keys in enumerate(link.forecast.keys):
            part = result
            for key in keys:
                part = graph.call_function(operator.getitem, (part, key))
            nodes[number, at] = part
    graph.output([nodes[value] for value in wanted])
    return fx.GraphModule(nn.Module(), graph).forward


def _call(graph: fx.Graph, root: fx.Node, step: Step, leaves: list[object]) -> fx.Node:
    function, (args, kwargs) = step.function, tree_unflatten(leaves, step.tree)
    if step.module is not None:
        for name in step.path:
            root = graph.call_function(getattr, (root, name))
        args = (root, *args)
    elif getattr(torch.Tensor, function.__name__, None) is function:
        return graph.call_method(function.__name__, args, kwargs)
    return graph.call_function(function, args, kwargs)
