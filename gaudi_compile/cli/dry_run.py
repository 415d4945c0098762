"""A backend that plans, pads and lowers as the real one does, but compiles and runs no program.

Results come from the original graph. That saves generating code, and works on fake weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import fx

from gaudi_compile.backend import gaudi
from gaudi_compile.compat import fakes
from gaudi_compile.ir.plan import Plan
from gaudi_compile.options import Options
from gaudi_compile.passes.lower import Lowerings
from gaudi_compile.passes.outline import Region
from gaudi_compile.runtime.call import Call
from gaudi_compile.runtime.graph import CompiledGraph
from gaudi_compile.runtime.runner import PlanRunner
from gaudi_compile.runtime.tool import PlanCall, Tool
from gaudi_compile.runtime.training import TrainingRunner, backward_name
from gaudi_compile.targets import Capabilities, Kernel, KernelChoice, Target, target_for
from gaudi_compile.targets.cost import ProgramCost, program_cost
from gaudi_compile.targets.driver import Driver
from gaudi_compile.targets.launcher import Launcher
from gaudi_compile.tools import tools_for


@dataclass(frozen=True)
class _DryTarget:
    real: Target

    @property
    def device(self) -> torch.device:
        return self.real.device

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.real.capabilities, stock_compiler=None)

    @property
    def safe_ops(self) -> Lowerings:
        return self.real.safe_ops

    def choose_kernel(self, node: fx.Node) -> KernelChoice | None:
        return self.real.choose_kernel(node)

    def prefers_layers(self, is_decode: bool) -> bool:
        return True

    def seconds_to_compile(self, plan: Plan) -> float:
        return 0

    def lower(self, region: Region) -> fx.GraphModule:
        return self.real.lower(region)

    def compile(self, region: Region, lowered: fx.GraphModule | None = None) -> Kernel:
        if self.capabilities.reports_kernels:  # for the warnings of kernels that fail their check
            self.lower(region)
        return _never_run

    def lowering_depends_on(self, region: Region) -> None:
        return None

    def code_depends_on(self) -> str | None:
        return None

    def load(self, source: str) -> Kernel:
        raise NotImplementedError("it keeps no code")

    def launcher(self, options: Options, has_peers: bool) -> Launcher:
        return Launcher()

    def driver(self) -> Driver:
        return Driver()

    def faults(self) -> Mapping[str, str]:
        return self.real.faults()

    def adopt_faults(self, faults: Mapping[str, str]) -> bool:
        return self.real.adopt_faults(faults)


def _never_run(*inputs: torch.Tensor) -> NoReturn:
    raise AssertionError("a dry run has run a program")


def _dry_target(devices: Collection[torch.device], options: Options) -> Target:
    return _DryTarget(target_for(devices, options))


@dataclass(frozen=True)
class Priced:
    """One call of one graph, with what its program would cost."""

    runner: PlanRunner
    call: Call
    cost: ProgramCost
    backward: ProgramCost | None = None


_priced: ContextVar[list[Priced] | None] = ContextVar("priced", default=None)


@contextmanager
def pricing() -> Iterator[list[Priced]]:
    """Collect the calls that are made in the block."""
    calls: list[Priced] = []
    token = _priced.set(calls)
    try:
        yield calls
    finally:
        _priced.reset(token)


class _BuildOnly(Tool):
    def __init__(self, regional: bool | None) -> None:
        self._regional = regional
        self._costs: dict[str, Callable[[], ProgramCost]] = {}  # by bucket

    def program_built(self, plan: Plan, target: Target, bucket: str, static: fx.Graph) -> None:
        assert isinstance(target, _DryTarget)
        by_layer = (
            target.real.prefers_layers(plan.is_decode) if self._regional is None else self._regional
        )
        self._costs[bucket] = functools.cache(lambda: program_cost(static, target, by_layer))

    def around_call(self, call: PlanCall, runner: PlanRunner, original: fx.GraphModule) -> PlanCall:
        def build_and_run_original(
            args: Sequence[object], sizes: Sequence[int]
        ) -> Sequence[object]:
            prepared = fakes.suspended(runner.prepare)(args, sizes)  # building has fakes of its own
            names = [prepared.bucket.name]
            if isinstance(runner, TrainingRunner):
                fakes.suspended(runner.prepare_backward)(prepared)
                names.append(backward_name(names[0]))
            if (calls := _priced.get()) is not None:
                costs = (fakes.suspended(self._costs[name])() for name in names)
                calls.append(Priced(runner, prepared, *costs))
            # A tower's Python may read what is made without the weights, such as a mask.
            with fakes.mode_of(() if runner.plan.is_tower else args):
                return original(*args)

        return build_and_run_original


@functools.wraps(gaudi)  # the hooks in compat know our backend by its module's name
def backend(
    module: fx.GraphModule, example_inputs: Sequence[object], *, options: Mapping[str, Any]
) -> Callable[..., Sequence[object]]:
    parsed = Options.parse(options)
    tools = tools_for(replace(parsed, verify=False))
    tools.append(functools.partial(_BuildOnly, parsed.regional))
    return CompiledGraph(module, parsed, tools=tools, find_target=_dry_target).__call__
