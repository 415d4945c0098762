"""Puts a target's own ops in the place of ours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from gaudi_compile.compat import tracing
from gaudi_compile.ir import Spec, spec
from gaudi_compile.ir.nodes import DRAWS, op_of
from gaudi_compile.ir.spec import KnownValue
from gaudi_compile.ops import BODIES
from gaudi_compile.passes.kinds import runs_in, trace_runs
from gaudi_compile.passes.outline import Region

# By op: a function of the op's arguments, which returns `None` for a call that it cannot serve.
Lowerings = Mapping[object, Callable[..., Any]]


def input_specs(region: Region) -> list[Spec]:
    """Weights keep their layout; all that passes between regions is contiguous."""
    return [spec(node) if node.op == "placeholder" else spec(node).like() for node in region.inputs]


def lower(region: Region, lowerings: Lowerings, plain: Collection[fx.Node]) -> fx.GraphModule:
    """The region as a module of its own, with each op in ``lowerings`` replaced by what that
    function does. A fused op becomes its plain body if it is in ``plain``, or has no lowering or
    one that returns ``None``."""
    runs = runs_in(region.nodes, plain.__contains__)
    given = dict(zip(region.inputs, input_specs(region), strict=True))
    graph = trace_runs(runs, given, region.outputs, _Lowerer(lowerings, plain))
    return tracing.as_module(graph)


@dataclass
class _Lowerer:
    lowerings: Lowerings
    plain: Collection[fx.Node]

    def start(self, tensors: dict[fx.Node, Tensor]) -> None:
        self._values = tensors

    def visit(self, node: fx.Node) -> bool:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        result = None
        if node.target in self.lowerings and node not in self.plain:
            result = self.lowerings[node.target](*args, **kwargs)
        if result is None:
            result = BODIES.get(node.target, op_of(node))(*args, **kwargs)
        self._values[node] = result
        return True


def note_draw() -> None:
    """For a lowering: the kernel that it has just called must not be merged with an equal call."""
    nodes = reversed(tracing.graph_being_traced().nodes)
    next(node for node in nodes if node.target is not operator.getitem).meta[DRAWS] = True


def known_value(x: Tensor | Spec | None) -> KnownValue | None:
    return getattr(x, "known_value", None)
