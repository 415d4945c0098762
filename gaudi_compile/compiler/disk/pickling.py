"""Pickles graphs: as flat lists, with our facts about each node and none of torch's."""

from __future__ import annotations

import io
import operator
import pickle
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat.operators import OPS
from gaudi_compile.ir import facts


@dataclass(frozen=True)
class _At:
    place: int

    def __reduce__(self) -> tuple[object, ...]:
        return _At, (self.place,)


def dumps(value: object, change: Callable[[object], object] = lambda x: x) -> bytes:
    """Each object is stored as ``change`` gives it."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, x: object) -> Any:
            if type(x) is _At:  # most objects are
                return NotImplemented
            if isinstance(x, fx.Graph):
                return _graph, (_rows(x),)
            if isinstance(x, fx.Node):
                return _node, (x.graph, list(x.graph.nodes).index(x))
            if isinstance(x, OPS):
                return _op, (str(x),)
            if isinstance(x, FunctionType) and "<locals>" in x.__qualname__:
                name = f"torch.nn.functional:{x.__name__}"  # such as `max_pool2d`
                if getattr(torch.nn.functional, x.__name__, None) is x:
                    return pkgutil.resolve_name, (name,)
            if isinstance(x, torch.Tensor):
                raw = x.to("cpu", copy=True).reshape(-1).view(torch.uint8).numpy().tobytes()
                return _tensor, (raw, x.dtype, x.shape, x.device)
            changed = change(x)
            return (
                NotImplemented if changed is x else changed.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            )

    stream = io.BytesIO()
    Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def _rows(graph: fx.Graph) -> list[tuple[object, ...]]:
    places: dict[fx.Node, Any] = {node: _At(at) for at, node in enumerate(graph.nodes)}
    return [
        (
            node.op,
            node.target,
            _plain(fx.map_arg((node.args, node.kwargs), places.__getitem__)),
            node.name,
            {key: node.meta[key] for key in facts.KEYS if key in node.meta},
        )
        for node in graph.nodes
    ]


def _plain(given: tuple[tuple[object, ...], Mapping[str, object]]) -> object:
    """fx's own kind of dict is slow to pickle."""
    return given[0], dict(given[1])


def _graph(rows: Sequence[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for op, target, given, name, known in rows:
        args, kwargs = fx.node.map_aggregate(
            given, lambda x: nodes[x.place] if type(x) is _At else x
        )
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta = known
    return graph


def _node(graph: fx.Graph, place: int) -> fx.Node:
    return list(graph.nodes)[place]


def _op(name: str) -> object:
    return operator.attrgetter(name)(torch.ops)


def _tensor(
    raw: bytes, dtype: torch.dtype, shape: torch.Size, device: torch.device
) -> torch.Tensor:
    return torch.frombuffer(bytearray(raw), dtype=dtype).reshape(shape).to(device, copy=True)
