"""Traces each kind of layer once, and copies the result for the other layers of that kind.

Tracing an op takes about twenty times as long as copying its node.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, fx

from gaudi_compile.compat import tracing
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.ir import Spec, facts, origin, outputs, spec
from gaudi_compile.ir.graphs import Name, boundary, copy_node, inputs
from gaudi_compile.ir.nodes import DRAWS, is_tensor

# Of a traced node: the node that made its storage, or `None` if that came from outside its run.
MAKER = "maker"


@dataclass(frozen=True)
class Run:
    """Consecutive nodes. Runs of one ``kind`` do the same with their inputs."""

    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    kind: Hashable

    @classmethod
    def of(cls, nodes: Sequence[fx.Node], describe: Describe | None = None) -> Run:
        """With no ``describe``, it is the only one of its kind."""
        given, made = boundary(nodes)
        if describe is None:
            return cls(nodes, given, made, object())
        places = {node: Name(f"%{at}") for at, node in enumerate([*given, *nodes])}
        # As text, since 1, 1.0 and True are equal but are different arguments.
        calls = [(n.op, n.target, repr(fx.map_arg((n.args, n.kwargs), places.get))) for n in nodes]
        kind = (*calls, *map(places.get, made))
        return cls(nodes, given, made, (kind, describe(given, nodes)))


# What else must be equal in the inputs and the nodes of two runs.
Describe = Callable[[Sequence[fx.Node], Sequence[fx.Node]], Hashable]


def layers_in(
    nodes: Sequence[fx.Node],
    layer_of: Callable[[fx.Node], object],
    may_cross: Callable[[fx.Node], bool],
) -> list[list[fx.Node]]:
    """Cut where the layer changes, unless a value that may not cross is in use there."""
    places = {node: at for at, node in enumerate(nodes)}
    found: list[list[fx.Node]] = []
    held_until, last = -1, object()
    for at, node in enumerate(nodes):
        if at > held_until and (layer := layer_of(node)) != last:
            found.append([])
            last = layer
        found[-1].append(node)
        if not may_cross(node):
            held_until = max([held_until, *(places.get(user, len(nodes)) for user in node.users)])
    return found


def as_runs(layers: Sequence[Sequence[fx.Node]], describe: Describe) -> list[Run]:
    """What occurs only once is joined with its like neighbours."""
    runs = [Run.of(nodes, describe) for nodes in layers] if len(layers) > 1 else []
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(run.kind, len(numbers)) for run in runs] or [0] * len(layers)
    counts, found = Counter(kinds), []
    for repeats, group in itertools.groupby(range(len(layers)), lambda at: counts[kinds[at]] > 1):
        if repeats:
            found += [Run(layers[at], runs[at].inputs, runs[at].outputs, kinds[at]) for at in group]
        else:
            found.append(Run.of([node for at in group for node in layers[at]]))
    return found


def runs_in(nodes: Sequence[fx.Node], fact: Callable[[fx.Node], Hashable]) -> list[Run]:
    """Of a graph in our form. ``fact`` gives all that matters of a node but its call and specs."""

    def describe(given: Sequence[fx.Node], own: Sequence[fx.Node]) -> Hashable:
        return tuple([(facts.result_specs(node), fact(node)) for node in (*given, *own)])

    return as_runs(layers_in(nodes, lambda node: origin(node).layer, is_tensor), describe)


class Visitor(Protocol):
    def start(self, tensors: dict[fx.Node, Tensor]) -> None:
        """A run begins with these inputs. ``visit`` adds each result to them."""

    def visit(self, node: fx.Node) -> bool:
        """Gives whether what it has done holds for the other runs of this kind."""


@dataclass(frozen=True)
class _Traced:
    graph: fx.Graph  # it gives the run's outputs, and then its inputs as it leaves them
    places: Mapping[fx.Node, int]  # in the run, of the node that each one stands for
    is_reusable: bool


def trace_runs(
    runs: Sequence[Run],
    given: Mapping[fx.Node, Spec],
    results: Sequence[fx.Node],
    visitor: Visitor,
    shared: Sequence[fx.Node] = (),
) -> fx.Graph:
    """A static graph from ``given`` to ``results``. Every run also gets the ``shared`` inputs."""
    graph = fx.Graph()
    made = {node: graph.placeholder(f"arg{at}_1") for at, node in enumerate(given)}
    for node, like in given.items():
        facts.result_specs.set(made[node], like)
    later: dict[fx.Node, fx.Node] = {}  # for a tensor that was written to: the node that wrote

    def latest(node: fx.Node) -> fx.Node:
        found = made[node]
        while found in later:
            found = later[found]
        return found

    known: dict[Hashable, _Traced] = {}
    for run in runs:
        sources = {node: latest(node) for node in (*run.inputs, *shared)}
        distinct = {node: at for at, node in enumerate(dict.fromkeys(sources.values()))}
        places = {node: distinct[source] for node, source in sources.items()}
        likes = tuple(map(spec, distinct))
        key = (run.kind, tuple(places.values()), likes)
        traced = known.get(key) or _trace(run, places, likes, visitor)
        if traced.is_reusable:
            known[key] = traced
        copies = dict(zip(inputs(traced.graph), distinct, strict=True))
        for node, source in copies.items():
            source.meta.setdefault("val", node.meta["val"])
        for node, place in traced.places.items():
            copy = copies[node] = copy_node(graph, node, copies)
            origin.set(copy, origin(run.nodes[place]))
            copy.meta[MAKER] = copies.get(node.meta[MAKER])
        ends = [copies[node] for node in outputs(traced.graph)]
        made.update(zip(run.outputs, ends, strict=False))
        left = zip(distinct, ends[len(run.outputs) :], strict=True)
        later.update((old, new) for old, new in left if old is not new)
    graph.output(tuple(map(latest, results)))
    return graph


def _trace(
    run: Run, places: Mapping[fx.Node, int], likes: Sequence[Spec], visitor: Visitor
) -> _Traced:
    stands_for: dict[fx.Node, int] = {}
    answers = []

    def function(*given: Tensor) -> tuple[Tensor, ...]:
        tensors = {node: given[at] for node, at in places.items()}
        visitor.start(tensors)
        for at, node in enumerate(run.nodes):
            answers.append(visitor.visit(node))
            for new in reversed(tracing.graph_being_traced().nodes):
                if new.op == "placeholder" or new in stands_for:
                    break
                stands_for[new] = at
        return (*(tensors[node] for node in run.outputs), *given)

    graph = trace(function, likes).graph
    makers: dict[int, fx.Node | None] = {}
    for node in graph.nodes:
        value, own = node.meta.get("val"), node if node in stands_for else None
        maker = makers.setdefault(storage_id(value), own) if isinstance(value, Tensor) else None
        node.meta = {"val": value, MAKER: maker, DRAWS: node.meta.get(DRAWS)}
        facts.result_specs.set(node, _specs_of(value))
    return _Traced(graph, dict(sorted(stands_for.items())), all(answers))


def trace(function: Callable[..., object], specs: Sequence[Spec]) -> fx.GraphModule:
    """Trace a function of tensors, each of which has the ``known_value`` of its spec."""

    def with_values(*given: Tensor) -> object:
        for tensor, like in zip(given, specs, strict=True):
            vars(tensor)["known_value"] = like.known_value
        return function(*given)

    return tracing.trace_static(with_values, specs)


def _specs_of(value: object) -> facts.Specs:
    if isinstance(value, list | tuple):
        return tuple(map(_specs_of, value))
    return Spec.of(value) if isinstance(value, Tensor) else None
