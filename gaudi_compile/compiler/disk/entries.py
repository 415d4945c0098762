"""Keeps plans, padded programs and generated code, each under all that its passes read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypeVar

import torch
from torch import fx

from gaudi_compile.compat import tracing
from gaudi_compile.compat.stored.traces import Differs
from gaudi_compile.compat.stored.values import Describer, Unaudited, digest
from gaudi_compile.compiler.disk.folder import Entry, Folder, Key
from gaudi_compile.compiler.disk.pickling import dumps
from gaudi_compile.ir import facts
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.plan import Captured, Plan
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.outline import Region
from gaudi_compile.passes.stages import Specialising
from gaudi_compile.quant import ranges
from gaudi_compile.quant.settings import measurements_of
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.report import events
from gaudi_compile.targets import Capabilities, Kernel, Target

Made = TypeVar("Made")


def folder_of(options: Options) -> Folder | None:
    """``verify`` and a dump look at the passes as they run, so with them nothing is loaded."""
    if not options.cache_dir:
        return None
    if options.verify or options.dump_dir:
        events.cache_used("trace", "", "not stored", "verify and dump_dir run every pass")
        return None
    return Folder(Path(options.cache_dir), options.cache_size_mb * 10**6)


def digest_of(captured: Captured) -> str:
    """Equal in any process for graphs that are equal in all their facts."""
    text_of = functools.cache(repr)  # sympy prints slowly, and most sizes repeat

    def item(value: fx.node.Argument) -> fx.node.Argument:
        return [text_of(value)] if is_symbolic(value) else value  # type: ignore[arg-type]

    lines = [
        (n.name, n.op, str(n.target), fx.node.map_aggregate((n.args, n.kwargs), item),
         [text_of(n.meta.get(key)) for key in facts.KEYS])
        for n in captured.graph.nodes
    ]  # fmt: skip
    calling = captured.calling
    rest = (
        calling.argument_count,
        calling.symbols,
        calling.results,
        calling.writes,
        calling.trained,
    )
    return digest(lines, rest, [dumps(constant) for constant in calling.constants])


@dataclass(frozen=True)
class StoredPlan:
    """Where a plan's programs are kept."""

    folder: Folder
    checksum: str

    def specialised(self, stage: Specialising, name: str) -> Specialising:
        joint = stage.joint and (stage.joint.text, stage.joint.logits, stage.joint.positions)
        group = digest(self.checksum, list(stage.buckets.values()), joint, stage.device)
        key = Key("program", name, group, {"an fp8 scale": digest(stage.known)})
        found, reason = self.folder.find(key, lambda entry: entry.value)
        if found:
            stage.padded, stage.parts = found
        else:
            events.cache_used(key.kind, name, "miss", reason)
            pipeline.run(stage)
            self.folder.store(key, "", dumps((stage.padded, stage.parts)))
        return stage


def plan_for(
    folder: Folder,
    captured: str,
    args: Sequence[object],
    values: Sequence[int],
    options: Options,
    target: Capabilities,
    more: object,
    make: Callable[[], Plan],
) -> tuple[Plan, StoredPlan | None]:
    """``captured`` is the graph's digest, and ``more`` is all else that ``make`` depends on."""
    try:
        key = Key("plan", "", digest(captured, more), _context(args, options, target))
    except Unaudited as error:
        events.cache_used("plan", "", "not stored", f"a packed weight holds {error}")
        return make(), None

    def take(entry: Entry) -> tuple[Plan, StoredPlan]:
        plan, warnings = entry.value
        differences = [old - new for old, new in plan.equalities]
        if any(evaluator(list(plan.calling.symbols), differences)(*values)):
            raise Differs("the stored plan takes other sizes to be equal")
        ranges.check_packed(args, target.fp8_chip)
        for message in warnings:
            events.warn_once(message)
        return plan, StoredPlan(folder, entry.checksum)

    found, reason = folder.find(key, take)
    if found:
        return found
    events.cache_used(key.kind, key.name, "miss", reason)
    plan, warnings = with_warnings(make)
    checksum = folder.store(key, str(plan.equalities), dumps((plan, warnings)))
    return plan, StoredPlan(folder, checksum) if checksum else None


def kernel_for(folder: Folder | None, region: Region, target: Target, settings: object) -> Kernel:
    if folder and (lowering := target.lowering_depends_on(region)):
        context = {"the chip, an option, or Intel's software": digest(lowering, settings)}
        key = Key("code", "", digest(region.text), context)
        return target.compile(region, _lowered(folder, key, lambda: target.lower(region)))
    depends_on = folder and target.code_depends_on()
    if not folder or not depends_on:
        return target.compile(region)
    context = {
        "the processor, or Inductor's config": digest(depends_on),
        "a setting of torch": str(settings),
    }
    key = Key("code", "", digest(region.text), context)
    found, reason = folder.find(key, lambda entry: target.load(entry.value))
    if found:
        return found
    events.cache_used(key.kind, key.name, "miss", reason)
    kernel = target.compile(region)
    if source := getattr(kernel, "source", None):
        folder.store(key, "", dumps(source))
    return kernel


def _lowered(folder: Folder, key: Key, lower: Callable[[], fx.GraphModule]) -> fx.GraphModule:
    found, reason = folder.find(key, lambda entry: entry.value)
    if found:
        graph, warnings = found
        for message in warnings:
            events.warn_once(message)
        return tracing.as_module(graph)
    events.cache_used(key.kind, key.name, "miss", reason)
    module, warnings = with_warnings(lower)
    folder.store(key, "", dumps((module.graph, warnings)))
    return module


def with_warnings(make: Callable[[], Made]) -> tuple[Made, list[str]]:
    """A process that loads the result gives the same warnings."""
    with events.record() as report:
        made = make()
    return made, report.to_dict()["warnings"]


def _context(args: Sequence[object], options: Options, target: Capabilities) -> dict[str, str]:
    d, config = Describer(), options.quant_config
    packed = [
        (at, type(x).__name__, d.value(x.__tensor_flatten__()),
         [(part.dtype, part.shape, part.stride()) for part in x.parts.values()])
        for at, x in enumerate(args)
        if isinstance(x, PackedTensor)
    ]  # fmt: skip
    measured = config and measurements_of(config)
    settings = config and [getattr(config, f.name) for f in fields(config) if f.compare]
    return {
        "the chip": target.name,
        "the target": digest(d.value(target)),
        "the fp8 config": digest(settings, config and config.warning),
        "the file of measurements": measured.digest().hex() if measured else "",
        "an option for buckets": str((options.bucket_size, options.buckets)),
        "the format of a weight": digest(packed),
        "torch's default dtype": str(torch.get_default_dtype()),
    }
