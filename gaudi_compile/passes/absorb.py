"""Lets latent attention (MLA) read its latent cache directly when decoding.

    kv = latent @ W^T, per head [k_nope | v];   k = [k_nope | k_rope, shared by all heads]

Stock code expands the whole cache through W at each step. With few queries it is far cheaper to
move W to the other side:

    q_nope . (Wk latent) = (q_nope Wk) . latent        sum p (Wv latent) = Wv (sum p latent)

The rotary part's scores join the mask, so neither cache is copied to put them side by side.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, prune, shape, spec
from gaudi_compile.ops import gaudi
from gaudi_compile.patterns.base import last_axis_slice, unshaped

MOST_QUERIES = 16


def absorb_latent_projections(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=gaudi.attention.default):
        if (absorbed := _absorbed(Builder(node), node)) is not None:
            node.replace_all_uses_with(absorbed)
    prune(graph)


def _expansion(k: Any, v: Any) -> tuple[Any, Any, Any] | None:
    """``(latent, W, k_rope)`` if k and v are made as above."""
    if not is_op(k, aten.cat) or k.args[1] != 3 or len(k.args[0]) != 2:
        return None
    nope, value, rope = last_axis_slice(k.args[0][0]), last_axis_slice(v), k.args[0][1]
    if nope is None or value is None or nope[0] is not value[0]:
        return None
    kv, (batch, heads, _, width) = nope[0], shape(nope[0])
    if (nope[1], nope[3], value[1], value[3], nope[2] + value[2]) != (0, 1, nope[2], 1, width):
        return None
    if not is_op(kv, aten.permute) or kv.args[1] != [0, 2, 1, 3] or not is_op(rope, aten.expand):
        return None
    linear = unshaped(kv.args[0])
    if not is_op(linear, aten.linear) or len(shape(linear.args[1])) != 2 or linear.args[2]:
        return None
    if shape(linear)[-1] != heads * width or shape(rope.args[0]) != (batch, 1, *shape(rope)[2:]):
        return None
    return linear.args[0], linear.args[1], rope.args[0]


def _absorbed(b: Builder, node: Any) -> fx.Node | None:
    q, k, v, mask, scale, causal, softcap, sinks = node.args
    batch, heads, queries, width = shape(q)
    is_decode = isinstance(queries, int) and queries <= MOST_QUERIES and queries != shape(k)[2]
    found = _expansion(k, v) if is_decode and softcap is None and shape(k)[1] == heads else None
    if found is None:
        return None
    latent, weight, k_rope = found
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
    q_rope = b.reshape(b.slice(q, 3, plain, rotated), (batch, 1, heads * queries, rotated))
    bias = b.reshape(b.matmul(q_rope, b.transpose(k_rope)), (batch, heads, queries, keys))
    bias = b.pointwise(aten.mul.Tensor, bias, scale)
    if mask is not None and spec(mask).dtype == torch.bool:
        bias = b.where(mask, bias, -torch.inf, spec(bias).dtype)
    elif mask is not None:
        dtype = torch.promote_types(spec(bias).dtype, spec(mask).dtype)
        bias = b.pointwise(aten.add.Tensor, bias, mask, dtype=dtype)
    args = (q_latent, latent, latent, bias, scale, causal, None, sinks)
    mixed = b.call(gaudi.attention.default, *args, like=spec(q_latent))
    return per_head(mixed, b.transpose(b.slice(weight, 1, plain, value_width)))
