"""Compiles a step's *ending*: a function from the model's logits to the token and the stop test.

It is traced apart from the model, so that other settings, or a test of the length that comes out
the other way, never trace the model again. A setting that is a float becomes a tensor. One that is
an int becomes a symbol if the function only compares it. Any other is part of the trace.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import fakes, tracing
from gaudi_compile.compat.symbolic_trace import SymbolicTrace
from gaudi_compile.compat.traced_frame import SizeGuards, SizeTest, guarded_symbols, symbols_of
from gaudi_compile.compiler.plans import capture, make_plan
from gaudi_compile.errors import StockStep, Unsupported
from gaudi_compile.ir import Spec, facts, outputs
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.graphs import inputs, returned, set_outputs
from gaudi_compile.ir.nodes import is_random
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.results import Output, Result
from gaudi_compile.ir.roles import Argument, LoopSlab
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ir.symbols import to_size
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.join import LOGITS, STATUS
from gaudi_compile.passes.outline import describe
from gaudi_compile.passes.stages import Specialising
from gaudi_compile.report import GraphReport
from gaudi_compile.targets import Target
from gaudi_compile.targets.base import attempt

IDS, NOISE, SCORES = LoopSlab("ids"), LoopSlab("noise"), LoopSlab("scores")
# The token, and whether the row goes on, its probabilities were NaN, and any row goes on.
STATUS_COLUMNS = 4
MOST_TRACES = 64  # that are kept for one kind of ending
MOST_FAILURES = 4  # in a row, after which a kind is not traced again
_SLABS = (LOGITS, IDS, STATUS, NOISE)

Setting = int | float | Tensor


@dataclass(frozen=True)
class Ending:
    """``function(logits, ids, status, noise, *settings)`` gives the new status, scores and ids."""

    function: Callable[..., tuple[Tensor, Tensor, Tensor]]
    kind: Hashable  # equal for functions that do the same
    settings: Sequence[Setting]
    keeps_scores: bool


@dataclass(frozen=True)
class StaticEnding:
    graph: fx.Graph
    text: str
    true_sizes: Callable[[int, int], list[int]]  # from the batch and the length of the ids


@dataclass(eq=False)
class TracedEnding:
    plan: Plan
    results: Sequence[LoopSlab]
    fixed: Mapping[int, Setting]  # the settings that are part of the trace, by their place
    compared: Sequence[int]  # the places of those that are symbols
    shapes: Mapping[
        int, torch.Size
    ]  # of the tensors, but for those that have an entry for each row
    guards: SizeTest
    _static: dict[tuple[int, int], StaticEnding] = field(default_factory=dict)

    @property
    def reads_ids(self) -> bool:
        return IDS in self.results

    def holds_for(self, settings: Sequence[Setting], batch: int, length: int) -> bool:
        numbers = [batch, length, *[int(settings[place]) for place in self.compared]]
        tensors = ((at, x) for at, x in enumerate(settings) if isinstance(x, Tensor))
        if any(x.shape != self.shapes.get(at, (batch,)) for at, x in tensors):
            return False
        return all(settings[at] == x for at, x in self.fixed.items()) and self.guards(numbers)

    def operands(self, settings: Sequence[Setting]) -> dict[LoopSlab, Setting]:
        """What the slabs that hold settings and constants start with."""
        given = [*settings, *self.plan.calling.constants]
        return {_slab(index): value for index, value in enumerate(given, len(_SLABS))}

    def static(self, batch: int, length: int, device: torch.device) -> StaticEnding:
        """For these buckets of the batch and of the ids."""
        key = (batch, length if self.reads_ids else 0)
        with tracing.compiling():
            if key not in self._static:
                self._static[key] = self._specialise(batch, length, device)
        return self._static[key]

    def _specialise(self, batch: int, length: int, device: torch.device) -> StaticEnding:
        plan = self.plan
        sizes = {
            atom: batch if atom.free_symbols <= plan.batch_symbols else length
            for atom in plan.axes.atoms
        }
        padded = pipeline.run(Specialising(plan, sizes, device, {})).padded
        if padded.unpadded:
            raise StockStep(f"a logits processor cannot be bucketed: {padded.unpadded[0].reason}")
        graph = padded.graph
        for node in inputs(graph):
            if isinstance(role := facts.role(node), Argument):
                facts.role.set(node, _slab(role.index))
        made: dict[Result, fx.Node] = {
            Output(role.number): node for role, node in returned(graph).items()
        }
        named = zip(self.results, plan.calling.results, strict=True)
        set_outputs(graph, {role: made[result] for role, result in named})
        work = [node for node in graph.nodes if node.op == "call_function"]
        text = describe(inputs(graph), work, outputs(graph))
        roles = [role if role in _SLABS else "" for role in map(facts.role, inputs(graph))]
        evaluate, sources = evaluator(plan.symbols, padded.values), plan.calling.symbols.values()

        def true_sizes(batch: int, length: int) -> list[int]:
            return evaluate(*[length if axis else batch for _, axis in sources])

        return StaticEnding(graph, f"{roles} {self.results} {text}", true_sizes)


def _slab(index: int) -> LoopSlab:
    return _SLABS[index] if index < len(_SLABS) else LoopSlab(f"setting{index}")


@dataclass
class _Traces:
    """Of one kind of ending. A trace may fail only at some sizes, such as an n-gram's own."""

    good: list[TracedEnding] = field(default_factory=list)
    failed: dict[tuple[int, int], str] = field(default_factory=dict)  # since the last good one


