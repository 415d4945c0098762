"""Quantizes each site with the scales that a config and its measurements give."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from gaudi_compile.ir import facts, origin, shape
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ops import Moe
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.quant import scales
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.passes.dynamic import dynamic_scale
from gaudi_compile.quant.passes.emit import Emitter, InputScale
from gaudi_compile.quant.passes.sites import (
    Sites,
    keep_high_precision,
    own_tensors,
    stored_weight,
    usage_of,
)
from gaudi_compile.quant.roles import WeightCopy
from gaudi_compile.quant.selection import ATTENTION_PARTS, FUSED_ATTENTION, part_name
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
        self.args, self.chip, self.report = args, chip, report
        self.config, self.measured = config, measurements_of(config)
        self._skips_unmeasured = self.config.ignore_modules_wo_measures
        self._emit = Emitter(graph, scales.fp8_max(config, chip))

    def run(self, sites: Sites) -> None:
        names = sites.linears.values()
        if self.measured and (part := self.measured.part_left_out(names)):
            self._skips_unmeasured = True
            warn_once(
                f"{self.measured.source} was measured while {part} ran uncompiled, so that part "
                "stays in high precision; measure again to quantize it"
            )
        self._weights = sites.weights()
        # Layers that share an input have the same measured range.
        groups: dict[tuple[object, ...], list[fx.Node]] = defaultdict(list)
        for node, name in sites.linears.items():
            if self._is_measured("linear", node, name):
                config = self._config_at(node)
                scale = config.method if config.dynamic_quantization else self._scale(node)
                groups[operand(node), origin(node).layer, scale].append(node)
        for nodes in groups.values():
            self._emit.linears(nodes, self._scale(nodes[0]), self._weight)
        for node, name in sites.caches.items():
            if self._is_static("kv", node) and self._is_measured("kv", node, name):
                config = self.config.for_module(name, ATTENTION_PARTS["k_cache"])
                self._emit.cache(node, *self._static([self._amax(name)], config))
        for node, name in sites.pools.items():  # quant/pool_scales.py has decided; this says why
            _ = self._is_static("kv", node) and self._is_measured("kv", node, name)
        for node, block in sites.attentions.items():
            if self._is_static("attention", node) and self._is_measured("attention", node, block):
                name = part_name(block, FUSED_ATTENTION)
                config = self.config.for_module(name, ATTENTION_PARTS[FUSED_ATTENTION])
                peaks = self.measured.attention(block) if self.measured else [0.0] * 4
                self._emit.attention(node, self._static(peaks, config))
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

    def _config_at(self, node: fx.Node) -> QuantConfig:
        config = self.config.for_module(origin(node).module, origin(node).module_type)
        is_clamped = node.target is Moe.op and Moe.of(node).activation == CLAMPED_SWIGLU
        return config.with_single_scales() if is_clamped else config

    def _amax(self, name: str) -> float:
        return self.measured.amax(name) if self.measured else 0.0

    def _static(self, peaks: Sequence[float], config: QuantConfig) -> list[float]:
        return scales.activation_scale(peaks, config, self.chip).tolist()

    def _scale(self, node: fx.Node) -> InputScale:
        config = self.config.for_module(origin(node).module, origin(node).module_type)
        if config.dynamic_quantization:
            return functools.partial(dynamic_scale, config=config, chip=self.chip)
        return self._static([self._amax(origin(node).module)], config)[0]

    def _weight(self, node: fx.Node, weight: fx.Node) -> list[fx.Node]:
        """A copy is made now, to learn its shapes. A weight that was loaded this way needs none."""
        stored, name, config = stored_weight(weight), origin(node).module, self._config_at(node)
        assert stored, "only a layer whose weight is a parameter is a site"
        wanted = config.scale_method, scales.scale_chip(config, self.chip)
        is_made = usage_of(weight, self.args).made_by == wanted
        if is_made and (own := own_tensors(weight, name, self.args)):
            return self._emit.weight(*own)
        is_only = len(self._weights[name]) == 1
        index, method = facts.argument_of(stored[0]), config.scale_method
        copy = WeightCopy(index, name, stored[1], method, is_only)
        return self._emit.weight(copy, Fp8Weight(copy, self.config, self.chip)(self.args))

    def _experts(self, node: fx.Node, name: str) -> None:
        """Gaudi's static forms take one scale per weight, and its dynamic form one per channel."""
        config, count, hidden = self._config_at(node), shape(Moe.of(node).down)[0], []
        if not config.dynamic_quantization and not config.method.per_channel:
            peaks = self.measured.hidden_peaks(name, count) if self.measured else [0.0] * count
            hidden = self._static(peaks, self.config.for_module(name, origin(node).module_type))
        self._emit.experts(node, self._scale(node), hidden, self._weight)
