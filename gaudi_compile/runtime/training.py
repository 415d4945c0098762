"""Runs a plan that needs gradients: its forward program now, and a backward one under autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.compat import autocast, pullback, tracing
from gaudi_compile.compiler.program import Consumed, Program
from gaudi_compile.ir import facts, outputs, shape, spec
from gaudi_compile.ir.graphs import inputs, outputs_by_role, returned
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import Cotangent, GradientOf
from gaudi_compile.ir.sizes import SizeValues
from gaudi_compile.passes.stages import Specialising
from gaudi_compile.passes.training.halves import Halves, for_cotangents, halve
from gaudi_compile.runtime import memory, results
from gaudi_compile.runtime.call import Call
from gaudi_compile.runtime.plan_buckets import Built, PlanBuckets, Setting
from gaudi_compile.runtime.runner import PlanRunner
from gaudi_compile.targets.launcher import Access, Run

Compile = Callable[[fx.Graph, str], Run]  # it is given the graph, and a name for the report


class Programs:
    """Of one bucket. There is a backward program for each set of results that get a gradient."""

    def __init__(self, halves: Halves, compile_half: Compile) -> None:
        self.halves, self._compile = halves, compile_half
        self._forward = compile_half(halves.forward, "forward")
        self._backward: dict[tuple[int, ...], tuple[Run, list[int]]] = {}
        likes = map(spec, inputs(halves.backward)[: len(halves.saved)])
        self.strides = [like.strides for like in likes]

    def __call__(self, given: list[Tensor], symbol_values: Sequence[int]) -> list[Tensor]:
        return self._forward(given)

    def backward(self, present: tuple[int, ...]) -> tuple[Run, list[int]]:
        """With the arguments whose gradients it gives."""
        if present not in self._backward:
            with tracing.compiling():
                graph = for_cotangents(self.halves.backward, present)
                roles = [role for role in outputs_by_role(graph) if isinstance(role, GradientOf)]
                run = self._compile(graph, "backward")
                self._backward[present] = run, [role.index for role in roles]
        return self._backward[present]


def backward_name(bucket: str) -> str:
    return bucket.replace("training", "backward")


class _Buckets(PlanBuckets):
    def _programs(
        self, static: Specialising, call: Call, access: Sequence[Access], name: str
    ) -> Built:
        def compile_half(graph: fx.Graph, half: str) -> Run:
            programs: list[tuple[fx.Graph, Program]] = []
            run = self._compile(programs, graph, [Access.READ] * len(inputs(graph)))
            title = name if half == "forward" else backward_name(name)
            later = self._announce(graph, title, (self.setting.piece, half), (), programs)

            def run_and_report(given: list[Tensor]) -> list[Tensor]:
                made = run(given)
                while later:
                    later.pop()()
                return made

            return run_and_report

        halves = halve(static.padded.graph)
        memory.check_program(halves.forward, call.tensors, self._target, name)
        return Programs(halves, compile_half), []


class TrainingRunner(PlanRunner):
    BUCKETS = _Buckets

    def __init__(self, plan: Plan, setting: Setting) -> None:
        super().__init__(plan, setting)
        assert plan.joint
        made = outputs_by_role(plan.joint).items()
        self._gradients = {role.index: x for role, x in made if isinstance(role, GradientOf)}
        roles = map(facts.role, inputs(plan.joint))
        tracked = [role.number for role in roles if isinstance(role, Cotangent)]
        numbers = [role.number for role in returned(plan.graph)]
        # For each result that can have a gradient: its place among the outputs, and its number.
        self._tracked = {numbers.index(number): number for number in tracked}

    def __call__(self, args: Sequence[object], symbol_values: Sequence[int]) -> list[object]:
        with torch.no_grad(), autocast.off():
            self.check_requirements(args, symbol_values)
            call = self.prepare(args, symbol_values)
        trained = [args[index] for index in self._gradients]
        *made, _ = _Step.apply(functools.partial(self._forward, call), *trained)
        given_back = self.results(call, made)
        for at in self.plan.calling.tracked_results:  # it may have been made from an anchor alone
            if isinstance(result := given_back[at], Tensor) and not result.requires_grad:
                result.requires_grad_()
        return given_back

    def prepare_backward(self, call: Call) -> None:
        """Build the likeliest backward program: that of the loss, if a result is a scalar."""
        programs, nodes = call.bucket.run, outputs(self.plan.graph)
        assert isinstance(programs, Programs)
        losses = tuple(number for at, number in self._tracked.items() if not shape(nodes[at]))
        programs.backward(losses or tuple(self._tracked.values()))

    def _forward(self, call: Call) -> tuple[list[Tensor], list[Tensor], _Backward]:
        """The results, what is saved, and what gives the gradients from that."""
        programs, count = call.bucket.run, len(outputs(self.plan.graph))
        assert isinstance(programs, Programs)
        given = self.with_true_sizes(call, self.open(call))
        computed = self.launch(call, given)
        everything = [*given, *computed]
        saved = [everything[at] for at in programs.halves.saved]
        held = set(map(id, saved))
        # The caller may write to a result, so it is no view and is not the saved tensor.
        made = [
            (x.clone() if id(x) in held else x).detach() for x in self.close(call, computed[:count])
        ]
        atoms = self.plan.axes.atoms
        true, padded = (SizeValues(zip(atoms, x, strict=True)) for x in (call.atoms, call.key))
        return (
            made,
            saved,
            _Backward(
                self.plan,
                programs,
                self._tracked,
                self._gradients,
                true,
                padded,
                not self.setting.tools,
            ),
        )


@dataclass(frozen=True)
class _Backward:
    """Of one call. It holds no tensor."""

    plan: Plan
    programs: Programs
    tracked: dict[int, int]
    gradients: dict[int, fx.Node]  # by argument
    true: SizeValues
    padded: SizeValues
    may_consume: bool

    def _factors(self, node: fx.Node) -> list[results.Factors]:
        return [results.factors(shape(node), self.plan.axes, x) for x in (self.true, self.padded)]

    def __call__(
        self, saved: list[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """``saved`` is emptied."""
        nodes = outputs(self.plan.graph)
        given = {at: x for at in self.tracked if (x := cotangents[at]) is not None}
        run, arguments = self.programs.backward(tuple(self.tracked[at] for at in given))
        taken = (Consumed if self.may_consume else list)(
            map(_laid_out, saved, self.programs.strides)
        )
        saved.clear()
        for at, x in given.items():
            x = results.spread(x, *self._factors(nodes[at]))
            taken.append(x.clone() if x.storage_offset() else x)
        made = dict(zip(arguments, run(taken), strict=True))
        return [
            results.unpadded(made.pop(index), *self._factors(node)) if index in made else None
            for index, node in self.gradients.items()
        ]


def _laid_out(x: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """A hook for saved tensors may give one back in another layout."""
    if strides is None:
        return x.contiguous()
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], tuple[list[Tensor], list[Tensor], _Backward]], *trained: Tensor
    ) -> tuple[Tensor, ...]:
        with autocast.off():
            made, saved, ctx.run = run()
        tie = torch.empty(0, device="cpu")  # as a saved result, it leads to all that is trained
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tie, *saved)
        ctx.mark_non_differentiable(*(x for at, x in enumerate(made) if at not in ctx.run.tracked))
        return *made, tie

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tie, *saved = ctx.saved_tensors
        pullback.release_saved_tensors(ctx)
        run = functools.partial(ctx.run, saved, cotangents)
        with autocast.off():
            return None, *(_Once.apply(run, tie, *cotangents) if torch.is_grad_enabled() else run())


class _Once(torch.autograd.Function):
    """Under ``create_graph=True`` the gradients are right, and differentiating them raises."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], list[Tensor | None]], *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            'torch.compile with backend="gaudi" does not currently support double backward'
        )
