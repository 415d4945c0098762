"""Turns each ``kv_append`` into a write to a *slab*: a preallocated tensor that is an input.

    kv_append(past, new)  ->  index_copy(slab, 2, offset + len(past) + arange(len(new)), new)

The caller gets a view of the slab, which the runtime makes. A sliding window that grows by one row
drops rows from the front by moving ``offset`` on, and attention then reads the whole slab through a
shifted mask. Each step clears the row that the step before it dropped.
Caches whose lengths always agree form a group, which has one capacity and one offset.
"""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch
from torch import fx

from gaudi_compile.ir import Builder, Size, Spec, aten, facts, is_op, prune, shape, spec
from gaudi_compile.ir.builder import resized
from gaudi_compile.ir.graphs import (
    add_input,
    inputs,
    merge_repeats,
    outputs_by_role,
    returned,
    set_outputs,
)
from gaudi_compile.ir.plan import CacheGroup
from gaudi_compile.ir.roles import Activation, CrossCache, Role, Slab, Written
from gaudi_compile.ir.spec import is_symbolic, tidy
from gaudi_compile.ops import Attention, KvAppend, Quantize, gaudi
from gaudi_compile.patterns.kv_append import last_rows


def place_in_slabs(graph: fx.Graph) -> list[CacheGroup]:
    """An output that becomes a slab's view leaves the graph, and the slab's new value joins it."""
    groups: dict[tuple[Size, ...], CacheGroup] = {}
    written: dict[Role, fx.Node] = {}
    reads: dict[fx.Node, tuple[fx.Node, CacheGroup]] = {}
    for node in KvAppend.find(graph):
        append = KvAppend.of(node)
        views = {
            role: view
            for role, view in returned(graph).items()
            if view is node or (last_rows(view) and view.args[0] is node)
        }
        past, (batch, _, total, _) = append.past, shape(node)
        for role, view in views.items():  # each result needs its own storage
            key = (batch, shape(past)[2] if past else 0, total, 0 if view is node else view.args[2])
            if key not in groups:
                groups[key] = replace(_group(key, len(groups)), is_cross=_is_cross(node))
            group = groups[key]
            like = spec(node).like(resized(shape(node), 2, group.capacity))
            group.slabs.append(Slab(len(written), like, facts.role(past) if past else None, role))
            slab = add_input(graph, "slab", group.slabs[-1], like)
            filled = written[group.slabs[-1]] = _write(Builder(node), slab, append.new, group)
            rows = Builder(node).slice(filled, 2, group.offset, total)
            for each in (slab, filled, rows):
                facts.finite.set(each, True)
            reads[rows] = (filled, group)
            node.replace_all_uses_with(rows)

    slabs = [slab for group in groups.values() for slab in group.slabs]
    in_slabs: set[Role] = {slab.returned for slab in slabs}
    kept = {role: x for role, x in outputs_by_role(graph).items() if role not in in_slabs}
    set_outputs(graph, kept | {Written(slab): written[slab] for slab in slabs})
    for node in Attention.find(graph):
        _read_whole_window(node, reads)
    prune(graph)
    merge_repeats(graph)
    for node in filter(_is_only_attended, inputs(graph) if groups else ()):
        if type(given := facts.role(node)) is Activation:
            facts.role.set(node, CrossCache(given.index))
            facts.finite.set(node, True)
    return list(groups.values())


def _is_cross(append: fx.Node) -> bool:
    """Whether a new cache is read by the queries of another sequence."""
    queries = [Attention.of(user).q for user in append.users if is_op(user, Attention.op)]
    is_other = bool(queries) and all(shape(q)[2] != shape(append)[2] for q in queries)
    return is_other and KvAppend.of(append).past is None


def _is_only_attended(node: fx.Node) -> bool:
    if not all(size.is_Symbol for size in filter(is_symbolic, shape(node))):
        return False  # padding may lie between its rows
    calls = [Attention.of(user) for user in node.users if is_op(user, Attention.op)]
    is_keyed = all(node in (call.k, call.v) and node is not call.q for call in calls)
    return is_keyed and 0 < len(calls) == len(node.users)


