"""Finds the nodes of a Dynamo graph that cannot be captured, and says why in the user's terms."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from gaudi_compile.compat import dynamo_nodes, tracing
from gaudi_compile.compat.symbols import SYMBOLIC, symbols_of
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir.symbols import is_whole_size

_READS_LAYOUT = ("stride", "storage_offset", "sym_stride", "sym_storage_offset")


def find(module: fx.GraphModule, failure: Unsupported) -> dict[fx.Node, str]:
    """The nodes that the graph must be cut around, with reasons, given why its capture failed."""
    found = {**odd_sizes(module), **odd_ops(module)}
    nodes = list(module.graph.nodes)
    blamed = {_line_and_op(nodes[step]) for step in failure.steps if nodes[step] not in found}
    # Cut around that line in every layer at once, or each layer would cost another attempt.
    found.update({node: str(failure) for node in nodes if _line_and_op(node) in blamed})
    return found if any(found.values()) else {}


def _line_and_op(node: fx.Node) -> tuple[object, ...]:
    return node.op, node.target, node.meta.get("stack_trace") or node


def odd_ops(module: fx.GraphModule) -> dict[fx.Node, str]:
    """The nodes whose ops cannot be captured, each with the reason.

    A node whose reason is "" only belongs to another, which has the reason.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    floats = {inputs[index] for index in tracing.float_inputs(module)}
    found = {
        node: reason
        for node in module.graph.nodes
        if (reason := _reason(module, node, floats)) is not None
    }
    for transform, nodes in dynamo_nodes.transforms(module.graph):
        found.update(dict.fromkeys(nodes, ""))
        # The line may never name it: torch's own `associative_scan` uses vmap, for one.
        found[nodes[0]] = f"this line, or what it calls, uses {transform}, which cannot be retraced"
    return found


def _reason(module: fx.GraphModule, node: fx.Node, floats: Collection[fx.Node]) -> str | None:
    name = dynamo_nodes.name(node)
    if node.op in ("placeholder", "output"):
        return None
    if dynamo_nodes.is_higher_order(node):
        return f"it uses the higher-order op {name}"
    if dynamo_nodes.is_transform_plumbing(node):
        return ""
    if node.op in ("call_module", "get_attr"):
        is_body = isinstance(getattr(module, str(node.target), None), fx.GraphModule)
        return "" if is_body else f"it holds the opaque object {node.target}"
    if dynamo_nodes.hides_a_backward(node):
        return f"{name} may have a backward pass of its own"
    if name == "requires_grad_":
        return "it returns a tensor that requires gradients"
    if "as_strided" in name or name in _READS_LAYOUT:
        return f"{name} depends on how a tensor is laid out in memory"
    if name in ("item", "tolist") and node.args[0] not in floats:
        return "it reads a tensor's value on the host"
    return None


def odd_sizes(module: fx.GraphModule) -> dict[fx.Node, str]:
    """The nodes that make or use a number that is no whole-number function of the inputs' sizes."""
    inputs = module.graph.find_nodes(op="placeholder")
    known = {symbol for node in inputs for n in _numbers(node) for symbol in symbols_of(n)}
    floats = {inputs[index] for index in tracing.float_inputs(module)}
    literal = {s for x in floats for user in x.users for n in _numbers(user) for s in symbols_of(n)}

    def reason(node: fx.Node) -> str | None:
        for number in _numbers(node):
            if not symbols_of(number) <= known | literal:
                return "a size or a number depends on a tensor's values"
            if not symbols_of(number) <= literal and not is_whole_size(number):
                return "a number that is computed from a size is not a whole number"
        return None

    makers = {node: why for node in module.graph.nodes if (why := reason(node))}
    found = {user: "" for node in makers for user in node.users if user.op != "output"}
    for node, why in makers.items():
        is_first = not any(source in makers for source in node.all_input_nodes)
        found[node] = (
            why if is_first and not isinstance(dynamo_nodes.value(node), torch.SymBool) else ""
        )
    return found


def _numbers(node: fx.Node) -> list[object]:
    leaves = tree_leaves(dynamo_nodes.value(node))
    sizes = [size for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape]
    return [number for number in [*leaves, *sizes] if isinstance(number, SYMBOLIC)]
