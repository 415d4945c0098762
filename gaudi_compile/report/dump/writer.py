"""Writes a dump as programs are built, so that it is there even if the process later dies."""

from __future__ import annotations

import atexit
import json
import weakref
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import fx

from gaudi_compile.fp8.measurements import current_rank
from gaudi_compile.passes.outline import outline
from gaudi_compile.report.dump import listing, page
from gaudi_compile.report.dump.folder import Folder
from gaudi_compile.report.events import record

if TYPE_CHECKING:
    from gaudi_compile.runtime.plan import Plan

FORMAT_VERSION = 1


class _Dump:
    def __init__(self, path: str, title: str) -> None:
        rank = current_rank()
        self.title = title
        self.folder = Folder(Path(path, f"rank{rank.rank}" if rank and rank.rank else ""))
        for name in ("report.json", "index.html"):
            self.folder.check(name)
        self.recording = ExitStack()
        self.report = self.recording.enter_context(record())
        self._views: list[page.GraphView] = []
        self._by_plan: weakref.WeakKeyDictionary[Plan, page.GraphView] = weakref.WeakKeyDictionary()
        self._kinds: Counter[str] = Counter()

    def add_program(self, plan: Plan, bucket: str, static: fx.Graph) -> None:
        view = self._by_plan.get(plan) or self._add_graph(plan)
        stem = f"{view.name}/program-{len(view.programs) + 1}"
        heading = listing.comment(f"{bucket}, for {view.target}") + "\n"
        self.folder.write(f"{stem}-static.py", heading + listing.code(listing.lines(static.nodes)))

        # Always by layer, however the target compiles it: equal layers are then shown once.
        regions = outline(static, by_layer=True)
        counts, parts, kernels = Counter(r.text for r in regions), [heading], Counter[str]()
        for region in {r.text: r for r in reversed(regions)}.values():
            nodes, runs = plan.target.lower(region).graph.nodes, counts[region.text]
            start = listing.place_of(region.nodes[0]).module or "the top level"
            title = listing.comment(f"Region from {start}; runs {runs} time{'s' * (runs > 1)}")
            parts.insert(1, f"{title}\n{listing.code(listing.lines(nodes))}")
            for name in map(listing.full_op_name, nodes):
                kernels[name] += runs * name.startswith(("hpu.", "gaudi_cpu."))
        self.folder.write(f"{stem}-lowered.py", "\n".join(parts))
        view.programs.append({"bucket": bucket, "file": stem, "kernels": dict(+kernels)})

    def _add_graph(self, plan: Plan) -> page.GraphView:
        has_cache = plan.rewritten.groups or plan.rewritten.extents
        kind = "decode" if plan.is_decode else "prefill" if has_cache else "graph"
        self._kinds[kind] += 1
        name = kind if self._kinds[kind] == 1 else f"{kind}-{self._kinds[kind]}"
        listings = {stage: listing.lines(graph.nodes) for stage, graph in plan.stages.items()}
        stages = list(listings)
        for number, stage in enumerate(stages):
            self.folder.write(f"{name}/{number:02}-{stage}.py", listing.code(listings[stage]))
            if number:
                before = stages[number - 1]
                lines = listing.diff(listings[before], listings[stage], (before, stage))
                self.folder.write(f"{name}/{number:02}-{stage}.diff", "\n".join([*lines, ""]))
        target = plan.target.chip or "cpu"
        view = self._by_plan[plan] = page.view(name, target, plan.stages, listings, plan.report)
        self._views.append(view)
        return view

    def summarise(self) -> dict[str, Any]:
        report = {"format_version": FORMAT_VERSION, **self.report.to_dict()}
        if report["graphs"] or report["reused_graphs"]:
            self.folder.write("report.json", json.dumps(report, indent=2) + "\n")
            self.folder.write("index.html", page.render(self.title, self._views, report))
        return report


_dumps: dict[str, _Dump] = {}


def start(path: str, title: str = "") -> None:
    """Record from now on, until ``finish`` or the end of the process."""
    if path not in _dumps:
        _dumps[path] = _Dump(path, title)


def write(plan: Plan, bucket: str, static: fx.Graph) -> None:
    """Add a program that has just been built."""
    path = str(plan.options.dump_dir)
    start(path)
    _dumps[path].add_program(plan, bucket, static)
    _dumps[path].summarise()


def finish(path: str) -> dict[str, Any]:
    """Write the final counts, and return what ``report.json`` now holds."""
    dump = _dumps.pop(path)
    dump.recording.close()
    return dump.summarise()


@atexit.register
def _finish_all() -> None:
    for path, dump in list(_dumps.items()):
        if dump.folder.root.is_dir():  # a temporary folder may be gone by now
            finish(path)
