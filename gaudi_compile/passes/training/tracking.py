"""Which nodes a gradient flows through, and where the user's code stops it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, facts, is_op, spec
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import operand, specs
from gaudi_compile.ir.roles import Argument
from gaudi_compile.ops import StopGradient

_READS_NO_VALUES = (
    aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like, aten.rand_like,
    aten.randn_like, aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full,
)  # fmt: skip

# Adding this zero makes a tensor need a gradient, as far as Dynamo and autograd can tell.
with torch.inference_mode(False):
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def drop_anchors(graph: fx.Graph, args: Sequence[object]) -> None:
    """Nobody reads the anchor's gradient, so no work is spent on it."""
    for node in inputs(graph):
        if facts.argument_of(node) < len(args) and args[facts.argument_of(node)] is ANCHOR:
            for user in node.users:
                user.replace_all_uses_with(operand(user))


def tracked_nodes(graph: fx.Graph, trained: Collection[int]) -> set[fx.Node]:
    """Those that depend on the ``trained`` arguments in a way that autograd would record."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if isinstance(role := facts.role(node), Argument):
            if role.index in trained:
                found.add(node)
        elif not found.isdisjoint(node.all_input_nodes) and _passes_gradients(node):
            found.add(node)
    return found


def _passes_gradients(node: fx.Node) -> bool:
    has_floats = any(x.dtype.is_floating_point or x.dtype.is_complex for x in specs(node))
    return has_floats and not is_op(node, aten.detach, StopGradient.op, *_READS_NO_VALUES)


def keep_stops(graph: fx.Graph, trained: Collection[int]) -> None:
    """Canonicalising drops every ``detach``, so those that matter become another op."""
    tracked = tracked_nodes(graph, trained)
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        if operand(node) in tracked:
            node.replace_all_uses_with(StopGradient(operand(node)).emit(Builder(node), spec(node)))
            graph.erase_node(node)


def drop_stops(graph: fx.Graph) -> None:
    for node in StopGradient.find(graph):
        node.replace_all_uses_with(operand(node))
        graph.erase_node(node)
