"""Turns a nest of ``vmap`` over single numbers into broadcasting, in Dynamo's graph.

That is how a mask is made from a function of a query's and a key's positions.
"""

from __future__ import annotations

import torch
from torch import fx

from gaudi_compile.compat import dynamo_nodes
from gaudi_compile.compat.dynamo_nodes import name, value

_ENTRYWISE = {
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "add", "sub", "mul", "abs",
    "floordiv", "mod", "neg", "where", "clamp", "to", "new_ones", "new_zeros", "index", "getitem",
}  # fmt: skip


def without_entrywise_vmaps(module: fx.GraphModule) -> fx.GraphModule:
    if not any(map(_is_entrywise, dynamo_nodes.transforms(module.graph))):
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for _, nodes in list(filter(_is_entrywise, dynamo_nodes.transforms(graph))):
        _broadcast(nodes)
    for node in list(graph.nodes):
        if name(node) == dynamo_nodes.BEFORE_VMAP and not list(dynamo_nodes.transforms(graph)):
            graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _is_entrywise(transform: tuple[str, list[fx.Node]]) -> bool:
    kind, nodes = transform
    nest = dynamo_nodes.VmapNest.of(nodes)
    if kind != "torch.vmap" or nest is None:
        return False
    mapped = set(nest.inputs)
    for node in nest.body:
        if not mapped.isdisjoint(node.all_input_nodes):
            mapped.add(node)
            operands = node.all_input_nodes[name(node) in ("index", "getitem") :]
            ranks = {getattr(value(each), "ndim", 0) for each in (node, *operands)}
            if name(node).strip("_") not in _ENTRYWISE or ranks != {0}:
                return False
    return all(getattr(value(node), "ndim", None) == 0 for node in nest.inputs)


def _broadcast(nodes: list[fx.Node]) -> None:
    nest, graph = dynamo_nodes.VmapNest.of(nodes), nodes[0].graph
    assert nest is not None
    for level, node in enumerate(nest.inputs, 1):
        sizes = (-1, *[1] * (len(nest.inputs) - level))
        node.target, node.args = torch.reshape, (node.args[0], sizes)
    for node in (*nest.inputs, *nest.body):
        if any(map(dynamo_nodes.is_mapped, dynamo_nodes.tensors(node))):
            del node.meta["example_value"]
    first, *_, last = nest.results[0], *nest.results
    last.target, last.args = torch.broadcast_to, (first.args[0], tuple(nest.sizes))
    for node in reversed(nodes):
        if node is not last and node not in nest.inputs and node not in nest.body:
            graph.erase_node(node)
