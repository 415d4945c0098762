"""Shows every node to every pattern, and replaces what matches."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, origin, prune
from gaudi_compile.ir.graphs import merge_repeats
from gaudi_compile.ir.nodes import has_effect, refusal
from gaudi_compile.patterns import PATTERNS, TRAINING_PATTERNS
from gaudi_compile.patterns.base import Pattern, Refused
from gaudi_compile.patterns.moe import is_grouped_matmul, match_sorted_rows
from gaudi_compile.report import GraphReport

_DROP = (aten.dropout, aten.scaled_dot_product_attention)


def fuse(graph: fx.Graph, report: GraphReport, is_training: bool = False) -> None:
    for pattern in TRAINING_PATTERNS if is_training else PATTERNS:
        _replace(pattern, list(graph.nodes), report)
        if is_training:
            _erase_unused(graph)
        prune(graph)

    # A block of experts that does not end in the usual sum was never shown to its pattern.
    _replace(Pattern("moe", match_sorted_rows), list(_unseen_experts(graph, report)), report)
    prune(graph)
    merge_repeats(graph)
    for node in _unseen_experts(graph, report):
        reason = "its grouped matmul is not one of an expert's two projections"
        report.refusals.append(refusal("moe", node, reason))


def _erase_unused(graph: fx.Graph) -> None:
    """Pruning keeps a dropout that nothing uses, but one that is now part of a fused op must go."""
    for node in reversed(graph.nodes):
        if not node.users and (is_op(node, *_DROP) or not has_effect(node)):
            graph.erase_node(node)


def _replace(pattern: Pattern, nodes: list[fx.Node], report: GraphReport) -> None:
    for node in nodes:
        if node.op != "call_function" or not node.users:
            continue
        try:
            match = pattern.match(node)
        except Refused as refused_for:
            report.refusals.append(refusal(pattern.name, node, str(refused_for)))
            continue
        if match is not None:
            match.root.replace_all_uses_with(match.emit(Builder(match.root)))


def _unseen_experts(graph: fx.Graph, report: GraphReport) -> Iterator[fx.Node]:
    for node in filter(is_grouped_matmul, graph.nodes):
        place = ("moe", origin(node).module)
        if all((item.pattern, item.module) != place for item in report.refusals):
            yield node
