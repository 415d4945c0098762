"""Runs a graph that cannot be captured whole: in pieces, or else through the stock compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import fx

from gaudi_compile.compat import backends, dynamo_nodes, tracing
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.compiler.cut import Piece, Runner, cut
from gaudi_compile.errors import NeedsEagerDraws, Unsupported
from gaudi_compile.ir import outputs
from gaudi_compile.passes import obstacles
from gaudi_compile.passes.capture import origin_of
from gaudi_compile.report import Refusal
from gaudi_compile.report.events import warn_once
from gaudi_compile.report.notes import GraphNotes
from gaudi_compile.targets import FirstCallChecked, Target

MOST_COMPILES = 8  # of one graph by the stock compiler, as Dynamo's own limit has it

Call = Callable[..., Sequence[object]]


class Fallbacks:
    """The other ways to run one graph. Each is made, and reported, when it is first needed."""

    def __init__(
        self,
        module: fx.GraphModule,
        target: Target,
        notes: GraphNotes,
        compile_piece: Callable[[fx.GraphModule], Call],
    ) -> None:
        self.module, self.target, self.notes = module, target, notes
        self._compile_piece = compile_piece
        self._made: dict[str, Call] = {}  # by the reason for each
        self._handed_over: tuple[Call | None, str] | None = None

    def hand_over(self, example_inputs: Sequence[object]) -> None:
        """For use inside Dynamo's trace, where the stock compiler can still add its guards."""
        if compiler := self.target.capabilities.stock_compiler:
            self._handed_over = backends.attempt(
                lambda: backends.stock(compiler, self._safe(self.module), example_inputs)
            )

    def for_reason(self, reason: Unsupported, may_cut: bool) -> Call:
        if isinstance(reason, NeedsEagerDraws) and str(reason) not in self._made:
            self.notes.refuse(Refusal("graph", "", str(reason)), "a graph runs op by op")
            self._made[str(reason)] = self._safe(self.module).forward
        if str(reason) not in self._made:
            with tracing.compiling():
                run = self._in_pieces(reason) if may_cut else None
                self._made[str(reason)] = run or self._whole(str(reason))
        return self._made[str(reason)]

    def _in_pieces(self, reason: Unsupported) -> Call | None:
        around = obstacles.find(self.module, reason)
        pieces = cut(self.module, around)
        if pieces is None:
            return None
        self.notes.not_bucketed()
        for node in sorted(filter(around.get, around)):
            refusal = Refusal("graph", origin_of(node).module, around[node], origin_of(node).source)
            self.notes.refuse(refusal, "a graph is cut around one step, which runs unfused")
        return InPieces(self.module, pieces, self._call_for)

    def _call_for(self, piece: Piece) -> Call:
        is_on_target = self.target.device in tracing.devices(piece.module)
        if piece.runner is Runner.PLAIN or not is_on_target:
            return self._safe(piece.module).forward
        return (self._compile_piece if piece.runner is Runner.OURS else self._stock)(piece.module)

    def _safe(self, module: fx.GraphModule) -> fx.GraphModule:
        return with_safe_ops(module, self.target, unsafe_calls(module, self.target))

    def _stock(self, module: fx.GraphModule) -> Call:
        compiler, module = self.target.capabilities.stock_compiler, self._safe(module)
        return self._guarded(module, StockCompiled(module, compiler)) if compiler else module

    def _guarded(self, module: fx.GraphModule, compiled: Call) -> Call:
        capabilities = self.target.capabilities
        if capabilities.compiles_at_first_call:
            warn = functools.partial(_warn_failed, capabilities.stock_compiler)
            compiled = FirstCallChecked(compiled, lambda: module, warn)
        return _unless_aliased(module, compiled)

    def _whole(self, reason: str) -> Call:
        compiler = self.target.capabilities.stock_compiler
        outcome = f"goes to {compiler}, unfused and unbucketed" if compiler else "runs uncompiled"
        self.notes.not_bucketed()
        self.notes.refuse(Refusal("graph", "", reason), f"a graph {outcome}")
        if self._handed_over is None:
            return self._stock(self.module)
        compiled, fault = self._handed_over
        if compiled is None:
            _warn_failed(compiler, fault)
        module = self._safe(self.module)
        return self._guarded(module, compiled) if compiled else module


def _safe_ops(target: Target) -> dict[str, Callable[..., object]]:
    return {str(op).split(".")[1]: function for op, function in target.safe_ops.items()}


def unsafe_calls(module: fx.GraphModule, target: Target) -> set[int]:
    """The places of the ops that go wrong on the target's device."""
    return dynamo_nodes.calls_of(module, _safe_ops(target), target.device)


def with_safe_ops(module: fx.GraphModule, target: Target, places: set[int]) -> fx.GraphModule:
    return dynamo_nodes.with_calls_replaced(module, _safe_ops(target), places)


def _unless_aliased(module: fx.GraphModule, compiled: Call) -> Call:
    """No guard tells the stock compiler's code that a written input has come to alias another."""
    written = tracing.written_inputs(module)

    def run(*args: object) -> Sequence[object]:
        storages = [storage_id(arg) if isinstance(arg, torch.Tensor) else None for arg in args]
        if any(storages.count(storages[index]) > 1 for index in written):
            warn_once("a graph runs op by op, since it writes to an input that aliases another")
            return module(*args)
        return compiled(*args)

    return run if written else compiled


class StockCompiled:
    """A graph under Inductor or ``hpu_backend``, compiled when it is first called.

    Dynamo's guards are final by then, so it keeps those that the compiler adds for itself.
    """

    def __init__(self, module: fx.GraphModule, compiler: str) -> None:
        self.module, self.compiler = module, compiler
        self._compiled: list[backends.Guarded] = []
        self._has_failed = False

    def __call__(self, *args: object) -> Sequence[object]:
        if self._has_failed:
            return self.module(*args)
        compiled = next((found for found in self._compiled if found.holds_for(args)), None)
        if compiled is None:
            if len(self._compiled) == MOST_COMPILES:
                _warn_failed(self.compiler, f"it was needed for more than {MOST_COMPILES} sizes")
                return self.module(*args)
            with tracing.compiling():
                compiled, fault = backends.attempt(
                    lambda: backends.stock_with_guards(self.compiler, self.module, args)
                )
            if compiled is None:
                self._has_failed = True
                _warn_failed(self.compiler, fault)
                return self.module(*args)
            self._compiled.append(compiled)
        return compiled.run(*args)


def _warn_failed(compiler: str | None, fault: str) -> None:
    warn_once(f"{compiler} cannot take a graph either, so it runs op by op: {fault}")


class InPieces:
    def __init__(
        self, module: fx.GraphModule, pieces: Sequence[Piece], call: Callable[[Piece], Call]
    ) -> None:
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._results = outputs(module.graph)
        self._steps = [(piece, call(piece)) for piece in pieces]
        self._last_use = {n: piece for piece in pieces for n in (*piece.outputs, *piece.inputs)}
        for node in module.graph.output_node().all_input_nodes:
            self._last_use.pop(node, None)

    def __call__(self, *args: object) -> Sequence[object]:
        values = dict(zip(self._inputs, args, strict=True))
        for piece, call in self._steps:
            made = call(*[values[node] for node in piece.inputs])
            values.update(zip(piece.outputs, made, strict=True))
            for node in (*piece.inputs, *piece.outputs):
                if self._last_use.get(node) is piece:
                    del values[node]
        return [values[x] if isinstance(x, fx.Node) else x for x in self._results]
