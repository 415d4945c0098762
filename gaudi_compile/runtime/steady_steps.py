"""Runs decode steps that feed themselves, for as long as one program holds.

The first is *checked*: the model is called, Dynamo's guards pass, and the plan's call is taken over
here. The steps after it bypass Dynamo, and test only its guards on sizes.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import autocast
from gaudi_compile.compiler.buckets import length_ladder
from gaudi_compile.compiler.endings import IDS, NOISE, SCORES, Ending, Setting, traced_ending
from gaudi_compile.errors import StockStep
from gaudi_compile.ir import Spec, facts, outputs, shape, spec
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import is_random
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import IN_SLABS, Activation, LoopSlab, Recurrent, Role
from gaudi_compile.passes.join import GOES_ON, LOGITS, STATUS, Joint
from gaudi_compile.report import events
from gaudi_compile.runtime import requests
from gaudi_compile.runtime.call import Call
from gaudi_compile.runtime.carried import Carried, Seen, places_in
from gaudi_compile.runtime.requests import Request
from gaudi_compile.runtime.runner import PlanRunner
from gaudi_compile.targets.launcher import Access, Lease, SameInputs

_steady_plans = CACHES.add("steady plans", weakref.WeakSet[Plan]())


@dataclass(frozen=True)
class Start:
    """Where a request stands. ``tokens``, ``mask`` and ``positions`` are names of ``arguments``."""

    arguments: Mapping[str, object]  # of the model's next call
    tokens: str
    mask: str
    positions: str
    ids: Tensor
    unfinished: Tensor
    ending: Ending
    keeps_logits: bool
    may_run_ahead: bool


@dataclass(frozen=True)
class Step:
    """A step that has been launched."""

    number: int  # 0 for the checked one
    call: Call
    read: Callable[[], list[list[int]]]  # waits for the step, and gives its status
    take_back_draws: Callable[[], None]
    scores: Tensor | None
    logits: Tensor | None


class _Arrived(Exception):
    """Ends a call of the model once its guards have passed, and before it changes anything."""


class SteadySteps:
    """Use it once: ``check``, then ``launch`` any number of times, then ``settle``."""

    def __init__(self, start: Start, request: Request) -> None:
        self._start, self._request = start, request
        self._before = places_in(start.arguments)
        self.refusal: StockStep | None = None
        self.last: Step | None = None
        self._has_checked = False  # as it then does before each step
        self._seen: Seen | None = None

    def check(self, call_model: Callable[[], Mapping[str, object]]) -> Mapping[str, object]:
        """Call the model. If there is a ``refusal`` afterwards, only the model has run."""
        with requests.stating(replace(self._request, take_call=self._take)):
            outputs = call_model()
        try:
            if not self.refusal:
                self._learn(outputs)
        except StockStep as refusal:
            self.refusal = refusal.with_traceback(None)
            if self.last:
                self.last.take_back_draws()
        self._before, self._seen = {}, None  # which hold the cache's old entries
        return outputs

    def _take(
        self, runner: PlanRunner, args: Sequence[object], values: Sequence[int]
    ) -> list[object] | None:
        if self.refusal or self.last:
            return None
        try:
            call = self._prepare(runner, args, values)
        except StockStep as refusal:
            self.refusal = refusal.with_traceback(None)
            return None
        self._bind(call)
        if self._start.may_run_ahead and self._driver.lead:
            runner.setting.peers.offer_to_run_ahead()
        self.last = self._launch(0, call)
        results = runner.results(call, runner.close(call, [self._slabs[LOGITS].clone()]))
        self._seen = Seen(args, values, results, self._before)
        return results

    def _prepare(self, runner: PlanRunner, args: Sequence[object], values: Sequence[int]) -> Call:
        start, setting = self._start, runner.setting
        if runner.plan not in _steady_plans:
            _refuse_odd_plan(runner.plan)
            _steady_plans.add(runner.plan)
        if not setting.frame or not setting.frame.is_all_that_runs(SteadySteps.check.__code__):
            raise StockStep("uncompiled code runs around the model's graph")
        given = {
            id(args[r.index]): r
            for r in runner.plan.input_roles
            if isinstance(r, Activation) and r.index < len(args)
        }
        tokens, self._mask, positions = (
            given.get(id(start.arguments.get(name)))
            for name in (start.tokens, start.mask, start.positions)
        )
        call = runner.size_up(runner.tensors(args), values, self._request)
        (logits,) = outputs(runner.plan.graph)
        is_row = shape(logits)[1:-1] == (1,)
        batch, rows = runner.true_and_padded(call, shape(logits)[0]) if is_row else (0, 0)
        if not tokens or batch != len(start.ids):
            raise StockStep("the model's graph does not lead from one token to one row of logits")
        self._runner, self._frame, self._driver = runner, setting.frame, setting.target.driver()
        (self._batch, self._length), device = start.ids.shape, setting.target.device
        true_logits = spec(logits).like((self._batch, *shape(logits)[1:]))
        self._traced = traced_ending(start.ending, true_logits, self._length, setting.target)
        self._room = length_ladder(setting.options)(self._length + 1)
        self._ending = self._traced.static(rows, self._room, device)
        padded = true_logits.like((rows, *true_logits.shape[1:]))
        self._joint = Joint(self._ending.graph, self._ending.text, padded, tokens, positions)
        runner.prepare_joined(call, self._joint)
        return call

    def _bind(self, call: Call) -> None:
        """Put all that a step reads into slabs."""
        runner, start = self._runner, self._start
        given, roles = runner.open(call), list(map(facts.role, inputs(runner.plan.graph)))
        count = len(runner.true_sizes(call) + self._ending.true_sizes(self._batch, self._length))
        likes = {
            at: Spec.of(given[at]).like()
            for at, role in enumerate(roles)
            if call.bucket.access[at] is Access.SLAB and not isinstance(role, IN_SLABS)
        }
        self._sizes = len(given)
        likes[self._sizes] = Spec((count,), torch.int64, runner.setting.target.device).like()
        own = self._joint.slabs
        likes |= dict(enumerate(own.values(), self._sizes + 1))
        # Outside inference mode, so that a request from either mode can reuse them.
        with torch.inference_mode(False):
            self._leases: list[Lease] = runner.launcher.slabs(
                [(-1 - at, like) for at, like in likes.items()]
            )
        slabs = {at: lease.slab for at, lease in zip(likes, self._leases, strict=True)}
        self._inputs: list[Tensor] = SameInputs(
            slabs[at] if at in slabs else given[at] for at in range(self._sizes + 1 + len(own))
        )
        self._slabs: dict[Role, Tensor] = dict(
            zip(own, self._inputs[self._sizes + 1 :], strict=True)
        )
        for at in (at for at in slabs if at < self._sizes):
            if self._mask and roles[at] == self._mask:  # it holds the ones of later steps already
                _put(slabs[at].fill_(1), call.tensors[self._mask.index])
            else:
                slabs[at].copy_(given[at])
        status = start.unfinished[:, None].expand(-1, self._slabs[STATUS].shape[1]).clone()
        status[:, GOES_ON] = 1
        first: dict[LoopSlab, Setting] = {
            STATUS: status,
            IDS: start.ids,
            **self._traced.operands(start.ending.settings),
        }
        for role, value in first.items():
            if role in self._slabs:
                _put(self._slabs[role].zero_(), value)

    def _learn(self, outputs: Mapping[str, object]) -> None:
        seen, logits = self._seen, outputs.get("logits")
        if not seen or not self.last or not any(result is logits for result in seen.results):
            raise StockStep("the model's step is not one compiled graph")
        start, after = self._start, places_in(self._start.arguments)
        growing = start.mask if start.mask in after else None
        self._carried = Carried(self._runner.plan, self._frame, seen, after, growing)
        fed = (self._joint.tokens, self._joint.positions, self._mask)
        self._varying = {role.index for role in fed if isinstance(role, Activation)}
        self._varying |= self._carried.entry_arguments
        self._varying |= {
            at for places in self._runner.signature.pasts for at in places if at is not None
        }
        for place in self._varying:
            self.last.call.tensors[place] = self._slabs[STATUS]  # any tensor but the old entry

    @functools.cached_property
    def lead(self) -> int:
        """How many steps may be launched before the last one's result is read."""
        is_wanted = self._start.may_run_ahead and self._driver.lead
        return self._driver.lead if is_wanted and self._runner.setting.peers.all_run_ahead() else 0

    def guards_pass(self, call_model: Callable[[], object]) -> bool:
        """Dynamo's full check, for a model that may have been changed. It runs nothing.

        ``call_model`` passes what the step after the checked one would have been given.
        """
        assert self.last is not None
        bound, found = self.last.call.tensors, []

        def compare(runner: PlanRunner | None, args: Sequence[object]) -> NoReturn:
            if runner is self._runner:
                pairs = enumerate(zip(self._runner.tensors(args), bound, strict=False))
                changed = {
                    at for at, (new, old) in pairs if new is not old and isinstance(new, Tensor)
                }
                found.append(changed <= self._varying)
            raise _Arrived

        token = requests.on_arrival.set(compare)
        try:
            with contextlib.suppress(_Arrived):
                call_model()
        finally:
            requests.on_arrival.reset(token)
        self._has_checked, self._inputs = True, list(self._inputs)  # no guard sees `.data =`
        return found == [True]

    def next_call(self) -> Call | None:
        """``None`` if the next step needs another program, or another graph."""
        assert self.last is not None
        last, number, runner = self.last.call, self.last.number + 1, self._runner
        length, values = self._length + number, self._carried.symbol_values(number)
        if values is None or not runner.holds_for(values):
            return None
        if self._traced.reads_ids and length >= self._room:
            return None
        if not self._traced.holds_for(self._start.ending.settings, self._batch, length):
            return None
        call = runner.size_up(last.tensors, values, self._request)
        pairs = list(zip(call.opened, last.opened, strict=True))
        if call.key != last.key or not all(new.can_follow(old) for new, old in pairs):
            return None
        for new, old in pairs:
            new.follow(old)
        call.recurrent, call.cross_caches = last.recurrent, last.cross_caches
        return call

    def launch(self, call: Call) -> Step:
        assert self.last is not None
        bucket = self.last.call.bucket
        call.take(
            bucket if self.last.number else replace(bucket, run=self._driver.repeated(bucket.run))
        )
        with self._runner.setting.peers, torch.no_grad(), autocast.off():
            self.last = self._launch(self.last.number + 1, call)
        return self.last

    def _launch(self, number: int, call: Call) -> Step:
        slabs, batch, driver = self._slabs, self._batch, self._driver
        sizes = self._runner.true_sizes(call) + self._ending.true_sizes(
            batch, self._length + number
        )
        self._inputs[self._sizes].copy_(
            torch.tensor(sizes, dtype=torch.int64, device="cpu"), non_blocking=True
        )
        take_back_draws = driver.draw(slabs[NOISE][:batch]) if NOISE in slabs else _nothing
        self._runner.launch(call, self._inputs)
        events.loop_stepped(is_checked=not number or self._has_checked)
        read, scores, logits = driver.fetch(slabs[STATUS]), None, None
        if SCORES in slabs:
            scores = slabs[SCORES][:batch].clone()
        if self._start.keeps_logits:
            logits = slabs[LOGITS][:batch, 0].to(torch.float32, copy=True)
        return Step(number, call, read, take_back_draws, scores, logits)

    def settle(self, kept: Step, has_ended: bool) -> None:
        """Leave the cache object and the random state as they were just after ``kept``.

        Only a step past the end leaves recurrent states alone. If the request is cut short before
        that, the rest of the cache goes on to the step that they are at.
        """
        if self.last and self.last is not kept:
            self.last.take_back_draws()
            kept = self.last if kept.call.recurrent and not has_ended else kept
        if kept.number:
            with torch.no_grad():
                made = self._runner.close(kept.call, [self._slabs[LOGITS]])
                self._carried.store(kept.number, self._runner.results(kept.call, made))
        self.last = None


def _nothing() -> None:
    pass


def _put(slab: Tensor, value: Setting) -> None:
    if isinstance(value, Tensor):
        slab[tuple(map(slice, value.shape))] = value
    else:
        slab.fill_(value)


def _refuse_odd_plan(plan: Plan) -> None:
    if where := plan.findings.graph_break:
        raise StockStep(f"the model's step is split at a graph break: {where}")
    if not plan.findings.bucketed:
        raise StockStep("the model's graph is compiled for each size")
    recurrent = [role for role in plan.input_roles if isinstance(role, Recurrent)]
    if len(plan.calling.writes) > len(recurrent):
        raise StockStep("the model writes in place to a static cache or to another state")
    if not (plan.groups or recurrent) or not all(slab.past for slab in plan.slabs):
        raise StockStep("the model's step appends to no KV cache")
    if len(outputs(plan.graph)) != 1:
        raise StockStep("the step returns more than logits and a KV cache, or is being measured")
    if plan.requirements:
        raise StockStep("the model checks its inputs at each step")
    if any(map(is_random, plan.graph.nodes)):
        raise StockStep("the model draws random numbers")
