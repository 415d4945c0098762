"""Lets latent attention (MLA) read its latent cache directly when decoding.

    kv = latent @ W^T, per head [k_nope | v];   k = [k_nope | k_rope, shared by all heads]

Stock code expands the whole cache through W at each step. With few queries it is far cheaper to
move W to the other side:

    q_nope . (Wk latent) = (q_nope Wk) . latent        sum p (Wv latent) = Wv (sum p latent)

The rotary part's scores join the mask, so neither cache is copied to put them side by side.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, prune, shape, spec
from gaudi_compile.ir.nodes import (
    operand,
    operand_list,
    refusal,
)
from gaudi_compile.ops import Attention
from gaudi_compile.patterns.base import Refused, is_cast, last_axis_slice, require, uncast, unshaped
from gaudi_compile.report import GraphReport

MOST_QUERIES = 16
# From the queries and keys of the latent, and those of the rotary part, to the mixed latents.
Attend = Callable[[fx.Node, fx.Node, fx.Node, fx.Node], fx.Node]


def absorb_latent_projections(graph: fx.Graph, report: GraphReport) -> None:
    for node in Attention.find(graph):
        attention = Attention.of(node)
        queries, keys = shape(attention.q)[2], shape(attention.k)[2]
        is_decode = isinstance(queries, int) and queries <= MOST_QUERIES and queries != keys
        if is_decode and is_latent(attention.k, attention.v):
            try:
                b = Builder(node)
                require(attention.softcap is None, "the scores have a soft cap")
                attend = functools.partial(_with_rotary_bias, b, attention)
                node.replace_all_uses_with(absorbed(b, attention, attend))
            except Refused as reason:
                text = f"{reason}, so the whole latent cache is expanded at each step"
                report.refusals.append(refusal("absorb", node, text))
    prune(graph)


def _source(node: fx.Node) -> Any:
    """``node`` before it was rearranged, cut or cast."""
    while is_op(node, aten.reshape, aten.permute, aten.expand, aten.slice, aten._to_copy):
        node = operand(node)
    return node


def is_latent(k: fx.Node, v: fx.Node) -> bool:
    """Whether v and a part of each key are projections of one tensor."""
    k, v = _source(k), _source(v)
    if not is_op(k, aten.cat) or k.args[1] != len(shape(k)) - 1 or not is_op(v, aten.linear):
        return False
    parts = [_source(part) for part in operand_list(k)]
    is_projected = [is_op(part, aten.linear) and part.args[0] is v.args[0] for part in parts]
    return any(is_projected) and not all(is_projected)


def _expansion(k: fx.Node, v: fx.Node) -> tuple[Any, Any, Any]:
    """``(latent, W, k_rope)`` of k and v that are made as above."""
    dtype, layout = spec(k).dtype, "keys and values are not one projection split per head"
    k = uncast(k, dtype)
    parts = [uncast(x, dtype) for x in (*(operand_list(k) if is_op(k, aten.cat) else ()), v)]
    require(not any(map(is_cast, (k, *parts))), "keys or values are rounded after the projection")
    require(len(parts) == 3 and k.args[1] == 3, layout)
    nope = last_axis_slice(parts[0])
    value = last_axis_slice(parts[2])
    if not nope or not value or nope[0] is not value[0]:
        raise Refused(layout)
    kv, rope, (batch, heads, _, width) = nope[0], parts[1], shape(nope[0])
    cuts = (nope[1], nope[3], value[1], value[3], nope[2] + value[2])
    require(cuts == (0, 1, nope[2], 1, width), layout)
    require(is_op(kv, aten.permute) and kv.args[1] == [0, 2, 1, 3], layout)
    linear = unshaped(operand(kv))
    require(is_op(linear, aten.linear) and len(shape(linear.args[1])) == 2, layout)
    require(shape(linear)[-1] == heads * width, layout)
    require(not linear.args[2], "the projection of the latent has a bias")
    require(spec(linear).dtype == dtype, "the projection and the attention differ in dtype")
    rope = rope.args[0] if is_op(rope, aten.expand) else rope
    is_shared = shape(rope) == (batch, 1, *shape(parts[1])[2:])
    require(is_shared, "the rotary part of the keys is not shared by all heads")
    return linear.args[0], linear.args[1], rope


def absorbed(b: Builder, attention: Attention, attend: Attend) -> fx.Node:
    q, k, v = attention.q, attention.k, attention.v
    batch, heads, queries, width = shape(q)
    require(shape(k)[1] == heads, "several heads share each key")
    latent, weight, k_rope = _expansion(k, v)
    k_rope = b.cast(k_rope, spec(q).dtype)
    keys, rank, rotated = shape(k)[2], shape(weight)[1], shape(k_rope)[3]
    plain, value_width = width - rotated, shape(v)[3]
    latent = b.reshape(latent, (batch, 1, keys, rank))
    weight = b.reshape(weight, (heads, plain + value_width, rank))

    def per_head(x: fx.Node, matrices: fx.Node) -> fx.Node:
        """Heads lead, so that the weights are not broadcast over the batch."""
        rows = b.reshape(b.transpose(x, 0, 1), (heads, batch * queries, shape(x)[3]))
        result = b.matmul(rows, matrices)
        return b.transpose(b.reshape(result, (heads, batch, queries, shape(result)[2])), 0, 1)

    q_latent = per_head(b.slice(q, 3, 0, plain), b.slice(weight, 1, 0, plain))
    mixed = attend(q_latent, latent, b.slice(q, 3, plain, rotated), k_rope)
    return per_head(mixed, b.transpose(b.slice(weight, 1, plain, value_width)))


def _with_rotary_bias(
    b: Builder, attention: Attention, q: fx.Node, latent: fx.Node, q_rope: fx.Node, k_rope: fx.Node
) -> fx.Node:
    (batch, heads, queries, rotated), keys, mask = shape(q_rope), shape(latent)[2], attention.mask
    q_rope = b.reshape(q_rope, (batch, 1, heads * queries, rotated))
    bias = b.reshape(b.matmul(q_rope, b.transpose(k_rope)), (batch, heads, queries, keys))
    bias = b.pointwise(aten.mul.Tensor, bias, attention.scale)
    if mask is not None and spec(mask).dtype == torch.bool:
        bias = b.where(mask, bias, -torch.inf, spec(bias).dtype)
    elif mask is not None:
        if (bound := attention.replaces_below) is not None:
            is_replaced = b.pointwise(aten.le.Scalar, mask, bound, dtype=torch.bool)
            bias = b.where(is_replaced, 0.0, bias, spec(bias).dtype)
        dtype = torch.promote_types(spec(bias).dtype, spec(mask).dtype)
        bias = b.pointwise(aten.add.Tensor, bias, mask, dtype=dtype)
    return replace(attention, q=q, k=latent, v=latent, mask=bias).emit(b, spec(q))
