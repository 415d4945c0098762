"""Makes attention over a preallocated cache read only the part that is filled.

The graph cannot tell how full such a cache is, but its mask can. Keys, values and mask are cut to
a new size, the *extent*, which the runtime finds by reading the mask before the program runs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
from torch import fx

from gaudi_compile.ir import Builder, Size, aten, facts, is_op, prune, shape, spec
from gaudi_compile.ir.builder import resized
from gaudi_compile.ir.graphs import ancestors, merge_repeats, only_for
from gaudi_compile.ir.nodes import (
    has_effect,
    integer,
    listed,
    op_name,
    op_of,
    operand,
    operand_list,
    refusal,
    specs,
)
from gaudi_compile.ir.plan import Extent
from gaudi_compile.ir.spec import product, tidy
from gaudi_compile.ops import Attention, gaudi
from gaudi_compile.patterns.base import Refused, require
from gaudi_compile.report import GraphReport

_LARGEST_PROBE = 64  # nodes
_WRITES = (aten.index_copy, aten.index_put, aten.scatter, aten.slice_scatter)


def trim_static_caches(graph: fx.Graph, shortest: int, report: GraphReport) -> list[Extent]:
    """Caches of at most ``shortest`` rows, the first bucket, have nothing to gain."""
    masks: dict[Size, list[fx.Node]] = {}
    symbols: dict[Size, sympy.Symbol] = {}
    for node in Attention.find(graph):
        attention = Attention.of(node)
        q, k, v, mask = attention.q, attention.k, attention.v, attention.mask
        keys, b = shape(k)[2], Builder(node)
        if isinstance(keys, int) and keys <= shortest:
            continue
        if not (attention.causal if mask is None else shape(mask)[3] == keys):
            continue  # every row is read
        can_cut = all(_cut(b, x, 2, keys) for x in (k, v))
        if not can_cut and (keys == shape(q)[2] or not any(_cache_write(x, keys) for x in (k, v))):
            continue  # there is no such cache, or this call fills it
        try:
            if not can_cut:
                raise Refused(_why_not_cut(b, k, v))
            if mask is not None:
                _check_probe(mask)
        except Refused as reason:
            if keys != shape(q)[2]:
                report.refusals.append(refusal("trim", node, f"{reason}, so all of it is read"))
            continue
        if mask is None:
            length = tidy(sympy.Min(shape(q)[2], keys))
        else:
            length = symbols.setdefault(
                keys, sympy.Symbol(f"extent{len(symbols)}", integer=True, positive=True)
            )
            if not isinstance(keys, int):  # the extent may reach into such a cache's padding
                length = sympy.Min(length, keys)
            masks.setdefault(keys, []).append(mask)
            mask = b.slice(mask, 3, 0, length)
        k, v = (_cut(b, x, 2, length) or x for x in (k, v))
        replace(attention, k=k, v=v, mask=mask).store(node)
    extents = [Extent(symbols[keys], keys, only_for(found)) for keys, found in masks.items()]
    prune(graph)
    merge_repeats(graph)
    return extents


def _check_probe(mask: fx.Node) -> None:
    """The mask is computed a second time, before the program runs."""
    sources, what = ancestors([mask]), "the mask of a preallocated cache"
    for node in sources:
        require(not facts.is_weight(node), f"{what} depends on a weight")
        require(not is_op(node, gaudi.attention), f"{what} depends on an earlier attention")
        is_repeatable = node.op != "call_function" or not has_effect(node)
        require(is_repeatable, f"{what} depends on {op_name(node)}, which cannot run twice")
    require(len(sources) <= _LARGEST_PROBE, f"{what} takes over {_LARGEST_PROBE} ops to compute")


def _cache_write(x: fx.Node, rows: Size) -> Any:
    """The write into a part of an input from which ``x`` has its ``rows``, if there is one."""
    pending, seen = [x], set()
    while pending:
        node = pending.pop()
        if node in seen or not any(rows in item.shape for item in specs(node)):
            continue
        seen.add(node)
        target = operand(node) if is_op(node, *_WRITES) else None
        if is_op(node, aten.index_copy) and shape(node)[integer(node, 1)] != rows:
            target = None
        if is_op(node, aten.cat) and is_op(rest := operand_list(node)[-1], aten.slice):
            is_in_place = rest.args[1] == node.args[1] and rest.args[3] == rows
            target = operand(rest) if is_in_place else None  # cache[..., start:end, :] = new
        if target is not None and target.op == "placeholder" and shape(target) == shape(node):
            return node
        if not is_op(node, gaudi.attention):
            pending += node.all_input_nodes
    return None


def _why_not_cut(b: Builder, k: fx.Node, v: fx.Node) -> str:
    rows = shape(k)[2]
    name, x = ("values", v) if _cut(b, k, 2, rows) else ("keys", k)
    write = _cache_write(x, rows)
    if write is None:
        return f"the {name} do not come from the preallocated cache"
    if not is_op(write, aten.index_copy):
        return "a preallocated cache is not written with index_copy_"
    return f"the {name} are changed after they leave a preallocated cache"


def _cut(b: Builder, x: fx.Node, axis: int, length: Size) -> fx.Node | None:
    """The first rows of ``x``, cut where they leave the cache; ``None`` if they come from none.

    Cutting early matters for latent attention, which projects the whole cache.
    """
    sizes = resized(shape(x), axis, length)
    if is_op(x, aten.index_copy):
        return b.slice(x, axis, 0, length) if integer(x, 1) % len(sizes) == axis else None
    if is_op(x, aten.cat) and x.args[1] != axis:
        parts = [_cut(b, part, axis, length) for part in operand_list(x)]
        return b.cat(list(filter(None, parts)), integer(x, 1)) if all(parts) else None
    inner = _source_axis(x, axis)
    source = None if inner is None else _cut(b, operand(x), inner, length)
    if source is None:
        return None
    others = [sizes] if is_op(x, aten.reshape, aten.expand) else x.args[1:]
    return b.call(op_of(x), source, *others, like=spec(x).like(sizes), **x.kwargs)


def _source_axis(x: fx.Node, axis: int) -> int | None:
    """The axis of x's first argument that ``axis`` is, row for row."""
    if is_op(x, aten.permute):
        return listed(x, 1)[axis]
    if is_op(x, aten.reshape):
        own, source = shape(x), shape(x.args[0])
        for inner, size in enumerate(source):
            if size == own[axis] and product(source[:inner]) == product(own[:axis]):
                return inner
        return None
    is_rowwise = (
        is_op(x, aten._to_copy)
        or (is_op(x, aten.slice) and x.args[1] != axis)
        or (is_op(x, aten.linear) and axis != len(shape(x)) - 1)
        or (is_op(x, aten.expand) and shape(x.args[0])[axis] != 1)
    )
    return axis if is_rowwise else None
