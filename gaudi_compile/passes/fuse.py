"""Shows every node to every pattern, and replaces what matches."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from gaudi_compile.ir import Builder, origin, prune
from gaudi_compile.ir.graphs import merge_repeats
from gaudi_compile.ir.nodes import refusal
from gaudi_compile.patterns import PATTERNS
from gaudi_compile.patterns.base import Pattern, Refused
from gaudi_compile.patterns.moe import is_grouped_matmul, match_sorted_rows
from gaudi_compile.report import GraphReport


def fuse(graph: fx.Graph, report: GraphReport) -> None:
    for pattern in PATTERNS:
        _replace(pattern, list(graph.nodes), report)
        prune(graph)

    # A block of experts that does not end in the usual sum was never shown to its pattern.
    _replace(Pattern("moe", match_sorted_rows), list(_unseen_experts(graph, report)), report)
    prune(graph)
    merge_repeats(graph)
    for node in _unseen_experts(graph, report):
        reason = "its grouped matmul is not one of an expert's two projections"
        report.refusals.append(refusal("moe", node, reason))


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
