"""Runs a plan: finds a call's bucket, and binds tensors by their roles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compiler.bucketing import Bucketing, Ladders
from gaudi_compile.errors import StockStep
from gaudi_compile.ir import Size
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.evaluate import evaluate
from gaudi_compile.ir.nodes import sizes_in
from gaudi_compile.ir.plan import CacheGroup, Plan, exact_symbols
from gaudi_compile.ir.sizes import Formulas, SizeValues
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.passes.join import Joint
from gaudi_compile.quant.bindings import QuantBindings
from gaudi_compile.runtime import memory, rehearsal, requests, results, states
from gaudi_compile.runtime.batch_parts import BatchParts
from gaudi_compile.runtime.call import Bucket, Call
from gaudi_compile.runtime.extents import visible_columns
from gaudi_compile.runtime.owners import owner_of
from gaudi_compile.runtime.plan_buckets import PlanBuckets, Setting
from gaudi_compile.runtime.signature import Signature
from gaudi_compile.runtime.slabs import Lengths, OpenSlabs, holding
from gaudi_compile.targets.launcher import Launcher


def _with_offsets(call: Call) -> list[int]:
    offsets = [slabs.offset for slabs in call.opened if is_symbolic(slabs.group.offset)]
    return call.symbol_values + offsets


class PlanRunner:
    BUCKETS = PlanBuckets

    def __init__(self, plan: Plan, setting: Setting) -> None:
        self.plan, self.setting = plan, setting
        options, target = setting.options, setting.target
        self._target = target
        self.launcher = target.launcher(options, has_peers=bool(setting.peers))
        if plan.joint:  # a replay would write over what is saved for a backward pass
            self.launcher = Launcher()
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
        self._buckets = self.BUCKETS(
            plan, setting, self.signature, self.launcher, self._bucketing, self._quant
        )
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
        self.check_requirements(args, symbol_values)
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

    def check_requirements(self, args: Sequence[object], symbol_values: Sequence[int]) -> None:
        if self.plan.requirements:
            evaluate(self.plan.requirements, self.tensors(args), self._known(symbol_values))

    def results(self, call: Call, made: list[Tensor]) -> list[object]:
        """What Dynamo expects, from a tensor for each of the plan's output roles."""
        self._quant.finish(call.tensors, made)
        returned = [made[place] for place in self.signature.returned]
        return results.assemble(self.plan.calling.results, call.tensors, returned, call.known)

    def _run(self, call: Call) -> list[Tensor]:
        inputs = self.with_true_sizes(call, self.open(call))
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

    def with_true_sizes(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        sizes = self.true_sizes(call)
        return [*inputs, torch.tensor(sizes, dtype=torch.int64, device=self._target.device)]

    def launch(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        bucket = call.bucket
        self.setting.peers.announce(self._buckets.choice(bucket.name))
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
        buckets = self._buckets.sizes(call)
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
        is_warm = call.owner and call.owner.is_warm and self._buckets.find(call, None)
        if is_warm and not self._buckets.find(call, joint):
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
        if owner:
            self._buckets.watch(owner)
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

    def _bucket(self, call: Call, joint: Joint | None = None) -> Bucket:
        if under_way := rehearsal.current.get():
            return under_way.bucket(self._buckets, call, joint)
        return self._buckets.find(call, joint) or self._buckets.build(call, joint)