def _group(key: tuple[Size, ...], number: int) -> CacheGroup:
    batch, past, total, dropped = key
    capacity = sympy.Symbol(f"capacity{number}", integer=True, positive=True)
    slides = dropped != 0 and past != 0 and tidy(total - past) == 1
    offset = sympy.Symbol(f"offset{number}", integer=True, nonnegative=True) if slides else 0
    return CacheGroup(batch, past, total, dropped, capacity, offset, [])


def _positions(b: Builder, start: Size, count: Size, like: Spec) -> fx.Node:
    like = like.like((count,), torch.int64)
    bounds = (start, start + count, 1)
    return b.call(aten.arange.start_step, *bounds, dtype=like.dtype, device=like.device, like=like)


def _write(b: Builder, slab: fx.Node, new: fx.Node, group: CacheGroup) -> fx.Node:
    positions = _positions(b, group.offset + group.past, shape(new)[2], spec(slab))
    if group.offset != 0:
        positions, new = _with_cleared_row(b, new, group)
    return b.call(aten.index_copy.default, slab, 2, positions, new, like=spec(slab))


def _with_cleared_row(b: Builder, new: fx.Node, group: CacheGroup) -> tuple[fx.Node, fx.Node]:
    """Positions and rows that also put zeros in the row that the last step dropped.

    A mask cannot hide an infinity or a huge key. At offset 0 no row has been dropped, and the new
    one is written twice.
    """
    if is_op(new, gaudi.quantize):  # Intel confirms few ops on fp8 tensors, so the cast comes last
        cast = Quantize.of(new)
        positions, rows = _with_cleared_row(b, cast.x, group)
        return positions, replace(cast, x=rows).emit(b, spec(rows).like(dtype=spec(new).dtype))
    pair = _positions(b, group.offset - 1, 2, spec(new))
    is_dropped = _within(b, pair, group.offset)
    positions = b.where(is_dropped, pair, group.offset + group.past, torch.int64)
    return positions, b.where(b.reshape(is_dropped, (2, 1)), 0, new, spec(new).dtype)


def _within(b: Builder, positions: fx.Node, end: Size) -> fx.Node:
    tests = [(aten.ge.Scalar, 0), (aten.lt.Scalar, end)]
    bounds = [b.pointwise(op, positions, bound, dtype=torch.bool) for op, bound in tests]
    return b.pointwise(aten.bitwise_and.Tensor, *bounds)


def _read_whole_window(node: fx.Node, reads: dict[fx.Node, tuple[fx.Node, CacheGroup]]) -> None:
    """Shift the mask to where the rows lie, instead of gathering the rows to the mask."""
    attention = Attention.of(node)
    if attention.k not in reads or attention.v not in reads or attention.causal:
        return
    (keys, group), (values, other), mask = reads[attention.k], reads[attention.v], attention.mask
    if group is not other or group.offset == 0:
        return
    b = Builder(node)
    column = _positions(b, -group.offset, group.capacity, spec(keys))
    inside = _within(b, column, group.total)
    if mask is None:
        mask = b.with_rank(inside, 4)
    else:
        if shape(mask)[3] != 1:
            index = b.where(inside, column, 0, torch.int64)
            like = spec(mask).like(resized(shape(mask), 3, group.capacity))
            mask = b.call(aten.index_select.default, mask, 3, index, like=like)
        hidden = False if spec(mask).dtype == torch.bool else -torch.inf
        mask = b.where(b.with_rank(inside, 4), mask, hidden, spec(mask).dtype)
    replace(attention, k=keys, v=values, mask=mask).store(node)


def is_finite(node: fx.Node) -> bool:
    """Whether the padding of ``node`` is known to hold ordinary numbers, as a slab's does."""
    if is_op(node, aten._to_copy, gaudi.dequantize):
        return is_finite(node.all_input_nodes[0])
    return facts.finite(node) or is_op(node, gaudi.quantize)
