"""The passes that run once per graph, in order. Padding and outlining follow, once per bucket."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from gaudi_compile.ir import shape
from gaudi_compile.ir.results import Captured
from gaudi_compile.passes.absorb import absorb_latent_projections
from gaudi_compile.passes.canonicalize import canonicalize
from gaudi_compile.passes.fuse import fuse
from gaudi_compile.passes.slabs import Group, place_in_slabs
from gaudi_compile.passes.trim import Extent, trim_static_caches
from gaudi_compile.passes.unify import Equalities, unify
from gaudi_compile.passes.write_back import write_back
from gaudi_compile.report import GraphReport


@dataclass(frozen=True)
class Rewritten:
    """A fused graph, still with symbolic sizes. An output that is a slab's view is ``None``."""

    graph: fx.Graph
    groups: list[Group]
    extents: list[Extent]


def rewrite(
    captured: Captured, equal: Equalities, first_bucket: int, report: GraphReport
) -> Rewritten:
    """``equal`` gains every equality of sizes that the result relies on."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(captured.graph, {}))
    inputs = {node.meta["input"]: node for node in graph.find_nodes(op="placeholder")}
    written = [inputs[index] for index in captured.writes]
    # A tensor that the caller allocated and we write to cannot be padded.
    equal.pin(size for node in written for size in shape(node))

    canonicalize(graph)
    unify(graph, equal)
    canonicalize(graph)  # sizes now known to be equal show more that does nothing
    fuse(graph, report)
    extents = trim_static_caches(graph, first_bucket)
    absorb_latent_projections(graph)  # after trimming, which must see the projection
    groups = place_in_slabs(graph, len(graph.output_node().args[0]) - len(written))  # type: ignore[arg-type]
    write_back(graph, written + [cache.slab for group in groups for cache in group.caches])
    for node in graph.find_nodes(op="placeholder"):
        if not node.users:
            graph.erase_node(node)
    return Rewritten(graph, groups, extents)
