"""A mixture of experts: two expert projections with an activation between, and a weighted sum.

    grouped   sort the (token, slot) pairs by expert, two grouped matmuls, unsort
    batched   gather each pair's weights, two batched matmuls
    dense     give every token to every expert, scaled by a score that is 0 unless it was chosen

The anchor is the final sum. Each spelling yields the same ``Experts``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import (
    arguments,
    is_pointwise,
    op_name,
    operand,
    sort_result,
)
from gaudi_compile.ir.spec import product
from gaudi_compile.patterns import off_rank, weighting
from gaudi_compile.patterns.activation import Gating, read_gating
from gaudi_compile.patterns.base import (
    Match,
    Refused,
    is_cast,
    is_plain,
    number,
    only_user,
    operands,
    require,
    require_precision,
    rows_of,
    uncast,
    unshaped,
)

_NOT_COUNTED = "the group sizes are not a count of the expert ids"


@dataclass(frozen=True)
class Projection:
    """``weight[e] @ x + bias[e]`` for each row's expert e."""

    x: fx.Node
    weight: fx.Node
    is_in_by_out: bool  # the weight is [E, in, out]
    dtype: torch.dtype  # of the product; under autocast it is not the weight's
    bias: fx.Node | None = None
    routing: Any = None  # the group offsets, or each row's expert
    bias_routing: Any = None
    masks: tuple[Any, Any] = (None, None)  # of the rows that are zeroed, before and after


@dataclass(frozen=True)
class Experts:
    gate_up: Projection
    gating: Gating
    down: Projection

    def emit(self, b: Builder, x: fx.Node, ids: fx.Node, weights: fx.Node) -> fx.Node:
        both, g, dtype = (self.gate_up, self.down), self.gating, self.down.dtype
        matrices = [b.transpose(p.weight) if p.is_in_by_out else p.weight for p in both]
        gate_up, down = (b.cast(matrix, dtype) for matrix in matrices)
        gate_up_bias, down_bias = (p.bias and b.cast(p.bias, dtype) for p in both)
        x, ids = b.cast(x, dtype), b.cast(ids, torch.int64)
        gating = (g.activation, g.interleaved, g.alpha, g.limit)
        fused = ops.Moe(x, ids, weights, gate_up, down, gate_up_bias, down_bias, *gating)
        return fused.emit(b, spec(x).like())

    def check_casts(self, root: fx.Node, *inputs: fx.Node) -> None:
        """Refuse a cast between ``inputs`` and ``root`` that is coarser than the experts' dtype.

        The fused op replaces all that lies between them, casts included.
        """
        seen = {*inputs, *(t for p in (self.gate_up, self.down) for t in (p.weight, p.bias))}
        between, pending = [], list(root.all_input_nodes)
        while pending:
            node = pending.pop()
            if node not in seen and spec(node).dtype.is_floating_point:
                seen.add(node)
                between.append(node)
                pending += node.all_input_nodes
        require(spec(root).dtype.is_floating_point, "the experts' outputs are summed as integers")
        require_precision(between, self.down.dtype, "values inside the experts")


def _experts(y: Any, read: Callable[[Any], Projection | None]) -> Experts | None:
    down = read(y)
    if down is None:
        return None
    gating = read_gating(down.x, read)
    gate_up: Any = read(gating.projected)
    require(gate_up, "the gate and up projections are not made as the down projection is")
    require(gate_up.routing is down.routing, "the two projections are routed differently")
    require(gate_up.dtype == down.dtype, "the two projections differ in dtype")
    tables = [table for p in (gate_up, down) for table in (p.weight, p.bias) if table]
    require(
        len({shape(t)[0] for t in tables}) == 1, "the weights differ in their number of experts"
    )
    width, made = shape(gate_up.weight)[1:][:: 1 if gate_up.is_in_by_out else -1]
    require(shape(gating.projected)[-1] == made, "an expert's output is reshaped into several rows")
    require(
        shape(down.weight)[2 if down.is_in_by_out else 1] == width, "the experts change the width"
    )
    return Experts(gate_up, gating, down)


def match(node: fx.Node) -> Match | None:
    if not is_op(node, aten.sum.dim_IntList) or len(shape(node)) != 2:
        return None
    summed, axes = node.args[0], arguments(node)["dim"]
    if len(shape(summed)) != 3 or len(axes or ()) != 1:
        return None
    return _dense(node) if axes[0] % 3 == 0 else _routed(node) if axes[0] % 3 == 1 else None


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
        experts = _experts(found.rows, _grouped if found.order else _batched)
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
    if not _projections_before(operand(matmul), _grouped):
        return None
    while (user := only_user(root)) and is_pointwise(user) and _grouped(user):
        root = user
    experts = _experts(root, _grouped)
    assert experts is not None
    ids = _counted_ids(experts)
    sort = sort_result(ids, 0)
    if sort is None or arguments(sort)["descending"] or shape(ids) != shape(root)[:1]:
        raise Refused("the rows' experts are not known from a sort of their ids")
    _check_masks_and_biases(experts, sort, None)
    experts.check_casts(root, experts.gate_up.x)
    return SortedRows(root, experts, ids)


