"""The report that ``record()`` yields, and the calls with which the compiler fills it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from gaudi_compile.errors import GaudiCompileWarning
from gaudi_compile.report.text import render


@dataclass(frozen=True)
class Refusal:
    """Something that looked as if it could be rewritten and was left as it is."""

    pattern: str
    module: str
    reason: str
    source: str = ""


@dataclass(eq=False)
class GraphReport:
    """What became of one graph that Dynamo captured."""

    rewrites: dict[str, int] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)
    bucketed: bool = False
    graph_break: str | None = None


class Report:
    """All that was compiled or run inside a ``record()`` block."""

    def __init__(self) -> None:
        self._graphs: list[GraphReport] = []
        self._reused: list[GraphReport] = []
        self._programs = 0
        self._warnings: list[str] = []

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold; docs/usage.md lists the keys."""
        return {
            "graphs": [asdict(graph) for graph in self._graphs],
            "reused_graphs": [asdict(graph) for graph in self._reused],
            "programs": self._programs,
            "warnings": list(self._warnings),
        }

    def __str__(self) -> str:
        return render(self.to_dict())


# Shared by all threads, since a streaming `generate` runs in a thread of its own.
_open: list[Report] = []
_warned: set[str] = set()


@contextmanager
def record() -> Iterator[Report]:
    """Collect a report of all that is compiled or run inside the block."""
    report = Report()
    _open.append(report)
    try:
        yield report
    finally:
        _open.remove(report)


def graph_captured(graph: GraphReport) -> None:
    for report in _open:
        report._graphs.append(graph)


def graph_ran(graph: GraphReport) -> None:
    for report in _open:
        if graph not in report._graphs and graph not in report._reused:
            report._reused.append(graph)


def program_built() -> None:
    for report in _open:
        report._programs += 1


def warn_once(message: str, key: str | None = None) -> None:
    """Put ``message`` in every open report, and warn unless ``key`` has warned before."""
    for report in _open:
        if message not in report._warnings:
            report._warnings.append(message)
    key = key or message
    if key not in _warned:
        _warned.add(key)
        warnings.warn(f"gaudi_compile: {message}", GaudiCompileWarning, stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()
