"""Runs a plan: finds a call's bucket, builds its program once, and binds tensors by their roles."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.compat import tracing
from gaudi_compile.compat.traced_frame import TracedFrame
from gaudi_compile.compiler.bucketing import Bucketing, Ladders
from gaudi_compile.compiler.disk.entries import StoredPlan
from gaudi_compile.compiler.kernel_use import report_kernels
from gaudi_compile.compiler.program import Program, forget_programs, program_for
from gaudi_compile.distributed.peers import Alone
from gaudi_compile.errors import StockStep, Unsupported
from gaudi_compile.ir import Size, outputs, spec
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.evaluate import evaluate
from gaudi_compile.ir.nodes import refusal, sizes_in
from gaudi_compile.ir.plan import CacheGroup, Plan, exact_symbols
from gaudi_compile.ir.sizes import Formulas, SizeValues
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.join import Joint
from gaudi_compile.passes.stages import Specialising
from gaudi_compile.quant.bindings import QuantBindings
from gaudi_compile.report import events
from gaudi_compile.report.notes import GraphNotes
from gaudi_compile.runtime import memory, parts, rehearsal, requests, results, states
from gaudi_compile.runtime.batch_parts import BatchParts
from gaudi_compile.runtime.extents import visible_columns
from gaudi_compile.runtime.owners import Owner, owner_of
from gaudi_compile.runtime.rehearsal import Rehearsal
from gaudi_compile.runtime.signature import Shapes, Signature
from gaudi_compile.runtime.slabs import Lengths, OpenSlabs, holding
from gaudi_compile.runtime.tool import Tool
from gaudi_compile.targets import Target
from gaudi_compile.targets.driver import SizedRun
from gaudi_compile.targets.launcher import Access, Lease, Run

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


@dataclass(frozen=True)
class Bucket:
    name: str
    run: SizedRun
    true_sizes: Callable[..., list[int]]  # from the symbols' values to the program's last input
    shapes: Shapes
    access: Sequence[Access]
    after_first_run: list[Callable[[], None]]
    is_one_program: bool = True


@dataclass
class Call:
    """A call that has changed nothing yet."""

    tensors: list[Tensor]  # the arguments, the constants and what fp8 adds
    known: SizeValues  # the sizes that do not depend on the bucket
    symbol_values: list[int]
    atoms: list[int]
    opened: list[OpenSlabs]
    key: tuple[int, ...]  # the rounded atoms
    owner: Owner | None
    request: requests.Request
    volume: Callable[[Sequence[int]], int]
    bucket: Bucket = field(init=False)
    recurrent: states.OpenStates | None = None
    cross_caches: dict[int, Lease] = field(default_factory=dict)  # by their places as inputs
    rows: int | None = None  # of each part, if the batch is split; the bucket is then a part's
    part_bytes: int = 0  # of a part's own slabs

    def take(self, bucket: Bucket) -> None:
        self.bucket = bucket
        sized = self.request.sized
        volumes = (sized.true, sized.padded) if sized else map(self.volume, (self.atoms, self.key))
        events.bucket_ran(bucket.name, *volumes)


def _with_offsets(call: Call) -> list[int]:
    offsets = [slabs.offset for slabs in call.opened if is_symbolic(slabs.group.offset)]
    return call.symbol_values + offsets


class PlanRunner:
    def __init__(self, plan: Plan, setting: Setting) -> None:
        self.plan, self.setting = plan, setting
        self._options, self._target = options, target = setting.options, setting.target
        self.launcher = target.launcher(options, has_peers=bool(setting.peers))
        capabilities = target.capabilities
        device_memory = capabilities.figures.memory if capabilities.figures else None
        self._bucketing = Bucketing(plan, options, device_memory)
        self._quant = QuantBindings(
            plan,
            options.quant_config,
            capabilities.fp8_chip,
            options.release_weights,
            capabilities.wants_scale_values,
        )
        self.signature = Signature(plan, self._quant.roles, capabilities.keys_on_offsets)
        self._parts = BatchParts(plan, self._bucketing.bytes, device_memory)

        symbols = list(plan.calling.symbols)
        self._differences = evaluator(symbols, [old - new for old, new in plan.equalities])
        self._is_constant = [not is_symbolic(new) for _, new in plan.equalities]
        exact = exact_symbols(plan.groups, plan.extents)
        self._atoms = evaluator([*symbols, *exact], plan.axes.atoms)
        self._known = Formulas(symbols, self._sizes_known_before())
        self._buckets: dict[tuple[object, ...], Bucket] = {}
        self._models: set[int] = set()
        self._can_be_padded = False  # as far as is known
        self._hand_out = [
            functools.partial(states.hand_out, self.launcher, x) for x in (False, True)
        ]

    def _sizes_known_before(self) -> Iterator[Size]:
        for group in self.plan.groups:
            yield from (group.batch, group.past, group.total, group.dropped)
            yield from self.plan.axes.factors(group.batch)
        for extent in self.plan.extents:
            yield extent.limit
            yield from (size for node in extent.probe.nodes for size in sizes_in(node))
        if self.plan.requirements:
            yield from (size for node in self.plan.requirements.nodes for size in sizes_in(node))
        for result in self.plan.calling.results:
            yield from results.sizes_in_result(result)

    def holds_for(self, symbol_values: Sequence[int]) -> bool:
        return not any(self._differences(*symbol_values))

    def is_for_other_sizes(self, symbol_values: Sequence[int]) -> bool:
        """Whether the plan has a constant where this call has another size."""
        return any(itertools.compress(self._differences(*symbol_values), self._is_constant))

    def __call__(self, args: Sequence[object], symbol_values: Sequence[int]) -> list[object]:
        """Raises ``Unsupported``, before anything has run, if the graph cannot be padded."""
        if self.plan.requirements:
            evaluate(self.plan.requirements, self.tensors(args), self._known(symbol_values))
        request = requests.current(self._target)
        if request.take_call and (taken := request.take_call(self, args, symbol_values)):
            return taken
        call = self._prepare(args, symbol_values, request)
        self._quant.release(call.tensors)  # before the slabs take their memory
        if rows := call.rows:

            def run_part(start: int) -> list[Tensor]:
                return self._run(self._prepare_part(args, symbol_values, start, rows))

            return self.results(call, self._parts.run(run_part, rows, call.opened))
        return self.results(call, self._run(call))

    def results(self, call: Call, made: list[Tensor]) -> list[object]:
        """What Dynamo expects, from a tensor for each of the plan's output roles."""
        self._quant.finish(call.tensors, made)
        returned = [made[place] for place in self.signature.returned]
        return results.assemble(self.plan.calling.results, call.tensors, returned, call.known)

    def _run(self, call: Call) -> list[Tensor]:
        inputs = self.open(call)
        true_sizes = self.true_sizes(call)
        inputs.append(torch.tensor(true_sizes, dtype=torch.int64, device=self._target.device))
        computed = self.launch(call, inputs)
        self.signature.store_writes(call.tensors, inputs, call.bucket.shapes, self._true(call))
        return self.close(call, computed)

    def open(self, call: Call) -> list[Tensor]:
        """Fill the call's slabs. Gives the program's inputs, but for the true sizes."""
        tensors = call.tensors
        for slabs, places in zip(call.opened, self.signature.pasts, strict=True):
            slabs.fill([None if place is None else tensors[place] for place in places])
            tensors += slabs.slabs
        inputs = self.signature.inputs(tensors, call.bucket.shapes, self._true(call))
        if sizes := call.bucket.shapes.states:
            given = {at: inputs[at] for at in sizes}
            call.recurrent = states.OpenStates(given, sizes, self.launcher)
            inputs = [call.recurrent.slabs.get(at, x) for at, x in enumerate(inputs)]
        if sizes := call.bucket.shapes.cross_caches:
            call.cross_caches = holding({at: inputs[at] for at in sizes}, sizes, self.launcher)
            for at, lease in call.cross_caches.items():
                inputs[at] = lease.slab
        return inputs

    def true_sizes(self, call: Call) -> list[int]:
        return call.bucket.true_sizes(*_with_offsets(call))

    def launch(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        bucket = call.bucket
        self.setting.peers.announce(self._choice(bucket.name))
        computed = bucket.run(inputs, _with_offsets(call))
        while bucket.after_first_run:
            bucket.after_first_run.pop()()
        return computed

    def close(self, call: Call, computed: Sequence[Tensor]) -> list[Tensor]:
        """Gives a tensor for each of the plan's output roles."""
        if call.recurrent:
            call.recurrent.copy_back()
        hand_out = self._hand_out[call.request.hides_cache]
        made = self.signature.outputs(computed, call.bucket.shapes, self._true(call), hand_out)
        return made + [view for slabs in call.opened for view in slabs.close()]

    def _true(self, call: Call) -> SizeValues:
        return SizeValues(zip(self.plan.axes.atoms, call.atoms, strict=True))

    def true_and_padded(self, call: Call, size: Size) -> tuple[int, int]:
        buckets = self._sizes(call)
        return self._true(call)[size], math.prod(buckets[f] for f in self.plan.axes.factors(size))

    def prepare(self, args: Sequence[object], symbol_values: Sequence[int]) -> Call:
        """Find the call's bucket, and build its program if it is the first call there."""
        return self._prepare(args, symbol_values, requests.current(self._target))

    def _prepare_part(
        self, args: Sequence[object], symbol_values: Sequence[int], start: int, rows: int
    ) -> Call:
        cut, values = self._parts.part(args, symbol_values, start, rows)
        call = self.size_up(self.tensors(cut), values, requests.Request(hides_cache=True), True)
        call.take(self._bucket(call))
        return call

    def _prepare(
        self, args: Sequence[object], symbol_values: Sequence[int], request: requests.Request
    ) -> Call:
        call = self.size_up(self.tensors(args), symbol_values, request)
        if rows := self._parts.rows_at_once(call.key, call.opened, symbol_values):
            part = self._prepare_part(args, symbol_values, 0, rows)
            call.bucket, call.rows = part.bucket, rows
            call.part_bytes = sum(memory.size_of(s.specs(s.capacity)) for s in part.opened)
        else:
            call.take(self._bucket(call))
        return call

    def prepare_joined(self, call: Call, joint: Joint) -> None:
        """Give the call a program that also chooses the token. Raises ``StockStep`` if it can't."""
        plain = (*call.key, self._quant.known_number)
        is_warm = call.owner and call.owner.is_warm and (*plain, None) in self._buckets
        if is_warm and (*plain, joint) not in self._buckets:
            raise StockStep("warm-up did not cover these generation settings", is_lasting=False)
        call.take(self._bucket(call, joint))
        self._quant.release(call.tensors)

    def tensors(self, args: Sequence[object]) -> list[Tensor]:
        tensors: list[Any] = [*args, *self.plan.calling.constants]
        return tensors + self._quant.supply(tensors)

    def size_up(
        self,
        tensors: list[Tensor],
        symbol_values: Sequence[int],
        request: requests.Request,
        is_part: bool = False,
    ) -> Call:
        """A call that has no bucket yet."""
        owner = None if self.plan.a_weight is None else owner_of(tensors[self.plan.a_weight])
        if owner and id(owner) not in self._models:
            self._watch(owner)
        known, groups = self._known(symbol_values), self.plan.groups
        warmed = owner.warmed if owner else None
        if is_part:  # its slabs are only for the prompt
            warmed = warmed and replace(warmed, batches=(), final_length=0)
        batch = known[groups[0].batch] if groups else 0
        # A fragment cannot tell whether the other fragments' caches will fit beside its own.
        final_length = 0 if self.plan.findings.graph_break else request.final_length
        ladders = self._bucketing.ladders(batch, final_length, warmed)
        if under_way := rehearsal.current.get():
            under_way.ladders[id(ladders), self._bucketing.stage] = ladders
        if request.beams > 1:
            ladders = self._bucketing.for_beams(ladders, request.beams)
        if is_part:
            ladders = replace(ladders, reserved=0)
        opened = [self._open(group, known, ladders, request.hides_cache) for group in groups]
        capacities = [slabs.capacity for slabs in opened]
        values = [*symbol_values, *capacities, *self._extents(tensors, known, ladders)]
        atoms = self._atoms(*values)
        key = self._bucketing.key(atoms, ladders, capacities)
        volume = self._bucketing.volume
        return Call(tensors, known, values, atoms, opened, key, owner, request, volume)

    @property
    def resident_bytes(self) -> int:
        """Of the weights that the plan reads, with their copies."""
        return self._bucketing.bytes.resident

    def rows_read(self, batch: int, length: int, final_length: int) -> int:
        """The rows of its cache that a decode step reads, if the cache then has ``length``."""
        ladders = self._bucketing.ladders(batch, final_length, None)
        return min(ladders.length(length), ladders.capacity(max(length, ladders.reserved)))

    def _watch(self, owner: Owner) -> None:
        """Dynamo keeps a graph after its models are gone, so free the programs when they go."""
        models, buckets, key = self._models, self._buckets, id(owner)
        models.add(key)

        def forget() -> None:
            models.discard(key)
            if not models:
                buckets.clear()

        weakref.finalize(owner, forget).atexit = False

    def _open(
        self, group: CacheGroup, known: SizeValues, ladders: Ladders, is_hidden: bool
    ) -> OpenSlabs:
        sizes = (group.batch, group.past, group.total, group.dropped)
        lengths = Lengths(*[known[size] for size in sizes])
        factors = self.plan.axes.factors(group.batch)
        batch = math.prod([self._bucketing.round(f, known[f], ladders) for f in factors])
        return OpenSlabs(group, lengths, batch, ladders, self.launcher, is_hidden)

    def _extents(self, args: Sequence[object], known: SizeValues, ladders: Ladders) -> list[int]:
        extents, bucketing = self.plan.extents, self._bucketing
        if not extents:
            return []
        columns = map(bucketing.coarse_lengths, visible_columns(extents, args, known))
        limits = [bucketing.round(extent.limit, known[extent.limit], ladders) for extent in extents]
        return list(map(min, columns, limits))

    def _choice(self, name: str) -> str:
        """What the ranks must agree on."""
        return name if self.plan.findings.bucketed else f"{name}, exactly"

    def _bucket(self, call: Call, joint: Joint | None = None) -> Bucket:
        key = (*call.key, self._quant.known_number, joint)
        if under_way := rehearsal.current.get():
            return self._rehearsed(under_way, key, call, joint)
        return self._buckets.get(key) or self._new_bucket(key, call, joint)

    def _rehearsed(
        self, under_way: Rehearsal, key: tuple[object, ...], call: Call, joint: Joint | None
    ) -> Bucket:
        plan, bucket = self.plan, self._buckets.get(key)
        frame = self.setting.frame
        is_whole = plan.findings.bucketed and not plan.findings.graph_break
        is_read = not (is_whole and frame) or frame.changes_the_model
        if plan.is_tower or is_read or under_way.needs_results:
            under_way.needs_results |= not plan.is_tower
            bucket = bucket or self._new_bucket(key, call, joint)
            seen = (self, key, tuple(call.atoms))
            return (
                replace(bucket, run=under_way.remembered(seen, bucket.run))
                if plan.is_tower
                else bucket
            )
        is_missing, first = bucket is None and under_way.is_wanted(), None
        if is_missing and under_way.builds:
            bucket = self._new_bucket(key, call, joint)
            first = bucket.run
        elif is_missing:
            under_way.missing[self, key] = self._target.seconds_to_compile(plan)
        bucket = bucket or self._unbuilt(call, joint)
        made = zip(outputs(plan.graph), bucket.shapes.output_factors, strict=True)
        likes = [] if joint else [spec(x).like(map(math.prod, factors)) for x, factors in made]
        # An op between programs, or another rank, would wait for results that never come.
        is_safe = bucket.is_one_program and not self.setting.peers
        around = self._target.driver().compiling_only if is_safe else contextlib.nullcontext
        return replace(bucket, run=rehearsal.blank(likes, first, around))

    def _unbuilt(self, call: Call, joint: Joint | None) -> Bucket:
        """The plan is padded once, since what cannot be padded must be known at its first call."""
        if not self._buckets and not self._can_be_padded:
            with tracing.compiling():
                try:
                    self._specialise(call, self._name(call), None)
                except Unsupported as reason:
                    self.setting.peers.cannot_pad(reason)
                    raise
            self._can_be_padded = True
        access = self.signature.joined_access(joint) if joint else self.signature.access
        shapes = self.signature.shapes(self._sizes(call))
        return Bucket(self._name(call), lambda *_: [], lambda *_: [], shapes, access, [])

    def _name(self, call: Call) -> str:
        return call.request.sized.name if call.request.sized else self._bucketing.name(call.key)

    def _new_bucket(self, key: tuple[object, ...], call: Call, joint: Joint | None) -> Bucket:
        with tracing.compiling():
            if key in self._buckets:  # another thread was first
                return self._buckets[key]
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
            faults = peers.agree_on_program(self._choice(name), self._target.faults())
            if self._target.adopt_faults(faults):
                forget_programs()
                bucket = self._build(call, name, joint)
            if len(self._buckets) == MOST_BUCKETS:
                del self._buckets[next(iter(self._buckets))]
                events.warn_once(
                    f"a graph needs more than {MOST_BUCKETS} programs, so the oldest is dropped "
                    "and may be built again; use fewer, larger buckets"
                )
            self._buckets[key] = bucket
            return bucket

    def _sizes(self, call: Call) -> SizeValues:
        return SizeValues(zip(self.plan.axes.atoms, call.key, strict=True))

    def _specialise(self, call: Call, name: str, joint: Joint | None) -> Specialising:
        device, stored = self._target.device, self.setting.stored
        stage = Specialising(self.plan, self._sizes(call), device, self._quant.known, joint)
        return stored.specialised(stage, name) if stored else pipeline.run(stage)

    def _build(self, call: Call, name: str, joint: Joint | None) -> Bucket:
        plan, target, notes = self.plan, self._target, self.setting.notes
        sizes, static = self._sizes(call), self._specialise(call, name, joint)
        memory.check_program(static.padded.graph, call.tensors, target, name)
        for op in static.padded.unpadded:
            notes.not_bucketed()
            notes.refuse(refusal("padding", op.node, op.reason), _AT_TRUE_SIZES)
        programs: list[tuple[fx.Graph, Program]] = []
        compile_part = functools.partial(self._compile, programs)
        access = self.signature.joined_access(joint) if joint else self.signature.access
        run = parts.runner(static, access, compile_part, target.safe_ops)
        report = functools.partial(
            report_kernels, notes, self.setting.piece, target, static.padded.unpadded, programs
        )
        report()
        for tool in self.setting.tools:
            tool.program_built(plan, target, name, static.padded.graph)
        true_sizes = evaluator(plan.symbols, static.padded.values)
        again = [report] if target.capabilities.compiles_at_first_call else []
        shapes, is_one = self.signature.shapes(sizes), not static.padded.unpadded
        return Bucket(name, run, true_sizes, shapes, access, [*again], is_one)

    def _compile(
        self, programs: list[tuple[fx.Graph, Program]], graph: fx.Graph, access: Sequence[Access]
    ) -> Run:
        by_layer = self._options.regional
        if by_layer is None:
            by_layer = self._target.prefers_layers(self.plan.is_decode)
        stored = self.setting.stored
        program = program_for(graph, self._target, by_layer, stored.folder if stored else None)
        programs.append((graph, program))
        run = self.launcher.launch(program, graph, access, self.plan.is_decode)
        for tool in self.setting.tools:
            run = tool.around_program(run, graph, self._target)
        return run
