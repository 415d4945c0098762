"""The report that ``record()`` yields, and the calls with which the compiler fills it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from gaudi_compile.caches import CACHES
from gaudi_compile.errors import GaudiCompileWarning
from gaudi_compile.report.advice import advice
from gaudi_compile.report.text import render

_HPU_GRAPH_EVENTS = ("captured", "captured_for_further_caches", "replayed", "dropped")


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
    high_precision: list[Refusal] = field(default_factory=list)  # what fp8 left out, and why
    kernels: dict[str, int] = field(default_factory=dict)  # fused ops, by their Gaudi kernel
    without_kernel: list[Refusal] = field(default_factory=list)  # the other fused ops

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for refusal in data["refusals"] + data["without_kernel"]:
            refusal["advice"] = advice(refusal["pattern"], refusal["reason"])
        return data


class Report:
    """All that was compiled or run inside a ``record()`` block."""

    def __init__(self) -> None:
        self._graphs: list[GraphReport] = []
        self._reused: list[GraphReport] = []
        self._programs = 0
        self._warnings: list[str] = []
        self._buckets: dict[str, list[int]] = {}  # calls, real entries, all entries
        self._hpu_graphs = dict.fromkeys(_HPU_GRAPH_EVENTS, 0)
        self._failed_checks: dict[str, str] = {}
        self._loop_steps = {"steps": 0, "checked_steps": 0}
        self._stock_loop: dict[str, None] = {}
        self._glue: dict[str, str] = {}
        self._cache: list[dict[str, str]] = []

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold; docs/usage.md lists the keys."""
        return {
            "graphs": [graph.to_dict() for graph in self._graphs],
            "reused_graphs": [graph.to_dict() for graph in self._reused],
            "programs": self._programs,
            "buckets": {
                name: {"calls": calls, "padding": round(1 - real / padded, 4)}
                for name, (calls, real, padded) in self._buckets.items()
            },
            "hpu_graphs": dict(self._hpu_graphs),
            "decode_loop": {**self._loop_steps, "stock_loop": list(self._stock_loop)},
            "glue": dict(self._glue),
            "cache": {
                "hits": sum(entry["outcome"] == "hit" for entry in self._cache),
                "misses": sum(entry["outcome"] == "miss" for entry in self._cache),
                "entries": list(map(dict, self._cache)),
            },
            "failed_self_checks": dict(self._failed_checks),
            "warnings": list(self._warnings),
        }

    def __str__(self) -> str:
        return render(self.to_dict())


# Shared by all threads, since a streaming `generate` runs in a thread of its own.
_open: list[Report] = CACHES.keep("open reports", [])
_warned: set[str] = CACHES.add("warnings", set())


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


def bucket_ran(name: str, real: int, padded: int) -> None:
    for report in _open:
        calls, all_real, all_padded = report._buckets.get(name, (0, 0, 0))
        report._buckets[name] = [calls + 1, all_real + real, all_padded + padded]


def count_hpu_graph(event: str) -> None:
    for report in _open:
        report._hpu_graphs[event] += 1


def loop_stepped(is_checked: bool) -> None:
    for report in _open:
        report._loop_steps["steps"] += 1
        report._loop_steps["checked_steps"] += is_checked


def stock_loop_ran(reason: str) -> None:
    for report in _open:
        report._stock_loop[reason] = None


def glue_ran(module: str, reason: str) -> None:
    for report in _open:
        report._glue[module] = reason


def cache_used(kind: str, name: str, outcome: str, reason: str = "") -> None:
    entry = {"kind": kind, "name": name, "outcome": outcome, "reason": reason}
    for report in _open:
        if outcome != "not stored" or entry not in report._cache:
            report._cache.append(entry)


def self_check_failed(kernel: str, fault: str) -> None:
    for report in _open:
        report._failed_checks[kernel] = fault


def warn_once(message: str, key: str | None = None) -> None:
    """Put ``message`` in every open report, and warn unless ``key`` has warned before."""
    for report in _open:
        if message not in report._warnings:
            report._warnings.append(message)
    key = key or message
    if key not in _warned:
        _warned.add(key)
        warnings.warn(f"gaudi_compile: {message}", GaudiCompileWarning, stacklevel=2)
