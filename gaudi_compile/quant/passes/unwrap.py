"""Gives plain tensors in place of the packed inputs that quantizing has left in use.

A checkpoint's weights run as they are this way: held packed, and expanded where they are used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from gaudi_compile.ir import Builder, Spec, facts, is_op, shape, spec
from gaudi_compile.ir.graphs import add_input, inputs
from gaudi_compile.ir.roles import Argument
from gaudi_compile.ops import Dequantize, Fp8Moe, Moe, PackedMoe, Unpack, gaudi
from gaudi_compile.ops.four_bit import INT4_COLUMNS
from gaudi_compile.quant.passes.sites import stored_weight
from gaudi_compile.quant.roles import Expanded, StoredWeight
from gaudi_compile.quant.tensor import Fp8Tensor
from gaudi_compile.quant.wrapper import PackedTensor


def unwrap_inputs(graph: fx.Graph, args: Sequence[object], folds_experts: bool = True) -> None:
    for node in inputs(graph):
        role = facts.role(node)
        held = args[role.index] if isinstance(role, Argument) and node.users else None
        if not isinstance(held, PackedTensor):
            continue
        index = facts.argument_of(node)
        if not role.is_weight:
            node.replace_all_uses_with(add_input(graph, "packed", Expanded(index), spec(node)))
            continue
        for user in list(node.users):
            if stored_weight(user) == (node, True) and (turned := _turned(held)) is not None:
                user.replace_all_uses_with(_values(Builder(user), user, turned, index, True))
            else:
                user.replace_input_with(node, _values(Builder(user), node, held, index, False))
    for node in Moe.find(graph) if folds_experts else ():
        _keep_experts_packed(node)


def _turned(held: PackedTensor) -> PackedTensor | None:
    turned = held.mT
    return turned if isinstance(turned, PackedTensor) else None


def _values(b: Builder, like: fx.Node, held: PackedTensor, index: int, is_turned: bool) -> fx.Node:
    """``held`` is the argument, or with ``is_turned`` its transpose."""
    is_turned = is_turned and isinstance(held, Fp8Tensor)  # other formats keep their parts
    parts = {
        name: add_input(like.graph, "packed", StoredWeight(index, name, is_turned), Spec.of(part))
        for name, part in held.parts.items()
    }
    if not held.is_turned:
        return held.unpacking(parts).emit(b, spec(like).like())
    *leading, rows, columns = shape(like)
    return b.transpose(held.unpacking(parts).emit(b, spec(like).like((*leading, columns, rows))))


def _keep_experts_packed(node: fx.Node) -> None:
    """Expanding every expert at every step would cost far more than running the chosen ones."""
    moe = Moe.of(node)
    fused: Moe | None = None
    if all(is_op(weight, gaudi.dequantize) for weight in (moe.gate_up, moe.down)):
        gate_up, down = Dequantize.of(moe.gate_up), Dequantize.of(moe.down)
        if gate_up.block == down.block:
            plain = replace(moe, gate_up=gate_up.data, down=down.data)
            fused = replace(Fp8Moe.like(plain, gate_up.scale, down.scale), block=down.block)
    elif all(is_op(weight, gaudi.unpack) for weight in (moe.gate_up, moe.down)):
        first, second = Unpack.of(moe.gate_up), Unpack.of(moe.down)
        if first.layout == second.layout != INT4_COLUMNS:
            fused = PackedMoe.like(moe, first, second)
    if fused and node.users:
        node.replace_all_uses_with(fused.emit(Builder(node), spec(node)))
