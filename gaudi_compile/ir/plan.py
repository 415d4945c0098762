"""A captured graph and a plan. Both are plain data: no closures, and no argument of any call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
from torch import Tensor, fx

from gaudi_compile.ir import facts
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.results import Result
from gaudi_compile.ir.roles import Role, Slab
from gaudi_compile.ir.spec import Size, is_symbolic
from gaudi_compile.report import GraphReport


@dataclass(frozen=True)
class Calling:
    """How Dynamo calls a graph, and what it expects back. No pass changes this."""

    argument_count: int
    # Where each symbol's value is read: an argument's axis, or with None the argument itself.
    symbols: Mapping[sympy.Symbol, tuple[int, int | None]]
    constants: Sequence[Tensor]  # they follow the arguments
    results: Sequence[Result]
    writes: Sequence[int]  # the arguments that are written to
    trained: Sequence[int] | None = None  # those that need gradients, if autograd records the call
    tracked_results: Sequence[int] = ()  # the places of those that then require gradients


@dataclass(frozen=True)
class Captured:
    """Dynamo's graph in our form, without mutations."""

    graph: fx.Graph
    calling: Calling
    write_steps: Sequence[int]  # the nodes of Dynamo's graph that write


@dataclass(frozen=True)
class CacheGroup:
    """KV caches whose lengths always agree, so that their slabs share a capacity and an offset."""

    batch: Size
    past: Size
    total: Size
    dropped: Size  # rows at the front that the caller does not get back
    capacity: sympy.Symbol
    offset: Size  # the slab's row at which the cache starts
    slabs: list[Slab]
    is_cross: bool = False  # later steps take it as a `CrossCache`, so it needs no room to grow


@dataclass(frozen=True)
class Extent:
    """How much of a cache that the caller allocated is read.

    ``symbol`` must cover the last column that any of the probe's outputs exposes.
    """

    symbol: sympy.Symbol
    limit: Size
    probe: fx.Graph


@dataclass(frozen=True, eq=False)
class Plan:
    """A fused graph whose sizes are still symbols, with all that is needed to run it."""

    graph: fx.Graph
    calling: Calling
    equalities: Sequence[tuple[Size, Size]]  # the plan holds for the calls in which these do
    axes: Axes
    batch_symbols: frozenset[sympy.Symbol]  # the other symbols are lengths
    rows_are_independent: bool  # so that a part of the batch can run by itself
    groups: Sequence[CacheGroup]
    extents: Sequence[Extent]
    is_decode: bool
    a_weight: int | None  # an argument by which to tell one model from another
    findings: GraphReport  # what the passes rewrote and refused
    requirements: fx.Graph | None  # which raises for inputs that the traced code would refuse
    is_tower: bool  # so that its batch is of images, and its lengths are in patches
    # If it is for one height and width of a picture: whether others are likely.
    sides_will_vary: bool | None
    # The atoms that take another size's bucket, plus a number.
    ties: Mapping[Size, tuple[Size, int]]
    # The atoms that are the longest of some packed segments, each with the segments' total.
    segments: Mapping[Size, Size]
    joint: fx.Graph | None = None  # the graph with its backward pass, if it needs one

    @property
    def slabs(self) -> list[Slab]:
        return [slab for group in self.groups for slab in group.slabs]

    @property
    def input_roles(self) -> list[Role]:
        """Those of the graph's inputs, and of the caches that fill its slabs."""
        pasts = [slab.past for slab in self.slabs if slab.past]
        return [*map(facts.role, inputs(self.graph)), *pasts]

    @property
    def output_roles(self) -> list[Role]:
        """Those of the graph's outputs, and then of its slabs' views."""
        views = [slab.returned for slab in self.slabs]
        return [*facts.output_roles(self.graph.output_node()), *views]

    @property
    def symbols(self) -> list[sympy.Symbol]:
        """The call's own symbols, then capacities and extents, and last the slabs' offsets."""
        offsets = [group.offset for group in self.groups if is_symbolic(group.offset)]
        return [*self.calling.symbols, *exact_symbols(self.groups, self.extents), *offsets]


def exact_symbols(groups: Sequence[CacheGroup], extents: Sequence[Extent]) -> list[sympy.Symbol]:
    """The sizes that the runtime chooses from the buckets, and that therefore need no padding."""
    return [*(group.capacity for group in groups), *(extent.symbol for extent in extents)]
