"""Proves that no row of a batch depends on another, so that a part of it can run by itself.

It holds if the batch leads every tensor that has it, and no op works along that axis.
"""

from __future__ import annotations

import operator
from collections.abc import Set

import sympy
from torch import fx

from gaudi_compile.ir import Size, aten, facts, is_op, outputs, shape
from gaudi_compile.ir.nodes import arguments, is_pointwise, listed, operand, specs
from gaudi_compile.ir.roles import Activation, Slab
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import RECURRENT, gaudi

_ROW_BY_ROW = (
    operator.getitem, aten.permute, aten.layer_norm, aten.alias, gaudi.attention, gaudi.rope,
    gaudi.quantize, gaudi.dequantize, gaudi.checked_index, gaudi.all_reduce, *RECURRENT,
)  # fmt: skip
_SHAPED = (aten.reshape, aten.expand, aten.full)
# For each op: how many of its first tensors have rows. The others must be the same for all rows.
_WITH_WEIGHTS: dict[object, int] = {
    aten.linear: 1, gaudi.projections: 1, gaudi.stored_linear: 1, gaudi.rms_norm: 1, gaudi.moe: 3,
    gaudi.packed_moe: 3,
}  # fmt: skip
_WITH_SCALES = (gaudi.fp8_projections, gaudi.fp8_moe)  # a dynamic scale has rows too
_ALONG_AN_AXIS = (
    aten.slice, aten.cat, aten.softmax, aten._softmax, aten.sum, aten.mean, aten.amax, aten.any,
    aten.all, aten.cumsum, aten.topk, aten.sort, aten.gather, aten.scatter, aten.index_copy_,
)  # fmt: skip


def rows_are_independent(graph: fx.Graph, batch_symbols: Set[sympy.Symbol]) -> bool:
    rows = _Rows(batch_symbols)
    can_be_joined = all(rows.has_just_the_batch(x) or not rows.has_rows(x) for x in outputs(graph))
    return bool(batch_symbols) and can_be_joined and all(map(rows.keeps_apart, graph.nodes))


class _Rows:
    def __init__(self, symbols: Set[sympy.Symbol]) -> None:
        self._symbols = symbols

    def _counts_rows(self, size: Size) -> bool:
        return is_symbolic(size) and not self._symbols.isdisjoint(size.free_symbols)

    def has_rows(self, node: fx.Node) -> bool:
        return any(self._counts_rows(size) for like in specs(node) for size in like.shape)

    def has_just_the_batch(self, node: fx.Node) -> bool:
        return bool(shape(node)) and shape(node)[0] in self._symbols

    def _is_led_by_rows(self, sizes: tuple[Size, ...]) -> bool:
        """Whether the first axis is the batch, perhaps times other sizes, and no other has it."""
        if not sizes or not self._counts_rows(sizes[0]) or any(map(self._counts_rows, sizes[1:])):
            return False
        (batch, *_) = sizes[0].free_symbols & self._symbols
        return not self._counts_rows(sympy.expand(sizes[0] / batch))

    def keeps_apart(self, node: fx.Node) -> bool:
        sources = node.all_input_nodes
        numbers: list[Size] = []
        fx.node.map_aggregate((node.args, node.kwargs), numbers.append)
        counts_rows = any(map(self._counts_rows, numbers))
        if node.op == "output" or not (counts_rows or any(map(self.has_rows, [node, *sources]))):
            return True
        if not specs(node) or not all(self._is_led_by_rows(like.shape) for like in specs(node)):
            return False
        if node.op == "placeholder":
            return isinstance(facts.role(node), Activation | Slab) and self.has_just_the_batch(node)
        if is_op(node, aten.arange):
            return self._is_row_number(node) and all(map(self._picks_rows, node.users))
        if counts_rows:
            return is_op(node, *_SHAPED) and not (
                is_op(node, aten.full) and is_symbolic(node.args[1])
            )
        return self._is_row_by_row(node)

    def _is_row_by_row(self, node: fx.Node) -> bool:
        if is_pointwise(node) or is_op(node, *_ROW_BY_ROW, *_WITH_SCALES):
            return True
        if count := _WITH_WEIGHTS.get(getattr(node.target, "overloadpacket", None)):
            return not any(map(self.has_rows, node.all_input_nodes[count:]))
        if is_op(node, aten.embedding):
            return not self.has_rows(operand(node))
        if is_op(node, aten.matmul):
            return not self.has_rows(operand(node, 1)) or len(shape(operand(node, 1))) > 2
        if is_op(node, aten.index):
            return not self.has_rows(operand(node)) or self._is_row_number(listed(node, 1)[0])
        if is_op(node, gaudi.all_gather):
            return arguments(node)["axis"] != 0
        if not is_op(node, *_ALONG_AN_AXIS):
            return False
        axes, rank = arguments(node).get("dim"), len(shape(node.all_input_nodes[0]))
        axes = [axes] if isinstance(axes, int) else axes or []
        eachhas_rows = is_op(node, aten.index_copy_) or all(
            map(self.has_rows, node.all_input_nodes)
        )
        return bool(axes) and eachhas_rows and all(axis % rank for axis in axes)

    def _picks_rows(self, user: fx.Node) -> bool:
        """As ``mask[arange(batch), ...]`` does. Any other use of a row's number would differ."""
        if is_op(user, aten.reshape):
            return all(map(self._picks_rows, user.users))
        if not is_op(user, aten.index) or not self.has_rows(operand(user)):
            return False
        return not any(map(self._is_row_number, [operand(user), *listed(user, 1)[1:]]))

    def _is_row_number(self, node: object) -> bool:
        while is_op(node, aten.reshape):
            node = operand(node)
        return (
            is_op(node, aten.arange) and node.args[::2] == (0, 1) and node.args[1] in self._symbols
        )
