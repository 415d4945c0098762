"""What the passes of each stage work on. A field with ``init=False`` is filled in by a pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from gaudi_compile.ir import Size
from gaudi_compile.ir.plan import CacheGroup, Captured, Extent, Plan
from gaudi_compile.ir.roles import Role
from gaudi_compile.ir.spec import KnownValue
from gaudi_compile.passes.join import Joint
from gaudi_compile.passes.lower import Lowerings
from gaudi_compile.passes.outline import Region
from gaudi_compile.passes.pad import Padded
from gaudi_compile.passes.split import Part
from gaudi_compile.passes.unify import Equalities
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.report import GraphReport


@dataclass
class Capturing:
    """Once for each of Dynamo's graphs, and each set of values of its Python floats."""

    module: fx.GraphModule
    args: Sequence[object]
    floats: Mapping[int, float]  # the literal for each Python float that Dynamo passes as a tensor
    is_training: bool = False
    captured: Captured = field(init=False)


@dataclass
class Reading:
    """As a part of capturing, once for each kind of layer. ``module`` is then one such layer."""

    module: fx.GraphModule
    args: Sequence[object]
    floats: Mapping[int, float]
    is_training: bool
    traced: fx.GraphModule = field(init=False)
    captured: Captured = field(init=False)


@dataclass
class Planning:
    """Once for each set of equalities among a graph's sizes."""

    graph: fx.Graph
    args: Sequence[object]
    equal: Equalities  # gains every equality that the graph comes to rely on
    first_bucket: int
    quant_config: QuantConfig | None
    fp8_chip: str
    needs_index_checks: bool
    dense_experts_for: Collection[str]
    multiplies_stored_fp8: bool
    findings: GraphReport
    trained: Sequence[int] | None = None  # the arguments that need gradients
    joint: fx.Graph | None = field(init=False, default=None)
    sides_will_vary: bool | None = field(init=False, default=None)
    requirements: fx.Graph | None = field(init=False, default=None)
    extents: list[Extent] = field(init=False, default_factory=list)
    groups: list[CacheGroup] = field(init=False, default_factory=list)

    @property
    def is_training(self) -> bool:
        return self.trained is not None


@dataclass
class Specialising:
    """Once for each bucket."""

    plan: Plan
    buckets: Mapping[Size, int]  # for each of the plan's atoms
    device: torch.device
    known: Mapping[Role, KnownValue]  # the inputs whose values the program is compiled for
    joint: Joint | None = None  # of a step that feeds itself
    padded: Padded = field(init=False)
    parts: list[Part] = field(init=False)


@dataclass
class Outlining:
    """Once for each part of a static graph that has no program yet."""

    graph: fx.Graph
    by_layer: bool
    regions: list[Region] = field(init=False)


@dataclass
class Lowering:
    """Once for each region that has no compiled code yet."""

    region: Region
    lowerings: Lowerings
    plain: Collection[fx.Node] = ()  # fused ops that must run as their plain bodies
    module: fx.GraphModule = field(init=False)
