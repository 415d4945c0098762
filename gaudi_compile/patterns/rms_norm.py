"""RMSNorm.

    wide   = x.float()
    normed = wide * rsqrt(mean(wide ** 2, -1) + eps)        or  wide / sqrt(...)
    then   weight * normed.to(x.dtype),  (normed * weight).to(x.dtype)  or no weight

The two weighted tails round differently in bf16, so the match records which it saw.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import (
    arguments,
    operand,
)
from gaudi_compile.patterns.base import is_cast, is_plain, only_user, operands, require, scalar


@dataclass(frozen=True)
class RmsNorm:
    root: fx.Node
    x: fx.Node
    weight: fx.Node | None
    eps: float
    round_first: bool = False

    def emit(self, b: Builder) -> fx.Node:
        weight = self.weight and b.reshape(self.weight, shape(self.x)[-1:])
        fused = ops.RmsNorm(self.x, weight, float(self.eps), self.round_first)
        return fused.emit(b, spec(self.x).like())


def match(node: fx.Node) -> RmsNorm | None:
    if is_op(node, aten.rms_norm):
        a = arguments(node)
        require(len(a["normalized_shape"]) == 1, "it normalises several axes")
        summed_in = torch.promote_types(spec(node).dtype, torch.float32)
        eps = torch.finfo(summed_in).eps if a["eps"] is None else a["eps"]
        return RmsNorm(node, a["input"], a["weight"], eps)
    for wide, variance in _divisions_by_a_root(node):
        for mean, eps in operands(variance, aten.add):
            squared = is_op(mean, aten.mean.dim) and _squared(operand(mean))
            # A projection that is scaled in the place of its input is less work than a norm.
            if squared and not (is_op(wide, aten.linear) and wide.args[0] is squared):
                a, rank = arguments(mean), len(shape(squared))
                axes = [axis % max(rank, 1) for axis in a["dim"] or ()]
                require(axes == [rank - 1] and a["keepdim"], "the mean is not over the last axis")
                require(spec(mean).dtype == spec(squared).dtype, "it measures a rounded copy")
                require(scalar(eps) is not None, "epsilon is not a constant")
                same = squared is wide or (is_cast(squared) and squared.args[0] is wide)
                require(same, "it scales a tensor other than the one it measures")
                require(spec(node).dtype == spec(squared).dtype, "it measures a rounded copy")
                return _with_tail(node, squared, scalar(eps))
    return None


def _divisions_by_a_root(node: fx.Node) -> list[tuple[Any, Any]]:
    """``(a, v)`` where ``node`` is a / sqrt(v)."""
    if is_plain(node, aten.div) and is_op(node.args[1], aten.sqrt):
        return [(node.args[0], operand(node, 1).args[0])]
    return [
        (value, factor.args[0])
        for value, factor in operands(node, aten.mul)
        if is_op(factor, aten.rsqrt) or (is_op(factor, aten.pow) and factor.args[1] == -0.5)
    ]


def _squared(node: fx.Node) -> Any:
    is_square = is_op(node, aten.square) or (is_op(node, aten.pow) and node.args[1] == 2)
    is_own_product = is_plain(node, aten.mul) and node.args[0] is node.args[1]
    return node.args[0] if is_square or is_own_product else None


def _with_tail(normed: fx.Node, wide: Any, eps: Any) -> RmsNorm:
    widened = is_cast(wide) and spec(wide).dtype == torch.float32
    x = wide.args[0] if widened and spec(wide.args[0]).dtype.itemsize == 2 else wide

    def narrowed(node: fx.Node) -> Any:
        if x is wide:
            return node
        user = only_user(node)
        return user if is_cast(user) and spec(user).dtype == spec(x).dtype else None

    if rounded := narrowed(normed):
        weight = _weight(rounded)
        return RmsNorm(only_user(rounded) if weight else rounded, x, weight, eps, bool(weight))
    weight = _weight(normed)
    if weight and (rounded := narrowed(only_user(normed))):
        return RmsNorm(rounded, x, weight, eps)
    return RmsNorm(only_user(normed) if weight else normed, wide, weight, eps)


def _weight(normed: fx.Node) -> fx.Node | None:
    """The vector by which ``normed`` is multiplied next, if that keeps its dtype and shape."""
    user = only_user(normed)
    for value, weight in operands(user, aten.mul):
        if value is normed and isinstance(weight, fx.Node) and spec(user) == spec(normed):
            *leading, width = shape(weight) or (None,)
            if width == shape(normed)[-1] and set(leading) <= {1} and weight is not normed:
                return weight
    return None
