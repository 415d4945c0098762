"""From Dynamo's graph to a plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from gaudi_compile.compat import tracing
from gaudi_compile.compiler.buckets import batch_symbols, image_symbols, length_ladder
from gaudi_compile.compiler.ties import tied_sizes
from gaudi_compile.ir import Size, facts, is_op, shape, spec
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.graphs import copy_of, inputs
from gaudi_compile.ir.plan import Captured, Plan, exact_symbols
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import RECURRENT, Attention, PagedAttention
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.count import count_rewrites
from gaudi_compile.passes.paging import is_paged
from gaudi_compile.passes.rows import rows_are_independent
from gaudi_compile.passes.stages import Capturing, Planning
from gaudi_compile.passes.unify import Equalities
from gaudi_compile.report import GraphReport
from gaudi_compile.targets import Capabilities


def capture(
    module: fx.GraphModule, args: Sequence[object], floats: Mapping[int, float]
) -> Captured:
    return pipeline.run(Capturing(module, args, floats, tracing.needs_gradients(module))).captured


def make_plan(
    captured: Captured,
    args: Sequence[object],
    symbol_values: Sequence[int],
    options: Options,
    target: Capabilities,
    findings: GraphReport,
    after_pass: Callable[[str, fx.Graph], None],
    is_tower: bool = False,
) -> Plan:
    """A plan for this call, and for all others whose sizes are equal where this call's are.

    Unless ``findings.bucketed``, it is for this call's sizes alone.
    """
    calling, graph = captured.calling, copy_of(captured.graph)
    equal = Equalities(dict(zip(calling.symbols, symbol_values, strict=True)))
    if not findings.bucketed:
        equal.pin(calling.symbols)
    stage = Planning(
        graph,
        [*args, *calling.constants],
        equal,
        first_bucket=length_ladder(options)(1),
        quant_config=options.quant_config,
        fp8_chip=target.fp8_chip,
        needs_index_checks=target.needs_index_checks,
        dense_experts_for=target.dense_experts_for,
        multiplies_stored_fp8=target.multiplies_stored_fp8,
        findings=findings,
        trained=calling.trained,
    )
    after_pass("capture", graph)
    pipeline.run(stage, lambda name: after_pass(name, graph))
    findings.rewrites = count_rewrites(stage.joint or graph, stage.groups)
    given = inputs(captured.graph)
    shapes = [list(map(equal.resolve, _by_row(node))) for node in given]
    attended = [shape(node)[0] for node in Attention.find(graph)]
    batches = image_symbols(shapes, attended) if is_tower else batch_symbols(shapes)
    exact = calling.symbols if is_paged(graph) else exact_symbols(stage.groups, stage.extents)
    axes, segments = Axes.of(stage.joint or graph, exact), _segments(graph)
    segments = {longest: total for longest, total in segments.items() if longest not in axes.atoms}
    return Plan(
        graph=graph,
        calling=calling,
        equalities=equal.pairs,
        axes=replace(axes, atoms=[*axes.atoms, *segments]),
        batch_symbols=batches,
        rows_are_independent=rows_are_independent(graph, batches),
        groups=stage.groups,
        extents=stage.extents,
        is_decode=_takes_one_token(graph) and not stage.joint,
        a_weight=next(map(facts.argument_of, filter(facts.is_weight, given)), None),
        findings=findings,
        requirements=stage.requirements,
        is_tower=is_tower,
        sides_will_vary=stage.sides_will_vary,
        ties=tied_sizes(graph, axes),
        segments=segments,
        joint=stage.joint,
    )


def _by_row(node: fx.Node) -> Sequence[Size]:
    """Positions on several axes come as ``[axes, batch, length]``."""
    sizes, is_integer = shape(node), spec(node).dtype == torch.int64
    return sizes[1:] if is_integer and len(sizes) == 3 and sizes[0] in (1, 3, 4) else sizes


def _segments(graph: fx.Graph) -> dict[Size, Size]:
    calls = [Attention.of(node) for node in Attention.find(graph)]
    return {call.longest: shape(call.k)[2] for call in calls if is_symbolic(call.longest)}


def _takes_one_token(graph: fx.Graph) -> bool:
    lengths = [shape(node.args[0])[1] for node in graph.nodes if is_op(node, *RECURRENT)]
    lengths += [shape(node)[2] for node in Attention.find(graph)]
    return 1 in lengths or bool(PagedAttention.find(graph))
