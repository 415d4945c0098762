"""What is known of the request that a call belongs to. ``integrations/`` finds that out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from gaudi_compile.targets import Target

if TYPE_CHECKING:
    from gaudi_compile.runtime.runner import PlanRunner


@dataclass(frozen=True)
class Sized:
    """The bucket of a call whose caller has padded it."""

    name: str
    true: int
    padded: int


@dataclass(frozen=True)
class Request:
    final_length: int = 0  # the most rows that a cache will need, if that is known
    hides_cache: bool = False  # no caller will see the cache's entries
    is_callers_cache: bool = False  # the caller's code can see it while the request runs
    # The decode loop's offer to run a plan's call. It gives the results, or declines with None.
    take_call: (
        Callable[[PlanRunner, Sequence[object], Sequence[int]], list[object] | None] | None
    ) = None
    sized: Sized | None = None
    beams: int = 1
    is_for_tower: bool = False


FINDERS: list[Callable[[Target], Request | None]] = []
_stated: ContextVar[Request | None] = ContextVar("request", default=None)
_UNKNOWN = Request()
# In a warm-up: a request goes on past its stop token, and may be made to take the stock loop.
is_rehearsal = ContextVar("is_rehearsal", default=False)
rehearses_stock_loop = ContextVar("rehearses_stock_loop", default=False)
# While the decode loop only tests the guards: a graph that is reached tells it which plan would
# run, if any, and on what. It raises, so nothing is compiled or run and other ranks never know.
on_arrival: ContextVar[Callable[[PlanRunner | None, Sequence[object]], NoReturn] | None] = (
    ContextVar("on_arrival", default=None)
)


def current(target: Target) -> Request:
    return _stated.get() or next(filter(None, (find(target) for find in FINDERS)), _UNKNOWN)


@contextmanager
def stating(request: Request) -> Iterator[None]:
    token = _stated.set(request)
    try:
        yield
    finally:
        _stated.reset(token)
