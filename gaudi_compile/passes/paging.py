"""Turns a decode step's attention over all listed blocks into paged attention.

The step is traced as one sequence that attends to every block, with a mask that gives each row its
own. That is right as it stands, so an attention that cannot be paged is only slow. A model that
goes by a key's index is refused before any trace.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, prune, shape, spec
from gaudi_compile.ir.graphs import ancestors
from gaudi_compile.ir.nodes import operand, refusal
from gaudi_compile.ops import Attention, Dequantize, PagedAttention, PageMask, ReadPages
from gaudi_compile.passes import absorb
from gaudi_compile.patterns.base import Refused, require, uncast
from gaudi_compile.report import GraphReport

_DENSE = "so each request attends to all requests' blocks, under a mask"


def is_paged(graph: fx.Graph) -> bool:
    """Whether it reads a paged cache. Its caller has then padded every size."""
    return any(op.find(graph) for op in (ReadPages, PagedAttention))


def page_attention(graph: fx.Graph, report: GraphReport) -> None:
    masks = set(PageMask.find(graph))
    for node in Attention.find(graph) if masks else ():
        attention = Attention.of(node)
        if attention.mask is None or masks.isdisjoint(ancestors([attention.mask])):
            continue
        try:
            node.replace_all_uses_with(_paged(Builder(node), attention, uncast(attention.mask)))
        except Refused as reason:
            report.refusals.append(refusal("paged_attention", node, f"{reason}, {_DENSE}"))
    prune(graph)


def _paged(b: Builder, attention: Attention, mask: fx.Node) -> fx.Node:
    require(is_op(mask, PageMask.op) and not attention.causal, "its mask or bias is its own")
    require(
        not attention.sinks or len(shape(attention.sinks)) == 1, "its sinks depend on the query"
    )
    listed = PageMask.of(mask)

    def attend(q: fx.Node, k: fx.Node, v: fx.Node, *second: fx.Node) -> fx.Node:
        (keys, k_scale), (values, v_scale) = _pool(k), _pool(v)
        require(keys.blocks is values.blocks, "its keys and values come from different blocks")
        paged = PagedAttention(
            _by_row(b, q), keys.pool, values.pool, keys.blocks, listed.owners, listed.filled,
            listed.page, attention.scale, attention.softcap, attention.sinks,
            k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip
        if second:
            q2, (keys, k_scale) = _by_row(b, second[0]), _pool(second[1])
            q2 = b.pointwise(aten.mul.Tensor, q2, k_scale) if k_scale else q2
            paged = replace(paged, q2=q2, k2=keys.pool)
        (_, heads, rows, _), width = shape(q), shape(values.pool)[2]
        result = paged.emit(b, spec(q).like((rows, heads, width)))
        return b.reshape(b.transpose(result, 0, 1), (1, heads, rows, width))

    if not absorb.is_latent(attention.k, attention.v):
        return attend(attention.q, attention.k, attention.v)
    return absorb.absorbed(
        b, attention, lambda q, latent, q_rope, k_rope: attend(q, latent, latent, q_rope, k_rope)
    )


def _by_row(b: Builder, q: fx.Node) -> fx.Node:
    return b.transpose(b.reshape(q, shape(q)[1:]), 0, 1)


def _pool(x: fx.Node) -> tuple[ReadPages, fx.Node | None]:
    """Where keys or values are read from, and their scale."""
    x, scale = uncast(x), None
    if is_op(x, Dequantize.op):
        x, scale = operand(x), Dequantize.of(x).scale
    require(is_op(x, ReadPages.op), "its keys or values are changed after they leave the cache")
    return ReadPages.of(x), scale
