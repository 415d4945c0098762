"""Stores the new values of mutated inputs: the one place where mutation returns to the graph."""

from __future__ import annotations

from torch import fx

from gaudi_compile.ir import Builder, aten, facts, is_op, origin, outputs, shape, spec
from gaudi_compile.ir.graphs import new_values, outputs_by_role, set_outputs
from gaudi_compile.ir.nodes import is_view
from gaudi_compile.ir.roles import Recurrent, Written
from gaudi_compile.patterns.readers import is_read_by_attention


def written_in_place(graph: fx.Graph) -> list[fx.Node]:
    """The written inputs that keep their exact sizes: caches, and others that get a few new rows.

    Any other is padded like an input that is only read, and copied back after the call.
    """
    return [
        target
        for target, value in new_values(graph).items()
        if is_op(value, aten.index_copy) or is_cache(target, value)
    ]


def is_cache(target: fx.Node, value: fx.Node) -> bool:
    """Whether an input, whose new value is ``value``, is a KV cache that the caller allocated."""
    return len(shape(target)) == 4 and any(map(is_read_by_attention, (target, value)))


def write_back(graph: fx.Graph) -> None:
    """Turn each ``Written`` output into a write to its input."""
    roles = facts.output_roles(graph.output_node())
    places = {role.target: i for i, role in enumerate(roles) if isinstance(role, Written)}

    def new_value(target: fx.Node) -> fx.Node:
        """Read afresh, since a copy may have taken the place of an input that is also an output."""
        return outputs(graph)[places[facts.role(target)]]

    for target in new_values(graph):
        value = new_value(target)
        readers = _readers(target)
        is_row_write = is_op(value, aten.index_copy) and value.args[0] is target
        if is_row_write and max(readers) is value and value.args[3] not in readers:
            value.target = aten.index_copy_.default  # a few rows, not the whole tensor
            continue
        # Whatever reads the old value gets a copy made first; the compiler drops a needless one.
        # A recurrent state is large, so it is stored after its last reader if that will do.
        is_direct = isinstance(facts.role(target), Recurrent) and graph.output_node() not in readers
        users = list(readers if is_direct else target.users)
        if users and not is_direct:
            old = Builder(min(users)).call(aten.clone.default, target, like=spec(target).like())
            for user in users:
                user.replace_input_with(target, old)
        value = new_value(target)
        after = max([value, *users, graph.find_nodes(op="placeholder")[-1]])
        build = Builder(after if after.op == "output" else after.next)
        store = build.call(aten.copy_.default, target, value, like=spec(target))
        origin.set(store, origin(value))
    others = outputs_by_role(graph).items()
    set_outputs(graph, {role: node for role, node in others if not isinstance(role, Written)})


def _readers(node: fx.Node) -> set[fx.Node]:
    """The users of a tensor and of its views."""
    found = set(node.users)
    for user in node.users:
        if is_view(user):
            found |= _readers(user)
    return found
