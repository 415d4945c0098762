"""Counts what a lowered program computes, moves and holds. It is a model, and measures nothing.

It takes the graph compiler to be ideal, so the counts are lower bounds. A view is free. A chain of
elementwise ops, with a reduction at its end, reads its inputs and writes its result once. Any other
op reads each of its inputs once and writes its results.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.distributed.rank import current_rank
from gaudi_compile.ir import aten, facts, is_op, origin, outputs
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import is_mutation, is_pointwise, is_view, op_name, op_of, specs
from gaudi_compile.ir.roles import IN_SLABS
from gaudi_compile.passes.outline import outline
from gaudi_compile.targets.base import ChipFigures, Target
from gaudi_compile.targets.hpu import work

_MOVES = (aten.clone, aten.cat, aten.stack, aten.constant_pad_nd, aten.repeat_interleave)
_FILLS = (
    aten.full, aten.zeros, aten.ones, aten.arange, aten.scalar_tensor, aten.new_zeros,
    aten.new_ones, aten.zeros_like, aten.ones_like, aten.full_like,
)  # fmt: skip
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.all, aten.cumsum)
_GATHERS = (aten.embedding, aten.index, aten.index_select, aten.gather)
_PRODUCTS = (aten.linear, aten.matmul, aten.mm, aten.bmm)
_MAYBE_VIEWS = (aten.reshape, aten.contiguous, aten.to, aten.flatten)


@dataclass(frozen=True)
class Work:
    flops: float = 0.0  # on the matrix engine, outside fp8
    fp8_flops: float = 0.0
    bytes: float = 0.0  # read from and written to the device's memory
    network_bytes: float = 0.0  # sent by this rank

    def __add__(self, other: Work) -> Work:
        return Work(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __mul__(self, factor: float) -> Work:
        return Work(*(value * factor for value in vars(self).values()))

    def seconds_by_limit(self, chip: ChipFigures) -> dict[str, float]:
        return {
            "memory bandwidth": self.bytes / chip.bandwidth,
            "matrix compute": self.flops / chip.flops + self.fp8_flops / chip.fp8_flops,
            "the network": self.network_bytes / chip.network,
        }

    def seconds(self, chip: ChipFigures) -> float:
        """At the least, if the three overlap perfectly."""
        return max(self.seconds_by_limit(chip).values())


@dataclass(frozen=True)
class OpCost:
    node_name: str
    op: str
    module: str
    work: Work
    made: int  # the bytes of its results


@dataclass(frozen=True)
class RegionCost:
    ops: list[OpCost]
    peak: int  # of what it makes
    collectives: int


@dataclass(frozen=True)
class ProgramCost:
    ops: list[tuple[OpCost, int]]  # each with the number of times that it runs
    launches: int
    peak: int  # beyond the weights and the slabs

    @property
    def work(self) -> Work:
        return sum((op.work * runs for op, runs in self.ops), Work())


def program_cost(static: fx.Graph, target: Target, by_layer: bool) -> ProgramCost:
    """``by_layer`` says how the target compiles it. Equal layers are lowered once in any case."""
    regions = outline(static, by_layer=True)
    costs = {
        text: region_cost(target.lower(r).graph) for text, r in {r.text: r for r in regions}.items()
    }
    runs = Counter(region.text for region in regions)
    ops = [(op, runs[text]) for text, cost in costs.items() for op in cost.ops]
    collectives = sum(costs[region.text].collectives for region in regions)

    last_use = {node: index for index, region in enumerate(regions) for node in region.inputs}
    last_use |= dict.fromkeys(outputs(static), len(regions))
    given = [n for n in inputs(static) if not facts.is_weight(n)]
    given = [n for n in given if not isinstance(facts.role(n), IN_SLABS)]
    alive, peak = given, 0
    for index, region in enumerate(regions):
        alive = [node for node in alive if last_use.get(node, -1) >= index]
        held = sum(math.prod(s.shape) * s.dtype.itemsize for node in alive for s in specs(node))
        peak = max(peak, held + costs[region.text].peak)
        alive += [node for node in region.outputs if not is_mutation(node)]
    return ProgramCost(ops, (len(regions) if by_layer else 1) + collectives, peak)


def region_cost(lowered: fx.Graph) -> RegionCost:
    return _Count(lowered).cost()


def _tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _bytes(node: fx.Node) -> int:
    """An axis that is broadcast is read once."""
    return sum(
        math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        * x.dtype.itemsize
        for x in _tensors(node)
    )


def _is_view(node: fx.Node) -> bool:
    if is_op(node, *_MAYBE_VIEWS):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        return storage_id(op_of(node)(*args, **kwargs)) == storage_id(tree_leaves(args)[0])
    return is_view(node) or node.target is operator.getitem or op_name(node) == "wait_tensor"


class _Count:
    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = [node for node in graph.nodes if node.op == "call_function"]
        self._results = outputs(graph)
        self._base: dict[fx.Node, fx.Node] = {}  # the node whose memory each one shows
        self._readers: dict[fx.Node, list[fx.Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            is_alias = node.op == "call_function" and _is_view(node)
            self._base[node] = self._base[node.all_input_nodes[0]] if is_alias else node
            for source in () if is_alias else node.all_input_nodes:
                self._readers[self._base[source]].append(node)
            if is_mutation(node):
                self._base[node] = self._base[node.all_input_nodes[0]]
        self._leaves: dict[fx.Node, set[fx.Node]] = {}

    def _is_elementwise(self, node: fx.Node) -> bool:
        if node.op != "call_function" or is_mutation(node):
            return False
        return is_pointwise(node) or is_op(node, *_MOVES, *_FILLS, *_MAYBE_VIEWS)

    def _is_in_memory(self, node: fx.Node) -> bool:
        """Whether its result is written out, and not merged into the ops that read it."""
        merging = (self._is_elementwise(n) or is_op(n, *_REDUCTIONS) for n in self._readers[node])
        return not self._is_elementwise(node) or not all(merging)

    def _read_by(self, node: fx.Node) -> set[fx.Node]:
        """The tensors in memory that a node reads, directly or through ops that merge into it."""
        if node not in self._leaves:
            found: set[fx.Node] = set()
            for source in [] if is_op(node, *_FILLS) else node.all_input_nodes:
                base = self._base[source]
                found |= {source} if self._is_in_memory(base) else self._read_by(base)
            self._leaves[node] = found
        return self._leaves[node]

    def _bytes_read(self, node: fx.Node) -> float:
        sources, first = self._read_by(node), node.all_input_nodes[:1]
        if is_op(node, *_GATHERS) or is_mutation(node):  # only some rows of the first
            rows = _bytes(node) if not is_mutation(node) else 0
            return rows + sum(map(_bytes, sources - set(first)))
        experts = set(work.expert_weights(node))
        by_base = Counter[fx.Node]()
        for source in sources - experts:
            by_base[self._base[source]] += _bytes(source)
        share = work.share_of_experts_read(node) if experts else 0
        dense = sum(min(count, _bytes(base)) for base, count in by_base.items())
        return dense + share * sum(map(_bytes, experts))

    def _work(self, node: fx.Node) -> Work:
        written = _bytes(node.all_input_nodes[-1]) if is_mutation(node) else _bytes(node)
        moved, namespace = self._bytes_read(node) + written, getattr(node.target, "namespace", "")
        if "c10d" in namespace:
            ranks = rank.world_size if (rank := current_rank()) else 1
            passes = 2 if op_name(node) == "all_reduce" else 1
            return Work(bytes=moved, network_bytes=passes * written * (ranks - 1) / ranks)
        if namespace == "hpu":
            operations = work.operations(node)
            is_fp8 = work.is_in_fp8(node)
            return Work(operations * (not is_fp8), operations * is_fp8, moved)
        depth = _tensors(node.all_input_nodes[0])[0].shape[-1] if is_op(node, *_PRODUCTS) else 0
        return Work(2.0 * depth * sum(map(torch.numel, _tensors(node))), bytes=moved)

    def cost(self) -> RegionCost:
        run = [
            n
            for n in self._nodes
            if is_mutation(n) or (self._base[n] is n and self._is_in_memory(n))
        ]
        made = {node: 0 if is_mutation(node) else _bytes(node) for node in run}
        last_use = {self._base[x]: node for node in run for x in self._read_by(node)}
        for result in self._results:
            last_use.pop(self._base[result], None)
        freed = Counter[fx.Node]()
        for node, user in last_use.items():
            freed[user] += made.get(node, 0)
        held = peak = 0
        for node in run:
            held += made[node]
            peak, held = max(peak, held), held - freed[node]
        ops = [OpCost(n.name, _full_name(n), origin(n).module, self._work(n), made[n]) for n in run]
        return RegionCost(ops, peak, sum(bool(op.work.network_bytes) for op in ops))


def _full_name(node: fx.Node) -> str:
    return f"{getattr(node.target, 'namespace', '')}.{op_name(node)}"
