"""Rotary embedding, in four spellings.

    x * cos + turn(x) * sin                   turn: cat([-x2, x1]), or the same on neighbours
    cat([x1 * c - x2 * s, x2 * c + x1 * s])   or stacked or written, for neighbours
    view_as_real(view_as_complex(x) * table)  no complex number reaches a target
    m[..., 0] * x1 + m[..., 1] * x2           a 2 x 2 matrix for each pair, or a sum of its products

A partial rotary is one of these on a slice, and needs nothing more. One over several axes of an
image or a video differs only in its tables.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, Size, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, operand, operand_list
from gaudi_compile.patterns.base import (
    Match,
    holds,
    is_cast,
    is_plain,
    last_axis_slice,
    operands,
    require,
    scalar,
    uncast,
    unshaped,
)


def match(node: fx.Node) -> Match | None:
    return _turned(node) or _by_halves(node) or _complex(node) or _by_matrix(node)


def _emit(
    b: Builder, root: fx.Node, x: fx.Node, cos: fx.Node, sin: fx.Node, pairs: bool,
    sizes: Sequence[Size] | None = None,
) -> fx.Node:  # fmt: skip
    dtype, rank = spec(root).dtype, len(shape(x))
    cos, sin = (b.with_rank(b.cast(table, dtype), rank) for table in (cos, sin))
    rotated = ops.Rope(b.cast(x, dtype), cos, sin, pairs).emit(b, spec(x).like(dtype=dtype))
    return b.reshape(rotated, sizes or shape(root))


def _are_tables(x: fx.Node, *tables: Any) -> bool:
    """Whether each of ``tables`` spans x's last axis and broadcasts to the others."""
    return all(
        isinstance(table, fx.Node)
        and 0 < len(shape(table)) <= len(shape(x))
        and shape(table)[-1] == shape(x)[-1]
        and all(t in (1, s) for t, s in zip(shape(table)[::-1], shape(x)[::-1], strict=False))
        for table in tables
    )


@dataclass(frozen=True)
class Turned:
    root: fx.Node
    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    pairs: bool
    backwards: bool  # the turn is cat([x2, -x1])

    def emit(self, b: Builder) -> fx.Node:
        sin = b.cast(self.sin, spec(self.root).dtype)
        sin = b.pointwise(aten.neg.default, sin) if self.backwards else sin
        return _emit(b, self.root, self.x, self.cos, sin, self.pairs)


def _two_parts(node: fx.Node) -> tuple[Any, Any, bool] | None:
    """``(a, b, pairs)`` if ``node`` joins two tensors end to end, or as neighbours."""
    joined = unshaped(node)
    if is_op(node, aten.slice_scatter) and is_op(before := node.args[0], aten.slice_scatter):
        written = {_written_to(each): uncast(operand(each, 1)) for each in (before, node)}
        return (written[0], written[1], True) if written.keys() == {0, 1} else None
    if not is_op(joined, aten.cat) or len(operand_list(joined)) != 2:
        return None
    first, second = operand_list(joined)
    if joined.args[1] != len(shape(joined)) - 1 or shape(first) != shape(second):
        return None
    if shape(first)[-1] == 1 and shape(unshaped(first)) == shape(first)[:-1]:
        return unshaped(first), unshaped(second), True
    return (first, second, False) if joined is node else None


def _terms(product: object) -> list[tuple[fx.Node, fx.Node]]:
    return [pair for pair in operands(product, aten.mul) if isinstance(pair[0], fx.Node)]


def _unwidened(node: fx.Node) -> fx.Node:
    is_widened = is_cast(node) and holds(spec(node).dtype, spec(operand(node)).dtype)
    return operand(node) if is_widened else node


def _written_to(node: fx.Node) -> int | None:
    """``i``, for ``out[..., i::2] = value``."""
    a, sizes = arguments(node), shape(node)
    is_whole = a["step"] == 2 and 2 * shape(a["src"])[-1] == sizes[-1]
    return (a["start"] or 0) if is_whole and a["dim"] % len(sizes) == len(sizes) - 1 else None


def _halves(half: Size, pairs: bool) -> list[tuple[Size, Size, Size]]:
    """The start, the length and the step of each."""
    return [(0, half, 2), (1, half, 2)] if pairs else [(0, half, 1), (half, half, 1)]