_traces = CACHES.add("endings", defaultdict[tuple[object, ...], _Traces](_Traces))


def traced_ending(ending: Ending, logits: Spec, length: int, target: Target) -> TracedEnding:
    """A trace that holds for logits of this shape, and ids of this length."""
    batch, _, vocabulary = logits.shape
    if length < 2:
        raise StockStep("the first step after a prompt of embeddings has no ids", is_lasting=False)
    forms = [x.dtype if isinstance(x, Tensor) else type(x) for x in ending.settings]
    key = (ending.kind, ending.keeps_scores, tuple(forms), vocabulary, logits.dtype, target)
    with tracing.compiling():
        good, failed = _traces[key].good, _traces[key].failed
        for traced in good:
            if traced.holds_for(ending.settings, batch, length):
                return traced
        if (batch, length) not in failed and len(failed) < MOST_FAILURES:
            try:
                good[:] = [_trace(ending, logits, length, target), *good[: MOST_TRACES - 1]]
            except Unsupported as reason:
                failed[batch, length] = str(reason)
            else:
                failed.clear()
                return good[0]
        why = failed.get((batch, length)) or min(failed.values())
        raise StockStep(
            f"a logits processor or a stopping criterion cannot be traced: {why}",
            is_lasting=len(failed) == MOST_FAILURES,
        )


