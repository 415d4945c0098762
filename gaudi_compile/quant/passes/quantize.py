"""Replaces each site by its fp8 form."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Builder, Spec, facts, is_op, origin, shape, spec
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
    Quantize,
    gaudi,
)
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.patterns.kv_append import last_rows
from gaudi_compile.quant import scales
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.passes.dynamic import dynamic_scale
from gaudi_compile.quant.passes.sites import Sites, keep_high_precision, stored_weight
from gaudi_compile.quant.roles import (
    HALVES,
    Fp8Entry,
    QuantizedPast,
    QuantizedWeight,
    Scale,
    WeightCopy,
)
from gaudi_compile.quant.settings import measurements_of
from gaudi_compile.quant.weights import Fp8Weight
from gaudi_compile.report import GraphReport
from gaudi_compile.report.events import warn_once


class Quantizer:
    def __init__(
        self,
        graph: fx.Graph,
        args: Sequence[object],
        config: QuantConfig,
        chip: str,
        report: GraphReport,
    ) -> None:
        self.graph, self.args, self.chip, self.report = graph, args, chip, report
        self.config, self.measured = config, measurements_of(config)
        self._skips_unmeasured = self.config.ignore_modules_wo_measures
        self.limit = scales.fp8_max(self.config, chip)

    def run(self, sites: Sites) -> None:
        names = sites.linears.values()
        if self.measured and (part := self.measured.part_left_out(names)):
            self._skips_unmeasured = True
            warn_once(
                f"{self.measured.source} was measured while {part} ran uncompiled, so that part "
                "stays in high precision; measure again to quantize it"
            )
        self._weights = sites.weights()
        # Layers that share an input have the same measured range, and become one op.
        groups: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
        for node, name in sites.linears.items():
            if self._is_measured("linear", node, name):
                groups[node.args[0], origin(node).layer, self._scale(name)].append(node)
        for (*_, scale), nodes in groups.items():
            self._linears(nodes, scale)
        for node, name in sites.caches.items():
            if self._is_static("kv", node) and self._is_measured("kv", node, name):
                self._cache(node, self._scale(name))
        for node, block in sites.attentions.items():
            if self._is_static("attention", node) and self._is_measured("attention", node, block):
                self._attention(node, block)
        for node, name in sites.experts.items():
            if self._is_measured("moe", node, name):
                self._experts(node, name)

    def _is_static(self, kind: str, node: fx.Node) -> bool:
        if self.config.dynamic_quantization:
            reason = "It needs a scale that holds from step to step, and scales are dynamic."
            keep_high_precision(self.report, kind, node, reason)
        return not self.config.dynamic_quantization

    def _is_measured(self, kind: str, node: fx.Node, name: str) -> bool:
        """Unless the config allows it, a missing measurement is an error once it is looked up."""
        if self.measured is None or not self._skips_unmeasured:
            return True
        if self.measured.has_attention(name) if kind == "attention" else name in self.measured:
            return True
        keep_high_precision(self.report, kind, node, "It has no measurements.")
        return False

    def _static(self, amax: Any) -> Any:
        return scales.activation_scale(amax, self.config, self.chip).tolist()

    def _scale(self, name: str) -> Any:
        """The static scale of a module's input, or ``None`` if scales are dynamic."""
        if self.config.dynamic_quantization:
            return None
        return self._static(self.measured.amax(name) if self.measured else 0.0)

    def _constant(self, values: float | Sequence[float], device: torch.device) -> fx.Node:
        role = Scale(tuple(values) if isinstance(values, Sequence) else values, device)
        sizes = (len(values),) if isinstance(values, Sequence) else ()
        return add_input(self.graph, "fp8_input", role, Spec(sizes, torch.float32, device))

    def _input_scale(self, b: Builder, x: fx.Node, scale: float | None) -> fx.Node:
        if scale is None:
            return dynamic_scale(b, x, self.config, self.chip)
        return self._constant(scale, spec(x).device)

    def _weight(self, node: fx.Node, name: str, scale_method: str) -> list[fx.Node]:
        """The data and the scale of a weight's copy, which is made now to learn their shapes."""
        stored = stored_weight(node)
        assert stored, "only a layer whose weight is a parameter is a site"
        is_only = len(self._weights[name]) == 1
        copy = WeightCopy(facts.argument_of(stored[0]), name, stored[1], scale_method, is_only)
        tensors = Fp8Weight(copy, self.config, self.chip)(self.args)
        return [
            add_input(self.graph, "fp8_input", QuantizedWeight(copy, half), Spec.of(tensor))
            for half, tensor in zip(HALVES, tensors, strict=True)
        ]

    def _linears(self, nodes: list[fx.Node], scale: float | None) -> None:
        b, x, method = Builder(nodes[0]), operand(nodes[0]), self.config.scale_method
        biases = [operand(node, 2) if node.args[2] else None for node in nodes]
        if any(bias and bias.op != "placeholder" for bias in biases[1:]):
            for node in nodes:  # a computed bias may not exist yet where the first layer runs
                self._linears([node], scale)
            return
        pairs = [self._weight(operand(node, 1), origin(node).module, method) for node in nodes]
        weights, weight_scales = map(list, zip(*pairs, strict=True))
        x_scale = self._input_scale(b, x, scale)
        fused = Fp8Projections(x, weights, biases, weight_scales, x_scale, self.limit)
        merged = fused.emit(b, tuple(map(spec, nodes)))
        for index, node in enumerate(nodes):
            node.replace_all_uses_with(b.call(operator.getitem, merged, index, like=spec(node)))

    def _cast(self, b: Builder, x: fx.Node, scale: fx.Node) -> fx.Node:
        return Quantize(x, scale, self.limit).emit(b, spec(x).like(dtype=FP8))

    def _cache(self, node: fx.Node, value: float) -> None:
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

    def _attention(self, node: fx.Node, block: str) -> None:
        b, attention = Builder(node), Attention.of(node)
        values = self._static(self.measured.attention(block) if self.measured else [0.0] * 4)
        held = []
        for position, x in enumerate((attention.k, attention.v), 1):
            scale = facts.role(Dequantize.of(x).scale) if is_op(x, gaudi.dequantize) else None
            if isinstance(scale, Scale):  # an fp8 cache is read as it is
                held.append(Dequantize.of(x).data)
                values[position] = scale.values
            else:
                held.append(self._cast(b, x, self._constant(values[position], spec(x).device)))
        four = self._constant(values, spec(node).device)
        replace(attention, k=held[0], v=held[1], fp8_scales=four, fp8_limit=self.limit).store(node)

    def _experts(self, node: fx.Node, name: str) -> None:
        b, moe, config = Builder(node), Moe.of(node), self.config
        # Gaudi's static forms take one scale per weight, and its dynamic form one per channel.
        # The clamped SwiGLU has only the static form.
        is_static = not config.dynamic_quantization
        if moe.activation == CLAMPED_SWIGLU and config.method.per_channel and is_static:
            config = replace(config, scale_method="maxabs_pow2")
        hidden_scale = None
        if is_static and not config.method.per_channel:
            peaks = self._hidden_peaks(name, shape(moe.down)[0])
            hidden_scale = self._constant(self._static(peaks), spec(moe.x).device)
        (gate_up, gate_up_scale), (down, down_scale) = (
            self._weight(weight, name, config.scale_method) for weight in (moe.gate_up, moe.down)
        )
        x_scale = self._input_scale(b, moe.x, self._scale(name))
        stored = Fp8Moe.like(replace(moe, gate_up=gate_up, down=down), gate_up_scale, down_scale)
        fused = replace(stored, x_scale=x_scale, hidden_scale=hidden_scale, fp8_limit=self.limit)
        node.replace_all_uses_with(fused.emit(b, spec(node)))

    def _hidden_peaks(self, name: str, count: int) -> list[float]:
        if self.measured is None:
            return [0.0] * count
        peaks = [self.measured.amax(name, "outputs", expert + 1) for expert in range(count)]
        if idle := [expert for expert, peak in enumerate(peaks) if peak == 0]:
            warn_once(
                f"no token reached experts {idle} of {name} while measuring, so they get the "
                "widest range of the block's other experts",
                key="unmeasured experts",
            )
        return [peak or max(peaks) for peak in peaks]
