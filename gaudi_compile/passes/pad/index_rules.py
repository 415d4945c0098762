"""Padding rules for ops that take indices.

An index that is padding becomes 0. A real index that is out of range still raises.
"""

from __future__ import annotations

from typing import Any

import torch

from gaudi_compile.ir import Size, aten, is_op, shape, spec
from gaudi_compile.passes.pad.context import Context, no_rule, rule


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


@rule("index")
def _advanced_index(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, sizes = c[a["self"]], shape(a["self"])
    indices = [
        index and _index(c, node, index, sizes[axis], wraps=True)
        for axis, index in enumerate(a["indices"])
    ]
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
    replaced = {"index": _index(c, node, index, shape(node)[axis])}
    if c.is_padded(index, axis) or (source and c.is_padded(source, axis)):
        if not is_op(node, aten.scatter_add) or shape(source) != shape(index):
            raise no_rule(node, "along a padded axis")
        replaced["src"] = c.filled(source, 0, [axis])
    return c.run(node, **replaced)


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
