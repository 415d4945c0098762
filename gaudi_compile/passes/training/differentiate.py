"""Adds the backward pass to a fused graph whose sizes are still symbols.

The *joint* graph also takes a gradient for each result that can have one, and also gives one for
each trained argument. It is padded like any other, so padding never reaches a gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Builder, aten, facts, origin, prune, spec
from gaudi_compile.ir.graphs import (
    copy_of,
    inputs,
    outputs_by_role,
    returned,
    set_outputs,
    take_lists_apart,
)
from gaudi_compile.ir.nodes import blamed, integer, is_random, op_name, operand, specs
from gaudi_compile.ir.roles import Cotangent, GradientOf, Role
from gaudi_compile.passes.training import formulas
from gaudi_compile.passes.training.formulas import Step
from gaudi_compile.passes.training.tracking import drop_stops, tracked_nodes
from gaudi_compile.report import GraphReport


def differentiate(forward: fx.Graph, trained: Collection[int], findings: GraphReport) -> fx.Graph:
    """``forward`` loses its stops, and is otherwise left as it is."""
    graph = copy_of(forward)
    drop_stops(forward)
    formulas.use_forward_ops(graph, tracked_nodes(graph, trained))
    tracked, nodes = tracked_nodes(graph, trained), list(graph.nodes)
    end, sums = graph.output_node(), dict[fx.Node, fx.Node]()
    b = Builder(end)

    def add(node: fx.Node, gradient: fx.Node) -> None:
        if node in sums:
            gradient = b.pointwise(aten.add.Tensor, sums[node], gradient)
        sums[node] = gradient

    for role, node in returned(graph).items():
        if node in tracked:
            add(node, _cotangent(graph, role.number, node))
    for node in reversed(nodes[:-1]):
        if node in tracked and node.op == "call_function" and node.target is not operator.getitem:
            given = _gradients_of_results(node, sums)
            if any(given):
                if is_random(node):
                    raise Unsupported(f"{op_name(node)} has no backward that we know", blamed(node))
                facts.origin.set(end, origin(node))
                for source, gradient in formulas.pull(Step(b, node, given, tracked, findings)):
                    add(source, gradient)
    made: dict[Role, fx.Node] = {
        GradientOf(facts.argument_of(node)): sums[node] for node in inputs(graph) if node in sums
    }
    set_outputs(graph, outputs_by_role(graph) | made)
    drop_stops(graph)
    prune(graph)
    take_lists_apart(graph)
    return graph


def _cotangent(graph: fx.Graph, number: int, result: fx.Node) -> fx.Node:
    with graph.inserting_after(max(inputs(graph))):
        node = graph.placeholder(f"cotangent{number}")
    facts.role.set(node, Cotangent(number))
    facts.result_specs.set(node, spec(result).like())
    return node


def _gradients_of_results(node: fx.Node, sums: dict[fx.Node, fx.Node]) -> Sequence[fx.Node | None]:
    if not isinstance(facts.result_specs(node), tuple):
        return [sums.get(node)]
    items = [user for user in node.users if user in sums and operand(user) is node]
    found = {integer(item, 1): sums[item] for item in items}
    return [found.get(at) for at in range(len(specs(node)))]
