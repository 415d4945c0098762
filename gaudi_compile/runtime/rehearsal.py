"""Warm-up's calls, in which a program runs only once. Every other call gets blank results.

So a request costs little more than Dynamo's guards, and may start at any length.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from gaudi_compile.compiler.bucketing import Ladders
from gaudi_compile.ir import Spec
from gaudi_compile.targets.driver import SizedRun


@dataclass
class Rehearsal:
    builds: bool = False  # or else it only finds out what is missing
    is_wanted: Callable[[], bool] = lambda: True  # or else this call only fills a cache
    missing: dict[Hashable, float] = field(default_factory=dict)  # with the seconds to build each
    ladders: dict[tuple[int, str], Ladders] = field(default_factory=dict)  # by identity and stage
    features: dict[Hashable, list[Tensor]] = field(default_factory=dict)  # that towers have made
    needs_results: bool = False  # Python reads a graph's results, or keeps them in the model

    def remembered(self, key: Hashable, run: SizedRun) -> SizedRun:
        """For a tower, whose results Python reads too. It is given the same image each time."""

        def run_once(inputs: list[Tensor], values: Sequence[int]) -> list[Tensor]:
            if key not in self.features:
                self.features[key] = run(inputs, values)
            return [x.clone() for x in self.features[key]]

        return run_once


current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextmanager
def under(rehearsal: Rehearsal | None) -> Iterator[None]:
    token = current.set(rehearsal)
    try:
        yield
    finally:
        current.reset(token)


def blank(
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
