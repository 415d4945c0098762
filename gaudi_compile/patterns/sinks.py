"""A sink: one more score for each head or query, which takes its share and has no value.

softmax(cat([scores, sinks]))[..., :-1] @ v
(softmax(scores) @ v) * sigmoid(logsumexp(scores) - sinks)
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from gaudi_compile.ir import Size, aten, is_op, shape
from gaudi_compile.ir.nodes import arguments, operand
from gaudi_compile.patterns.base import is_cast, is_plain, only_user, require, uncast


def from_column(column: fx.Node, sizes: tuple[Size, ...]) -> fx.Node:
    column = uncast(column)
    source = operand(column) if is_op(column, aten.expand) else column
    require(shape(column) == (*sizes[:3], 1), "the extra score column has no axis for the heads")
    return source if shape(source) == (1, sizes[1], 1, 1) else column


@dataclass(frozen=True)
class Scaling:
    sinks: fx.Node
    steps: list[fx.Node]  # from the logsumexp to the last node before the product
    product: fx.Node


def from_scaling(scores: list[fx.Node], result: fx.Node) -> Scaling | None:
    """``scores`` are the softmax's input in each dtype, and ``result`` is the weighted sum."""
    totals = [user for each in scores for user in each.users if is_op(user, aten.logsumexp)]
    product = only_user(result)
    if len(totals) != 1 or not is_plain(product, aten.mul) or len(shape(result)) != 4:
        return None
    total = totals[0]
    steps: list[fx.Node] = []
    node = next((each for each in product.args if each is not result), None)
    while isinstance(node, fx.Node) and node is not total and node.op == "call_function":
        steps.insert(0, node)
        node = node.args[0] if node.args else None
    work = [step for step in steps if not is_cast(step) and not is_op(step, aten.reshape)]
    if node is not total or len(work) != 2:
        return None
    difference, gate = work
    is_share = is_plain(difference, aten.sub) and is_op(gate, aten.sigmoid)
    require(is_share, "the result is scaled by something other than a sink's share")
    require(arguments(total)["dim"] in ([-1], [3]), "the logsumexp is not over the keys")
    rows, sinks = shape(result)[:3], difference.args[1]
    kept = all(shape(step) in (rows, (*rows, 1)) for step in steps) and len(shape(steps[-1])) == 4
    require(kept, "the sinks' shares are reshaped")
    per_head = (rows[1], *[1] * (len(shape(difference)) - 2))
    is_per_head = isinstance(sinks, fx.Node) and shape(sinks) in (per_head, (1, *per_head))
    require(is_per_head, "the sinks are not one value per head")
    return Scaling(operand(difference, 1), [total, *steps], product)
