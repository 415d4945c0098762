"""Runs the rules over a graph, under a tracer."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Size, Spec, facts, is_op, outputs, prune, shape, spec
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.graphs import inputs, merge_repeats
from gaudi_compile.ir.nodes import is_mutation, op_name, specs
from gaudi_compile.ir.roles import TrueSizes
from gaudi_compile.ops import gaudi
from gaudi_compile.passes.kinds import Run, runs_in, trace_runs
from gaudi_compile.passes.pad.context import PadContext
from gaudi_compile.passes.pad.rules import apply_rule
from gaudi_compile.passes.slabs import is_finite

MOST_VALUES = 1024
MOST_UNPADDED = 512  # ops; past that, a program for each size costs less than so many parts


@dataclass(frozen=True)
class UnpaddedOp:
    """An op that runs at its true sizes, and why."""

    node: fx.Node
    reason: str


@dataclass(frozen=True)
class Padded:
    """A static graph. Its last input holds the true values of ``values``."""

    graph: fx.Graph
    values: list[Size]
    unpadded: list[UnpaddedOp]  # in the order of the graph's `at_true_sizes` nodes


def pad(graph: fx.Graph, axes: Axes, buckets: Mapping[Size, int], device: torch.device) -> Padded:
    context, sizes = PadContext(axes, buckets, torch.empty(0)), fx.Graph().placeholder("sizes")
    given = {
        n: replace(spec(n), shape=tuple(context.physical_shape(shape(n)))) for n in inputs(graph)
    }
    roles = [*map(facts.role, given), TrueSizes()]
    given[sizes] = Spec((MOST_VALUES,), torch.int64, device)
    padder = _Padder(context, sizes)
    static = trace_runs(_runs_of(graph), given, outputs(graph), padder, [sizes])
    for node in static.nodes:
        node.meta = {key: node.meta[key] for key in facts.KEYS if key in node.meta}
    for node, role in zip(inputs(static), roles, strict=True):
        facts.role.set(node, role)
    facts.result_specs.set(inputs(static)[-1], Spec((len(context.values),), torch.int64, device))
    facts.output_roles.set(static.output_node(), facts.output_roles(graph.output_node()))
    merge_repeats(static)
    prune(static)
    return Padded(static, list(context.values), padder.unpadded)


def _runs_of(graph: fx.Graph) -> list[Run]:
    """A plan's graph never changes, so its buckets share these."""
    kept = graph.output_node().meta
    if "runs" not in kept:
        kept["runs"] = runs_in([n for n in graph.nodes if n.op == "call_function"], _read_by_rules)
    return kept["runs"]


def _read_by_rules(node: fx.Node) -> Hashable:
    return is_finite(node), facts.counts_from_front(node), is_op(node, gaudi.quantize)


class _Padder:
    def __init__(self, context: PadContext, sizes: fx.Node) -> None:
        self._context, self._sizes = context, sizes
        self.unpadded: list[UnpaddedOp] = []

    def start(self, tensors: dict[fx.Node, torch.Tensor]) -> None:
        self._context.start(tensors, tensors[self._sizes])

    def visit(self, node: fx.Node) -> bool:
        before = len(self.unpadded)
        visit(self._context, node, self.unpadded)
        return len(self.unpadded) == before


def visit(context: PadContext, node: fx.Node, unpadded: list[UnpaddedOp]) -> None:
    """Compute the node's padded result by its rule, or else add it to ``unpadded``."""
    try:
        context.tensors[node] = apply_rule(context, node)
    except Unsupported as reason:
        if len(unpadded) == MOST_UNPADDED:
            raise
        context.tensors[node] = _at_true_sizes(context, node, len(unpadded))
        unpadded.append(UnpaddedOp(node, str(reason)))


def _at_true_sizes(c: PadContext, node: fx.Node, number: int) -> object:
    like = [
        torch.empty(c.physical_shape(result.shape), dtype=result.dtype, device=result.device)
        for result in specs(node)
    ]
    made = iter(gaudi.at_true_sizes(c[node.all_input_nodes], like, op_name(node), number))
    if is_mutation(node):
        return c[node.args[0]].copy_(next(made))
    found = facts.result_specs(node)
    if isinstance(found, tuple):
        return tuple(result and next(made) for result in found)
    return found and next(made)
