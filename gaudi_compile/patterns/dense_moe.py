"""Experts that all get every token, scaled by a score that is 0 unless the expert was chosen."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, operand
from gaudi_compile.patterns.base import (
    is_cast,
    is_plain,
    number,
    operands,
    require,
    uncast,
    unshaped,
)
from gaudi_compile.patterns.experts import Experts, Projection, projections_before, read_experts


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
    firsts = projections_before(down.x, _stacked) if down else []
    return bool(firsts) and all(is_op(p.x, aten.expand) or shape(p.x)[0] == 1 for p in firsts)


def match_dense(node: fx.Node) -> Dense | None:
    if _are_shared(operand(node)):
        return None
    experts = read_experts(node.args[0], _stacked)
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
