"""Takes the tests of a call's inputs out of its graph, since a program cannot raise."""

from __future__ import annotations

from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import aten, is_op, prune
from gaudi_compile.ir.graphs import ancestors, only_for
from gaudi_compile.ir.nodes import blamed
from gaudi_compile.ops import Requirement
from gaudi_compile.passes.pad.window_rules import CONVOLUTIONS

_HEAVY = (aten.linear, aten.matmul, aten.scaled_dot_product_attention, *CONVOLUTIONS)


def take_out_requirements(graph: fx.Graph) -> fx.Graph | None:
    """Gives a graph that only makes those tests."""
    found = Requirement.find(graph)
    for node in found:
        if any(is_op(source, *_HEAVY) for source in ancestors([node])):
            raise Unsupported("it checks a value that takes a matmul to compute", blamed(node))
    tests = only_for(found) if found else None
    for node in found:
        graph.erase_node(node)
    prune(graph)
    return tests
