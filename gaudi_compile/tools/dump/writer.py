"""Writes a dump as programs are built, so that it is there even if the process later dies."""

from __future__ import annotations

import atexit
import json
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.distributed.rank import current_rank
from gaudi_compile.ir.graphs import copy_of
from gaudi_compile.ir.plan import Plan
from gaudi_compile.passes.outline import outline
from gaudi_compile.report.events import record
from gaudi_compile.report.text import with_unit
from gaudi_compile.runtime.tool import Tool
from gaudi_compile.targets import Target
from gaudi_compile.targets.cost import Work, region_cost
from gaudi_compile.tools.dump import listing, page
from gaudi_compile.tools.dump.folder import Folder

FORMAT_VERSION = 1
_COST_NOTE = "# Operations and bytes moved are bounds from a model, and not measurements.\n"
# The passes that get no listing of their own. Their changes show in the next one that does.
_UNLISTED = (
    "pin",
    "pin_sides",
    "requirements",
    "unify",
    "split_masks",
    "stored_fp8",
    "lay_out",
    "drop_inputs",
)


def _costs(lowered: fx.Graph) -> dict[str, str]:
    """By node. One that is missing is a view, or merges into the op that reads it."""

    def text(work: Work) -> str:
        counts = {
            "FLOP": work.flops + work.fp8_flops,
            "B": work.bytes,
            "B sent": work.network_bytes,
        }
        return ", ".join(with_unit(count, unit) for unit, count in counts.items() if count)

    return {op.node_name: text(op.work) for op in region_cost(lowered).ops}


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
        self._kinds: Counter[str] = Counter()

    def add_program(
        self, view: page.GraphView, target: Target, bucket: str, static: fx.Graph
    ) -> None:
        stem = f"{view.name}/program-{len(view.programs) + 1}"
        heading = listing.comment(f"{bucket}, for {view.target}") + "\n"
        self.folder.write(f"{stem}-static.py", heading + listing.code(listing.lines(static.nodes)))

        # Always by layer, however the target compiles it: equal layers are then shown once.
        regions = outline(static, by_layer=True)
        counts, parts, kernels = (
            Counter(r.text for r in regions),
            [heading + _COST_NOTE * bool(target.capabilities.figures)],
            Counter[str](),
        )
        for region in {r.text: r for r in reversed(regions)}.values():
            lowered, runs = target.lower(region).graph, counts[region.text]
            nodes = lowered.nodes
            notes = _costs(lowered) if target.capabilities.figures else {}
            start = listing.place_of(region.nodes[0]).module or "the top level"
            title = listing.comment(f"Region from {start}; runs {runs} time{'s' * (runs > 1)}")
            parts.insert(1, f"{title}\n{listing.code(listing.lines(nodes, notes))}")
            for name in map(listing.full_op_name, nodes):
                kernels[name] += runs * name.startswith(("hpu.", "gaudi_cpu."))
        self.folder.write(f"{stem}-lowered.py", "\n".join(parts))
        view.programs.append({"bucket": bucket, "file": stem, "kernels": dict(+kernels)})

    def add_graph(
        self, plan: Plan, target: Target, graphs: Mapping[str, fx.Graph]
    ) -> page.GraphView:
        has_cache = plan.groups or plan.extents
        kind = "decode" if plan.is_decode else "prefill" if has_cache else "graph"
        self._kinds[kind] += 1
        name = kind if self._kinds[kind] == 1 else f"{kind}-{self._kinds[kind]}"
        listings = {stage: listing.lines(graph.nodes) for stage, graph in graphs.items()}
        stages = list(listings)
        for number, stage in enumerate(stages):
            self.folder.write(f"{name}/{number:02}-{stage}.py", listing.code(listings[stage]))
            if number:
                before = stages[number - 1]
                lines = listing.diff(listings[before], listings[stage], (before, stage))
                self.folder.write(f"{name}/{number:02}-{stage}.diff", "\n".join([*lines, ""]))
        view = page.view(name, target.capabilities.name, graphs, listings, plan.findings)
        self._views.append(view)
        return view

    def summarise(self) -> dict[str, Any]:
        report = {"format_version": FORMAT_VERSION, **self.report.to_dict()}
        if report["graphs"] or report["reused_graphs"]:
            self.folder.write("report.json", json.dumps(report, indent=2) + "\n")
            self.folder.write("index.html", page.render(self.title, self._views, report))
        return report


_dumps: dict[str, _Dump] = CACHES.keep("dumps", {})


def start(path: str, title: str = "") -> None:
    """Record from now on, until ``finish`` or the end of the process."""
    if path not in _dumps:
        _dumps[path] = _Dump(path, title)


class Dumper(Tool):
    def __init__(self, path: str) -> None:
        self._path = path
        self._graphs: dict[str, fx.Graph] = {}
        self._views: weakref.WeakKeyDictionary[_Dump, page.GraphView] = weakref.WeakKeyDictionary()

    def after_pass(self, name: str, graph: fx.Graph) -> None:
        if name not in _UNLISTED:
            self._graphs[name] = copy_of(graph)

    def program_built(self, plan: Plan, target: Target, bucket: str, static: fx.Graph) -> None:
        start(self._path)
        dump = _dumps[self._path]
        if dump not in self._views:
            self._views[dump] = dump.add_graph(plan, target, self._graphs)
        dump.add_program(self._views[dump], target, bucket, static)
        dump.summarise()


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
