"""``verify=True``: checks each call against plain PyTorch, and says where they first part."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from gaudi_compile.compiler.program import compiled_region
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ir import origin, outputs
from gaudi_compile.ir.evaluate import evaluate
from gaudi_compile.ir.graphs import copy_of
from gaudi_compile.ir.nodes import is_mutation, is_random, is_tensor, op_name, op_of
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import BODIES, AttentionBackward, AttentionForward
from gaudi_compile.options import Options
from gaudi_compile.passes.outline import Region
from gaudi_compile.quant.release import ReleasedWeight
from gaudi_compile.runtime.runner import PlanRunner
from gaudi_compile.runtime.tool import PlanCall, Tool
from gaudi_compile.targets import Target
from gaudi_compile.targets.compare import disagreement
from gaudi_compile.targets.launcher import Run
from gaudi_compile.targets.plain import PLAIN_LOWERINGS

# The passes after which a graph can still be run as it is, at true sizes.
_RUNNABLE_STAGES = ("canonicalize", "fuse", "trim", "absorb")


class Diverged(GaudiCompileError):
    """The compiled code and plain PyTorch disagree."""

    def __init__(self, stage: str, module: str, detail: str) -> None:
        where = f" in {module}" if module else ""
        super().__init__(f"verify: results first diverge at {stage}{where}: {detail}")
        self.stage, self.module = stage, module


def _with_checked_ops(run: Run, graph: fx.Graph, target: Target) -> Run:
    """Before ``run``, compare the target's form of each fused op with its body."""
    # What a kernel keeps for its own backward op has no plain form to compare with.
    fused = BODIES.keys() - {AttentionForward.op, AttentionBackward.op}
    regions = {node: Region.of([node]) for node in graph.nodes if node.target in fused}
    for node, region in regions.items():
        if not is_tensor(node):  # only tensors leave a region
            regions[node] = Region.of([*region.nodes, *sorted(node.users)])
    kernels = {node: compiled_region(region, target) for node, region in regions.items()}
    written = {node.args[0] for node in graph.nodes if is_mutation(node)}

    def checked(inputs: list[Tensor]) -> list[Tensor]:
        pairs = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        values = {node: tensor.clone() if node in written else tensor for node, tensor in pairs}
        for node in graph.nodes:
            region = regions.get(node)
            for step in region.nodes if region else [node]:
                if step.op == "call_function" and step not in values:
                    args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
                    values[step] = PLAIN_LOWERINGS.get(step.target, op_of(step))(*args, **kwargs)
            if region is None:
                continue
            # At once, since a later node may write to what this one has read.
            sources = [
                values[n] if n.op == "placeholder" else values[n].contiguous()
                for n in region.inputs
            ]
            is_fp8 = any(
                source.dtype.itemsize == 1 and source.is_floating_point() for source in sources
            )
            for ours, output in zip(kernels[node].run(*sources), region.outputs, strict=True):
                if detail := disagreement(ours, values[output], coarse=is_fp8):
                    raise Diverged(f"the {op_name(node)} kernel", origin(node).module, detail)
        return run(inputs)

    return checked


class Verifier(Tool):
    def __init__(self, options: Options) -> None:
        self._quantizes = bool(options.quant_config and options.quant_config.mode == "quantize")
        self._stages: dict[str, fx.Graph] = {}

    def after_pass(self, name: str, graph: fx.Graph) -> None:
        if name == "capture" or name in _RUNNABLE_STAGES:
            self._stages[name] = copy_of(graph)

    def around_program(self, run: Run, static: fx.Graph, target: Target) -> Run:
        return _with_checked_ops(run, static, target)

    def around_call(self, call: PlanCall, runner: PlanRunner, original: fx.GraphModule) -> PlanCall:
        if self._quantizes or any(map(is_random, runner.plan.graph.nodes)):
            return call  # its results are meant to differ
        return functools.partial(self._call_and_compare, call, runner.plan, original)

    def _call_and_compare(
        self,
        call: PlanCall,
        plan: Plan,
        original: fx.GraphModule,
        args: Sequence[Any],
        sizes: Sequence[int],
    ) -> Sequence[object]:
        """Run a plan, and the original graph on copies of what it writes to."""
        if any(isinstance(arg, ReleasedWeight) for arg in args):
            return call(args, sizes)
        writes = plan.calling.writes

        def copies() -> list[Any]:
            return [arg.clone() if i in writes else arg for i, arg in enumerate(args)]

        before, theirs = copies(), copies()
        expected = [*original(*theirs), *(theirs[index] for index in writes)]
        results = call(args, sizes)
        for ours, stock in zip([*results, *(args[i] for i in writes)], expected, strict=True):
            if detail := disagreement(ours, stock, coarse=_is_low_precision(args)):
                values = dict(zip(plan.calling.symbols, sizes, strict=True))
                for extent in plan.extents:
                    values[extent.symbol] = sympy.sympify(extent.limit).subs(values)
                stage, module = _blame(self._stages, [*before, *plan.calling.constants], values)
                raise Diverged(stage, module, detail)
        return results


def _is_low_precision(args: Sequence[Any]) -> bool:
    """Rounding then grows from layer to layer, and may even change the choice of an expert."""
    return any(
        isinstance(a, Tensor) and a.is_floating_point() and a.dtype.itemsize < 4 for a in args
    )


def _blame(
    stages: Mapping[str, fx.Graph], args: list[Any], sizes: Mapping[Any, Any]
) -> tuple[str, str]:
    """The first pass that changes the graph's results, and the first module that it changes."""
    coarse = _is_low_precision(args)

    def run(graph: fx.Graph) -> tuple[list[Any], dict[str, Tensor]]:
        values = evaluate(
            graph, args, lambda item: int(item.subs(sizes)) if is_symbolic(item) else item
        )
        # A module's result is its last tensor, and modules are listed in the order they finish.
        last: dict[str, Tensor] = {}
        for node, value in values.items():
            if node.op == "call_function" and isinstance(value, torch.Tensor):
                last.pop(origin(node).module, None)
                last[origin(node).module] = value.flatten()
        return [values[node] for node in outputs(graph)], last

    expected, by_module = run(stages["capture"])
    for name in _RUNNABLE_STAGES:
        results, ours = run(stages[name])
        if any(disagreement(a, b, coarse) for a, b in zip(results, expected, strict=False)):
            wrong = (
                module
                for module, value in ours.items()
                if module in by_module
                and value.shape == by_module[module].shape
                and disagreement(value, by_module[module], coarse)
            )
            return f"the {name} pass", next(wrong, "")
        by_module = ours
    return "a later step (merging, KV slabs, padding or code generation)", ""
