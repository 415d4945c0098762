"""Finds what fp8 can apply to, and asks the config whether it should."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, fx

from gaudi_compile.compat import module_paths
from gaudi_compile.ir import aten, facts, is_op, origin
from gaudi_compile.ir.nodes import (
    listed,
    operand,
    refusal,
)
from gaudi_compile.ops import Attention, Moe, PagedAttention, gaudi
from gaudi_compile.patterns.readers import pools_of
from gaudi_compile.quant.four_bit import FourBitTensor
from gaudi_compile.quant.roles import WeightCopy
from gaudi_compile.quant.selection import Decision, Selector, part_name
from gaudi_compile.quant.tensor import Fp8Tensor, Usage
from gaudi_compile.quant.weights import OwnWeight
from gaudi_compile.report import GraphReport
from gaudi_compile.report.events import warn_once

_OTHER_PRODUCTS = (aten.matmul, aten.einsum, aten.conv1d, aten.conv2d, aten.conv3d)


@dataclass
class Sites:
    """Nodes, each with the name that it has in configs and measurements."""

    linears: dict[fx.Node, str] = field(default_factory=dict)
    attentions: dict[fx.Node, str] = field(default_factory=dict)  # named by their block
    caches: dict[fx.Node, str] = field(default_factory=dict)
    experts: dict[fx.Node, str] = field(default_factory=dict)
    pools: dict[fx.Node, str] = field(default_factory=dict)  # the writes to a paged cache

    def weights(self) -> dict[str, list[int]]:
        """For each name, the inputs that are its weights."""
        uses = [(name, operand(node, 1)) for node, name in self.linears.items()]
        uses += [
            (name, each) for node, name in self.experts.items() for each in _expert_weights(node)
        ]
        found: dict[str, dict[int, None]] = {}
        for name, weight in uses:
            if stored := stored_weight(weight):
                found.setdefault(name, {})[facts.argument_of(stored[0])] = None
        return {name: list(indices) for name, indices in found.items()}


def stored_weight(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """``(parameter, transposed)`` if ``node`` is a parameter, perhaps with in and out swapped."""
    if is_op(node, aten.permute):
        *leading, last, first = listed(node, 1)
        is_swap = leading == sorted(leading) and last == first + 1 == len(leading) + 1
        return (operand(node), True) if is_swap and facts.is_weight(operand(node)) else None
    return (node, False) if facts.is_weight(node) else None


def usage_of(weight: fx.Node, args: Sequence[object]) -> Usage:
    """An empty one, unless the weight is a parameter that is held in fp8."""
    stored = stored_weight(weight)
    held = args[facts.argument_of(stored[0])] if stored else None
    return (held.usage if isinstance(held, Fp8Tensor) else None) or Usage()


def own_tensors(
    weight: fx.Node, module: str, args: Sequence[object]
) -> tuple[WeightCopy, tuple[Tensor, ...]] | None:
    """The data and scale of a weight that is held in fp8 just as the kernels take it."""
    stored = stored_weight(weight)
    if not stored or not isinstance(args[facts.argument_of(stored[0])], Fp8Tensor):
        return None
    copy = WeightCopy(facts.argument_of(stored[0]), module, stored[1], None, False)
    data, scale = OwnWeight(copy)(args)
    return (copy, (data, scale)) if data.is_contiguous() and scale.ndim < data.ndim else None


def _expert_weights(node: fx.Node) -> tuple[fx.Node, fx.Node]:
    return Moe.of(node).gate_up, Moe.of(node).down


def keep_high_precision(report: GraphReport, kind: str, node: fx.Node, reason: str) -> None:
    report.high_precision.append(refusal(kind, node, reason))


def find_sites(
    graph: fx.Graph, args: Sequence[object], selector: Selector, report: GraphReport
) -> Sites:
    sites, caches_seen, to_pools = Sites(), Counter[str](), set(pools_of(graph).values())
    selector.expect(origin(node).module for node in graph.nodes)

    def consider(
        kind: str, found: dict[fx.Node, str], node: fx.Node, name: str, *tests: Decision
    ) -> None:
        failed = [test for test in tests if not test]
        if failed:
            keep_high_precision(report, kind, node, str(failed[0].reason))
        else:
            found[node] = name

    for node in graph.nodes:
        name, kind = origin(node).module, origin(node).module_type
        if is_op(node, aten.linear):
            tests = selector.module(name, kind), _is_no_router(node)
            consider(
                "linear", sites.linears, node, name, *tests, _are_stored(args, operand(node, 1))
            )
        elif is_op(node, gaudi.attention, gaudi.paged_attention):
            tests = selector.attention(name), has_fp8_kernel(node)
            consider("attention", sites.attentions, node, name, *tests)
        elif is_op(node, gaudi.kv_append) or node in to_pools:
            part = ("k_cache", "v_cache")[caches_seen[name] % 2]  # keys are appended first
            caches_seen[name] += 1
            found = sites.pools if node in to_pools else sites.caches
            consider("kv", found, node, part_name(name, part), selector.part(name, part))
        elif is_op(node, gaudi.moe):
            tests = selector.experts(name, kind), _are_stored(args, *_expert_weights(node))
            consider("moe", sites.experts, node, name, *tests)
        elif is_op(node, *_OTHER_PRODUCTS):
            reason = "It is not part of a linear layer, fused attention or fused experts."
            keep_high_precision(report, "matmul", node, reason)
        elif is_op(node, aten.index_copy) and operand(node).op == "placeholder":
            selector.part(name, "k_cache"), selector.part(name, "v_cache")
            keep_high_precision(report, "kv", node, "The caller allocated this cache.")
    if selector.unmatched():  # an entry may be meant for another graph, such as an encoder's
        for name, kind in module_paths.all_modules():
            selector.module(name, kind)
    if report.graph_break is None and (unmatched := selector.unmatched()):
        warn_once(f"in the fp8 config, nothing in the model matches the {', '.join(unmatched)}")
    return sites


def _are_stored(args: Sequence[object], *weights: fx.Node) -> Decision:
    for stored in map(stored_weight, weights):
        if not stored:
            return Decision("Its weight is computed in the graph, and is not a parameter.")
        if isinstance(args[facts.argument_of(stored[0])], FourBitTensor):
            return Decision("Its weight is held in four bits, and fp8 would double that.")
    return Decision()


def _is_no_router(node: fx.Node) -> Decision:
    """Routers multiply by a parameter too, but an error there changes which experts run."""
    users = list(node.users)
    for _ in range(_ROUTER_DEPTH):
        if any(is_op(user, aten.topk) for user in users):
            return Decision("It is a router, where rounding would change the choice of experts.")
        passed = (user for user in users if not is_op(user, aten.linear, gaudi.rms_norm, gaudi.moe))
        users = list({later for user in passed for later in user.users})
    return Decision()


_ROUTER_DEPTH = 6


def has_fp8_kernel(node: fx.Node) -> Decision:
    attention = (PagedAttention if is_op(node, PagedAttention.op) else Attention).of(node)
    if attention.softcap is not None:
        return Decision("It has a soft cap, which Gaudi's fp8 attention lacks.")
    if attention.k is attention.v:
        return Decision(
            "It reads a latent cache through absorbed projections, with no measured range."
        )
    if isinstance(attention, PagedAttention) and not (attention.k_scale and attention.v_scale):
        return Decision("It reads a paged cache that is not in fp8.")
    return Decision()
