"""A KV cache that grows by ``cat([past, new], -2)`` and is returned, whole or as its last rows.

Successive entries of a cache share their rows, and are not contiguous. So a ``cat`` that no
attention reads stays an ordinary tensor.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, aten, facts, is_op, shape, spec
from gaudi_compile.ir.graphs import returned
from gaudi_compile.ir.nodes import operand_list
from gaudi_compile.patterns.base import require
from gaudi_compile.patterns.readers import is_read_by_attention


@dataclass(frozen=True)
class KvAppend:
    root: fx.Node
    past: fx.Node | None
    new: fx.Node

    def emit(self, b: Builder) -> fx.Node:
        return ops.KvAppend(self.past, self.new).emit(b, spec(self.root))


def last_rows(node: object) -> bool:
    """Whether ``node`` is a slice that keeps the end of the length axis, as a window does."""
    if not is_op(node, aten.slice):
        return False
    cache, axis, _, end, step = node.args
    return (axis, end, step) == (2, shape(cache)[2], 1)


def _with_twins(cat: fx.Node) -> list[fx.Node]:
    """Where keys serve as values, a cache still keeps both, and attention reads only one."""
    new = operand_list(cat)[-1]
    appends = (user for user in new.users if is_op(user, aten.cat, ops.KvAppend.op))
    return [cat, *(user for user in appends if shape(user) == shape(cat))]


def match(node: fx.Node) -> KvAppend | None:
    if not is_op(node, aten.cat) or len(shape(node)) != 4 or node.args[1] != 2:
        return None
    views = [node, *(user for user in node.users if last_rows(user))]
    is_returned = any(result in views for result in returned(node.graph).values())
    if not is_returned or not any(map(is_read_by_attention, _with_twins(node))):
        return None
    require(all(isinstance(n, int) for n in shape(node)[1::2]), "its heads or their size vary")
    *pasts, new = operand_list(node)
    require(len(pasts) <= 1, "it joins more than a past and a new part")
    past = pasts[0] if pasts else None
    if past is not None:
        require(past.op == "placeholder", "the past is changed before it is appended to")
        require(not facts.is_weight(past), "the past is a weight")
    return KvAppend(node, past, new)
