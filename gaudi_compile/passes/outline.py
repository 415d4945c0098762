"""Cuts a static graph into regions, so that identical layers compile once."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.ir import facts, origin, spec
from gaudi_compile.ir.graphs import Name, boundary
from gaudi_compile.ir.nodes import has_effect


@dataclass(frozen=True)
class Region:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    text: str  # equal for regions that compute the same thing

    @classmethod
    def of(cls, nodes: Sequence[fx.Node]) -> Region:
        inputs, outputs = boundary(nodes)
        return cls(list(nodes), inputs, outputs, describe(inputs, nodes, outputs))


@CACHES.memo(4096)
def _name_of(target: object) -> str:
    return str(target)


def describe(inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> str:
    names = {node: Name(f"%{index}") for index, node in enumerate([*inputs, *nodes])}
    lines = [repr(spec(n) if n.op == "placeholder" else spec(n).like()) for n in inputs]
    lines += [
        f"{_name_of(n.target)}{fx.map_arg((n.args, n.kwargs), names.__getitem__)}" for n in nodes
    ]
    return "\n".join([*lines, repr(fx.map_arg(list(outputs), names.__getitem__))])


def outline(graph: fx.Graph, by_layer: bool) -> list[Region]:
    """The graph's work as regions, in the order in which they must run."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    if not by_layer:
        return [Region.of(nodes)] if nodes else []
    layers = {node: origin(node).layer for node in nodes}
    for node in nodes:
        if node.target is operator.getitem:  # only tensors pass between regions
            layers[node] = layers[node.all_input_nodes[0]]
    inside = [index for index, node in enumerate(nodes) if layers[node]]
    for before, after in itertools.pairwise(inside):
        if layers[nodes[before]] == layers[nodes[after]]:  # a node that has lost its origin
            layers.update(dict.fromkeys(nodes[before:after], layers[nodes[before]]))
    start = inside[0] if inside else len(nodes)
    shared = _shared_by_layers(nodes, start, layers)
    rest = (node for node in nodes[start:] if node not in shared)
    runs = [nodes[:start] + sorted(shared)]
    runs += [list(run) for _, run in itertools.groupby(rest, layers.__getitem__)]
    regions = [Region.of(run) for run in runs if run]

    # What occurs only once gains nothing from a boundary.
    counts = Counter(region.text for region in regions)
    merged: list[Region] = []
    for repeats, group in itertools.groupby(regions, lambda region: counts[region.text] > 1):
        run = list(group)
        merged += run if repeats else [Region.of([n for region in run for n in region.nodes])]
    return merged


def _shared_by_layers(nodes: list[fx.Node], start: int, layers: dict[fx.Node, str]) -> set[fx.Node]:
    """The nodes to move ahead of the layers: masks, rotary tables and the like.

    They are made in the first layer that needs them, used by several, and computed only from what
    exists before any layer.
    """
    early = set(nodes[:start])
    for node in nodes[start:]:
        if not has_effect(node) and all(
            source in early or (source.op == "placeholder" and not facts.is_weight(source))
            for source in node.all_input_nodes
        ):
            early.add(node)
    shared: set[fx.Node] = set()
    for node in reversed(nodes[start:]):
        is_used_elsewhere = any(
            user in shared or (user.op != "output" and layers[user] != layers[node])
            for user in node.users
        )
        if node in early and is_used_elsewhere:
            shared.add(node)
    return shared | {
        user for node in shared for user in node.users if user.target is operator.getitem
    }
