"""Cuts a padded joint graph into a forward and a backward graph.

What the backward one reads of the forward one is either *saved*, as it is and so still padded, or
computed again just before its use.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import fx

from gaudi_compile.ir import Builder, aten, facts, is_op, origin, outputs, prune, spec
from gaudi_compile.ir.graphs import (
    ancestors,
    copy_node,
    copy_of,
    inputs,
    outputs_by_role,
    returned,
    set_outputs,
    take_lists_apart,
)
from gaudi_compile.ir.nodes import is_pointwise, is_random, is_view, op_name
from gaudi_compile.ir.roles import Cotangent, GradientOf, Role, Saved
from gaudi_compile.ops import AttentionForward, gaudi
from gaudi_compile.passes.ownership import name_each_result

_CHEAP = (
    aten.full, aten.arange, aten.zeros, aten.scalar_tensor, gaudi.dropout, gaudi.dequantize,
    gaudi.unpack,
)  # fmt: skip
_MOST_STEPS = 6  # of a chain of cheap ops that is computed again


@dataclass(frozen=True)
class Halves:
    forward: fx.Graph  # it gives the results, and then what else is saved
    backward: fx.Graph  # it takes what is saved, and then the cotangents
    saved: Sequence[int]  # the places among the forward graph's inputs followed by its outputs


def halve(joint: fx.Graph) -> Halves:
    results = returned(joint)
    given = [node for node in inputs(joint) if not isinstance(facts.role(node), Cotangent)]
    early = {*given, *ancestors(results.values())}
    early |= {user for node in early for user in node.users if user.target is operator.getitem}
    late = [n for n in joint.nodes if n not in early and n.op == "call_function"]
    reader = _Reader(joint, early, late)
    for node in late:
        reader.copy(node, origin(node))
    ends = {r: x for r, x in outputs_by_role(joint).items() if isinstance(r, GradientOf)}
    backward = reader.finish(ends)

    made: dict[Role, fx.Node] = dict(results.items())
    known = {*given, *results.values()}
    made |= {Saved(at): node for at, node in enumerate(reader.saved) if node not in known}
    forward, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in filter(early.__contains__, joint.nodes):
        copies[node] = copy_node(forward, node, copies)
    forward.output(())
    set_outputs(forward, {role: copies[node] for role, node in made.items()})
    prune(forward)
    places = {node: at for at, node in enumerate([*given, *made.values()])}
    return Halves(forward, backward, [places[node] for node in reader.saved])


def _is_alias(node: fx.Node) -> bool:
    return is_view(node) and not is_op(node, aten.to)


class _Reader:
    """Builds the backward graph, and notes which of the forward nodes must be saved for it."""

    def __init__(self, joint: fx.Graph, early: set[fx.Node], late: Sequence[fx.Node]) -> None:
        self._graph, self._early = fx.Graph(), early
        self._end = self._graph.output(())
        self._cotangents = [node for node in inputs(joint) if node not in early]
        self._copies = {node: self._input(node, facts.role(node)) for node in self._cotangents}
        self._again: dict[tuple[fx.Node, str, int], fx.Node] = {}
        self.saved: dict[fx.Node, fx.Node] = {}
        self._cheap = _cheap_nodes(joint, early, late)

    def _input(self, node: fx.Node, role: Role) -> fx.Node:
        with self._graph.inserting_before(next(iter(self._graph.nodes))):
            new = self._graph.placeholder(node.name)
        facts.role.set(new, role)
        facts.result_specs.set(new, spec(node) if node.op == "placeholder" else spec(node).like())
        return new

    def copy(self, node: fx.Node, place: facts.Origin) -> fx.Node:
        sources = {source: self._read(source, place) for source in node.all_input_nodes}
        with self._graph.inserting_before(self._end):
            new = copy_node(self._graph, node, sources)
        if origin(node).layer != place.layer:
            origin.set(new, place)
        if node not in self._early:
            self._copies[node] = new
        return new

    def _read(self, node: fx.Node, place: facts.Origin) -> fx.Node:
        if node not in self._early:
            return self._copies[node]
        key = (node, place.layer, place.checkpoint)
        if key not in self._again and self._is_computed_again(node, place):
            self._again[key] = self.copy(node, place)
        if key not in self._again and node not in self.saved:
            role = facts.role(node) if facts.is_weight(node) else Saved(len(self.saved))
            self.saved[node] = self._input(node, role)
        return self._again.get(key) or self.saved[node]

    def _is_computed_again(self, node: fx.Node, place: facts.Origin) -> bool:
        if node.target is operator.getitem:
            return self._is_computed_again(node.all_input_nodes[0], place)
        if node.op == "placeholder" or _draws(node):
            return False
        is_in_checkpoint = origin(node).checkpoint == place.checkpoint != 0
        is_own = origin(node).layer == place.layer and node in self._cheap
        return _is_alias(node) or is_own or (is_in_checkpoint and not _is_shared(node))

    def finish(self, ends: dict[GradientOf, fx.Node]) -> fx.Graph:
        made = {role: self._read(node, origin(node)) for role, node in ends.items()}
        set_outputs(self._graph, dict(made.items()))
        for node in reversed([*self.saved.values(), *map(self._copies.get, self._cotangents)]):
            if node and node is not (first := next(iter(self._graph.nodes))):
                first.prepend(node)
        take_lists_apart(self._graph)
        return self._graph


def _draws(node: fx.Node) -> bool:
    """Gaudi's attention kernel chooses its own seed."""
    return is_random(node) or (is_op(node, AttentionForward.op) and "dropout" in node.kwargs)


