"""What Dynamo calls in place of a graph: finds or makes a plan, or else falls back."""

from __future__ import annotations

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat import autocast, dynamo_nodes, frames, pullback, tracing
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.compat.traced_frame import TracedFrame, traced_frame
from gaudi_compile.compiler.cut import talks
from gaudi_compile.compiler.disk import entries
from gaudi_compile.compiler.plans import capture, make_plan
from gaudi_compile.distributed import dtensor, peers
from gaudi_compile.errors import ConfigError, GaudiCompileError, NeedsEagerDraws, Unsupported
from gaudi_compile.ir import facts
from gaudi_compile.ir.graphs import inputs, new_values
from gaudi_compile.ir.nodes import is_random
from gaudi_compile.ir.plan import Captured, Plan
from gaudi_compile.options import Options
from gaudi_compile.passes.capture import odd_input, origin_of
from gaudi_compile.passes.entrywise_vmap import without_entrywise_vmaps
from gaudi_compile.passes.selections import without_selections
from gaudi_compile.passes.write_back import is_cache
from gaudi_compile.quant import ranges
from gaudi_compile.report import GraphReport, Refusal, events
from gaudi_compile.report.notes import GraphNotes
from gaudi_compile.runtime import fallback, requests, retraces
from gaudi_compile.runtime.plan_buckets import Setting
from gaudi_compile.runtime.runner import PlanRunner
from gaudi_compile.runtime.tool import PlanCall, Tool
from gaudi_compile.runtime.training import TrainingRunner
from gaudi_compile.targets import Target, target_for

MOST_PLANS = 32
MOST_EXACT_PLANS = 4  # each is compiled for one shape only
_PER_SIZE = "a graph is compiled anew for each size"
_PER_PICTURE = (
    "a graph that convolves a picture and attends to it gets a program for each height and width; "
    "keep to a few sizes"
)
_NOT_THE_USERS = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<",
)
_piece_numbers = itertools.count()


class Version:
    """The graph for one set of values of its Python floats, with its plans."""

    def __init__(self, captured: Captured) -> None:
        self.captured, self.writes = captured, captured.calling.writes
        self.plans: list[tuple[PlanRunner, PlanCall]] = []  # each call has the tools around it
        self.can_be_padded = True
        given = map(facts.argument_of, inputs(captured.graph))
        count = captured.calling.argument_count
        self._unwritten = [index for index in given if index not in self.writes and index < count]
        self._drops = any(map(is_random, captured.graph.nodes))
        self.has_static_cache = any(itertools.starmap(is_cache, new_values(captured.graph).items()))

    def __getstate__(self) -> dict[str, object]:
        return {"digest": self.digest, **vars(self), "plans": [], "can_be_padded": True}

    @functools.cached_property
    def digest(self) -> str:
        return entries.digest_of(self.captured)

    def symbol_values(self, args: Sequence[Any]) -> list[int]:
        sources = self.captured.calling.symbols.values()
        return [args[index] if axis is None else args[index].shape[axis] for index, axis in sources]

    def run(self, call: PlanCall, args: Sequence[object], values: list[int]) -> Sequence[object]:
        is_training = self.captured.calling.trained is not None
        if is_training and self._drops and pullback.is_reentrant_checkpoint_replaying():
            reason = "a reentrant checkpoint around it must find its dropout masks again"
            raise NeedsEagerDraws(reason, is_lasting=False)
        if is_training or not (torch.is_grad_enabled() or autocast.is_on()):
            return call(args, values)
        with torch.no_grad(), autocast.off():  # both are already part of the graph
            return call(args, values)

    def writes_to_an_alias(self, args: Sequence[Any]) -> bool:
        written = {storage_id(args[index]) for index in self.writes}
        others = (storage_id(args[index]) for index in self._unwritten)
        return len(written) < len(self.writes) or not written.isdisjoint(others)


