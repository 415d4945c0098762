"""Rules for ops that read or replace part of a tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from gaudi_compile.ir import Builder, Size, aten, facts, is_op, shape, spec
from gaudi_compile.ir.builder import resized
from gaudi_compile.ir.nodes import (
    arguments,
    integer,
    is_split,
    listed,
    operand,
    sort_result,
    specs,
)
from gaudi_compile.ir.spec import is_symbolic, product, tidy
from gaudi_compile.passes.canonicalize.rules import converted, flat, rule

_TENSOR_SPLITS = (aten.tensor_split.indices, aten.tensor_split.sections)


def _from_front(index: Size, size: Size) -> Size:
    """A Python index or slice bound, counted from the front and kept within the axis."""
    if not is_symbolic(index) and not is_symbolic(size):
        return max(0, size + index) if index < 0 else min(index, size)
    index = sympy.sympify(index)
    if index.is_nonnegative:  # past the end the slice is empty, wherever it starts
        return tidy(index)
    return tidy(sympy.Piecewise((sympy.Max(0, size + index), index < 0), (index, True)))


@rule("slice narrow")
def _slice(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    x, axis, step = a["self"], a["dim"], a.get("step", 1)
    if isinstance(a["start"], fx.Node):
        return None
    size, length = shape(x)[axis], shape(node)[axis]
    if step == 1 and (length == size or (isinstance(a.get("end"), int) and a["end"] >= 2**62)):
        return b.slice(x, axis, size - length, length)
    start = a["start"] if facts.counts_from_front(node) else _from_front(a["start"] or 0, size)
    return b.slice(x, axis, start, length, step)


@rule("select")
def _select(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    return _entry(b, a["self"], a["dim"], a["index"], shape(node))


def _position(index: Size, size: Size) -> Size:
    return size + index if isinstance(index, int) and index < 0 else _from_front(index, size)


def _entry(b: Builder, x: fx.Node, axis: int, index: Size, sizes: Any) -> fx.Node:
    return b.reshape(b.slice(x, axis, _position(index, shape(x)[axis]), 1), sizes)


def piece_of_split(b: Builder, node: fx.Node) -> fx.Node | None:
    """Rewrite one result of a split or an ``unbind`` as a slice of the whole tensor."""
    split, index = operand(node), integer(node, 1)
    if not is_op(split, aten.unbind, *_TENSOR_SPLITS) and not is_split(split):
        return None
    x, axis = operand(split), arguments(split)["dim"]
    if is_op(split, aten.unbind):
        return _entry(b, x, axis, index, shape(node))
    start = sum(piece.shape[axis] for piece in specs(split)[:index])
    if split.target is aten.tensor_split.indices and index and not is_split(split):
        start = _from_front(listed(split, 1)[index - 1], shape(x)[axis])  # its pieces may overlap
    return b.slice(x, axis, start, shape(node)[axis])


@rule("slice_scatter select_scatter")
def _scatter_slice(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    x, part, axis = a["self"], a["src"], a["dim"]
    size = shape(x)[axis]
    if a.get("step", 1) != 1:
        return None
    if "index" in a:
        start, part = _position(a["index"], size), b.reshape(part, resized(shape(x), axis, 1))
    else:
        start = _from_front(a["start"] or 0, size)
    if shape(part)[axis] in (0, size):
        return x if shape(part)[axis] == 0 else part
    end = start + shape(part)[axis]
    return b.cat([b.slice(x, axis, 0, start), part, b.slice(x, axis, end, size - end)], axis)


@rule("index_put")
def _index_put(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    """Rewrite ``x[:, :, i] = v`` as ``index_copy``, and ``x[mask] = row`` as ``where``.

    The indexed write would run outside a Gaudi recipe; ``index_copy`` stays in it.
    """
    x, (*skipped, index), axis = a["self"], a["indices"], len(a["indices"]) - 1
    if any(skipped) or a["accumulate"] or index is None or spec(index).device != spec(x).device:
        return None
    trailing = len(shape(x)) - axis - len(shape(index))
    if spec(index).dtype == torch.bool and len(shape(a["values"])) <= trailing:
        chosen = b.reshape(index, (*shape(index), *[1] * trailing))
        value = converted(b, a["values"], spec(x).like(shape(a["values"])))
        return b.where(chosen, value, x, spec(x).dtype)
    if spec(index).dtype != torch.int64 or len(shape(index)) != 1:
        return None
    like = spec(x).like(resized(shape(x), axis, shape(index)[0]))
    values = a["values"]
    if len(shape(values)) > len(like.shape) or spec(values).device != like.device:
        return None
    if sort_result(index, 1) is None:
        negative = b.pointwise(aten.lt.Scalar, index, 0, dtype=torch.bool)
        wrapped = b.pointwise(aten.add.Tensor, index, shape(x)[axis])
        index = b.where(negative, wrapped, index, torch.int64)
    values = b.expand(b.cast(values, like.dtype), like.shape)
    return b.call(aten.index_copy.default, x, axis, index, values, like=spec(node))


@rule("take_along_dim")
def _take_from_all(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    if a["dim"] is not None:
        return None
    x, index = flat(b, a["self"]), flat(b, a["indices"])
    return b.call(aten.index_select.default, x, 0, index, like=spec(node))


@rule("bucketize")
def _bucketize(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    if node.target is not aten.bucketize.Tensor:
        return None
    settings = {"out_int32": a["out_int32"], "right": a["right"]}
    return b.call(aten.searchsorted.Tensor, a["boundaries"], a["self"], like=spec(node), **settings)


@rule("masked_scatter")
def _masked_scatter(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    """Rewrite ``masked_scatter`` as an ``index_select`` from the source and a ``where``.

    A chosen entry's index is the number of chosen entries before it. Rows are counted, if whole
    rows are chosen.
    """
    mask, source, sizes = a["mask"], a["source"], shape(node)
    if not sizes or 0 in shape(source):
        return None
    mask = b.with_rank(operand(mask) if is_op(mask, aten.expand) else mask, len(sizes))
    by_row = shape(mask)[-1] == 1 and shape(source)[-1:] == sizes[-1:]
    outer, row = (sizes[:-1], sizes[-1:]) if by_row else (sizes, ())
    chosen = flat(b, b.expand(mask, (*outer, 1) if by_row else outer))
    counts = b.call(aten.cumsum.default, chosen, 0, like=spec(chosen).like(dtype=torch.int64))
    index = b.where(chosen, b.pointwise(aten.sub.Tensor, counts, 1), 0, torch.int64)
    rows = b.reshape(source, (product(shape(source)[: -1 if by_row else None]), *row))
    like = spec(node).like((*shape(chosen), *row))
    taken = b.reshape(b.call(aten.index_select.default, rows, 0, index, like=like), sizes)
    return b.call(aten.where.self, mask, taken, a["self"], like=spec(node))


@rule("scatter")
def _scatter_size(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    if node.target is not aten.scatter.value or not is_symbolic(a["value"]):
        return None
    source = b.full(spec(node).like(shape(a["index"])), a["value"])
    return b.call(aten.scatter.src, a["self"], a["dim"], a["index"], source, like=spec(node))


@rule("index")
def _index(b: Builder, node: fx.Node, a: dict[str, Any]) -> fx.Node | None:
    """torch lets an index be on the host."""
    device, indices = spec(node).device, a["indices"]
    if all(index is None or spec(index).device == device for index in indices):
        return _cast_what_is_taken(b, node, a["self"], indices)
    moved = [x and converted(b, x, replace(spec(x), device=device)) for x in indices]
    return b.call(aten.index.Tensor, a["self"], moved, like=spec(node))


def _cast_what_is_taken(
    b: Builder, node: fx.Node, x: fx.Node, indices: list[fx.Node | None]
) -> fx.Node | None:
    """A window takes a fixed number of columns of a mask that grows without end."""
    if not is_op(x, aten._to_copy) or spec(x).dtype != torch.bool or len(x.users) > 1:
        return None
    source = operand(x)
    growing_here, growing_there = (sum(map(is_symbolic, shape(each))) for each in (node, x))
    if spec(source).device != spec(x).device or growing_here >= growing_there:
        return None
    taken = b.call(aten.index.Tensor, source, indices, like=spec(source).like(shape(node)))
    return b.cast(taken, torch.bool)
