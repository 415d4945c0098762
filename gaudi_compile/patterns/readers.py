"""Tells a KV cache from any other tensor: attention reads it as its keys or its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from torch import fx

from gaudi_compile.ir import aten, is_op
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ops import gaudi

_ATTENTIONS = (gaudi.attention, aten.scaled_dot_product_attention)
_PAGED = (gaudi.read_pages, gaudi.paged_attention)
_PRODUCTS = (aten.matmul, aten.bmm, aten.baddbmm, aten.einsum)
_SOFTMAXES = (aten.softmax, aten._softmax, aten.special_softmax)
_MOST_STEPS = 12  # between a cache and its attention, or between a product and its softmax


def is_read_by_attention(node: fx.Node) -> bool:
    """Whether an attention, fused or not, reads ``node`` as its keys or values.

    On the way the tensor may be reshaped, repeated for grouped heads, or projected as a latent
    cache is.
    """
    for source, user in _nearby(node, lambda n: n.users):
        if is_op(user, *_ATTENTIONS) and source in user.args[1:3]:
            return True
        if is_op(user, *_PRODUCTS):
            around = [
                *_nearby(user, lambda n: n.users),
                *_nearby(user, lambda n: n.all_input_nodes),
            ]
            if any(is_op(other, *_SOFTMAXES) for _, other in around):
                return True
    return False


def pools_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The pools of a paged cache that the graph reads, each with the op that writes to it."""
    writes = (n for n in graph.nodes if is_op(n, aten.index_copy, aten.index_copy_))
    return {
        operand(write): write
        for write in writes
        if any(is_op(user, *_PAGED) for user in (*write.users, *operand(write).users))
    }


def _nearby(
    start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The edges that lead away from ``start``, as far as the next product or attention."""
    level, seen = [start], {start}
    for _ in range(_MOST_STEPS):
        edges = [(node, other) for node in level for other in neighbours(node)]
        yield from edges
        reached = dict.fromkeys(other for _, other in edges if other not in seen)
        seen.update(reached)
        level = [node for node in reached if not is_op(node, *_ATTENTIONS, *_PRODUCTS)]