class _Attempt:
    """One trace, with the settings in ``fixed`` as they are.

    The vectors in ``by_row`` are as long as the batch. With ``None``, each has a size of its own,
    which shows those that the function needs to be so.
    """

    def __init__(
        self,
        ending: Ending,
        fixed: Mapping[int, Setting],
        by_row: Collection[int] | None,
        results: Sequence[LoopSlab],
        logits: Spec,
        length: int,
        target: Target,
    ) -> None:
        trace, device = SymbolicTrace(), target.device
        batch, _, vocabulary = logits.shape
        self.env, self.sizes = trace.env, [trace.size(batch), trace.size(length)]
        rows = self.sizes[0]

        def stand_in(place: int, value: Setting) -> object:
            if place in fixed:
                return 0  # unused
            if isinstance(value, Tensor):
                sizes: Sequence[int | torch.SymInt] = value.shape
                if sizes == (batch,) and (by_row is None or place in by_row):
                    sizes = [trace.size(batch) if by_row is None else rows]
                return trace.tensor(sizes, value.dtype, device)
            if isinstance(value, float):
                return trace.tensor((), target.driver().setting_dtype, device)
            return trace.integer(value)

        def run(*given: object) -> list[Tensor]:
            slabs, settings = given[: len(_SLABS)], enumerate(given[len(_SLABS) :])
            try:
                made = ending.function(*slabs, *[fixed.get(place, x) for place, x in settings])
            except fakes.NEEDS_VALUES:
                raise Unsupported("it reads a tensor's values on the host") from None
            return [dict(zip((STATUS, SCORES, IDS), made, strict=True))[role] for role in results]

        self.settings = [stand_in(place, value) for place, value in enumerate(ending.settings)]
        self.inputs = [
            trace.tensor((rows, 1, vocabulary), logits.dtype, device),
            trace.tensor(self.sizes, torch.int64, device),
            trace.tensor((rows, STATUS_COLUMNS), torch.int64, device),
            trace.tensor((rows, vocabulary), torch.float32, device),
            *self.settings,
        ]
        module, fault = attempt(lambda: trace.run(run, self.inputs))
        if module is None:
            raise Unsupported(str(fault))
        self.module = module

    def vectors_by_row(self) -> set[int]:
        rows, found = to_size(self.sizes[0]), enumerate(self.settings)
        vectors = ((at, x) for at, x in found if isinstance(x, Tensor) and x.ndim == 1)
        return {at for at, x in vectors if is_symbolic(rows) and to_size(x.shape[0]) == rows}

    def must_be_fixed(self) -> set[int]:
        """An unused number is among them, since the function may have asked for its type."""
        nodes, guarded = inputs(self.module.graph)[len(_SLABS) :], guarded_symbols(self.env)
        return {
            place
            for place, (node, value) in enumerate(zip(nodes, self.settings, strict=True))
            if (not node.users if isinstance(value, Tensor) else _is_used(node))
            or (isinstance(value, torch.SymInt) and not symbols_of(value) & guarded)
        }


def _is_used(node: fx.Node) -> bool:
    """Whether a number reaches a tensor op."""
    return any(
        not isinstance(user.meta.get("val"), torch.SymInt | torch.SymBool) or _is_used(user)
        for user in node.users
    )


def _trace(ending: Ending, logits: Spec, length: int, target: Target) -> TracedEnding:
    numbers = {at: x for at, x in enumerate(ending.settings) if not isinstance(x, Tensor)}
    fixed = {at: x for at, x in numbers.items() if not math.isfinite(x)}
    results = [STATUS, SCORES] if ending.keeps_scores else [STATUS]
    by_row = None
    while True:
        try:
            tried = _Attempt(ending, fixed, by_row, results, logits, length, target)
        except Unsupported:
            if len(fixed) == len(numbers):
                raise
            fixed = dict(numbers)
            continue
        more = (tried.must_be_fixed() & numbers.keys()) - fixed.keys()
        if more or by_row is None:
            fixed |= {place: numbers[place] for place in more}
            by_row = tried.vectors_by_row()
            continue
        plan = _plan(tried, logits.shape[0], length, target)
        if IDS in results or _SLABS.index(IDS) not in map(facts.argument_of, inputs(plan.graph)):
            break
        results.append(IDS)
    symbols = {at: x for at, x in enumerate(tried.settings) if isinstance(x, torch.SymInt)}
    moving = [*tried.sizes, *symbols.values()]
    tensors = {at: x for at, x in enumerate(ending.settings) if isinstance(x, Tensor)}
    shapes = {at: x.shape for at, x in tensors.items() if at not in by_row}
    guards = SizeGuards(tried.env, moving).on(range(len(moving)), range(len(moving)))
    return TracedEnding(plan, results, fixed, list(symbols), shapes, guards)


def _plan(tried: _Attempt, batch: int, length: int, target: Target) -> Plan:
    with torch.no_grad():
        captured = capture(tried.module, tried.inputs, {})
    if captured.calling.writes or any(map(is_random, captured.graph.nodes)):
        raise Unsupported("it keeps a state, or draws random numbers")
    values = [length if axis else batch for _, axis in captured.calling.symbols.values()]
    found, can = GraphReport(bucketed=True), target.capabilities
    plan = make_plan(captured, tried.inputs, values, Options(), can, found, lambda *_: None)
    is_pinned = any(
        n > 1 and not is_symbolic(to_size(s))
        for n, s in zip((batch, length), tried.sizes, strict=True)
    )
    if is_pinned or plan.equalities or not all(isinstance(x, Output) for x in plan.calling.results):
        raise Unsupported("its sizes or its results are not those of a step")
    return plan
