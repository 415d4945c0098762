"""The order of all passes, from Dynamo's graph to what a target compiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import fx

from gaudi_compile.compat.composites import spell_out
from gaudi_compile.compat.tracing import trace_symbolic
from gaudi_compile.distributed.collectives import read_collectives
from gaudi_compile.errors import StockStep, Unsupported
from gaudi_compile.ir import facts, shape, spec
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.graphs import copy_of, drop_unused_inputs, inputs
from gaudi_compile.ir.nodes import blamed
from gaudi_compile.ir.plan import Captured
from gaudi_compile.passes.absorb import absorb_latent_projections
from gaudi_compile.passes.canonicalize import canonicalize
from gaudi_compile.passes.capture import (
    note_training,
    read,
    refuse_odd_inputs,
    refuse_unknown_sizes,
)
from gaudi_compile.passes.causal_masks import split_causal_masks
from gaudi_compile.passes.check_indices import check_indices
from gaudi_compile.passes.decompose import decompose
from gaudi_compile.passes.functionalize import functionalize
from gaudi_compile.passes.fuse import fuse
from gaudi_compile.passes.join import join
from gaudi_compile.passes.layered_capture import read_by_kind
from gaudi_compile.passes.lower import lower
from gaudi_compile.passes.merge import merge_projections
from gaudi_compile.passes.outline import outline
from gaudi_compile.passes.ownership import merge_and_own_results, name_each_result
from gaudi_compile.passes.pad import pad
from gaudi_compile.passes.paging import is_paged, page_attention
from gaudi_compile.passes.pictures import pin_picture_sides
from gaudi_compile.passes.requirements import take_out_requirements
from gaudi_compile.passes.slabs import place_in_slabs
from gaudi_compile.passes.split import split
from gaudi_compile.passes.stages import (
    Capturing,
    Lowering,
    Outlining,
    Planning,
    Reading,
    Specialising,
)
from gaudi_compile.passes.states import mark_states
from gaudi_compile.passes.training.differentiate import differentiate
from gaudi_compile.passes.training.dropouts import seed_dropouts
from gaudi_compile.passes.training.losses import fuse_losses
from gaudi_compile.passes.training.tracking import drop_anchors, keep_stops
from gaudi_compile.passes.trim import trim_static_caches
from gaudi_compile.passes.unify import Equalities, resolve_sizes, unify
from gaudi_compile.passes.write_back import write_back, written_in_place
from gaudi_compile.quant.passes import apply_fp8, expand_packed, refuse_writes_to_fp8
from gaudi_compile.quant.passes.layouts import keep_linears_in_fp8, lay_out_experts

Stage = TypeVar("Stage")


@dataclass(frozen=True)
class Pass(Generic[Stage]):
    stage: type[Stage]
    name: str
    run: Callable[[Stage], object]
    gives: str | None = None  # the stage's field that takes the result
    applies: Callable[[Stage], bool] = lambda _: True


def _read_layers(s: Capturing) -> object:
    def read_part(
        module: fx.GraphModule, args: Sequence[object], floats: Mapping[int, float]
    ) -> Captured:
        return run(Reading(module, args, floats, s.is_training)).captured

    return read_by_kind(s.module, s.args, s.floats, read_part)


def _training(s: Capturing | Planning) -> bool:
    return s.is_training


def _inference(s: Planning) -> bool:
    return not s.is_training


def _pin_written_sizes(s: Planning) -> None:
    if not is_paged(s.graph):
        s.equal.pin(size for node in written_in_place(s.graph) for size in shape(node))


def _fp8(s: Planning) -> None:
    apply_fp8(s.graph, s.args, s.quant_config, s.fp8_chip, s.findings)


def _pad(s: Specialising) -> object:
    if s.plan.joint:
        padded = pad(s.plan.joint, s.plan.axes, s.buckets, s.device)
        if padded.unpadded:  # autograd can take that op between two pieces of the graph
            steps = [step for op in padded.unpadded for step in blamed(op.node)]
            raise Unsupported(padded.unpadded[0].reason, steps)
        return padded
    if not is_paged(s.plan.graph):
        return pad(s.plan.graph, s.plan.axes, s.buckets, s.device)
    symbols = {atom: s.buckets[atom] for atom in s.plan.axes.atoms if atom.is_Symbol}
    graph, equal = copy_of(s.plan.graph), Equalities(symbols)
    equal.pin(symbols)
    resolve_sizes(graph, equal)
    return pad(graph, Axes.of(graph), {}, s.device)


def _state_known_values(s: Specialising) -> None:
    for node in inputs(s.padded.graph):
        facts.result_specs.set(node, replace(spec(node), known_value=s.known.get(facts.role(node))))


def _join(s: Specialising) -> None:
    if s.joint and s.padded.unpadded:
        raise StockStep(f"an op runs by itself between programs: {s.padded.unpadded[0].reason}")
    if s.joint:
        join(s.padded.graph, s.joint)


def _own_results(s: Lowering) -> None:
    merge_and_own_results(s.module.graph)
    s.module.recompile()


PASSES: list[Pass[Any]] = [
    Pass(Capturing, "admit", lambda s: refuse_odd_inputs(s.module, s.args)),
    Pass(Capturing, "layers", _read_layers, "captured"),
    Pass(Reading, "retrace", lambda s: trace_symbolic(s.module, s.floats), "traced"),
    Pass(Reading, "spell_out", lambda s: spell_out(s.traced.graph)),
    Pass(Reading, "decompose", lambda s: decompose(s.traced)),
    Pass(Reading, "read", lambda s: read(s.module, s.traced, s.args, s.is_training), "captured"),
    Pass(Capturing, "admit_sizes", lambda s: refuse_unknown_sizes(s.captured)),
    Pass(
        Capturing, "training", lambda s: note_training(s.captured, s.module), "captured", _training
    ),
    Pass(Capturing, "collectives", lambda s: read_collectives(s.captured.graph)),
    Pass(Capturing, "functionalize", lambda s: functionalize(s.captured), "captured"),
    Pass(Capturing, "anchors", lambda s: drop_anchors(s.captured.graph, s.args), applies=_training),
    Pass(Capturing, "admit_writes", lambda s: refuse_writes_to_fp8(s.captured, s.args)),
    #
    Pass(Planning, "stops", lambda s: keep_stops(s.graph, s.trained or ()), applies=_training),
    Pass(Planning, "canonicalize", lambda s: canonicalize(s.graph)),
    Pass(Planning, "pin", _pin_written_sizes),
    Pass(Planning, "pin_sides", lambda s: pin_picture_sides(s.graph, s.equal), "sides_will_vary"),
    Pass(Planning, "unify", lambda s: unify(s.graph, s.equal)),
    # Again, since equal sizes show more that does nothing.
    Pass(Planning, "canonicalize", lambda s: canonicalize(s.graph)),
    Pass(Planning, "requirements", lambda s: take_out_requirements(s.graph), "requirements"),
    Pass(Planning, "fuse", lambda s: fuse(s.graph, s.findings, s.is_training)),
    Pass(Planning, "dropouts", lambda s: seed_dropouts(s.graph), applies=_training),
    Pass(Planning, "losses", lambda s: fuse_losses(s.graph), applies=_training),
    Pass(Planning, "page", lambda s: page_attention(s.graph, s.findings)),
    Pass(
        Planning,
        "trim",
        lambda s: trim_static_caches(s.graph, s.first_bucket, s.findings),
        "extents",
        _inference,
    ),
    # After trim, which must see the projection.
    Pass(
        Planning,
        "absorb",
        lambda s: absorb_latent_projections(s.graph, s.findings),
        applies=_inference,
    ),
    Pass(Planning, "split_masks", lambda s: split_causal_masks(s.graph, s.is_training)),
    Pass(Planning, "fp8", _fp8, applies=_inference),
    Pass(
        Planning,
        "unpack",
        lambda s: expand_packed(s.graph, s.args, s.quant_config, s.fp8_chip),
        applies=_training,
    ),
    Pass(
        Planning,
        "stored_fp8",
        lambda s: keep_linears_in_fp8(s.graph, s.args),
        applies=lambda s: s.multiplies_stored_fp8 and not s.is_training,
    ),
    Pass(
        Planning,
        "lay_out",
        lambda s: lay_out_experts(s.graph, s.dense_experts_for),
        applies=_inference,
    ),
    Pass(Planning, "merge", lambda s: merge_projections(s.graph), applies=_inference),
    Pass(
        Planning,
        "check_indices",
        lambda s: check_indices(s.graph),
        applies=lambda s: s.needs_index_checks,
    ),
    Pass(Planning, "slabs", lambda s: place_in_slabs(s.graph), "groups"),
    Pass(Planning, "states", lambda s: mark_states(s.graph), applies=_inference),
    Pass(Planning, "write_back", lambda s: write_back(s.graph)),
    Pass(Planning, "drop_inputs", lambda s: drop_unused_inputs(s.graph)),
    Pass(
        Planning,
        "differentiate",
        lambda s: differentiate(s.graph, s.trained or (), s.findings),
        "joint",
        _training,
    ),
    Pass(Planning, "merge", lambda s: merge_projections(s.joint), applies=_training),
    #
    Pass(Specialising, "pad", _pad, "padded"),
    Pass(Specialising, "known_values", _state_known_values),
    Pass(Specialising, "join", _join),
    Pass(Specialising, "name_results", lambda s: name_each_result(s.padded.graph)),
    Pass(Specialising, "split", lambda s: split(s.padded), "parts"),
    #
    Pass(Outlining, "outline", lambda s: outline(s.graph, s.by_layer), "regions"),
    #
    Pass(Lowering, "lower", lambda s: lower(s.region, s.lowerings, s.plain), "module"),
    Pass(Lowering, "own_results", _own_results),
]


def run(stage: Stage, after_pass: Callable[[str], None] = lambda name: None) -> Stage:
    """Run the passes of one stage, and return it."""
    for each in PASSES:
        if isinstance(stage, each.stage) and each.applies(stage):
            result = each.run(stage)
            if each.gives:
                setattr(stage, each.gives, result)
            after_pass(each.name)
    return stage
