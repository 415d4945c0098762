"""A mixture of experts: two expert projections with an activation between, and a weighted sum.

    grouped   sort the (token, slot) pairs by expert, two grouped matmuls, unsort
    batched   gather each pair's weights, two batched matmuls
    dense     give every token to every expert; see ``dense_moe``

The anchor is the final sum. Each spelling yields the same ``Experts``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, is_pointwise, op_name, operand, sort_result
from gaudi_compile.ir.spec import product
from gaudi_compile.patterns import off_rank, weighting
from gaudi_compile.patterns.base import (
    Match,
    Refused,
    only_user,
    operands,
    require,
    rows_of,
    uncast,
    unshaped,
)
from gaudi_compile.patterns.dense_moe import match_dense
from gaudi_compile.patterns.experts import Experts, Projection, projections_before, read_experts

_NOT_COUNTED = "the group sizes are not a count of the expert ids"


def match(node: fx.Node) -> Match | None:
    if not is_op(node, aten.sum.dim_IntList) or len(shape(node)) != 2:
        return None
    summed, axes = node.args[0], arguments(node)["dim"]
    if len(shape(summed)) != 3 or len(axes or ()) != 1:
        return None
    return match_dense(node) if axes[0] % 3 == 0 else _routed(node) if axes[0] % 3 == 1 else None


@dataclass(frozen=True)
class Routed:
    root: fx.Node
    experts: Experts
    x: fx.Node
    ids: fx.Node
    weights: fx.Node

    def emit(self, b: Builder) -> fx.Node:
        slots = shape(self.root.args[0])[:2]
        x = b.reshape(self.x, shape(self.root))
        ids, count = self.ids, shape(self.experts.down.weight)[0]
        if elsewhere := off_rank.unweighted_slots(ids, self.weights, count):
            ids = b.where(elsewhere, count, ids, spec(ids).dtype)
        result = self.experts.emit(b, x, b.reshape(ids, slots), b.reshape(self.weights, slots))
        return b.cast(result, spec(self.root).dtype)


def _routed(node: fx.Node) -> Routed | None:
    tokens, slots, _ = shape(node.args[0])
    for found in weighting.readings(node.args[0]):
        experts = read_experts(found.rows, _grouped if found.order else _batched)
        if experts is None:
            continue
        if found.order:
            x, ids = _sorted_routing(experts, found, slots)
        else:
            x, ids = _gathered_routing(experts, tokens, slots)
        require(not found.is_broadcast, "the experts' outputs are broadcast")
        require(shape(ids) == (tokens * slots,), "there is not one expert id per token and slot")
        require(product(shape(x)) == product(shape(node)), "only some tokens are routed")
        experts.check_casts(node, x, found.weights)
        return Routed(node, experts, x, ids, found.weights)
    return None


def _split_bias(node: fx.Node) -> tuple[Any, Any, Any]:
    for value, bias in operands(node, aten.add):
        rows = rows_of(bias)
        if rows and shape(bias) == shape(node) and len(shape(rows[0])) == 2:
            return value, *rows
    return node, None, None


def is_grouped_matmul(node: fx.Node) -> bool:
    """Whether ``node`` is ATen's grouped matmul, or a library's equivalent for other dtypes."""
    is_call = isinstance(node, fx.Node) and node.op == "call_function"
    return is_call and op_name(node).strip("_").startswith("grouped_mm")


def _grouped(node: fx.Node) -> Projection | None:
    node, after = off_rank.split_mask(uncast(node))
    matmul, bias, bias_routing = _split_bias(uncast(node))
    if not is_grouped_matmul(matmul):
        return None
    x, weight, offsets, *others = arguments(matmul).values()
    require(not any(others), "the grouped matmul has a bias or dtype of its own")
    require(
        len(shape(x)) == 2 and len(shape(weight)) == 3, "the grouped matmul is not rows by experts"
    )
    x, before = off_rank.split_mask(uncast(x))
    dtype, masks = spec(matmul).dtype, (before, after)
    return Projection(uncast(x), weight, True, dtype, bias, offsets, bias_routing, masks)


def _sorted_routing(
    experts: Experts, found: weighting.Weighting, slots: int
) -> tuple[fx.Node, fx.Node]:
    order = found.order
    sort = sort_result(order, 1)
    if sort is None:
        raise Refused("the rows are not put back in the order they were sorted from")
    require(not arguments(sort)["descending"], "the rows are sorted by falling expert id")

    gathered: Any = rows_of(experts.gate_up.x)
    token = gathered and gathered[1]
    is_floor = is_op(token, aten.floor_divide) or (
        is_op(token, aten.div) and token.kwargs.get("rounding_mode")
    )
    is_token = (is_floor and token.args == (order, slots)) or (slots == 1 and token is order)
    require(is_token, "the sorted rows are not the tokens in slot order")
    counted = _counted_ids(experts)
    require(counted is sort.args[0] or sort_result(counted, 0) is sort, _NOT_COUNTED)
    _check_masks_and_biases(experts, sort, found.mask)
    return gathered[0], operand(sort)


def _counted_ids(experts: Experts) -> fx.Node:
    count, offsets = shape(experts.down.weight)[0], experts.down.routing
    counts = offsets.args[0] if is_op(offsets, aten.cumsum) else None
    require(is_op(counts, aten.histc), _NOT_COUNTED)
    counted, *bins = arguments(counts).values()  # type: ignore[arg-type]
    require(bins == [count, 0, count - 1], _NOT_COUNTED)
    if is_op(counted, aten._to_copy) and spec(counted).dtype.itemsize >= 4:
        counted = counted.args[0]  # a narrower type could round an id
    return counted


def _check_masks_and_biases(experts: Experts, sort: fx.Node, last_mask: fx.Node | None) -> None:
    count = shape(experts.down.weight)[0]
    for projection in (experts.gate_up, experts.down):
        for mask in filter(None, (*projection.masks, last_mask)):
            is_off_rank = sort_result(off_rank.marked_ids(mask, count), 0) is sort
            require(is_off_rank, "rows are zeroed that are not those of other ranks' experts")
        rows = projection.bias_routing
        if experts.down.masks[1] or last_mask:  # then those rows' bias does not matter
            rows = off_rank.unclamped(rows, count)
        is_routed = projection.bias is None or sort_result(rows, 0) is sort
        require(is_routed, "a bias is not that of the row's expert")


@dataclass(frozen=True)
class SortedRows:
    """Grouped experts whose outputs go on to something else than the sum, such as a norm."""

    root: fx.Node
    experts: Experts
    ids: fx.Node

    def emit(self, b: Builder) -> fx.Node:
        column = (shape(self.root)[0], 1)
        ids, ones = b.reshape(self.ids, column), b.full(spec(self.root).like(column), 1)
        return b.cast(
            self.experts.emit(b, self.experts.gate_up.x, ids, ones), spec(self.root).dtype
        )


def match_sorted_rows(matmul: fx.Node) -> SortedRows | None:
    """``matmul`` is a grouped one that no other match has taken. It may be an expert's second."""
    root = matmul
    if not projections_before(operand(matmul), _grouped):
        return None
    while (user := only_user(root)) and is_pointwise(user) and _grouped(user):
        root = user
    experts = read_experts(root, _grouped)
    assert experts is not None
    ids = _counted_ids(experts)
    sort = sort_result(ids, 0)
    if sort is None or arguments(sort)["descending"] or shape(ids) != shape(root)[:1]:
        raise Refused("the rows' experts are not known from a sort of their ids")
    _check_masks_and_biases(experts, sort, None)
    experts.check_casts(root, experts.gate_up.x)
    return SortedRows(root, experts, ids)


