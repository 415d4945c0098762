"""Keeps a step from copying a weight into the form that a card's kernel wants."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import fx

from gaudi_compile.ir import Builder, aten, facts, is_op, prune, shape, spec
from gaudi_compile.ir.graphs import add_input
from gaudi_compile.ir.nodes import arguments, operand
from gaudi_compile.ir.roles import Weight
from gaudi_compile.ops import Dequantize, Moe, StoredLinear, gaudi
from gaudi_compile.quant.passes.sites import stored_weight
from gaudi_compile.quant.roles import StoredWeight, Transposed
from gaudi_compile.report.events import warn_once


def keep_linears_in_fp8(graph: fx.Graph, args: Sequence[object]) -> None:
    """A checkpoint's fp8 weight is multiplied as it is, and not expanded first."""
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        weight, bias = operand(node, 1), arguments(node)["bias"]
        if is_op(weight, gaudi.dequantize) and len(shape(weight)) == 2:
            held = Dequantize.of(weight)
            if isinstance(role := facts.role(held.data), StoredWeight):
                usage = getattr(args[role.argument], "usage", None)
                may_round = bool(usage and usage.rounds_inputs)
                fused = StoredLinear(
                    operand(node), held.data, held.scale, held.block, bias, may_round
                )
                node.replace_all_uses_with(fused.emit(Builder(node), spec(node)))
    prune(graph)


def lay_out_experts(graph: fx.Graph, activations: Collection[str]) -> None:
    """Experts with one of these activations get weights that lie in memory as ``[E, out, in]``."""
    for node in Moe.find(graph):
        call = Moe.of(node)
        if call.activation in activations:
            gate_up, down = (_dense(graph, weight) for weight in (call.gate_up, call.down))
            replace(call, gate_up=gate_up, down=down).store(node)
    prune(graph)


def _dense(graph: fx.Graph, weight: fx.Node) -> fx.Node:
    parameter, is_transposed = stored_weight(weight) or (weight, False)
    role = facts.role(parameter)
    if not is_transposed or not isinstance(role, Weight) or spec(parameter).strides:
        return weight
    warn_once(
        "the kernel needs the experts' weights the other way round, so they are copied once, which "
        "doubles their memory; gaudi_compile.from_pretrained loads them that way, with no copy"
    )
    return add_input(graph, "transposed", Transposed(role.index), spec(weight).like())
