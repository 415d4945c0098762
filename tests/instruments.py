"""Changes that tests and benchmarks make to the compiler. ``patch`` is the ``setattr`` to use."""

import dataclasses
import math

from gaudi_compile.compat import compiler_probe
from gaudi_compile.ir import spec
from gaudi_compile.ir.check import MalformedGraph, check
from gaudi_compile.ir.nodes import is_mutation, is_tensor
from gaudi_compile.ir.plan import exact_symbols
from gaudi_compile.passes import pipeline, stages
from gaudi_compile.passes.pad import interpreter
from gaudi_compile.passes.pad.context import highest
from gaudi_compile.passes.slabs import is_finite
from gaudi_compile.targets import cpu


def plain_cpu(patch=setattr):
    """The CPU target runs the plain op bodies, as it does where there is no C++ compiler."""
    patch(cpu, "cpu_target", lambda: cpu.CpuTarget(generates_code=False))
    patch(compiler_probe, "start", lambda: None)


def poison_padding(patch=setattr):
    """All padding is filled with NaN and huge integers after every op. Results must not move."""
    visit = interpreter.visit

    def visit_and_poison(context, node, unpadded):
        visit(context, node, unpadded)
        is_written = any(is_mutation(user) and user.args[0] is node for user in node.users)
        if is_tensor(node) and not (is_finite(node) or is_mutation(node) or is_written):
            dtype = spec(node).dtype
            poison = math.nan if dtype.is_floating_point or dtype.is_complex else highest(dtype)
            context.tensors[node] = context.filled(node, poison)

    patch(interpreter, "visit", visit_and_poison)


def check_each_pass(patch=setattr):
    patch(pipeline, "PASSES", list(map(_checked, pipeline.PASSES)))


def _checked(step):
    def run(stage):
        result = step.run(stage)
        if step.gives:
            setattr(stage, step.gives, result)
        try:
            _check(stage)
        except MalformedGraph as fault:
            raise MalformedGraph(f"after {step.name}, {fault}") from None
        return result

    return dataclasses.replace(step, run=run)


def _check(stage):
    """Before ``functionalize`` and after ``lower``, a graph is in torch's form and not in ours."""
    if isinstance(stage, stages.Capturing) and hasattr(stage, "captured"):
        if stage.captured.calling.results:
            check(stage.captured.graph, stage.captured.calling.symbols)
    elif isinstance(stage, stages.Planning):
        offsets = [group.offset for group in stage.groups]
        chosen = exact_symbols(stage.groups, stage.extents)
        check(stage.graph, [*stage.equal.values, *chosen, *offsets])
    elif isinstance(stage, stages.Specialising):
        check(stage.padded.graph, ())
    elif isinstance(stage, stages.Outlining):
        work = [node for node in stage.graph.nodes if node.op == "call_function"]
        outlined = [node for region in stage.regions for node in region.nodes]
        if sorted(outlined) != work:
            raise MalformedGraph("the regions do not hold each node once")