def _batched(node: fx.Node) -> Projection | None:
    matmul, bias, bias_routing = _split_bias(uncast(node))
    matmul = uncast(unshaped(matmul))
    if not is_op(matmul, aten.matmul) or len(shape(matmul)) != 3:
        return None
    dtype = spec(matmul).dtype
    for position, is_in_by_out in ((1, True), (0, False)):
        rows, x = rows_of(uncast(operand(matmul, position))), operand(matmul, 1 - position)
        is_vector = len(shape(x)) == 3 and shape(x)[1 if is_in_by_out else 2] == 1
        if rows and len(shape(rows[0])) == 3 and is_vector:
            require(
                bias is None or bias_routing is rows[1], "a bias is not that of the row's expert"
            )
            x = unshaped(uncast(x, dtype))
            return Projection(x, rows[0], is_in_by_out, dtype, bias, rows[1])
    return None


def _gathered_routing(experts: Experts, tokens: Any, slots: int) -> tuple[fx.Node, fx.Node]:
    x = unshaped(uncast(experts.gate_up.x, experts.down.dtype))
    if slots != 1:
        is_repeat = is_op(x, aten.expand) and shape(x)[:2] == (tokens, slots)
        require(
            is_repeat and shape(x.args[0])[:2] == (tokens, 1),
            "the rows are not the tokens in slot order",
        )
        x = x.args[0]
    return x, experts.down.routing