def _first_line(module: fx.GraphModule) -> str:
    """A line of the user's code for the whole graph: for one of torch's own layers, the call."""
    work = [node for node in module.graph.nodes if node.op != "placeholder"]
    tracked = [n for n in work if any(x.grad_fn is not None for x in dynamo_nodes.tensors(n))]
    lines = (origin_of(node).source for node in [*tracked, *work])
    callers = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    found = (line for line in itertools.chain(lines, callers) if line)
    return next((line for line in found if not line.startswith(_NOT_THE_USERS)), "")


@dataclass(frozen=True)
class Traced:
    """What is known of a graph of Dynamo's only while it is being handed over."""

    source: str  # a line of the user's code
    graph_break: str | None
    devices: Collection[torch.device]
    floats: Sequence[int]  # the inputs that stand for Python floats
    wants_static_sizes: bool
    inputs: retraces.Inputs
    frame: TracedFrame | None

    @classmethod
    def of(cls, module: fx.GraphModule, is_piece: bool) -> Traced:
        return cls(
            "" if is_piece else _first_line(module),
            tracing.graph_break(module),
            tracing.devices(module),
            tracing.float_inputs(module),
            not is_piece and tracing.wants_static_sizes(),
            retraces.Inputs.of(module),
            None if is_piece else traced_frame(module),
        )