def _projections_before(
    x: fx.Node, read: Callable[[fx.Node], Projection | None]
) -> list[Projection]:
    """The projections from which elementwise steps lead to ``x``."""
    pending, seen, found = [x], {x}, []
    while pending:
        if projection := read(step := pending.pop()):
            found.append(projection)
        elif is_pointwise(step) or is_op(step, aten.slice, aten._to_copy):
            pending += [source for source in step.all_input_nodes if source not in seen]
            seen.update(pending)
    return found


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


@dataclass(frozen=True)
class Dense:
    """A match of the dense spelling, in which every token goes to every expert.

    An expert without biases turns a zero input into a zero output, so only the chosen ones are run.
    """

    root: fx.Node
    experts: Experts
    x: fx.Node
    ids: fx.Node  # [T, K]
    scores: fx.Node  # [T, E]

    def emit(self, b: Builder) -> fx.Node:
        (tokens, slots), width = shape(self.ids), shape(self.root)[1]
        like = spec(self.scores).like((tokens, slots))
        chosen = b.call(aten.gather.default, self.scores, 1, self.ids, like=like)
        factors = b.reshape(self.x, (tokens, 1, width)), b.reshape(chosen, (tokens, slots, 1))
        dtype = torch.promote_types(spec(self.x).dtype, like.dtype)
        scaled = b.pointwise(aten.mul.Tensor, *factors, dtype=dtype)
        rows = tokens * slots
        ones = b.full(spec(self.root).like((rows, 1)), 1)
        y = self.experts.emit(
            b, b.reshape(scaled, (rows, width)), b.reshape(self.ids, (rows, 1)), ones
        )
        if slots == 1:
            return b.cast(y, spec(self.root).dtype)
        y, like = b.reshape(y, (tokens, slots, width)), spec(self.root)
        return b.call(aten.sum.dim_IntList, y, [1], dtype=like.dtype, like=like)


def _stacked(node: fx.Node) -> Projection | None:
    node = uncast(node)
    if is_op(node, aten.matmul) and len(shape(node.args[0])) == 3 == len(shape(node.args[1])):
        x, weight = operand(node, 0), operand(node, 1)
        stored = uncast(weight)
        if (operand(stored) if is_op(stored, aten.permute) else stored).op == "placeholder":
            return Projection(uncast(x), weight, True, spec(node).dtype)
    return None


def _are_shared(node: fx.Node) -> bool:
    """Whether a stack of experts gets the tokens with no score: all are then meant to run."""
    down = _stacked(node)
    firsts = _projections_before(down.x, _stacked) if down else []
    return bool(firsts) and all(is_op(p.x, aten.expand) or shape(p.x)[0] == 1 for p in firsts)


def _dense(node: fx.Node) -> Dense | None:
    if _are_shared(node.args[0]):
        return None
    experts = _experts(node.args[0], _stacked)
    if experts is None:
        return None
    count, tokens, width = shape(node.args[0])
    scaled = uncast(unshaped(experts.gate_up.x))
    for copies, by_expert in operands(scaled, aten.mul) if is_plain(scaled, aten.mul) else ():
        spread, turned = unshaped(copies), unshaped(by_expert)
        if not (is_op(spread, aten.expand) and is_op(turned, aten.permute)):
            continue
        x, scores = operand(spread), operand(turned)
        is_tiled = shape(spread)[0] == count and shape(x) == (1, *shape(spread)[1:])
        if is_tiled and shape(scores) == (tokens, count) and shape(by_expert)[-1] == 1:
            require(shape(copies) == (*shape(by_expert)[:-1], width), "the rows are not the tokens")
            require(
                experts.gating.keeps_zero,
                "an expert's output for a zero input is not known to be zero",
            )
            require(shape(experts.down.weight)[0] == count, "the experts share their weights")
            ids = _chosen(scores)
            experts.check_casts(node, x, scores)
            return Dense(node, experts, x, ids, scores)
    require(False, "every expert runs on every token, and no score is known to be zero")
    return None


def _chosen(scores: Any) -> fx.Node:
    """The top-k ids outside which ``scores`` is zero."""
    scatter, absent = uncast(scores), 0.0  # every type has a zero, but fp8 may lack -inf
    if is_op(scatter, aten.sigmoid):
        scatter, absent = scatter.args[0], -torch.inf
        while is_cast(scatter) and spec(scatter).dtype.itemsize > 1:
            scatter = scatter.args[0]
    reason = "every expert runs on every token, and no score is known to be zero"
    require(is_op(scatter, aten.scatter.src) and number(scatter.args[0]) == absent, reason)
    ids = scatter.args[2]
    is_top = ids.target is operator.getitem and is_op(ids.args[0], aten.topk) and ids.args[1]
    require(is_top and scatter.args[1] % 2 == 1 == arguments(ids.args[0])["dim"] % 2, reason)
    require(shape(ids)[0] == shape(scores)[0], reason)
    return ids
