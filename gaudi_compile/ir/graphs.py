"""Reads and changes a graph as a whole."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence

from torch import fx

from gaudi_compile.ir import facts
from gaudi_compile.ir.nodes import has_effect
from gaudi_compile.ir.roles import Returned, Role, Written
from gaudi_compile.ir.spec import Spec


def inputs(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="placeholder")


def add_input(graph: fx.Graph, name: str, role: Role, like: Spec) -> fx.Node:
    with graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder(name)
    facts.role.set(node, role)
    facts.result_specs.set(node, like)
    return node


def drop_unused_inputs(graph: fx.Graph) -> None:
    for node in inputs(graph):
        if not node.users:
            graph.erase_node(node)


def outputs(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def outputs_by_role(graph: fx.Graph) -> dict[Role, fx.Node]:
    return dict(zip(facts.output_roles(graph.output_node()), outputs(graph), strict=True))


def set_outputs(graph: fx.Graph, by_role: dict[Role, fx.Node]) -> None:
    graph.output_node().args = (tuple(by_role.values()),)
    facts.output_roles.set(graph.output_node(), tuple(by_role))


def returned(graph: fx.Graph) -> dict[Returned, fx.Node]:
    """The outputs that the caller gets."""
    return {role: x for role, x in outputs_by_role(graph).items() if isinstance(role, Returned)}


def new_values(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each input that the graph writes to, with the output that is its new value."""
    by_role = {facts.role(node): node for node in inputs(graph)}
    found = outputs_by_role(graph).items()
    return {by_role[role.target]: value for role, value in found if isinstance(role, Written)}


def copy_node(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """``node_copy`` in half the time. That searches the arguments for what we never put there."""
    copy = graph.create_node(node.op, node.target, name=node.name)
    copy.args = fx.map_arg(node.args, copies.__getitem__)
    if node.kwargs:
        copy.kwargs = fx.map_arg(node.kwargs, copies.__getitem__)
    copy.meta.update(node.meta)
    return copy


def copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    facts.output_roles.set(copy.output_node(), facts.output_roles(graph.output_node()))
    return copy


def ancestors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """``nodes`` and all that they are computed from, in graph order."""
    seen: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return sorted(seen)


def only_for(results: Sequence[fx.Node]) -> fx.Graph:
    """A new graph that gives these nodes, and computes nothing else."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in ancestors(results):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in dict.fromkeys(results)))
    return graph


def prune(graph: fx.Graph) -> None:
    """Remove the nodes that nothing uses."""
    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def merge_repeats(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Compute once what the graph computes several times from the same arguments. Returns the
    node that has taken each repeat's place."""
    merged = {}
    seen: dict[tuple[object, str], fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and not has_effect(node):
            # As text, since 1, 1.0 and True are equal but are different arguments.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
                merged[node] = first
    return merged


def take_lists_apart(graph: fx.Graph) -> None:
    """Take each item of an op's results right after it, since only tensors pass between layers."""
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        (source,) = item.all_input_nodes
        source.append(item)
        facts.origin.set(item, facts.origin(source))


def boundary(nodes: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What these nodes read from outside, and those of them that are read outside."""
    inside = set(nodes)
    used = (source for node in nodes for source in node.all_input_nodes)
    given = list(dict.fromkeys(source for source in used if source not in inside))
    return given, [node for node in nodes if not inside.issuperset(node.users)]


class Name(str):
    """Stands for a node in the text of a call. It has no quotes, unlike a string argument."""

    __repr__ = str.__str__
