"""A report as plain text."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any


def render(report: dict[str, Any]) -> str:
    graphs, reused = report["graphs"], report["reused_graphs"]
    lines = [
        f"{_count(len(graphs), 'graph')} captured, {_count(report['programs'], 'program')} built"
    ]
    for number, graph in enumerate(graphs + reused, 1):
        notes = ["bucketed" if graph["bucketed"] else "not bucketed"]
        if number > len(graphs):
            notes.append("captured earlier")
        fused = ", ".join(f"{count} {name}" for name, count in graph["rewrites"].items())
        lines.append(f"graph {number} ({', '.join(notes)}): {fused or 'nothing fused'}")
        if kernels := ", ".join(f"{count} {name}" for name, count in graph["kernels"].items()):
            lines.append(f"  Gaudi kernels: {kernels}")
        lines += [f"  {line}" for line in _refusals(graph["without_kernel"], "no Gaudi kernel for")]
        lines += [f"  {line}" for line in _refusals(graph["refusals"], "refused")]
        lines += [f"  {line}" for line in _refusals(graph["high_precision"], "not in fp8:")]
        if graph["graph_break"]:
            lines.append(f"  ends at a graph break: {graph['graph_break']}")
    for name, use in report["buckets"].items():
        lines.append(f"bucket {name}: {_count(use['calls'], 'call')}, {use['padding']:.0%} padding")
    if counts := [f"{n} {what.replace('_', ' ')}" for what, n in report["hpu_graphs"].items() if n]:
        lines.append(f"HPU graphs: {', '.join(counts)}")
    loop = report.get("decode_loop", {})  # an older report.json has none
    if loop.get("steps"):
        steps, checked = _count(loop["steps"], "step"), loop["checked_steps"]
        lines.append(f"decode loop: {steps} as one program, {checked} with all guards checked")
    lines += [f"stock decode loop: {reason}" for reason in loop.get("stock_loop", ())]
    glue = report.get("glue", {}).items()
    lines += [f"between its parts' programs, {name} ran as Python: {why}" for name, why in glue]
    lines += _cache(report.get("cache", {}))
    lines += [f"warning: {message}" for message in report["warnings"]]
    return "\n".join(lines)


def _cache(cache: dict[str, Any]) -> list[str]:
    if not cache.get("entries"):
        return []
    others = Counter(
        (x["outcome"], x["kind"], x["reason"]) for x in cache["entries"] if x["reason"]
    )
    lines = [f"  {outcome}, {_count(n, kind)}: {why}" for (outcome, kind, why), n in others.items()]
    return [f"cache_dir: {cache['hits']} hit, {cache['misses']} missed", *lines]


def _refusals(refusals: list[dict[str, str]], verb: str) -> list[str]:
    """One line for a refusal that repeats from layer to layer."""
    folded = [re.sub(r"\.\d+(?=\.|$)", ".*", refusal["module"]) for refusal in refusals]
    keys = [(r["pattern"], module, r["reason"]) for r, module in zip(refusals, folded, strict=True)]
    lines = []
    for key, count in Counter(keys).items():
        first = refusals[keys.index(key)]
        place = f"{key[1]} ({count} times)" if count > 1 else first["module"] or first["source"]
        lines.append(f"{verb} {first['pattern']} at {place or 'the top level'}: {first['reason']}")
        if first["source"] and first["source"] != place:
            lines.append(f"  line: {first['source']}")
        if "advice" in first:
            lines.append(f"  try: {first['advice']}")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def with_unit(count: float, unit: str) -> str:
    """Such as "1.25 GB", in powers of 1000."""
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
