"""Rewrites ``x[mask]`` in Dynamo's graph, so that no size depends on the mask's values.

A selection gets a row for every entry of its mask, with the chosen ones first. That is right while
each row is used by itself, and in the end is written back under a mask.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from gaudi_compile.compat.dynamo_nodes import name, value
from gaudi_compile.ops import gaudi

_ROW_BY_ROW = {"add", "sub", "mul", "truediv", "to", "type_as", "float", "contiguous", "clone"}
_ARITHMETIC = {"add", "sub", "mul", "floordiv", "eq", "ne", "ge", "gt", "le", "lt", "getitem"}
_ASSERTIONS = {"_assert_scalar", "_check"}


def _selected(x: Tensor, mask: Tensor) -> Tensor:
    counts = mask.flatten().cumsum(0)
    places = torch.arange(counts.shape[0], device=x.device)
    index = torch.searchsorted(counts, places, right=True)
    is_real = places < mask.sum()
    rows = x.flatten(0, mask.ndim - 1).index_select(0, torch.where(is_real, index, 0))
    return rows & is_real.reshape(-1, *[1] * (rows.ndim - 1)) if x.dtype == torch.bool else rows


def _put(x: Tensor, mask: Tensor, rows: Tensor) -> None:
    index = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    spread = rows.index_select(0, index).to(x.dtype).reshape(x.shape)
    x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), spread, x))


def _as_long_as(rows: Tensor, selection: Tensor, count: Tensor) -> Tensor:
    _holds(count == rows.shape[0])
    places = torch.arange(selection.shape[0], device=rows.device)
    return rows.index_select(0, torch.where(places < count, places, 0))


def _holds(condition: object) -> None:
    if isinstance(condition, Tensor):
        gaudi._assert_holds(condition)


def _true_size(x: Tensor, count: Tensor, what: str, *axis: int) -> object:
    if "numel" in what:
        return count * x[0].numel()
    sizes = (count, *x.shape[1:])
    return sizes[axis[0]] if axis else sizes


def _is_enough(x: Tensor, mask: Tensor, source: Tensor, count: Tensor) -> None:
    _holds(mask.sum() * (x.numel() // mask.numel()) <= count * source[0].numel())


class _OtherUse(Exception):
    pass


def _mask_in(index: object) -> fx.Node | None:
    """That of ``[mask]`` or ``[mask, :]``."""
    first, *rest = index if isinstance(index, tuple) and index else [index]
    found = value(first) if isinstance(first, fx.Node) else None
    is_mask = isinstance(found, Tensor) and found.dtype == torch.bool and found.ndim > 0
    is_whole = all(each in (slice(None), ...) for each in rest)
    return first if is_mask and is_whole and isinstance(first, fx.Node) else None


def _counted_by(total: object) -> fx.Node | None:
    """The mask of ``mask.sum()``."""
    is_sum = isinstance(total, fx.Node) and name(total) == "sum" and not total.kwargs
    return _mask_in(total.args) if is_sum and isinstance(total, fx.Node) else None


def _rank(node: object) -> int | None:
    return getattr(value(node), "ndim", None) if isinstance(node, fx.Node) else None


def _tensor(node: fx.Node) -> Tensor:
    return cast(Tensor, value(node))


class _Rewriter:
    def __init__(self) -> None:
        self.graph, self.has_changed = fx.Graph(), False
        self._new: dict[fx.Node, fx.Node] = {}
        self._counts: dict[fx.Node, fx.Node] = {}  # for each selection: how many rows are chosen
        self._numbers: set[fx.Node] = set()  # that follow from a count, and so are tensors now

    def _call(self, at: fx.Node, function: Callable[..., object], *args: Argument) -> fx.Node:
        made = self.graph.call_function(function, args)
        made.meta = {key: kept for key, kept in at.meta.items() if key != "example_value"}
        self.has_changed = True
        return made

    def _copy(self, node: fx.Node, changed: dict[fx.Node, fx.Node] | None = None) -> fx.Node:
        return self.graph.node_copy(node, lambda old: (changed or {}).get(old, self._new[old]))

    def visit(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        is_indexing = node.target in (operator.getitem, operator.setitem)
        if is_indexing and (mask := _mask_in(node.args[1])) and _rank(sources[0]):
            new = self._under_mask(node, mask)
        elif not self._numbers.isdisjoint(sources):
            new = self._of_numbers(node)
        elif not self._counts.keys().isdisjoint(sources):
            new = self._of_selections(node)
        elif name(node) == "new_zeros" and (mask := _counted_by(node.args[1])):
            total = sources[1]
            self._counts[node] = self._new[total]
            new = self._copy(node, {total: self._call(node, torch.numel, self._new[mask])})
        else:
            new = self._copy(node)
        if node in self._counts:
            new.meta.pop("example_value", None)  # which has the length that depends on the mask
        self._new[node] = new

    def _under_mask(self, node: fx.Node, mask: fx.Node) -> fx.Node:
        x, new = node.all_input_nodes[0], self._new
        if (x in self._counts) != (mask in self._counts):
            raise _OtherUse
        if node.target is operator.getitem and x not in self._counts:
            self._counts[node] = self._call(node, torch.sum, new[mask])
            return self._call(node, _selected, new[x], new[mask])
        rows = node.args[-1]
        if node.target is operator.setitem and not _rank(rows) and rows not in self._numbers:
            return self._copy(node)
        if not isinstance(rows, fx.Node) or not _rank(rows):
            raise _OtherUse
        length, *sizes = _tensor(rows).shape
        if sizes != [*_tensor(x).shape[_rank(mask) :]] or (type(length) is int and length == 1):
            raise _OtherUse  # it is broadcast
        count = self._counts.get(rows) or self._call(node, torch.Tensor.size, new[rows], 0)
        chosen = self._call(node, torch.sum, new[mask])
        self._call(node, _holds, self._call(node, operator.eq, chosen, count))
        return self._call(node, _put, new[x], new[mask], new[rows])

    def _of_numbers(self, node: fx.Node) -> fx.Node:
        sources = node.all_input_nodes
        if name(node) in _ASSERTIONS:
            is_idle = name(sources[0]) == "ge" and sources[0].args[1] == 0
            return self._call(node, _holds, None if is_idle else self._new[sources[0]])
        if name(node) == "scalar_tensor":
            return self._new[sources[0]]
        if name(node) not in _ARITHMETIC or _rank(node) is not None or not callable(node.target):
            raise _OtherUse
        if name(node) != "getitem" or node.args[1] == 0:
            self._numbers.add(node)
        return self._call(node, node.target, *fx.map_arg(node.args, self._new.__getitem__))

    def _of_selections(self, node: fx.Node) -> fx.Node:
        sources, what = node.all_input_nodes, name(node)
        selection = next(source for source in sources if source in self._counts)
        rows, count = self._new[selection], self._counts[selection]
        if what in ("numel", "sym_numel", "size", "sym_size") and not node.kwargs:
            if node.args[1:] in ((), (0,), (-_tensor(selection).ndim,)):
                self._numbers.add(node)
            return self._call(node, _true_size, rows, count, what, *node.args[1:])
        if what == "masked_scatter" and node.args[2:] == (selection,):
            self._call(node, _is_enough, *map(self._new.__getitem__, sources), count)
            return self._copy(node)
        others = [x for x in sources if x is not selection and _rank(x) == _rank(selection)]
        if what not in _ROW_BY_ROW or _rank(node) != _rank(selection):
            raise _OtherUse
        if _tensor(selection).dtype == torch.bool or (others and what in ("to", "type_as")):
            raise _OtherUse
        fitted = {}
        for other in others:
            if other in self._counts:
                self._call(node, _holds, self._call(node, operator.eq, count, self._counts[other]))
            else:
                fitted[other] = self._call(node, _as_long_as, self._new[other], rows, count)
        self._counts[node] = count
        return self._copy(node, fitted)


def without_selections(module: fx.GraphModule) -> fx.GraphModule:
    """``module`` itself, if a selection is used in any other way."""
    rewriter = _Rewriter()
    try:
        for node in module.graph.nodes:
            rewriter.visit(node)
    except _OtherUse:
        return module
    return fx.GraphModule(module, rewriter.graph) if rewriter.has_changed else module