class CompiledGraph:
    """All work waits for the first call, where Dynamo's trace is over and errors reach the user.

    Only a graph that is plainly the stock compiler's is handed to it at once, with Dynamo's
    ``example_inputs``. A piece of a graph that was cut is given the whole one's ``notes``.
    """

    _tools: Sequence[Callable[[], Tool]]
    _find_target: Callable[[Collection[torch.device], Options], Target]
    _not_ours: str | None

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        example_inputs: Sequence[object] | None = None,
        notes: GraphNotes | None = None,
        *,
        tools: Sequence[Callable[[], Tool]] = (),
        find_target: Callable[[Collection[torch.device], Options], Target] = target_for,
    ) -> None:
        is_piece = notes is not None
        if not is_piece:
            tracing.note_inputs(module)
        place = (tracing.traced_function(module), tracing.modules_of_frame())
        self._start(Traced.of(module, is_piece), options, place, notes)
        self.module, self._tools, self._find_target = module, tools, find_target
        self._not_ours = None if is_piece else self._why_not_ours()
        self._may_be_shared = peers.are_running() and not self._not_ours and not is_piece
        if not self._not_ours:
            self.module = dynamo_nodes.without_training_marks(module)
            self.module = without_entrywise_vmaps(self.module)
            self.module = without_selections(self.module) if frames.is_merging() else self.module
        elif example_inputs is not None and not options.strict:
            with suppress(GaudiCompileError):  # for an unknown device, which the first call names
                self._fallbacks.hand_over(example_inputs)

    def _start(
        self,
        traced: Traced,
        options: Options,
        place: retraces.Place,
        notes: GraphNotes | None = None,
    ) -> None:
        """All that needs no graph of Dynamo's."""
        self.traced, self.options, self._is_piece = traced, options, notes is not None
        self._tools, self._find_target = (), target_for
        self._number = next(_piece_numbers)
        if notes is None:
            report = GraphReport(graph_break=traced.graph_break)
            notes = GraphNotes(report, options.strict, traced.source)
            events.graph_captured(report)
        self.notes, self.report = notes, notes.report
        self._retraced = retraces.earlier_sizes(traced.inputs, place, options, notes)
        self.versions: dict[tuple[str, ...], Version] = {}
        # It is told once that a plan has run or, with the reason, that the trace cannot be stored.
        self.once_settled: Callable[[CompiledGraph, str], None] | None = None
        self._left_alone: fallback.Call | None = None
        self._shards: dtensor.Shards | None = None
        self._peers = peers.Alone()
        self._raw_fp8: list[int] | None = None
        self._not_ours, self._may_be_shared = None, False

    def _settle(self, fault: str) -> None:
        tell, self.once_settled = self.once_settled, None
        if tell:
            with tracing.compiling():
                tell(self, fault)

    def _why_not_ours(self) -> str | None:
        if tracing.needs_gradients(self.module):
            nodes = self.module.graph.nodes
            if dtensor.is_sharded(self.module) or any(map(talks, nodes)):
                return "gradients are enabled in a graph that is shared between ranks"
            if any(map(dynamo_nodes.steers_autograd, nodes)):
                return "gradients are enabled in a graph with a tensor hook or inference_mode"
        return None if dtensor.is_sharded(self.module) else odd_input(self.module)

    @functools.cached_property
    def _fallbacks(self) -> fallback.Fallbacks:
        shared: dict[str, Any] = {
            "tools": self._tools,
            "find_target": self._find_target,
            "notes": self.notes,
        }
        compile_piece = functools.partial(CompiledGraph, options=self.options, **shared)
        return fallback.Fallbacks(self.module, self.target, self.notes, compile_piece)

    @functools.cached_property
    def target(self) -> Target:
        devices = tracing.devices(self.module) if self._shards else self.traced.devices
        return self._find_target(devices, self.options)

    def __call__(self, *args: object) -> Sequence[object]:
        if arrive := requests.on_arrival.get():
            unwrapped = self._shards.unwrap(args) if self._shards else args
            arrive(self._existing_runner(unwrapped), unwrapped)
        events.graph_ran(self.report)
        if self._raw_fp8 is None:
            self._raw_fp8 = ranges.places_of_raw_weights(args)
        for place in self._raw_fp8:
            ranges.check_raw(args[place])
        if self._may_be_shared:
            self._find_peers(args)
        given = self._shards.unwrap(args) if self._shards else args
        with self._peers:
            run = self._left_alone
            if run is None:
                try:
                    return self._run_compiled(given)
                except Unsupported as reason:
                    self._peers.cannot_compile(reason)
                    run = self._fall_back(reason)
                except peers.LeftUncompiled as reason:
                    run = self._fall_back(Unsupported(str(reason)))
            self._peers.announce(peers.UNCOMPILED)
            return run(*given)

    def _find_peers(self, args: Sequence[object]) -> None:
        """From here on ``self.module`` works on plain tensors."""
        try:
            if not self._shards and dtensor.is_sharded(self.module):
                with tracing.compiling():
                    self._shards = dtensor.Shards(self.module, args)
                self.module = self._shards.module
            self._peers = peers.peers_of(self.module)
        except Unsupported as reason:
            self._left_alone = self._fallbacks.for_reason(reason, may_cut=False)
        if self._peers and self.options.verify:
            raise ConfigError("verify reruns parts of a graph, so it needs a single rank")
        if self._peers or self._shards or self._left_alone:
            self._settle("its graph is shared between ranks")
        self._may_be_shared = False

    def _fall_back(self, reason: Unsupported) -> fallback.Call:
        self._settle(f"its graph is not compiled whole: {reason}")
        run = self._fallbacks.for_reason(reason, may_cut=not self._not_ours)
        if reason.is_lasting and not any(version.plans for version in self.versions.values()):
            self._left_alone = run
        return run

    def _float_values(self, args: Sequence[Any]) -> tuple[str, ...]:
        return tuple([repr(args[index].item()) for index in self.traced.floats])

    def _existing_runner(self, args: Sequence[object]) -> PlanRunner | None:
        if not (version := self.versions.get(self._float_values(args))):
            return None
        values = version.symbol_values(args)
        return next((runner for runner, _ in version.plans if runner.holds_for(values)), None)

    def _run_compiled(self, args: Sequence[object]) -> Sequence[object]:
        floats = self._float_values(args)
        version = self.versions.get(floats) or self._capture(floats, args)
        if version.writes and version.writes_to_an_alias(args):
            reason = "it writes to a tensor that shares its storage with another"
            raise Unsupported(reason, version.captured.write_steps, is_lasting=False)
        values = version.symbol_values(args)
        call = next((call for runner, call in version.plans if runner.holds_for(values)), None)
        if call is None:
            return self._run_new_plan(version, args, values)
        return version.run(call, args, values)

    def _capture(self, floats: tuple[str, ...], args: Sequence[object]) -> Version:
        _ = self.target  # an unknown device is an error, whatever else is wrong
        if self.report.graph_break:
            events.warn_once(
                f"a graph break splits the code into fragments: {self.report.graph_break}",
                key="graph break",
            )
        if self._not_ours:
            raise Unsupported(self._not_ours)
        if len(self.versions) == MOST_PLANS:
            reason = f"a Python float in it has had more than {MOST_PLANS} values"
            raise Unsupported(reason, tracing.float_readers(self.module))
        with tracing.compiling():
            if floats not in self.versions:  # or another thread was first
                literals = {
                    i: float(text) for i, text in zip(self.traced.floats, floats, strict=True)
                }
                self.versions[floats] = Version(capture(self.module, args, literals))
        return self.versions[floats]

    def _report_retraces(self, version: Version) -> None:
        for name, earlier in self._retraced:
            earlier.not_bucketed()
            self._per_size(version, f"Dynamo traces the code again for each size of {name}")

    def _per_size(self, version: Version, reason: str) -> None:
        self.notes.not_bucketed()
        # In the first two cases the caller has asked for it, so it is no error.
        if self.traced.wants_static_sizes:
            events.warn_once(f"{_PER_SIZE}, as dynamic=False asks: {reason}")
        elif version.has_static_cache:
            events.warn_once(f"{_PER_SIZE} of its preallocated cache; reuse a cache of one size")
        else:
            self.notes.refuse(Refusal("padding", "", reason), _PER_SIZE)

    def _run_new_plan(
        self, version: Version, args: Sequence[object], values: list[int]
    ) -> Sequence[object]:
        if not version.plans:
            self._report_retraces(version)
        if len(version.plans) >= (MOST_PLANS if version.can_be_padded else MOST_EXACT_PLANS):
            raise Unsupported(f"it already has plans for {len(version.plans)} other sets of sizes")
        exact_sizes = not version.can_be_padded
        padded = (runner for runner, _ in version.plans if runner.plan.sides_will_vary is None)
        if not exact_sizes and any(runner.is_for_other_sizes(values) for runner in padded):
            reason = "an input that it writes rows to, or a convolution's kernel, changes size"
            self._per_size(version, reason)
        with tracing.compiling(), torch.no_grad(), autocast.off():
            runner, call = self._plan(version, args, values, exact_sizes)
        self.notes.rewritten(self._number, runner.plan.findings)
        will_vary = runner.plan.sides_will_vary
        if will_vary or (will_vary is not None and version.plans):
            self.notes.not_bucketed()
            events.warn_once(_PER_PICTURE)
        try:
            results = version.run(call, args, values)
        except Unsupported as reason:
            if exact_sizes or not reason.is_lasting or (runner.plan.joint and reason.steps):
                raise
            self.notes.not_bucketed()
            self.notes.refuse(Refusal("padding", "", str(reason)), _PER_SIZE)
            version.can_be_padded = False
            return self._run_new_plan(version, args, values)
        self.notes.built()
        version.plans.append((runner, call))
        self._settle("")
        return results

    def _plan(
        self, version: Version, args: Sequence[object], values: list[int], exact_sizes: bool
    ) -> tuple[PlanRunner, PlanCall]:
        tools = [make() for make in self._tools]

        def after_pass(name: str, graph: fx.Graph) -> None:
            for tool in tools:
                tool.after_pass(name, graph)

        ends_early = self.report.graph_break or ("a cut" if self._is_piece else None)
        found = GraphReport(bucketed=not exact_sizes, graph_break=ends_early)
        capabilities = self.target.capabilities
        is_tower = requests.current(self.target).is_for_tower
        given = (args, values, self.options, capabilities)

        def make() -> Plan:
            return make_plan(version.captured, *given, found, after_pass, is_tower)

        if folder := None if tools else entries.folder_of(self.options):
            more = (exact_sizes, ends_early, is_tower)
            plan, stored = entries.plan_for(folder, version.digest, *given, more, make)
        else:
            plan, stored = make(), None
        setting = Setting(
            self.options, self.target, self.notes, self._number, self._peers, tools,
            self.traced.frame, stored,
        )  # fmt: skip
        runner = (TrainingRunner if plan.joint else PlanRunner)(plan, setting)
        call: PlanCall = runner
        for tool in tools:
            call = tool.around_call(call, runner, self.module)
        return runner, call
