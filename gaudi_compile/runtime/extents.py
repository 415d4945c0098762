"""Finds how much of a preallocated cache a step can see: the step's one host read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Size, outputs
from gaudi_compile.passes.trim import Extent


def visible_columns(
    extents: Sequence[Extent], args: Sequence[Any], value: Callable[[Size], Any]
) -> list[int]:
    """For each extent, one more than the last column that its masks expose."""
    ends = [
        torch.stack([_end(mask) for mask in _evaluate(extent.probe, args, value)]).amax()
        for extent in extents
    ]
    return torch.stack(ends).tolist()


def _end(mask: torch.Tensor) -> torch.Tensor:
    exposed = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
    columns = torch.arange(1, mask.shape[-1] + 1, device=mask.device)
    return (exposed * columns).amax()


def _evaluate(graph: fx.Graph, args: Sequence[Any], value: Callable[[Size], Any]) -> list[Any]:
    """Run a few nodes eagerly, at their true sizes."""
    tensors: dict[fx.Node, Any] = {}

    def load(item: Any) -> Any:
        return tensors[item] if isinstance(item, fx.Node) else value(item)

    for node in graph.nodes:
        if node.op == "placeholder":
            tensors[node] = args[node.meta["input"]]
        elif node.op == "call_function":
            call: Any = fx.node.map_aggregate((node.args, node.kwargs), load)
            tensors[node] = node.target(*call[0], **call[1])
    return [tensors[node] for node in outputs(graph)]
