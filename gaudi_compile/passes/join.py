"""Joins a model's static decode graph and an *ending*, which chooses the token, into one graph.

The result returns nothing. It writes the logits and the ending's results to slabs, and the next
step's tokens and positions over its own.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import fx

from gaudi_compile.ir import Builder, Origin, Spec, aten, facts, outputs, spec
from gaudi_compile.ir.graphs import inputs, outputs_by_role, set_outputs
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ir.roles import LoopSlab, Recurrent, Role, TrueSizes

# The first column of the status holds the tokens, and this one says whether any row is unfinished.
GOES_ON = 3
LOGITS, STATUS = LoopSlab("logits"), LoopSlab("status")


@dataclass(frozen=True)
class Joint:
    """``ending`` is a static graph whose inputs and outputs are slabs, but for its true sizes."""

    ending: fx.Graph = field(compare=False)
    text: str  # equal for endings that compute the same thing
    logits: Spec  # which an ending that forces its token does not read
    tokens: Role  # the model's input
    positions: Role | None

    @property
    def slabs(self) -> dict[Role, Spec]:
        """The inputs that joining adds, in order."""
        read = {facts.role(node): spec(node).like() for node in inputs(self.ending)}
        del read[TrueSizes()]
        made = {role: spec(node).like() for role, node in outputs_by_role(self.ending).items()}
        return {LOGITS: self.logits, **read, **made}


def join(graph: fx.Graph, joint: Joint) -> None:
    """The slabs follow the model's inputs, and the ending's true sizes follow the model's."""
    given: dict[Role, fx.Node] = {facts.role(node): node for node in inputs(graph)}
    (logits,), end = outputs(graph), graph.output_node()
    facts.origin.set(end, Origin())
    b = Builder(end)

    for role, like in joint.slabs.items():
        with graph.inserting_after(max(inputs(graph))):
            given[role] = graph.placeholder(f"slab{len(given)}")
        facts.role.set(given[role], role)
        facts.result_specs.set(given[role], like)

    _hold_states_past_the_end(graph, given[STATUS])

    def source(node: fx.Node) -> fx.Node:
        role = facts.role(node)
        if role == TrueSizes():
            sizes, (count,) = given[role], spec(node).shape
            (first,) = spec(sizes).shape
            facts.result_specs.set(sizes, spec(sizes).like((first + count,)))
            return b.slice(sizes, 0, first, count)
        return logits if role == LOGITS else given[role]

    copies = {node: source(node) for node in inputs(joint.ending)}
    with graph.inserting_before(end):
        graph.graph_copy(joint.ending, copies)
    made = {role: copies[node] for role, node in outputs_by_role(joint.ending).items()}
    stores = {given[role]: value for role, value in {LOGITS: logits, **made}.items()}
    stores[given[joint.tokens]] = b.slice(made[STATUS], 1, 0, 1)
    if joint.positions:
        stores[given[joint.positions]] = b.pointwise(aten.add.Scalar, given[joint.positions], 1)
    for target, value in stores.items():
        b.call(aten.copy_.default, target, value, like=spec(target))
    set_outputs(graph, {})


def _hold_states_past_the_end(graph: fx.Graph, status: fx.Node) -> None:
    """The host may launch a step too many, and a recurrent state cannot be stepped back."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    stores = [node for node in copies if isinstance(facts.role(operand(node)), Recurrent)]
    if not stores:
        return
    b = Builder(max(inputs(graph)).next)
    flag = b.reshape(b.slice(b.slice(status, 0, 0, 1), 1, GOES_ON, 1), ())
    goes_on = b.pointwise(aten.gt.Scalar, flag, 0, dtype=torch.bool)
    for store in stores:
        state, value = operand(store), operand(store, 1)
        store.update_arg(1, Builder(store).where(goes_on, value, state, spec(state).dtype))