def _half(node: fx.Node) -> tuple[fx.Node, Size, Size, Size] | None:
    """As ``last_axis_slice``, and also for an entry of that axis once it is split in two."""
    part = unshaped(node)
    if is_op(part, aten.slice) and is_op(split := operand(part), aten.reshape):
        x, sizes, (axis, start) = operand(split), shape(split), cast(list[int], part.args[1:3])
        is_split = sizes[:-2] == shape(x)[:-1] and axis in (len(sizes) - 2, len(sizes) - 1)
        if is_split and sizes[axis] == 2 and shape(part)[axis] == 1:
            half = shape(x)[-1] // 2
            return (x, start, half, 2) if axis == len(sizes) - 1 else (x, start * half, half, 1)
    return last_axis_slice(node)


def _turned(node: fx.Node) -> Turned | None:
    for straight, crossed in operands(node, aten.add):
        for turned, sin in operands(crossed, aten.mul):
            parts = _two_parts(_unwidened(turned))
            if parts is None or is_op(parts[0], aten.neg) == is_op(parts[1], aten.neg):
                continue
            ends, pairs = parts[:2], parts[2]
            second, first = (_half(operand(e) if is_op(e, aten.neg) else e) for e in ends)
            if first is None or second is None or first[0] is not second[0]:
                is_alike = any(shape(x) == shape(turned) for x, _ in _terms(straight))
                require(not is_alike, "the turned tensor is not made of two halves of one tensor")
                continue
            x, half = first[0], first[2]
            require(
                [first[1:], second[1:]] == _halves(half, pairs) and shape(turned) == shape(x),
                "the turned tensor is not (-second half, first half)",
            )
            tables = [cos for value, cos in _terms(straight) if x in (value, _unwidened(value))]
            require(tables, "the two terms rotate different tensors")
            require(spec(x).dtype.is_floating_point, "it rotates a tensor that is not a float")
            require(_are_tables(x, tables[0], sin), "cos and sin do not span the rotated axis")
            return Turned(node, x, tables[0], sin, pairs, is_op(parts[1], aten.neg))
    return None


@dataclass(frozen=True)
class ByHalves:
    root: fx.Node
    low: fx.Node  # the first half of the result, in the dtype that it is computed in
    x1: fx.Node
    x2: fx.Node
    cos: fx.Node
    sin: fx.Node
    pairs: bool

    def emit(self, b: Builder) -> fx.Node:
        def join(first: fx.Node, second: fx.Node) -> fx.Node:
            if not self.pairs:
                return b.cat([first, second], -1)
            *leading, half = shape(first)
            return b.reshape(b.stack([first, second], -1), (*leading, 2 * half))

        tables = join(self.cos, self.cos), join(self.sin, self.sin)
        x = self._whole() or join(self.x1, self.x2)
        return b.cast(
            _emit(b, self.low, x, *tables, self.pairs, shape(self.root)), spec(self.root).dtype
        )

    def _whole(self) -> fx.Node | None:
        first, second, half = _half(self.x1), _half(self.x2), shape(self.x1)[-1]
        if not first or not second or first[0] is not second[0]:
            return None
        is_all = shape(first[0]) == (*shape(self.x1)[:-1], 2 * half)
        return first[0] if is_all and [first[1:], second[1:]] == _halves(half, self.pairs) else None


def _by_halves(node: fx.Node) -> ByHalves | None:
    parts = _two_parts(node) if is_op(node, aten.cat, aten.slice_scatter) else None
    if parts is None or not is_plain(parts[0], aten.sub):
        return None
    low, high, pairs = parts
    for x1, cos in operands(low.args[0], aten.mul):
        for x2, sin in operands(low.args[1], aten.mul):
            terms = [
                set(term.args) for term, _ in operands(high, aten.add) if is_plain(term, aten.mul)
            ]
            expected = [{x2, cos}, {x1, sin}]
            if terms not in (expected, expected[::-1]) or not _are_tables(low, x1, x2):
                continue
            is_pair = spec(x1) == spec(x2) and spec(x1).dtype.is_floating_point
            if is_pair and shape(x1) == shape(low) and _are_tables(x1, cos, sin):
                return ByHalves(node, low, x1, x2, cos, sin, pairs)
    return None


@dataclass(frozen=True)
class Complex:
    root: fx.Node
    x: fx.Node  # [..., width / 2, 2]
    table: fx.Node

    def emit(self, b: Builder) -> fx.Node:
        *leading, half, _ = shape(self.x)
        cos, sin = (b.repeat_each(part, -1, 2) for part in _real_and_imaginary(b, self.table))
        return _emit(b, self.root, b.reshape(self.x, (*leading, 2 * half)), cos, sin, True)


