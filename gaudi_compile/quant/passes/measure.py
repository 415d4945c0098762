"""Adds the largest magnitude at each site to the graph's outputs.

They are ordinary reductions, so the padding pass keeps padding out of them.
"""

from __future__ import annotations

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, shape, spec
from gaudi_compile.ir.graphs import outputs_by_role, set_outputs
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ops import Attention, AttentionPeaks, KvAppend, Moe, MoePeaks
from gaudi_compile.quant.passes.sites import Sites
from gaudi_compile.quant.roles import Observation
from gaudi_compile.quant.selection import FUSED_ATTENTION, part_name


def insert_observers(graph: fx.Graph, sites: Sites, with_outputs: bool) -> None:
    results, weights = outputs_by_role(graph), sites.weights()

    def add(module: str, field: str, position: int, peak: fx.Node) -> None:
        own = tuple(weights.get(module, ()))
        results[Observation(len(results), module, field, position, own)] = peak

    def observe(site: fx.Node, module: str, field: str, *tensors: fx.Node) -> None:
        b = _after(site)
        for position, tensor in enumerate(tensors):
            magnitude = b.pointwise(aten.abs.default, tensor)
            peak = b.call(aten.amax.default, magnitude, [], like=spec(tensor).like(()))
            add(module, field, position, peak)

    for node, name in sites.linears.items():
        observe(node, name, "inputs", operand(node, 0))
        observe(node, name, "outputs", *[node][:with_outputs])
    for node, name in sites.caches.items():
        observe(node, name, "inputs", KvAppend.of(node).new)
    for node, name in sites.pools.items():
        observe(node, name, "inputs", operand(node, 3))
    for node, block in sites.attentions.items():
        a = Attention.of(node)
        peaks = AttentionPeaks(
            a.q, a.k, a.mask, a.scale, a.causal, a.softcap, a.sinks,
            window=a.window, bounds=a.bounds, longest=a.longest,
        )  # fmt: skip
        largest = peaks.emit(Builder(node), spec(a.q).like(shape(a.q)[:3], torch.float32))
        observe(node, part_name(block, FUSED_ATTENTION), "inputs", a.q, a.k, a.v)
        observe(node, part_name(block, FUSED_ATTENTION), "outputs", node, largest)
    for node, name in sites.experts.items():
        m = Moe.of(node)
        observe(node, name, "inputs", m.x)
        observe(node, name, "outputs", node)
        hidden = MoePeaks(m.x, m.ids, m.gate_up, m.gate_up_bias, *m.gating)
        like = spec(m.x).like(shape(m.gate_up)[:1], torch.float32)
        add(name, "outputs", 1, hidden.emit(Builder(node), like))
    set_outputs(graph, results)


def _after(site: fx.Node) -> Builder:
    """A builder whose nodes follow ``site`` and belong to its module."""
    marker = Builder(site).call(aten.alias.default, site, like=spec(site))
    site.append(marker)
    return Builder(marker)
