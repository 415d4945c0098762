"""Finds the sizes that need no bucket of their own, since a larger one costs next to nothing.

One is the length of a table that is only gathered from, such as the image features of a prompt. It
takes the bucket of the index. The other is the number of packed segments.
"""

from __future__ import annotations

from torch import fx

from gaudi_compile.ir import Size, aten, is_op, shape
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.nodes import is_pointwise, operand, specs
from gaudi_compile.ops import Attention, AttentionPeaks

_MOVES = (aten.reshape, aten._to_copy, aten.clone)


def tied_sizes(graph: fx.Graph, axes: Axes) -> dict[Size, tuple[Size, int]]:
    """For each such atom: the size whose bucket it takes, and what is added to that."""
    holders: dict[Size, list[fx.Node]] = {atom: [] for atom in axes.atoms}
    for node in graph.nodes:
        for like in specs(node):
            for atom in {factor for size in like.shape for factor in axes.factors(size)}:
                holders.get(atom, []).append(node)
    ties = {}
    for atom, nodes in holders.items():
        if all(n.op == "placeholder" or is_op(n, *_MOVES) or is_pointwise(n) for n in nodes):
            inside = set(nodes)
            found = {_tie(atom, n, user) for n in nodes for user in n.users if user not in inside}
            if len(found) == 1 and (tie := found.pop()) and axes.is_padded(atom):
                ties[atom] = tie
    return {atom: tie for atom, tie in ties.items() if ties.keys().isdisjoint(axes.factors(tie[0]))}


def _tie(atom: Size, node: fx.Node, user: fx.Node) -> tuple[Size, int] | None:
    if is_op(user, Attention.op, AttentionPeaks.op) and user.kwargs.get("bounds") is node:
        return shape(operand(user))[2], 1
    is_gathered = is_op(user, aten.index_select) and user.args[:2] == (node, 0)
    return (shape(user)[0], 0) if is_gathered and shape(node)[0] == atom else None
