"""Finds the states of a recurrent model, which the runtime then keeps in slabs.

A state has a row for each sequence and no axis that grows, as a scan's or a convolution's has. So
has a layer's count of its tokens. A prefill returns the states, and later calls write to them.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from gaudi_compile.ir import facts, is_op, origin, shape, spec
from gaudi_compile.ir.graphs import new_values, outputs_by_role, set_outputs
from gaudi_compile.ir.roles import Recurrent, Returned, Role, State, Written
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import RECURRENT
from gaudi_compile.passes.write_back import written_in_place


def mark_states(graph: fx.Graph) -> None:
    work = [node for node in graph.nodes if is_op(node, *RECURRENT)]
    if not work:
        return
    batch, device = shape(work[0].args[0])[0], spec(work[0].args[0]).device
    if is_symbolic(batch) and not batch.is_Symbol:  # padding may lie between its rows
        return

    def is_state(node: fx.Node) -> bool:
        sizes = shape(node)
        has_rows = sizes[:1] in ((), (batch,)) and not any(map(is_symbolic, sizes[1:]))
        return has_rows and spec(node).device == device

    renamed: dict[Role, Role] = {}
    for node in new_values(graph).keys() - written_in_place(graph):
        if isinstance(role := facts.role(node), State) and not role.is_weight and is_state(node):
            renamed[Written(role)] = Written(Recurrent(role.index))
            facts.role.set(node, Recurrent(role.index))
    made = outputs_by_role(graph)
    for role, node in made.items():
        if isinstance(role, Returned) and not role.order and origin(node).layer and is_state(node):
            renamed[role] = replace(role, is_state=True)
    set_outputs(graph, {renamed.get(role, role): node for role, node in made.items()})
