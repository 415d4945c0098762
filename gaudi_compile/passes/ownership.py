"""Decides which results need a copy. No other code does.

Passes treat tensors as values, so they drop copies and merge equal computations. But a caller may
write to a result, and a later region is compiled for contiguous inputs. So whatever leaves a region
is contiguous, and shares its storage with no input and no other result. Results that must share
storage, as they did in the user's code, are views that the runtime takes afterwards.
"""

from __future__ import annotations

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, facts, origin, outputs, prune, spec
from gaudi_compile.ir.graphs import merge_repeats
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ops import AtTrueSizes
from gaudi_compile.passes.kinds import MAKER


def name_each_result(graph: fx.Graph) -> None:
    """Give each result a node of its own inside a program, so that each leaves some region."""
    unpadded = AtTrueSizes.find(graph)
    named = {*graph.find_nodes(op="placeholder"), *(user for op in unpadded for user in op.users)}
    results = []
    for node in outputs(graph):
        result = node
        if node in named:
            result = Builder(graph.output_node()).call(aten.alias.default, node, like=spec(node))
            origin.set(result, origin(node))
        named.add(node)
        results.append(result)
    graph.output_node().args = (tuple(results),)


def merge_and_own_results(traced: fx.Graph) -> None:
    """The last step before a lowered region is compiled: merge repeated work, and then copy.

    The nodes hold their fake tensors and their makers, which show the ops that return views.
    """
    merged = merge_repeats(traced)
    prune(traced)
    taken: set[fx.Node | None] = {None}
    results = []
    for node in outputs(traced):
        maker = node.meta.get(MAKER)
        maker = merged.get(maker, maker) if maker else None
        if maker in taken or spec(node).strides or node.meta["val"].storage_offset():
            layout = torch.contiguous_format
            with traced.inserting_before(traced.output_node()):
                node = traced.call_function(aten.clone.default, (node,), {"memory_format": layout})
            facts.result_specs.set(node, spec(operand(node)).like())
            node.meta["val"] = operand(node).meta["val"].clone(memory_format=layout)
        else:
            taken.add(maker)
        results.append(node)
    traced.output_node().args = (tuple(results),)
