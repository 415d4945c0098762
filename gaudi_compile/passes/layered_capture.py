"""Captures one layer of each kind in Dynamo's graph, and copies it for the others.

A layer's cache may have symbols of its own there, so a copy also renames symbols.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import sympy
import torch
from torch import Tensor, fx

from gaudi_compile.compat import autocast, dynamo_nodes, symbols
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Size, Spec, facts, origin, outputs
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.plan import Captured
from gaudi_compile.ir.spec import is_symbolic, tidy
from gaudi_compile.ir.symbols import to_size
from gaudi_compile.passes import kinds
from gaudi_compile.passes.capture import add_argument, as_captured, origin_of
from gaudi_compile.passes.kinds import Run

# Reads a graph of Dynamo's, given its arguments and the values of its floats.
Read = Callable[[fx.GraphModule, Sequence[object], Mapping[int, float]], Captured]


def read_by_kind(
    module: fx.GraphModule, args: Sequence[object], floats: Mapping[int, float], read: Read
) -> Captured:
    with suppress(Unsupported):  # reading it whole then names the right nodes
        layers = _Layers(module, args, floats, read)
        if len(layers.runs) > 1:
            return layers.capture()
    return read(module, args, floats)


def _may_cross(node: fx.Node) -> bool:
    return isinstance(dynamo_nodes.value(node), Tensor | torch.SymInt)


def _keeps_grad_mode(nodes: Sequence[fx.Node]) -> bool:
    switches = [node for node in nodes if node.target is autocast.SET_GRAD_ENABLED]
    return not switches or bool(switches[-1].args[0]) == torch.is_grad_enabled()


def _can_be_cut(graph: fx.Graph, layers: Sequence[Sequence[fx.Node]]) -> bool:
    keeps_mode = all(map(_keeps_grad_mode, layers))
    has_plain_results = all(isinstance(x, fx.Node) and _may_cross(x) for x in outputs(graph))
    return keeps_mode and has_plain_results and not any(map(dynamo_nodes.restrides, graph.nodes))


@functools.cache
def _symbol_number(number: int) -> sympy.Symbol:
    return sympy.Symbol(f"n{number}", integer=True)


class _Names:
    """Numbers a run's symbols in the order in which they appear."""

    def __init__(self) -> None:
        self.symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        self._sizes: dict[sympy.Expr, Hashable] = {}

    def size(self, value: object) -> Hashable:
        if not isinstance(value, symbols.SYMBOLIC):
            return repr(value)
        expression = symbols.expression_of(value)
        if expression not in self._sizes:
            for symbol in sorted(expression.free_symbols - self.symbols.keys(), key=str):
                self.symbols[symbol] = _symbol_number(len(self.symbols))
            self._sizes[expression] = expression.xreplace(self.symbols), symbols.example(value)
        return self._sizes[expression]

    def value(self, value: object, with_layout: bool = False) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self.value, value))
        if not isinstance(value, Tensor):
            return self.size(value)
        sizes = (*value.shape, *value.stride()) if with_layout else value.shape
        return value.dtype, *map(self.size, sizes)


@dataclass(frozen=True)
class _Kind:
    captured: Captured  # it gives the run's outputs, and then its inputs as it leaves them
    symbols: Sequence[sympy.Symbol]
    constants: Sequence[fx.Node]  # in the whole graph
    places: Mapping[fx.Node, int]  # in the run, of the node that each one came from


