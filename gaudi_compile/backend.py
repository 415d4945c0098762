"""The Dynamo entry point. docs/architecture.md follows a graph from here to its programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import tracing
from gaudi_compile.options import Options
from gaudi_compile.runtime import stored_graphs
from gaudi_compile.runtime.graph import CompiledGraph
from gaudi_compile.tools import tools_for


def gaudi(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = Options.parse(options, mode)
    if not tracing.devices(module):  # a fragment that only does arithmetic on sizes
        return module.forward
    graph = CompiledGraph(module, parsed, example_inputs, tools=tools_for(parsed))
    stored_graphs.note(graph)
    return graph.__call__


gaudi.reset = CACHES.clear  # type: ignore[attr-defined]  # torch.compiler.reset() calls it
