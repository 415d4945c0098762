"""Puts the fp8 form of a linear layer, a cache, an attention block or experts in its place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from gaudi_compile.ir import Builder, Spec, facts, is_op, shape, spec
from gaudi_compile.ir.graphs import add_input, outputs_by_role, set_outputs
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ir.roles import Returned, Role
from gaudi_compile.ops import (
    Attention,
    Dequantize,
    Fp8Moe,
    Fp8Projections,
    KvAppend,
    Moe,
    PagedAttention,
    Quantize,
    gaudi,
)
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.patterns.kv_append import last_rows
from gaudi_compile.quant.roles import (
    HALVES,
    Fp8Entry,
    QuantizedPast,
    QuantizedWeight,
    Scale,
    WeightCopy,
)

# A static scale, or a function that adds the nodes which compute one from the input.
InputScale = float | Callable[[Builder, fx.Node], fx.Node]
# Gives the data and the scale for a weight of a node.
WeightInputs = Callable[[fx.Node, fx.Node], Sequence[fx.Node]]


class Emitter:
    """``limit`` is the largest fp8 value."""

    def __init__(self, graph: fx.Graph, limit: float) -> None:
        self.graph, self.limit = graph, limit

    def weight(self, copy: WeightCopy, tensors: Sequence[Tensor]) -> list[fx.Node]:
        return [
            add_input(self.graph, "fp8_input", QuantizedWeight(copy, half), Spec.of(tensor))
            for half, tensor in zip(HALVES, tensors, strict=True)
        ]

    def _constant(self, values: float | Sequence[float], device: torch.device) -> fx.Node:
        role = Scale(tuple(values) if isinstance(values, Sequence) else values, device)
        sizes = (len(values),) if isinstance(values, Sequence) else ()
        return add_input(self.graph, "fp8_input", role, Spec(sizes, torch.float32, device))

    def _input_scale(self, b: Builder, x: fx.Node, scale: InputScale) -> fx.Node:
        return scale(b, x) if callable(scale) else self._constant(scale, spec(x).device)

    def linears(self, nodes: list[fx.Node], scale: InputScale, inputs: WeightInputs) -> None:
        """Layers that share an input and its scale become one op."""
        b, x = Builder(nodes[0]), operand(nodes[0])
        biases = [operand(node, 2) if node.args[2] else None for node in nodes]
        if any(bias and bias.op != "placeholder" for bias in biases[1:]):
            for node in nodes:  # a computed bias may not exist yet where the first layer runs
                self.linears([node], scale, inputs)
            return
        pairs = [inputs(node, operand(node, 1)) for node in nodes]
        weights, weight_scales = map(list, zip(*pairs, strict=True))
        x_scale = self._input_scale(b, x, scale)
        fused = Fp8Projections(x, weights, biases, weight_scales, x_scale, self.limit)
        merged = fused.emit(b, tuple(map(spec, nodes)))
        for index, node in enumerate(nodes):
            node.replace_all_uses_with(b.call(operator.getitem, merged, index, like=spec(node)))

    def _cast(self, b: Builder, x: fx.Node, scale: fx.Node) -> fx.Node:
        return Quantize(x, scale, self.limit).emit(b, spec(x).like(dtype=FP8))

    def cache(self, node: fx.Node, value: float) -> None:
        """The caller gets entries that hold fp8 and report the model's dtype."""
        b, append, like = Builder(node), KvAppend.of(node), spec(node)
        scale, shared = self._constant(value, like.device), Scale(value, like.device)
        past = append.past
        if past is not None:
            held = QuantizedPast(facts.argument_of(past), shared, self.limit)
            past = add_input(self.graph, "fp8_input", held, spec(past).like(dtype=FP8))
        rows = KvAppend(past, self._cast(b, append.new, scale)).emit(b, like.like(dtype=FP8))
        results: dict[Role, fx.Node] = {}
        for role, view in outputs_by_role(self.graph).items():
            is_entry = view is node or (last_rows(view) and view.args[0] is node)
            if isinstance(role, Returned) and is_entry:
                kept = shape(view)[2]
                entry = Fp8Entry(role.number, scale=shared, dtype=like.dtype, limit=self.limit)
                results[entry] = b.slice(rows, 2, like.shape[2] - kept, kept)
            else:
                results[role] = view
        set_outputs(self.graph, results)
        node.replace_all_uses_with(Dequantize(rows, scale, [], like.dtype).emit(b, like))

    def attention(self, node: fx.Node, scales: Sequence[float]) -> None:
        """``scales`` are those of q, k, v and the probabilities."""
        if is_op(node, PagedAttention.op):  # its pools have their scales already
            two = self._constant([scales[0], scales[3]], spec(node).device)
            replace(PagedAttention.of(node), rounding_scales=two, fp8_limit=self.limit).store(node)
            return
        b, attention, values = Builder(node), Attention.of(node), list(scales)
        held = []
        for position, x in enumerate((attention.k, attention.v), 1):
            scale = facts.role(Dequantize.of(x).scale) if is_op(x, gaudi.dequantize) else None
            if isinstance(scale, Scale) and isinstance(
                scale.values, float
            ):  # an fp8 cache is read as it is
                held.append(Dequantize.of(x).data)
                values[position] = scale.values
            else:
                held.append(self._cast(b, x, self._constant(values[position], spec(x).device)))
        four = self._constant(values, spec(node).device)
        replace(attention, k=held[0], v=held[1], fp8_scales=four, fp8_limit=self.limit).store(node)

    def experts(
        self, node: fx.Node, scale: InputScale, hidden: Sequence[float], inputs: WeightInputs
    ) -> None:
        """With no scales for the ``hidden`` layer, each of its rows has one of its own."""
        b, moe = Builder(node), Moe.of(node)
        hidden_scale = self._constant(hidden, spec(moe.x).device) if hidden else None
        (gate_up, gate_up_scale), (down, down_scale) = (
            inputs(node, weight) for weight in (moe.gate_up, moe.down)
        )
        x_scale = self._input_scale(b, moe.x, scale)
        stored = Fp8Moe.like(replace(moe, gate_up=gate_up, down=down), gate_up_scale, down_scale)
        fused = replace(stored, x_scale=x_scale, hidden_scale=hidden_scale, fp8_limit=self.limit)
        node.replace_all_uses_with(fused.emit(b, spec(node)))
