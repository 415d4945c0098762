"""How a call's arguments become a program's inputs, and its outputs the graph's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from gaudi_compile.ir import outputs, shape
from gaudi_compile.ir.results import Captured, Output, Result, View
from gaudi_compile.passes.pad import Axes
from gaudi_compile.passes.pipeline import Rewritten
from gaudi_compile.runtime import results
from gaudi_compile.runtime.sizes import Values


@dataclass(frozen=True)
class Shapes:
    """The physical shapes of one bucket: of the inputs that are placed, and of the outputs."""

    inputs: list[list[int]]
    output_factors: list[list[list[int]]]


class Signature:
    """The slabs follow all other arguments."""

    def __init__(self, captured: Captured, rewritten: Rewritten, axes: Axes) -> None:
        self._axes, graph = axes, rewritten.graph
        placeholders = graph.find_nodes(op="placeholder")
        caches = [cache for group in rewritten.groups for cache in group.caches]
        slabs = {cache.slab: index - len(caches) for index, cache in enumerate(caches)}
        self._sources = [slabs[n] if n in slabs else n.meta["input"] for n in placeholders]
        self._placed = {
            position: node
            for position, node in enumerate(placeholders)
            if node not in slabs and not node.meta["is_weight"]
        }
        self.written = [
            p for p, node in self._placed.items() if node.meta["input"] in captured.writes
        ]
        self.slabs = [position for position, node in enumerate(placeholders) if node in slabs]
        # Inputs whose values differ from call to call and which the program only reads.
        self.varying = [*(p for p in self._placed if p not in self.written), len(placeholders)]

        self._outputs = {index: node for index, node in enumerate(outputs(graph)) if node}
        self._output_count = len(outputs(graph))
        self._orders = {
            result.index: result.order
            for result in map(_base, captured.results)
            if isinstance(result, Output) and result.order and result.index in self._outputs
        }

    def _factors(self, node: fx.Node, sizes: Values) -> list[list[int]]:
        return [[sizes[factor] for factor in self._axes.factors(size)] for size in shape(node)]

    def shapes(self, buckets: Values) -> Shapes:
        inputs = [list(map(math.prod, self._factors(n, buckets))) for n in self._placed.values()]
        return Shapes(inputs, [self._factors(node, buckets) for node in self._outputs.values()])

    def inputs(self, args: Sequence[Any], shapes: Shapes) -> list[Tensor]:
        inputs = [args[source] for source in self._sources]
        for position, sizes in zip(self._placed, shapes.inputs, strict=True):
            inputs[position] = results.padded(inputs[position], sizes)
        return inputs

    def store_writes(self, args: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        for position in self.written:
            if inputs[position] is not args[self._sources[position]]:  # it was not contiguous
                args[self._sources[position]].copy_(inputs[position])

    def outputs(self, computed: Sequence[Tensor], shapes: Shapes, true: Values) -> list[Any]:
        """The graph's outputs at their true sizes, with ``None`` for each slab's view."""
        tensors: list[Any] = [None] * self._output_count
        for (index, node), tensor, physical in zip(
            self._outputs.items(), computed, shapes.output_factors, strict=True
        ):
            tensors[index] = results.unpadded(tensor, self._factors(node, true), physical)
        for index, order in self._orders.items():
            tensors[index] = results.with_stride_order(tensors[index], order)
        return tensors


def _base(result: Result) -> Result:
    return _base(result.base) if isinstance(result, View) else result
