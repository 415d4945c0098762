"""Finds which of a bucket's fused ops run as Gaudi kernels, for the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from torch import fx

from gaudi_compile.compiler.program import Program
from gaudi_compile.ir.nodes import refusal
from gaudi_compile.passes.count import rewrites_of
from gaudi_compile.passes.pad.interpreter import UnpaddedOp
from gaudi_compile.report import Refusal
from gaudi_compile.report.notes import GraphNotes
from gaudi_compile.targets import Target


def report_kernels(
    notes: GraphNotes,
    piece: Hashable,
    target: Target,
    unpadded: Sequence[UnpaddedOp],
    programs: Sequence[tuple[fx.Graph, Program]],
    known_plain: Sequence[Refusal],
) -> None:
    used = _KernelUse(target)
    used.without_kernel += known_plain if target.capabilities.reports_kernels else ()
    for op in unpadded:
        used.add_plain(op.node, "it runs by itself, at its true sizes")
    for graph, program in programs:
        used.add_program(graph, program)
    notes.lowered(piece, used.kernels, used.without_kernel, used.failed)


class _KernelUse:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.kernels = Counter[str]()
        self.without_kernel: list[Refusal] = []
        self.failed: list[Refusal] = []  # their kernels failed, and the target has warned of that

    def add_program(self, graph: fx.Graph, program: Program) -> None:
        """``program`` was compiled from ``graph``, or from another with the same text."""
        unfused = program.unfused
        for place, node in enumerate(n for n in graph.nodes if n.op == "call_function"):
            names = rewrites_of(node)
            if place in unfused:
                self.add_plain(node, unfused[place], has_failed=True)
            elif names and (choice := self._target.choose_kernel(node)):
                if choice.kernel:
                    self.kernels[choice.kernel] += names.count(names[0])
                else:
                    self.add_plain(node, choice.reason, choice.has_failed)

    def add_plain(self, node: fx.Node, reason: str, has_failed: bool = False) -> None:
        if self._target.capabilities.reports_kernels and (names := rewrites_of(node)):
            found = self.failed if has_failed else self.without_kernel
            found.append(refusal(names[0], node, reason))