def _complex(node: fx.Node) -> Complex | None:
    if is_op(node, aten.view_as_real):
        for x, table in operands(node.args[0], aten.mul):
            if is_op(x, aten.view_as_complex) and _are_tables(x, table):
                require(spec(table).dtype.is_complex, "the table is not complex")
                return Complex(node, operand(x), table)
    return None


@dataclass(frozen=True)
class ByMatrix:
    """The op's tables have an entry for each channel, so they can hold any such matrix."""

    root: fx.Node
    x: fx.Node  # [..., width / 2, 1, 2]
    matrix: fx.Node  # [..., width / 2, 2, 2]

    def emit(self, b: Builder) -> fx.Node:
        *leading, half, _, _ = shape(self.matrix)
        entries = b.reshape(self.matrix, (*leading, half, 4))
        top_left, top_right, bottom_left, bottom_right = (
            b.slice(entries, -1, n, 1) for n in range(4)
        )
        rows = [top_left, bottom_right], [b.pointwise(aten.neg.default, top_right), bottom_left]
        cos, sin = (b.reshape(b.cat(row, -1), (*leading, 2 * half)) for row in rows)
        x = b.reshape(self.x, (*shape(self.x)[:-3], 2 * half))
        return _emit(b, self.root, x, cos, sin, True)


def _by_matrix(node: fx.Node) -> ByMatrix | None:
    found: list[tuple[fx.Node, fx.Node]] = []
    if is_op(node, aten.sum) and shape(node) == shape(operand(node))[:-1]:
        is_last = list(arguments(node).get("dim") or ()) in ([-1], [len(shape(node))])
        found = _terms(operand(node)) if is_last else []
    elif is_plain(node, aten.add):
        first, second = ({_columns(pair) for pair in _terms(term)} for term in node.args)
        found = [each[1:] for each in first if each and (1 - each[0], *each[1:]) in second]
    for x, matrix in found:
        is_pair = isinstance(matrix, fx.Node) and shape(x)[-2:] + shape(matrix)[-2:] == (1, 2, 2, 2)
        if is_pair and len(shape(matrix)) > 2 and shape(node) == (*shape(x)[:-2], 2):
            is_float = spec(node).dtype.is_floating_point
            if is_float and shape(x)[-3] == shape(matrix)[-3] and isinstance(shape(x)[-3], int):
                return ByMatrix(node, x, matrix)
    return None


def _columns(pair: tuple[fx.Node, fx.Node]) -> tuple[int, fx.Node, fx.Node] | None:
    """``(i, a, b)``, for ``a[..., i]`` and ``b[..., i]``."""
    cuts = [last_axis_slice(unshaped(x)) if isinstance(x, fx.Node) else None for x in pair]
    a, b = cuts
    if not a or not b or a[1:] != b[1:] or a[1:3] not in ((0, 1), (1, 1)):
        return None
    is_entry = all(shape(x) == shape(cut[0])[:-1] for x, cut in zip(pair, (a, b), strict=True))
    return (a[1], a[0], b[0]) if is_entry else None


def _real_and_imaginary(b: Builder, z: Any) -> list[fx.Node]:
    """The parts of a complex table, from the real numbers that it was made of where we can."""
    real = spec(z).like(dtype=torch.empty(0, dtype=spec(z).dtype).real.dtype)
    if is_op(z, aten.polar):
        size, angle = z.args
        waves = [b.pointwise(op, angle) for op in (aten.cos.default, aten.sin.default)]
        return [b.call(aten.mul.Tensor, wave, size, like=real) for wave in waves]
    if is_op(z, aten.conj, aten._conj):
        cos, sin = _real_and_imaginary(b, z.args[0])
        return [cos, b.pointwise(aten.neg.default, sin)]
    if is_op(z, aten.complex):
        return [b.expand(operand(z, index), real.shape) for index in (0, 1)]
    is_scaled = is_plain(z, aten.mul) and scalar(z.args[1]) is not None
    if is_scaled or is_op(z, aten.reshape, aten.permute, aten.expand, aten.slice):
        parts = _real_and_imaginary(b, z.args[0])
        return [b.call(z.target, part, *z.args[1:], like=real) for part in parts]
    both = b.call(aten.view_as_real.default, z, like=real.like((*real.shape, 2)))
    return [b.reshape(b.slice(both, -1, index, 1), real.shape) for index in (0, 1)]
