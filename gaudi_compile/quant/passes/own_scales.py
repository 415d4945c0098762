"""With no config: quantizes each site for which the checkpoint has static scales."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import fx

from gaudi_compile.ir import aten, is_op, origin, shape
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ops import Attention, KvAppend, Moe, PagedAttention
from gaudi_compile.quant.passes.emit import Emitter
from gaudi_compile.quant.passes.sites import (
    has_fp8_kernel,
    keep_high_precision,
    own_tensors,
    usage_of,
)
from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.quant.tensor import Usage
from gaudi_compile.report import GraphReport

_OF_PROBABILITIES = 2.0**-4  # which are at most 1; every chip applies it at no cost


def use_own_scales(graph: fx.Graph, args: Sequence[object], chip: str, report: GraphReport) -> None:
    emit = Emitter(graph, FP8_MAX[chip])
    usage = functools.partial(usage_of, args=args)

    def has_scales(kind: str, node: fx.Node, *weights: fx.Node) -> bool:
        if not usage(weights[0]).inputs:
            return False
        if not all(own_tensors(weight, "", args) for weight in weights):
            reason = "The kernel takes no scales for blocks, so its input is not rounded."
            keep_high_precision(report, kind, node, reason)
            return False
        return True

    def weight_inputs(node: fx.Node, weight: fx.Node) -> list[fx.Node]:
        own = own_tensors(weight, origin(node).module, args)
        assert own
        return emit.weight(*own)

    groups: dict[tuple[fx.Node, str, float], list[fx.Node]] = defaultdict(list)
    blocks: dict[str, Usage] = {}
    for node in [node for node in graph.nodes if is_op(node, aten.linear)]:
        own = usage(operand(node, 1))
        if all(own.attention[1:]):
            blocks[origin(node).module.rpartition(".")[0]] = own
        if has_scales("linear", node, operand(node, 1)):
            groups[operand(node), origin(node).layer, max(own.inputs)].append(node)
    for (*_, scale), nodes in groups.items():
        emit.linears(nodes, scale, weight_inputs)
    _attention(emit, blocks, report)
    for node in Moe.find(graph):
        moe = Moe.of(node)
        if has_scales("moe", node, moe.gate_up, moe.down):
            owns = [own_tensors(weight, "", args) for weight in (moe.gate_up, moe.down)]
            hidden = usage(moe.down).inputs
            hidden *= shape(moe.down)[0] if len(hidden) == 1 else 1
            is_static = all(own and own[1][1].ndim == 1 for own in owns)
            emit.experts(node, max(usage(moe.gate_up).inputs), hidden * is_static, weight_inputs)


def _attention(emit: Emitter, blocks: dict[str, Usage], report: GraphReport) -> None:
    seen = Counter[str]()
    for node in KvAppend.find(emit.graph):
        if own := blocks.get(block := origin(node).module):
            scale = own.attention[1 + seen[block] % 2]  # keys are appended first
            assert scale
            emit.cache(node, scale)
            seen[block] += 1
    for node in [*Attention.find(emit.graph), *PagedAttention.find(emit.graph)]:
        if own := blocks.get(origin(node).module):
            known, decision = [scale for scale in own.attention if scale], has_fp8_kernel(node)
            if len(known) == 3 and decision:
                emit.attention(node, [*known, _OF_PROBABILITIES])
            else:
                reason = decision.reason or "The checkpoint has no scale for its queries."
                keep_high_precision(report, "attention", node, reason)