class _Layers:
    def __init__(
        self,
        module: fx.GraphModule,
        args: Sequence[object],
        floats: Mapping[int, float],
        read: Read,
    ) -> None:
        self._module, self._args, self._read = module, args, read
        self._given = inputs(module.graph)
        self._floats = {self._given[at]: value for at, value in floats.items()}
        self._symbols: dict[fx.Node, list[sympy.Symbol]] = {}  # by each layer's first node
        self._graph, self._constants = fx.Graph(), list[Tensor]()
        self._end = self._graph.output(())
        work = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
        layers = kinds.layers_in(work, lambda node: origin_of(node).layer, _may_cross)
        is_cut = len(layers) > 1 and _can_be_cut(module.graph, layers)
        self.runs = kinds.as_runs(layers, self._describe) if is_cut else []

    def _describe(self, given: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> Hashable:
        names, values = _Names(), list(map(dynamo_nodes.value, given))
        seen: dict[int, int] = {}
        found: list[Hashable] = [names.value(value, with_layout=True) for value in values]
        for node, x in zip(given, values, strict=True):
            if isinstance(x, Tensor):
                shared = [seen.setdefault(key, len(seen)) for key in (id(x), storage_id(x))]
                known = id(x) if getattr(x, "constant", None) is not None else None
                literal = repr(self._floats.get(node))
                found.append((type(x), x.device, x.requires_grad, known, literal, *shared))
        found += [names.value(dynamo_nodes.value(node)) for node in nodes]
        self._symbols[nodes[0]] = list(names.symbols)
        return tuple(found)

    def capture(self) -> Captured:
        made: dict[fx.Node, fx.node.Argument] = {}
        for at, (node, arg) in enumerate(zip(self._given, self._args, strict=True)):
            if isinstance(value := dynamo_nodes.value(node), Tensor):
                weight = arg if dynamo_nodes.is_parameter(node, arg) else None
                made[node] = add_argument(self._end, at, value, weight)
        steps = {node: step for step, node in enumerate(self._module.graph.nodes)}
        known: dict[Hashable, _Kind] = {}
        for run in self.runs:
            if run.kind not in known:
                known[run.kind] = self._first_of_its_kind(run)
            self._copy(known[run.kind], run, made, steps)
        ends = outputs(self._module.graph)
        self._end.args = (tuple(made.get(x) or to_size(dynamo_nodes.value(x)) for x in ends),)
        return as_captured(self._graph, self._module, self._constants)

    def _first_of_its_kind(self, run: Run) -> _Kind:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in run.inputs}
        for node, copy in copies.items():
            copy.meta["example_value"] = dynamo_nodes.value(node)
        for node in run.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in _tensors_left_by(run)))
        if not any(map(dynamo_nodes.tensors, graph.nodes)):
            raise Unsupported("a layer has no tensors")
        values = list(map(dynamo_nodes.value, run.inputs))
        floats = {at: self._floats[x] for at, x in enumerate(run.inputs) if x in self._floats}
        captured = self._read(fx.GraphModule(self._module, graph), values, floats)
        constants = []
        for constant in captured.calling.constants:
            at = len(self._args) + len(self._constants)
            constants.append(add_argument(self._end, at, constant))
            self._constants.append(constant)
        places, last = {}, len(run.inputs) + len(run.nodes) - 1
        for node in reversed(captured.graph.nodes):
            if node.op == "call_function":
                last = facts.step(node) or last
                places[node] = max(last - len(run.inputs), 0)
        symbols_seen = self._symbols.get(run.nodes[0], [])
        return _Kind(captured, symbols_seen, constants, dict(reversed(places.items())))

    def _copy(
        self,
        kind: _Kind,
        run: Run,
        made: dict[fx.Node, fx.node.Argument],
        steps: Mapping[fx.Node, int],
    ) -> None:
        pairs = zip(kind.symbols, self._symbols.get(run.nodes[0], []), strict=True)
        renamed = {old: new for old, new in pairs if old != new}

        @functools.cache
        def size(old: Size) -> Size:
            return tidy(old.xreplace(renamed)) if is_symbolic(old) else old

        def argument(item: fx.node.Argument) -> fx.node.Argument:
            if isinstance(item, fx.Node):
                return copies[item]
            return size(item) if isinstance(item, sympy.Basic) else item

        def like(old: Spec) -> Spec:
            return replace(old, shape=tuple(map(size, old.shape)))

        sources = [*map(made.get, run.inputs), *kind.constants]
        copies = {node: sources[facts.argument_of(node)] for node in inputs(kind.captured.graph)}
        with self._graph.inserting_before(self._end):
            for node, place in kind.places.items():
                args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), argument)
                copy = copies[node] = self._graph.create_node(node.op, node.target, args, kwargs)
                copy.meta.update(node.meta)
                origin.set(copy, origin_of(run.nodes[place]))
                facts.step.set(copy, steps[run.nodes[place]])
                if renamed:
                    facts.result_specs.set(copy, facts.map_specs(facts.result_specs(node), like))
        ends = map(copies.__getitem__, outputs(kind.captured.graph))
        made.update(zip(_tensors_left_by(run), ends, strict=True))


def _tensors_left_by(run: Run) -> list[fx.Node]:
    """A size needs no node, since its formula stands wherever it is used."""
    return [x for x in (*run.outputs, *run.inputs) if isinstance(dynamo_nodes.value(x), Tensor)]