def _is_shared(node: fx.Node) -> bool:
    """Whether another layer reads it too, as with a mask or a layer's result."""
    return any(
        origin(user).layer != origin(node).layer or (_is_alias(user) and _is_shared(user))
        for user in node.users
    )


def _cheap_nodes(joint: fx.Graph, early: set[fx.Node], late: Sequence[fx.Node]) -> set[fx.Node]:
    """Those that a few elementwise ops make of the weights, and of what is saved in any case."""
    needed = {_base(source) for node in late for source in node.all_input_nodes if source in early}
    steps = {node: 0 for node in inputs(joint) if facts.is_weight(node)}
    found = set()
    for node in filter(early.__contains__, joint.nodes):
        is_cheap = (is_pointwise(node) or is_op(node, *_CHEAP, aten.to)) and not _is_shared(node)
        sources = [steps.get(_base(source), _MOST_STEPS) for source in node.all_input_nodes]
        if is_cheap and max(sources, default=0) < _MOST_STEPS:
            steps[node] = max(sources, default=0) + 1
            found.add(node)
        elif node in needed:
            steps[node] = 0
    return found


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if _is_alias(node) else node


def for_cotangents(backward: fx.Graph, present: Collection[int]) -> fx.Graph:
    """The backward graph for a call in which only the results of these numbers have a gradient.

    All else that depends on a cotangent is linear in it, and so is zero.
    """
    graph = copy_of(backward)
    roles = {node: facts.role(node) for node in inputs(graph)}
    numbers = {node: role.number for node, role in roles.items() if isinstance(role, Cotangent)}
    live = {node for node, number in numbers.items() if number in present}
    zero = numbers.keys() - live
    for node in [n for n in graph.nodes if n.op == "call_function"]:
        sources = set(node.all_input_nodes)
        if sources & live:
            live.add(node)
            _without_zeros(node, sources & zero, live)
        elif sources & zero and _reads_values(node):
            zero.add(node)
        else:
            _without_zeros(node, sources & zero, live)
    set_outputs(graph, {r: x for r, x in outputs_by_role(graph).items() if x not in zero})
    prune(graph)
    for node in zero & numbers.keys():
        graph.erase_node(node)
    if outputs(graph):
        name_each_result(graph)
    return graph


def _reads_values(node: fx.Node) -> bool:
    return not op_name(node).startswith("new_") and not op_name(node).endswith("_like")


def _without_zeros(node: fx.Node, zeros: Collection[fx.Node], live: Collection[fx.Node]) -> None:
    for zero in zeros:
        others = [x for x in node.all_input_nodes if x is not zero and x in live]
        is_sum = node.target is aten.add.Tensor and not node.kwargs and len(others) == 1
        if is_sum and spec(others[0]).like() == spec(node).like():
            node.replace_all_uses_with(others[0])
        else:
            node.replace_input_with(zero, Builder(node).full(spec(zero), 0))
