"""Warm-up's calls, in which a program runs only once. Every other call gets blank results.

So a request costs little more than Dynamo's guards, and may start at any length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from torch import Tensor

from gaudi_compile.compiler.bucketing import Ladders
from gaudi_compile.ir import Spec, outputs, spec
from gaudi_compile.passes.join import Joint
from gaudi_compile.runtime.call import Bucket, Call
from gaudi_compile.runtime.plan_buckets import PlanBuckets
from gaudi_compile.targets.driver import SizedRun


@dataclass
class Rehearsal:
    builds: bool = False  # or else it only finds out what is missing
    is_wanted: Callable[[], bool] = lambda: True  # or else this call only fills a cache
    missing: dict[Hashable, float] = field(default_factory=dict)  # with the seconds to build each
    ladders: dict[tuple[int, str], Ladders] = field(default_factory=dict)  # by identity and stage
    features: dict[Hashable, list[Tensor]] = field(default_factory=dict)  # that towers have made
    needs_results: bool = False  # Python reads a graph's results, or keeps them in the model

    def bucket(self, buckets: PlanBuckets, call: Call, joint: Joint | None) -> Bucket:
        """What a call runs in place of its bucket."""
        plan, frame = buckets.plan, buckets.setting.frame
        is_whole = plan.findings.bucketed and not plan.findings.graph_break
        is_read = not (is_whole and frame) or frame.changes_the_model
        if not (plan.is_tower or is_read or self.needs_results):
            return self._blank_bucket(buckets, call, joint)
        self.needs_results |= not plan.is_tower
        bucket = buckets.find(call, joint) or buckets.build(call, joint)
        seen = (buckets, buckets.key(call, joint), tuple(call.atoms))
        return replace(bucket, run=self._remembered(seen, bucket.run)) if plan.is_tower else bucket

    def _blank_bucket(self, buckets: PlanBuckets, call: Call, joint: Joint | None) -> Bucket:
        plan, target, bucket = buckets.plan, buckets.setting.target, buckets.find(call, joint)
        is_missing, first = bucket is None and self.is_wanted(), None
        if is_missing and self.builds:
            bucket = buckets.build(call, joint)
            first = bucket.run
        elif is_missing:
            self.missing[buckets, buckets.key(call, joint)] = target.seconds_to_compile(plan)
        bucket = bucket or buckets.unbuilt(call, joint)
        made = zip(outputs(plan.graph), bucket.shapes.output_factors, strict=True)
        likes = [] if joint else [spec(x).like(map(math.prod, factors)) for x, factors in made]
        # An op between programs, or another rank, would wait for results that never come.
        is_safe = bucket.is_one_program and not buckets.setting.peers
        around = target.driver().compiling_only if is_safe else nullcontext
        return replace(bucket, run=_blank(likes, first, around))

    def _remembered(self, key: Hashable, run: SizedRun) -> SizedRun:
        """For a tower, whose results Python reads too. It is given the same image each time."""

        def run_once(inputs: list[Tensor], values: Sequence[int]) -> list[Tensor]:
            if key not in self.features:
                self.features[key] = run(inputs, values)
            return [x.clone() for x in self.features[key]]

        return run_once


current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def _blank(
    results: Sequence[Spec],
    first: SizedRun | None,
    around: Callable[[], AbstractContextManager[None]],
) -> SizedRun:
    """Gives zeros. Its first call runs ``first`` too, under ``around``, so that a card compiles."""
    waiting = [first] if first else []

    def run(inputs: list[Tensor], values: Sequence[int]) -> list[Tensor]:
        if waiting:
            with around():
                waiting.pop()(inputs, values)
        return [like.empty().zero_() for like in results]

    return run
