"""Builds the program of each of a plan's buckets once, and keeps it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import fx

from gaudi_compile.compat import tracing
from gaudi_compile.compat.traced_frame import TracedFrame
from gaudi_compile.compiler.bucketing import Bucketing
from gaudi_compile.compiler.disk.entries import StoredPlan
from gaudi_compile.compiler.kernel_use import report_kernels
from gaudi_compile.compiler.program import Program, forget_programs, program_for
from gaudi_compile.distributed.peers import Alone
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.nodes import refusal
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.sizes import SizeValues
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.join import Joint
from gaudi_compile.passes.pad.interpreter import UnpaddedOp
from gaudi_compile.passes.stages import Specialising
from gaudi_compile.quant.bindings import QuantBindings
from gaudi_compile.report import events
from gaudi_compile.report.notes import GraphNotes
from gaudi_compile.runtime import memory, parts
from gaudi_compile.runtime.call import Bucket, Call
from gaudi_compile.runtime.owners import Owner
from gaudi_compile.runtime.signature import Signature
from gaudi_compile.runtime.tool import Tool
from gaudi_compile.targets import Target
from gaudi_compile.targets.driver import SizedRun
from gaudi_compile.targets.launcher import Access, Launcher, Run

Built = tuple[SizedRun, list[Callable[[], None]]]  # with what is to be done after its first run

MOST_BUCKETS = 1024  # programs that one plan keeps; past it the oldest goes
_AT_TRUE_SIZES = "one op runs by itself at its true sizes, between bucketed programs"


@dataclass(frozen=True)
class Setting:
    """Where a plan runs, and who hears of it."""

    options: Options
    target: Target
    notes: GraphNotes
    piece: int = 0  # which piece of a cut graph it is, for the notes
    peers: Alone = Alone()  # noqa: RUF009  (it has no state)
    tools: Sequence[Tool] = ()
    frame: TracedFrame | None = None
    stored: StoredPlan | None = None


class PlanBuckets:
    def __init__(
        self,
        plan: Plan,
        setting: Setting,
        signature: Signature,
        launcher: Launcher,
        bucketing: Bucketing,
        quant: QuantBindings,
    ) -> None:
        self.plan, self.setting, self._target = plan, setting, setting.target
        self._signature, self._launcher = signature, launcher
        self._bucketing, self._quant = bucketing, quant
        self._built: dict[tuple[object, ...], Bucket] = {}
        self._models: set[int] = set()
        self._can_be_padded = False  # as far as is known

    def key(self, call: Call, joint: Joint | None) -> tuple[object, ...]:
        return (*call.key, self._quant.known_number, joint)

    def find(self, call: Call, joint: Joint | None) -> Bucket | None:
        return self._built.get(self.key(call, joint))

    def watch(self, owner: Owner) -> None:
        """Dynamo keeps a graph after its models are gone, so free the programs when they go."""
        models, buckets, key = self._models, self._built, id(owner)
        if key in models:
            return
        models.add(key)

        def forget() -> None:
            models.discard(key)
            if not models:
                buckets.clear()

        weakref.finalize(owner, forget).atexit = False

    def choice(self, name: str) -> str:
        """What the ranks must agree on."""
        return name if self.plan.findings.bucketed else f"{name}, exactly"

    def unbuilt(self, call: Call, joint: Joint | None) -> Bucket:
        """The plan is padded once, since what cannot be padded must be known at its first call."""
        if not self._built and not self._can_be_padded:
            with tracing.compiling():
                try:
                    self._specialise(call, self._name(call), None)
                except Unsupported as reason:
                    self.setting.peers.cannot_pad(reason)
                    raise
            self._can_be_padded = True
        access = self._signature.joined_access(joint) if joint else self._signature.access
        shapes = self._signature.shapes(self.sizes(call))
        return Bucket(self._name(call), lambda *_: [], lambda *_: [], shapes, access, [])

    def _name(self, call: Call) -> str:
        return call.request.sized.name if call.request.sized else self._bucketing.name(call.key)

    def build(self, call: Call, joint: Joint | None) -> Bucket:
        key = self.key(call, joint)
        with tracing.compiling():
            if key in self._built:  # another thread was first
                return self._built[key]
            name, peers = self._name(call), self.setting.peers
            if call.owner and call.owner.is_warm:
                events.warn_once(
                    f"warm-up did not cover this call, so it waits for a compile ({name})"
                )
            try:
                bucket = self._build(call, name, joint)
            except Unsupported as reason:
                peers.cannot_pad(reason)
                raise
            faults = peers.agree_on_program(self.choice(name), self._target.faults())
            if self._target.adopt_faults(faults):
                forget_programs()
                bucket = self._build(call, name, joint)
            if len(self._built) == MOST_BUCKETS:
                del self._built[next(iter(self._built))]
                events.warn_once(
                    f"a graph needs more than {MOST_BUCKETS} programs, so the oldest is dropped "
                    "and may be built again; use fewer, larger buckets"
                )
            self._built[key] = bucket
            return bucket

    def sizes(self, call: Call) -> SizeValues:
        return SizeValues(zip(self.plan.axes.atoms, call.key, strict=True))

    def _specialise(self, call: Call, name: str, joint: Joint | None) -> Specialising:
        device, stored = self._target.device, self.setting.stored
        stage = Specialising(self.plan, self.sizes(call), device, self._quant.known, joint)
        return stored.specialised(stage, name) if stored else pipeline.run(stage)

    def _build(self, call: Call, name: str, joint: Joint | None) -> Bucket:
        plan, notes = self.plan, self.setting.notes
        sizes, static = self.sizes(call), self._specialise(call, name, joint)
        for op in static.padded.unpadded:
            notes.not_bucketed()
            notes.refuse(refusal("padding", op.node, op.reason), _AT_TRUE_SIZES)
        access = self._signature.joined_access(joint) if joint else self._signature.access
        run, after_first_run = self._programs(static, call, access, name)
        true_sizes = evaluator(plan.symbols, static.padded.values)
        shapes, is_one = self._signature.shapes(sizes), not static.padded.unpadded
        return Bucket(name, run, true_sizes, shapes, access, after_first_run, is_one)

    def _programs(
        self, static: Specialising, call: Call, access: Sequence[Access], name: str
    ) -> Built:
        memory.check_program(static.padded.graph, call.tensors, self._target, name)
        programs: list[tuple[fx.Graph, Program]] = []
        compile_part = functools.partial(self._compile, programs)
        run = parts.runner(static, access, compile_part, self._target.safe_ops)
        piece, unpadded = self.setting.piece, static.padded.unpadded
        return run, self._announce(static.padded.graph, name, piece, unpadded, programs)

    def _announce(
        self,
        graph: fx.Graph,
        name: str,
        piece: Hashable,
        unpadded: Sequence[UnpaddedOp],
        programs: Sequence[tuple[fx.Graph, Program]],
    ) -> list[Callable[[], None]]:
        """Tell the report and the tools. Gives what is to be done after the first run."""
        plan, target = self.plan, self._target
        plain = plan.findings.without_kernel
        report = functools.partial(
            report_kernels, self.setting.notes, piece, target, unpadded, programs, plain
        )
        report()
        for tool in self.setting.tools:
            tool.program_built(plan, target, name, graph)
        return [report] if target.capabilities.compiles_at_first_call else []

    def _compile(
        self, programs: list[tuple[fx.Graph, Program]], graph: fx.Graph, access: Sequence[Access]
    ) -> Run:
        by_layer = self.setting.options.regional
        if by_layer is None:
            by_layer = self._target.prefers_layers(self.plan.is_decode)
        stored = self.setting.stored
        program = program_for(graph, self._target, by_layer, stored.folder if stored else None)
        programs.append((graph, program))
        run = self._launcher.launch(program, graph, access, self.plan.is_decode)
        for tool in self.setting.tools:
            run = tool.around_program(run, graph, self._target)
        return run
