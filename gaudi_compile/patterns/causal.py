"""Proves that a mask is causal: that query i sees exactly the keys 0 to i."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx

from gaudi_compile.ir import aten, is_op, shape, spec
from gaudi_compile.ir.nodes import (
    arguments,
    listed,
    operand,
)
from gaudi_compile.patterns.base import is_plain, number

ROW, COLUMN = sympy.symbols("row column", integer=True)
HIDING = -9.9e8  # -1e9, even rounded to bf16: a mask at or below this leaves a key no weight


def is_causal(mask: fx.Node) -> bool:
    """Whether ``mask``, which is boolean (True attends) or additive, is provably causal."""
    if len(shape(mask)) < 2 or 1 in shape(mask)[-2:]:
        return False
    return band_edge(mask, True) == ROW - COLUMN


def band_edge(mask: fx.Node, is_visible: bool) -> sympy.Expr | None:
    """An expression in ``ROW`` and ``COLUMN`` that is at least 0 exactly where a key is visible.

    The mask marks the visible keys or, unless ``is_visible``, the hidden ones.
    """
    margin = _margin(mask, [None] * (len(shape(mask)) - 2) + [ROW, COLUMN])
    return None if margin is None else sympy.expand(margin if is_visible else _opposite(margin))


def _passed_down(node: fx.Node, source: Any, index: list[Any]) -> list[Any] | None:
    """The index into ``source`` that gives ``node[index]``. ``None`` stands for any entry."""
    if is_op(node, aten.permute):
        return [index[listed(node, 1).index(axis)] for axis in range(len(index))]
    if is_op(node, aten.reshape):
        kept = [(size, at) for size, at in zip(shape(node), index, strict=True) if size != 1]
        if [size for size, _ in kept] != [size for size in shape(source) if size != 1]:
            return None
        positions = iter(at for _, at in kept)
        return [0 if size == 1 else next(positions) for size in shape(source)]
    aligned = index[len(index) - len(shape(source)) :]
    return [0 if size == 1 else at for size, at in zip(shape(source), aligned, strict=True)]


def _margin(node: fx.Node, index: list[Any]) -> Any:
    """An integer expression that is at least 0 exactly where the mask attends, or ``None``."""

    def of(source: Any, read: Any = _margin) -> Any:
        inner = _passed_down(node, source, index)
        return None if inner is None else read(source, inner)

    if is_op(node, aten.reshape, aten.expand, aten.permute):
        return of(node.args[0])
    if is_op(node, aten.tril, aten.triu):
        if spec(node).dtype == torch.bool:
            return _ones(node, index)
        return _opposite(_triangle(node, index)) if _hides(node.args[0]) else None
    if is_op(node, aten.where) and number(node.args[1]) == 0 and _hides(node.args[2]):
        return of(node.args[0])
    if is_op(node, aten.where) and _hides(node.args[1]) and number(node.args[2]) == 0:
        return _opposite(of(node.args[0]))
    if is_op(node, aten.masked_fill) and number(node.args[0]) == 0 and _hides(node.args[2]):
        return _opposite(of(node.args[1]))
    if spec(node).dtype != torch.bool:
        return None
    if is_op(node, aten._to_copy):
        return of(node.args[0], _ones)
    if is_op(node, aten.eq.Scalar) and node.args[1] == 0:
        return _opposite(of(node.args[0], _ones))
    is_boolean = all(spec(source).dtype == torch.bool for source in node.all_input_nodes)
    if is_boolean and is_op(node, aten.bitwise_not, aten.logical_not):
        return _opposite(of(node.args[0]))
    if is_boolean and is_op(node, aten.bitwise_and, aten.logical_and):
        rest = [source for source in node.args if number(source) != 1]
        return of(rest[0]) if len(rest) == 1 and isinstance(rest[0], fx.Node) else None
    if is_op(node, aten.le, aten.lt, aten.ge, aten.gt):
        left, right = (
            of(x, _integer) if isinstance(x, fx.Node) else x if isinstance(x, int) else None
            for x in node.args
        )
        if left is None or right is None:
            return None
        gap = right - left if is_op(node, aten.le, aten.lt) else left - right
        return gap - 1 if is_op(node, aten.lt, aten.gt) else gap
    return None


def _opposite(margin: Any) -> Any:
    return None if margin is None else -margin - 1


def _triangle(node: fx.Node, index: list[Any]) -> Any:
    """The margin of the entries that ``tril`` or ``triu`` keeps."""
    if None in index[-2:]:
        return None
    below = index[-2] + arguments(node)["diagonal"] - index[-1]
    return below if is_op(node, aten.tril) else -below


def _ones(node: fx.Node, index: list[Any]) -> Any:
    """The margin of a triangle of ones, of any dtype."""
    is_ones = is_op(node, aten.tril, aten.triu) and number(node.args[0]) == 1
    return _triangle(node, index) if is_ones else None


def _hides(value: Any) -> bool:
    fill = number(value)
    return fill is not None and fill <= HIDING


def _integer(node: fx.Node, index: list[Any]) -> Any:
    """The value of ``node[index]``, if it is built from ``arange``."""
    if spec(node).dtype not in (torch.int64, torch.int32):
        return None
    if is_op(node, aten.arange):
        return None if index[0] is None else node.args[0] + node.args[2] * index[0]
    is_offset = is_plain(node, aten.add, aten.sub) and isinstance(node.args[1], int | sympy.Expr)
    if is_offset or is_op(node, aten.reshape, aten.expand, aten.permute):
        inner = _passed_down(node, node.args[0], index)
        value = None if inner is None else _integer(operand(node), inner)
        if value is None or not is_offset:
            return value
        return value + node.args[1] if is_op(node, aten.add) else value - node.args[1]
    return None
