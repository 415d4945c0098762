"""A plan: one rewritten graph, the calls that it is valid for, and its programs by bucket."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat import tracing
from gaudi_compile.ir import Size, outputs, shape
from gaudi_compile.ir.nodes import sizes_in
from gaudi_compile.ir.results import Captured, Output, Result, Value, View
from gaudi_compile.ir.spec import evaluator, is_symbolic
from gaudi_compile.ops import gaudi
from gaudi_compile.options import Options
from gaudi_compile.passes.pad import Axes, pad
from gaudi_compile.passes.pipeline import rewrite
from gaudi_compile.passes.unify import Equalities
from gaudi_compile.report import GraphReport
from gaudi_compile.runtime import results
from gaudi_compile.runtime.buckets import batch_ladder, length_ladder
from gaudi_compile.runtime.extents import visible_columns
from gaudi_compile.runtime.program import Program, program_for
from gaudi_compile.runtime.sizes import Formulas, Values
from gaudi_compile.runtime.slabs import Lengths, OpenSlabs
from gaudi_compile.targets import Target


@dataclass(frozen=True)
class _Bucket:
    program: Program
    true_sizes: Any  # from the symbols' values to the program's last input
    input_shapes: list[list[int]]
    output_factors: list[list[list[int]]]


class Plan:
    def __init__(
        self,
        captured: Captured,
        symbol_values: Sequence[int],
        options: Options,
        target: Target,
        exact_sizes: bool = False,
    ) -> None:
        self.captured, self.options, self.target = captured, options, target
        self.exact_sizes = exact_sizes
        self.report = GraphReport()
        self._lengths, self._batches = length_ladder(options), batch_ladder(options)

        symbols = list(captured.symbols)
        equal = Equalities(dict(zip(symbols, symbol_values, strict=True)))
        if exact_sizes:
            equal.pin(symbols)
        self.rewritten = rewrite(captured, equal, self._lengths(1), self.report)
        self._differences = evaluator(symbols, [old - new for old, new in equal.pairs])

        graph, groups, extents = self.rewritten.graph, self.rewritten.groups, self.rewritten.extents
        exact = [group.capacity for group in groups] + [extent.symbol for extent in extents]
        self._symbols = [*symbols, *exact, *(g.offset for g in groups if is_symbolic(g.offset))]
        self.axes = Axes(graph, exact)
        self._batch_symbols = {
            symbol
            for node in captured.graph.find_nodes(op="placeholder")
            if len(shape(node)) > 1 and is_symbolic(first := equal.resolve(shape(node)[0]))
            for symbol in first.free_symbols
        }
        self._ladders = [self._ladder(atom) for atom in self.axes.atoms]
        self._atoms = evaluator(self._symbols, self.axes.atoms)
        self._before = Formulas(symbols, self._sizes_known_before())
        self._buckets: dict[tuple[int, ...], _Bucket] = {}
        self._read_signature(graph)

    def _ladder(self, size: Size) -> Any:
        if not self.axes.is_padded(size):
            return int
        return self._batches if size.free_symbols <= self._batch_symbols else self._lengths

    def _sizes_known_before(self) -> Iterator[Size]:
        for group in self.rewritten.groups:
            yield from (group.past, group.total, group.dropped, *self.axes.factors(group.batch))
            yield group.batch
        for extent in self.rewritten.extents:
            yield extent.limit
            yield from (size for node in extent.probe.nodes for size in sizes_in(node))
        for result in self.captured.results:
            yield from _sizes_in_result(result)

    def _read_signature(self, graph: fx.Graph) -> None:
        """Where each of the program's inputs comes from, and where each output goes."""
        placeholders = graph.find_nodes(op="placeholder")
        caches = [cache for group in self.rewritten.groups for cache in group.caches]
        slabs = {cache.slab: index - len(caches) for index, cache in enumerate(caches)}
        self._sources = [slabs[n] if n in slabs else n.meta["input"] for n in placeholders]
        self._placed = [
            (position, node)
            for position, node in enumerate(placeholders)
            if node not in slabs and not node.meta["is_weight"]
        ]
        self._written = [
            p for p, node in self._placed if node.meta["input"] in self.captured.writes
        ]
        self._outputs = [(index, node) for index, node in enumerate(outputs(graph)) if node]
        self._output_count = len(outputs(graph))
        computed = {index for index, _ in self._outputs}
        self._orders = {
            result.index: result.order
            for result in map(_base_result, self.captured.results)
            if isinstance(result, Output) and result.order and result.index in computed
        }

    def holds_for(self, symbol_values: Sequence[int]) -> bool:
        return not any(self._differences(*symbol_values))

    def __call__(self, args: Sequence[Any], symbol_values: Sequence[int]) -> list[Any]:
        """Raises ``Unsupported``, before anything has run, if the graph cannot be padded."""
        groups, known = self.rewritten.groups, self._before(symbol_values)
        args = [*args, *self.captured.constants]
        opened = [self._open(group, args, known) for group in groups]
        values = [
            *symbol_values,
            *(slabs.capacity for slabs in opened),
            *self._extents(args, known),
        ]
        values += [slabs.offset for slabs in opened if is_symbolic(slabs.group.offset)]
        atoms = self._atoms(*values)
        key = tuple([ladder(size) for ladder, size in zip(self._ladders, atoms, strict=True)])
        bucket = self._buckets.get(key) or self._build(key)

        for slabs in opened:
            args += slabs.slabs
        inputs = [args[source] for source in self._sources]
        for (position, _), sizes in zip(self._placed, bucket.input_shapes, strict=True):
            inputs[position] = results.padded(inputs[position], sizes)
        true_sizes = bucket.true_sizes(*values)
        inputs.append(torch.tensor(true_sizes, dtype=torch.int64, device=self.target.device))
        computed = bucket.program(inputs)
        for position in self._written:
            if inputs[position] is not args[self._sources[position]]:  # it was not contiguous
                args[self._sources[position]].copy_(inputs[position])

        true = Values(zip(self.axes.atoms, atoms, strict=True))
        tensors: list[Any] = [None] * self._output_count
        for (index, node), tensor, physical in zip(
            self._outputs, computed, bucket.output_factors, strict=True
        ):
            tensors[index] = results.unpadded(tensor, self._factors(node, true), physical)
        for index, order in self._orders.items():
            tensors[index] = results.with_stride_order(tensors[index], order)
        for slabs in opened:
            for cache, view in zip(slabs.group.caches, slabs.close(), strict=True):
                tensors[cache.output] = view
        return results.assemble(self.captured.results, args, tensors, known)

    def _open(self, group: Any, args: Sequence[Any], known: Values) -> OpenSlabs:
        lengths = Lengths(
            *(known[s] for s in (group.batch, group.past, group.total, group.dropped))
        )
        batch = 1
        for factor in self.axes.factors(group.batch):
            batch *= self._ladder(factor)(known[factor])
        return OpenSlabs(group, args, lengths, batch, self._lengths, self.options.max_length)

    def _extents(self, args: Sequence[Any], known: Values) -> list[int]:
        extents = self.rewritten.extents
        if not extents:
            return []
        columns = visible_columns(extents, args, known)
        limits = [self._ladder(extent.limit)(known[extent.limit]) for extent in extents]
        return [min(self._lengths(n), limit) for n, limit in zip(columns, limits, strict=True)]

    def _factors(self, node: fx.Node, sizes: Values) -> list[list[int]]:
        return [[sizes[factor] for factor in self.axes.factors(size)] for size in shape(node)]

    def _build(self, key: tuple[int, ...]) -> _Bucket:
        with tracing.compiling():
            if key not in self._buckets:
                sizes = Values(zip(self.axes.atoms, key, strict=True))
                padded = pad(self.rewritten.graph, self.axes, sizes, self.target.device)
                by_layer = self.options.regional
                if by_layer is None:
                    by_layer = self.target.prefers_layers(self._is_decode())
                self._buckets[key] = _Bucket(
                    program_for(padded.graph, self.target, by_layer),
                    evaluator(self._symbols, padded.values),
                    [
                        [torch.Size(f).numel() for f in self._factors(n, sizes)]
                        for _, n in self._placed
                    ],
                    [self._factors(node, sizes) for _, node in self._outputs],
                )
        return self._buckets[key]

    def _is_decode(self) -> bool:
        nodes = self.rewritten.graph.find_nodes(op="call_function", target=gaudi.attention.default)
        return any(shape(node)[2] == 1 for node in nodes)


def _base_result(result: Result) -> Result:
    return _base_result(result.base) if isinstance(result, View) else result


def _sizes_in_result(result: Result) -> list[Any]:
    found: list[Any] = []
    if isinstance(result, View):
        fx.node.map_aggregate((result.args, result.kwargs), found.append)  # type: ignore[arg-type]
        return found + _sizes_in_result(result.base)
    return [result.value] if isinstance(result, Value) else []
