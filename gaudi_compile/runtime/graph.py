"""What Dynamo calls in place of a graph: finds or makes a plan, or runs the graph as it is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat import autocast, dtensor, tracing
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.errors import ConfigError, GaudiCompileError, Unsupported
from gaudi_compile.ir.results import Captured
from gaudi_compile.options import Options
from gaudi_compile.passes.capture import capture
from gaudi_compile.report import GraphReport, Refusal, events
from gaudi_compile.runtime import ranks, verify
from gaudi_compile.runtime.plan import Plan
from gaudi_compile.targets import target_for

MOST_PLANS = 32
MOST_EXACT_PLANS = 4  # each is compiled for one shape only


class _Variant:
    """The graph for one set of values of its Python floats."""

    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self.plans: list[Plan] = []
        self.can_be_padded = True
        inputs = captured.graph.find_nodes(op="placeholder")
        self.unwritten = [
            node.meta["input"]
            for node in inputs
            if captured.writes
            and not node.meta["is_weight"]
            and node.meta["input"] not in captured.writes
        ]

    def symbol_values(self, args: Sequence[Any]) -> list[int]:
        sources = self.captured.symbols.values()
        return [args[index] if axis is None else args[index].shape[axis] for index, axis in sources]

    def writes_to_an_alias(self, args: Sequence[Any]) -> bool:
        written = {storage_id(args[index]) for index in self.captured.writes}
        others = (storage_id(args[index]) for index in self.unwritten if index < len(args))
        return len(written) < len(self.captured.writes) or not written.isdisjoint(others)


class CompiledGraph:
    """All work waits for the first call, where Dynamo's trace is over and errors reach the user."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.options = module, options
        self.report = GraphReport(graph_break=tracing.graph_break(module))
        self._floats = tracing.float_inputs(module)
        self._variants: dict[tuple[str, ...], _Variant] = {}
        self._needs_gradients = tracing.needs_gradients(module)
        self._left_alone = False
        self._may_be_shared = ranks.are_running() and not self._needs_gradients
        self._shards: dtensor.Shards | None = None
        self._peers: ranks.Peers | None = None
        if options.dump_dir:
            from gaudi_compile.report import dump

            dump.start(options.dump_dir)
        events.graph_captured(self.report)

    def __call__(self, *args: Any) -> Any:
        events.graph_ran(self.report)
        if self._may_be_shared:
            self._find_ranks(args)
        if self._shards:
            args = self._shards.unwrap(args)
        if self._peers:
            with self._peers:
                return self._run_with_peers(self._peers, args)
        if not self._left_alone:
            try:
                return self._run_compiled(args)
            except Unsupported as reason:
                self._refuse("graph", f"{reason}", "a graph runs uncompiled")
        return self.module(*args)

    def _find_ranks(self, args: Sequence[Any]) -> None:
        """From here on ``self.module`` works on plain tensors."""
        try:
            if not self._shards and dtensor.is_sharded(self.module):
                with tracing.compiling():
                    self._shards = dtensor.Shards(self.module, args)
                self.module = self._shards.module
            self._peers = ranks.peers_of(self.module)
        except Unsupported as reason:
            self._refuse("graph", f"{reason}", "a graph runs uncompiled")
            self._left_alone = True
        if self._peers and self.options.verify:
            raise ConfigError("verify reruns parts of a graph, so it needs a single rank")
        self._may_be_shared = False

    def _run_with_peers(self, peers: ranks.Peers, args: Sequence[Any]) -> Any:
        if not self._left_alone:
            try:
                try:
                    return self._run_compiled(args)
                except Unsupported as reason:
                    peers.agree(ranks.Outcome(ranks.UNCOMPILED, f"{reason}"))
            except ranks.LeftUncompiled as reason:
                self._refuse("graph", f"{reason}", "a graph runs uncompiled")
                self._left_alone = not any(variant.plans for variant in self._variants.values())
        peers.announce(ranks.UNCOMPILED)
        return self.module(*args)

    def _run_compiled(self, args: Sequence[Any]) -> Any:
        floats = tuple([repr(args[index].item()) for index in self._floats])
        variant = self._variants.get(floats) or self._capture(floats, args)
        if variant.captured.writes and variant.writes_to_an_alias(args):
            raise Unsupported("it writes to an input that shares its storage with another")
        values = variant.symbol_values(args)
        plan = next((plan for plan in variant.plans if plan.holds_for(values)), None)
        if plan is None:
            return self._run_new_plan(variant, args, values)
        if torch.is_grad_enabled() or autocast.is_on():  # both are already part of the graph
            with torch.no_grad(), autocast.off():
                return self._run_plan(plan, args, values)
        return self._run_plan(plan, args, values)

    def _run_plan(self, plan: Plan, args: Sequence[Any], values: list[int]) -> Any:
        if self.options.verify:
            return verify.call_and_compare(plan, self.module, args, values)
        return plan(args, values)

    def _capture(self, floats: tuple[str, ...], args: Sequence[Any]) -> _Variant:
        self.target = target_for(tracing.devices(self.module), self.options)
        if self.report.graph_break:
            events.warn_once(
                f"a graph break splits the code into fragments: {self.report.graph_break}",
                key="graph break",
            )
        try:
            if self._needs_gradients:
                raise Unsupported("gradients are enabled, and the fast path needs torch.no_grad()")
            if len(self._variants) == MOST_PLANS:
                raise Unsupported(f"a Python float in it has had more than {MOST_PLANS} values")
            with tracing.compiling():
                if floats in self._variants:  # another thread was first
                    return self._variants[floats]
                literals = {i: float(text) for i, text in zip(self._floats, floats, strict=True)}
                self._variants[floats] = _Variant(capture(self.module, args, literals))
        except Unsupported:
            self._left_alone = not self._variants and not self.options.strict
            raise
        return self._variants[floats]

    def _run_new_plan(self, variant: _Variant, args: Sequence[Any], values: list[int]) -> Any:
        if len(variant.plans) >= (MOST_PLANS if variant.can_be_padded else MOST_EXACT_PLANS):
            raise Unsupported(f"it already has plans for {len(variant.plans)} other sets of sizes")
        exact_sizes = not variant.can_be_padded
        make_plan = functools.partial(ranks.SharedPlan, self._peers) if self._peers else Plan
        found = GraphReport(bucketed=not exact_sizes, graph_break=self.report.graph_break)
        with tracing.compiling(), torch.no_grad(), autocast.off():
            plan = make_plan(
                variant.captured, args, values, self.options, self.target, found, exact_sizes
            )
        self.report.rewrites, self.report.high_precision = found.rewrites, found.high_precision
        for refusal in found.refusals:
            self._note(refusal, f"{refusal.pattern} is not fused")
        try:
            with torch.no_grad(), autocast.off():
                results = self._run_plan(plan, args, values)
        except Unsupported as reason:
            if exact_sizes:
                raise
            self._refuse("padding", str(reason), "a graph is compiled anew for each size")
            self.report.bucketed = variant.can_be_padded = False
            return self._run_new_plan(variant, args, values)
        self.report.bucketed = variant.can_be_padded
        variant.plans.append(plan)
        return results

    def _refuse(self, pattern: str, reason: str, consequence: str) -> None:
        self._note(Refusal(pattern, "", reason), consequence)

    def _note(self, refusal: Refusal, consequence: str) -> None:
        place = refusal.module or refusal.source
        message = f"{consequence}{place and ' at ' + place}: {refusal.reason}"
        is_new = refusal not in self.report.refusals
        if is_new:
            self.report.refusals.append(refusal)
        if self.options.strict:
            raise GaudiCompileError(f"{message} (strict=True makes this an error)") from None
        repeats = any(r.reason == refusal.reason for r in self.report.refusals[:-1])
        if is_new and not repeats:
            events.warn_once(message, key=f"{refusal.pattern}: {refusal.reason}")
