"""Padding rules for ops that take indices.

An index that is padding becomes 0. A real index that is out of range still raises.
"""

from __future__ import annotations

from typing import Any

import torch

from gaudi_compile.ir import Size, shape, spec
from gaudi_compile.ir.builder import broadcast
from gaudi_compile.passes.pad.context import Context, highest, no_rule, rule


def _index(c: Context, node: Any, index: Any, size: Size, wraps: bool = False) -> torch.Tensor:
    """``index``, made safe to use on an axis of logical length ``size``."""
    if spec(index).dtype in (torch.bool, torch.uint8):
        raise no_rule(node, "with a boolean index")
    safe = c.filled(index, 0)
    if c.axes.is_padded(size):
        c.need_real_first(node, size)
        if wraps:
            safe = torch.where(safe < 0, safe + c.value(size), safe)
        safe = torch.where((safe < 0) | (safe >= c.value(size)), c.physical(size), safe)
    return safe


@rule("embedding")
def _embedding(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, indices=_index(c, node, a["indices"], shape(a["weight"])[0]))


@rule("one_hot")
def _one_hot(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, self=c.filled(a["self"], 0))


@rule("index_select")
def _index_select(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, index=_index(c, node, a["index"], shape(a["self"])[a["dim"]]))


def _indices(c: Context, node: Any, a: dict[str, Any]) -> list[Any]:
    pairs = zip(a["indices"], shape(a["self"]), strict=False)
    return [index and _index(c, node, index, size, wraps=True) for index, size in pairs]


@rule("index")
def _advanced_index(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, indices = c[a["self"]], _indices(c, node, a)
    *skipped, last = indices
    if skipped and last is not None and all(index is None for index in skipped):
        # An index with None in it would leave a Gaudi recipe.
        last = torch.where(last < 0, last + x.shape[len(skipped)], last)
        return x.index_select(len(skipped), last.reshape(-1)).reshape(c.physical_shape(shape(node)))
    return c.run(node, indices=indices)


def _others_agree(c: Context, node: Any, axis: int, *tensors: Any) -> None:
    """Gather and scatter pair entries by position, so the other axes must be padded alike."""
    for other, sizes in enumerate(zip(*map(shape, tensors), strict=True)):
        differ = len(set(sizes)) > 1 and any(map(c.axes.is_padded, sizes))
        if differ and other != axis % len(shape(tensors[0])):
            raise no_rule(node, "whose index covers part of a padded axis")


@rule("gather")
def _gather(c: Context, node: Any, a: dict[str, Any]) -> Any:
    _others_agree(c, node, a["dim"], a["self"], a["index"])
    return c.run(node, index=_index(c, node, a["index"], shape(a["self"])[a["dim"]]))


@rule("take_along_dim")
def _take_along(c: Context, node: Any, a: dict[str, Any]) -> Any:
    if a["dim"] is None:
        raise no_rule(node, "of a flattened tensor")
    return c.run(node, indices=_index(c, node, a["indices"], shape(a["self"])[a["dim"]], True))


@rule("scatter scatter_add")
def _scatter(c: Context, node: Any, a: dict[str, Any]) -> Any:
    axis, index, source = a["dim"], a["index"], a.get("src")
    _others_agree(c, node, axis, a["self"], index, *([source] if source else []))
    safe = _index(c, node, index, shape(node)[axis])
    if c.is_padded(index, axis) or (source and c.is_padded(source, axis)):
        if source and shape(source) != shape(index):
            raise no_rule(node, "along a padded axis")
        x, spare = _with_spare(c, a["self"], axis)
        result = c.run(node, self=x, index=_or_spare(c, safe, shape(index), spare))
        return result.narrow(axis, 0, spare)
    return c.run(node, index=safe)


def _with_spare(c: Context, node: Any, axis: int) -> tuple[torch.Tensor, int]:
    """The tensor with one more entry along an axis, for padding to be written to; and its index."""
    spare = c[node].shape[axis]
    return c.fit(c[node], axis, spare + 1), spare


def _or_spare(c: Context, index: torch.Tensor, sizes: Any, spare: int) -> torch.Tensor:
    is_outside = (index < 0) | (index >= spare)
    return c.fill(torch.where(is_outside, spare + 1, index), sizes, spare)


def put_shapes(node: Any) -> tuple[int, tuple[Size, ...], list[tuple[Size, Size]]] | None:
    """Of an ``index_put`` on neighbouring axes: the first of them, the shape of the indices
    together, and the pairs of sizes that are broadcast against each other."""
    x, indices, values = node.args[:3]
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    is_integer = all(spec(indices[axis]).dtype in (torch.int64, torch.int32) for axis in axes)
    if not axes or not is_integer or axes[-1] - axes[0] >= len(axes):
        return None
    together = broadcast(*(shape(indices[axis]) for axis in axes))
    selected = (*shape(x)[: axes[0]], *together, *shape(x)[axes[-1] + 1 :])
    shapes = [(selected, shape(values)), *((together, shape(indices[axis])) for axis in axes)]
    pairs = [pair for a, b in shapes for pair in zip(a[::-1], b[::-1], strict=False)]
    return axes[0], together, pairs


@rule("index_put")
def _index_put(c: Context, node: Any, a: dict[str, Any]) -> Any:
    found = put_shapes(node)
    if found is None or any(size not in (1, wanted) for wanted, size in found[2]):
        raise no_rule(node, "of this form")
    axis, together, _ = found
    indices = _indices(c, node, a)
    x, spare = _with_spare(c, a["self"], axis)
    first = indices[axis].expand(c.physical_shape(together))
    indices[axis] = _or_spare(c, torch.where(first < 0, first + spare, first), together, spare)
    return c.run(node, self=x, indices=indices).narrow(axis, 0, spare)


@rule("searchsorted")
def _search(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """Padding sorts last, and a place among it is the end of the real entries."""
    sequence, like = a["sorted_sequence"], spec(node)
    *leading, length = shape(sequence)
    if a["sorter"] is not None or (leading and tuple(leading) != like.shape[:-1]):
        raise no_rule(node, "of this form")
    c.need_real_first(node, length)
    places = c.run(node, sorted_sequence=c.filled(sequence, highest(spec(sequence).dtype), [-1]))
    return places.clamp(max=c.value(length, like.device)).to(like.dtype)


@rule("index_add")
def _index_add(c: Context, node: Any, a: dict[str, Any]) -> Any:
    index = _index(c, node, a["index"], shape(node)[a["dim"]])
    return c.run(node, index=index, source=c.filled(a["source"], 0, [a["dim"]]))


@rule("index_copy index_copy_")
def _index_copy(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """A padded row writes the first row again. Zeros elsewhere keep a slab's padding finite."""
    axis, source = a["dim"] % len(shape(node)), a["source"]
    index = _index(c, node, a["index"], shape(node)[axis])
    rows = c.filled(source, 0, [other for other in range(len(shape(node))) if other != axis])
    if c.is_padded(source, axis):
        valid = c.valid(shape(source)[axis])
        index = torch.where(valid, index, index[:1])
        rows = torch.where(
            valid.reshape(-1, *[1] * (rows.ndim - 1 - axis)), rows, rows.narrow(axis, 0, 1)
        )
    return c.run(node, index=index, source=rows)
