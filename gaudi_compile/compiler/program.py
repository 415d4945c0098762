"""A program: one static graph, compiled region by region."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.caches import CACHES
from gaudi_compile.compiler.disk.entries import kernel_for
from gaudi_compile.compiler.disk.folder import Folder
from gaudi_compile.ir import outputs
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.outline import Region, describe
from gaudi_compile.passes.stages import Outlining
from gaudi_compile.report import events
from gaudi_compile.targets import Kernel, Target


class Consumed(list[Tensor]):
    """Inputs that the caller gives up, so that each is freed after its last use."""


class _Compiled:
    def __init__(self, run: Kernel) -> None:
        self.run = run


# Keyed by what they compute, so that graphs and models share them, and freed with their last user.
_programs = CACHES.add("programs", weakref.WeakValueDictionary[object, "Program"]())
_regions = CACHES.add("regions", weakref.WeakValueDictionary[object, _Compiled]())


def program_for(
    graph: fx.Graph, target: Target, by_layer: bool, folder: Folder | None = None
) -> Program:
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    text = describe(graph.find_nodes(op="placeholder"), nodes, outputs(graph))
    key = (target, _torch_settings(), by_layer, text)
    program = _programs.get(key)
    if program is None:
        program = _programs[key] = Program(graph, target, by_layer, folder)
        events.program_built()
    return program


def _torch_settings() -> tuple[object, ...]:
    """What compiled code depends on, and a graph's text does not show."""
    return (
        torch.get_default_dtype(),  # the dtype of `integers / 3`
        torch.get_num_threads(),  # generated loops have a buffer for each thread
        torch.are_deterministic_algorithms_enabled(),
    )


def forget_programs() -> None:
    CACHES.clear("programs", "regions")


def compiled_region(region: Region, target: Target, folder: Folder | None = None) -> _Compiled:
    key = (target, _torch_settings(), region.text)
    compiled = _regions.get(key)
    if compiled is None:
        compiled = _regions[key] = _Compiled(kernel_for(folder, region, target, _torch_settings()))
    return compiled


class Program:
    def __init__(
        self, graph: fx.Graph, target: Target, by_layer: bool, folder: Folder | None
    ) -> None:
        regions = pipeline.run(Outlining(graph, by_layer)).regions
        placeholders = graph.find_nodes(op="placeholder")
        values = [*placeholders, *(node for region in regions for node in region.outputs)]
        slots = {node: slot for slot, node in enumerate(values)}
        self._results = [slots[node] for node in outputs(graph)]
        last_use = {slots[n]: index for index, region in enumerate(regions) for n in region.inputs}
        freed: list[list[int]] = [[] for _ in regions]
        for slot, index in last_use.items():
            if slot not in self._results:
                freed[index].append(slot)
        self._steps = [
            (compiled_region(region, target, folder), [slots[node] for node in region.inputs], dead)
            for region, dead in zip(regions, freed, strict=True)
        ]

        places = {n: i for i, n in enumerate(n for n in graph.nodes if n.op == "call_function")}
        self._places = [[places[node] for node in region.nodes] for region in regions]

    @property
    def unfused(self) -> dict[int, str]:
        """For each op that the target has failed to compile, by its place in the graph: why."""
        reasons = (getattr(compiled.run, "reason", None) for compiled, _, _ in self._steps)
        found = zip(self._places, reasons, strict=True)
        return {place: reason for places, reason in found if reason for place in places}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values: list[Any] = inputs if isinstance(inputs, Consumed) else list(inputs)
        for compiled, sources, dead in self._steps:
            values += compiled.run(*[values[slot] for slot in sources])
            for slot in dead:
                values[slot] = None
        return [values[slot] for slot in self._results]
