"""Checks the indices that come from the caller before generated CPU code uses them.

That code has bounds checks of its own, but one that fails in a parallel loop ends the process. A
bad token id or a full cache must raise, as it does in eager code.
"""

from __future__ import annotations

from torch import fx

from gaudi_compile.ir import Builder, Spec, aten, facts, is_op, shape, spec
from gaudi_compile.ir.nodes import integer, listed, operand
from gaudi_compile.ops import CheckedIndex, TokenLosses

_ALONG_AN_AXIS = (
    aten.index_select, aten.index_copy, aten.index_add, aten.gather, aten.scatter, aten.scatter_add,
    aten.scatter_reduce, aten.index_reduce,
)  # fmt: skip


def check_indices(graph: fx.Graph) -> None:
    from_caller: set[fx.Node] = set()
    for node in list(graph.nodes):
        like = facts.result_specs(node)
        is_integer = isinstance(like, Spec) and not like.dtype.is_floating_point
        if is_integer and (node.op == "placeholder" or from_caller & set(node.all_input_nodes)):
            from_caller.add(node)
        for index, axis, wraps in _indices(node):
            if index in from_caller and spec(index).dtype.itemsize >= 4:
                checked = CheckedIndex(index, shape(node.args[0])[axis], wraps)
                node.replace_input_with(index, checked.emit(Builder(node), spec(index).like()))


def _indices(node: fx.Node) -> list[tuple[fx.Node, int, bool]]:
    """Each index of the node, the axis that it indexes, and whether it may count from the end."""
    if is_op(node, aten.embedding):
        return [(operand(node, 1), 0, False)]
    if is_op(node, TokenLosses.op):
        return [(operand(node, 1), 1, False)]
    if is_op(node, *_ALONG_AN_AXIS) and shape(node.args[0]):
        return [(operand(node, 2), integer(node, 1), False)]
    if is_op(node, aten.index_fill) and shape(node.args[0]):
        return [(operand(node, 2), integer(node, 1), True)]
    if is_op(node, aten.index.Tensor, aten.index_put):
        return [
            (index, axis, True) for axis, index in enumerate(listed(node, 1)) if index is not None
        ]
    return []
