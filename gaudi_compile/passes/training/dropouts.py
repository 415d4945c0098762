"""Gives each dropout a seed. All are drawn by one op, ahead of the layers."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from gaudi_compile.ir import Builder, Origin, aten, facts, is_op, prune, spec
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import arguments, operand
from gaudi_compile.ops import Attention, Dropout


def seed_dropouts(graph: fx.Graph) -> None:
    nodes = [node for node in graph.nodes if _drops(node)]
    if not nodes:
        return
    b, like = Builder(max(inputs(graph)).next), spec(nodes[0]).like((len(nodes),), torch.int32)
    # A card has neither `randint` nor `rand` as an op that joins a recipe.
    blank = b.full(like.like(dtype=torch.float32), 0)
    uniform = b.call(aten.uniform.default, blank, like=spec(blank))
    scaled = b.pointwise(aten.mul.Tensor, uniform, 2.0**30)
    drawn = b.cast(scaled, like.dtype)
    for at, node in enumerate(nodes):
        row = b.slice(drawn, 0, at, 1)
        seed = b.reshape(row, ())
        for each in (blank, uniform, scaled, drawn, row, seed):
            facts.origin.set(each, Origin())
        if is_op(node, Attention.op):
            replace(Attention.of(node), seed=seed).store(node)
        else:
            seeded = Dropout(operand(node), seed, float(arguments(node)["p"]))
            node.replace_all_uses_with(seeded.emit(Builder(node), spec(node)))
    for node in nodes:  # only now, since the seeds may be placed before one of them
        if not node.users:
            graph.erase_node(node)
    prune(graph)


def _drops(node: fx.Node) -> bool:
    return is_op(node, aten.dropout) or (is_op(node, Attention.op) and "dropout" in node.kwargs)
