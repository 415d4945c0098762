"""Reads a cross-entropy over classes as ``token_losses``, on the logits before they are widened."""

from __future__ import annotations

import operator

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, prune, shape, spec
from gaudi_compile.ir.nodes import arguments, operand
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import TokenLosses
from gaudi_compile.patterns.base import holds, is_cast

_NONE, _MEAN = 0, 1  # values of `reduction`


def fuse_losses(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cross_entropy_loss.default):
        a = arguments(node)
        is_plain = a["weight"] is None and not a["label_smoothing"] and len(shape(a["self"])) == 2
        sizes = (a["ignore_index"], shape(a["self"])[-1])
        if is_plain and spec(a["target"]).dtype == torch.int64 and not any(map(is_symbolic, sizes)):
            node.replace_all_uses_with(_loss(Builder(node), node))
    prune(graph)


def _narrow(b: Builder, x: fx.Node) -> fx.Node:
    if is_op(x, aten.reshape):
        return b.reshape(_narrow(b, operand(x)), shape(x))
    is_widened = is_cast(x) and spec(x).dtype == torch.float32
    return operand(x) if is_widened and holds(torch.float32, spec(operand(x)).dtype) else x


def _loss(b: Builder, node: fx.Node) -> fx.Node:
    a, wide = arguments(node), torch.promote_types(spec(node).dtype, torch.float32)
    counts = b.pointwise(aten.ne.Scalar, a["target"], a["ignore_index"], dtype=torch.bool)
    classes = b.where(counts, a["target"], 0, torch.int64)
    row = spec(classes).like(dtype=wide)
    both = TokenLosses(_narrow(b, a["self"]), classes).emit(b, (row, row))
    loss = b.where(counts, b.call(operator.getitem, both, 0, like=row), 0, wide)
    if a["reduction"] != _NONE:
        loss = b.call(aten.sum.default, loss, like=row.like(()))
    if a["reduction"] == _MEAN:
        count = b.call(aten.sum.default, b.cast(counts, wide), like=row.like(()))
        loss = b.pointwise(aten.div.Tensor, loss, count)
    return b.cast(loss, spec(node).dtype)
