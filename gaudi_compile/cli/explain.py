"""``gaudi-compile explain``."""

from __future__ import annotations

from typing import Any

import gaudi_compile
from gaudi_compile.cli import bound, estimates, flags, media, terminal, tracing, training_costs
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome
from gaudi_compile.compat import fakes
from gaudi_compile.distributed.rank import current_rank
from gaudi_compile.options import Options, check_size
from gaudi_compile.report.advice import fold_refusals
from gaudi_compile.report.text import with_unit
from gaudi_compile.targets import ChipFigures, machine
from gaudi_compile.tools.dump import FORMAT_VERSION

# Graphs have symbolic sizes, so small inputs give the same ones, whatever sizes were asked about.
_TRACED_BATCH, _TRACED_LENGTH = 2, 16


def explain(
    model: flags.Model,
    target: flags.Target = None,
    no_weights: flags.NoWeights = False,
    batch_size: flags.BatchSize = 1,
    max_input_tokens: flags.InputTokens = 128,
    max_new_tokens: flags.NewTokens = 128,
    *,
    with_media: media.Flags,
    training: training_costs.Flags,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Say what was fused, what was not and why, and what time, memory and warm-up it will cost.

    With --strict, exit with status 1 on a refusal, a graph break or an unbucketed graph.
    """
    batch = check_size("--batch_size", batch_size)
    length = check_size("--max_input_tokens", max_input_tokens)
    new_tokens = check_size("--max_new_tokens", max_new_tokens)
    training.check()
    options = {**backend.options(), "strict": False}  # list every problem, not just the first
    parsed, found = Options.parse(options), choose_machine(target)
    given = with_media.given(model)
    subject = tracing.load(model, how, found, no_weights, parsed, bool(given))
    is_model = tracing.is_decoder(subject)
    if is_model:
        tracing.check_positions(subject.config, length, 0 if training.train else new_tokens)
    small = min(batch, _TRACED_BATCH), min(length, _TRACED_LENGTH)
    inputs = tracing.media_inputs(subject, model, how, given, small[0])
    if is_model and inputs:
        length = max(length, inputs["input_ids"].shape[1])
    with gaudi_compile.record() as recorded:
        if training.train:
            subject = training_costs.prepared(subject, training)
            calls = training_costs.step(subject, options, batch, length)
        else:
            cache = tracing.trace(subject, options, *small, inputs)
    report = recorded.to_dict()
    graphs = report["graphs"]
    data: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "target": found.target,
        "report": report,
        "near_misses": fold_refusals(graphs, "refusals"),
        "graph_breaks": list(dict.fromkeys(g["graph_break"] for g in graphs if g["graph_break"])),
        "traffic": None,
        "bound": None,
        "training": None,
    }
    if training.train:
        asked = {
            "batch_size": batch,
            "max_input_tokens": length,
            "device_bytes": found.total_memory(),
        }
        data["training"] = asked | training_costs.costs(subject, calls, found.figures)
    elif is_model:
        sizes = batch, length, new_tokens
        data["traffic"] = {
            "batch_size": batch,
            "max_input_tokens": length,
            "max_new_tokens": new_tokens,
            "dtype": str(subject.dtype).removeprefix("torch."),
            "ranks": rank.world_size if (rank := current_rank()) else 1,
            "weight_bytes": estimates.weight_bytes(subject.parameters()),
            "kv_bytes": estimates.cache_bytes(cache, parsed, batch, length + new_tokens),
            "device_bytes": found.total_memory(),
            "warmup_programs": estimates.warmup_programs(parsed, subject.config, *sizes),
        }
        if found.figures and graphs:
            data["bound"] = _bound(subject, options, found.figures, *sizes)
            data["traffic"]["kv_bytes"] = data["bound"].get("memory", data["traffic"])["kv_bytes"]
    is_clean = graphs and all(graph["bucketed"] for graph in graphs)
    problems = not is_clean or data["near_misses"] or data["graph_breaks"]
    return Outcome(data, _show, failed=bool(backend.strict and problems))


def _bound(model: Any, options: dict[str, Any], chip: ChipFigures, *sizes: int) -> dict[str, Any]:
    try:
        with tracing.inspecting("counting what it costs"):
            return bound.bound(model, {**options, "dump_dir": None}, chip, *sizes)
    except (bound.NoBound, *fakes.NEEDS_VALUES) as error:
        reason = error if isinstance(error, bound.NoBound) else "it reads the values of tensors"
        return {"note": f"there is no bound for this model: {reason}"}


def _show(data: dict[str, Any]) -> None:
    graphs = data["report"]["graphs"]
    terminal.say(f"{data['model']}, for {data['target']}", "bold")
    if not graphs:
        terminal.say("Dynamo captured no graph, so nothing is compiled.", "red")
    names = [f"graph {number + 1}" for number in range(len(graphs))]
    if data["traffic"] and len(graphs) == 2 and not data["graph_breaks"]:
        names = ["prefill", "decode"]
    for name, graph in zip(names, graphs, strict=True):
        fused = ", ".join(f"{count} {kind}" for kind, count in graph["rewrites"].items())
        terminal.say(
            f"{name}: {fused or 'nothing fused'}{'' if graph['bucketed'] else '; not bucketed'}"
        )
        if kernels := ", ".join(f"{count} {kind}" for kind, count in graph["kernels"].items()):
            terminal.say(f"  Gaudi kernels: {kernels}")

    terminal.say(f"\nGraph breaks: {len(data['graph_breaks'])}", "bold")
    for text in data["graph_breaks"]:
        terminal.say(f"  {text}")
    terminal.say(f"Near misses: {len(data['near_misses'])}", "bold")
    for miss in data["near_misses"]:
        times = f" ({miss['modules']} modules)" if miss["modules"] > 1 else ""
        terminal.say(f"  {miss['pattern']} in {miss['module'] or 'the top level'}{times}", "red")
        for label, key in (("at ", "source"), ("why", "reason"), ("try", "advice")):
            if miss[key]:
                terminal.say(f"    {label} {miss[key]}")
    for module, why in data["report"]["glue"].items():
        terminal.say(f"Python between its parts' programs: {module}, since {why}")
    for left in fold_refusals(graphs, "high_precision"):
        terminal.say(f"Not in fp8: {left['module']}: {left['reason']}")
    said = [miss["reason"] for miss in data["near_misses"]] + data["graph_breaks"]
    for warning in data["report"]["warnings"]:
        if not any(text in warning for text in said):
            terminal.say(f"Warning: {warning}", "yellow")
    if data["traffic"]:
        _show_traffic(data["traffic"], data["target"])
    if data["bound"]:
        _show_bound(data["bound"], data["target"])
    if data["training"]:
        _show_training(data["training"], data["target"])


def _show_training(step: dict[str, Any], target: str) -> None:
    terminal.say(
        "\nA step of {batch_size} x {max_input_tokens} tokens: {note}".format(**step), "bold"
    )
    labels = {
        "weight": "weights",
        "gradient": "gradients",
        "optimizer": "AdamW",
        "activation": "activations",
    }
    for name, label in labels.items():
        terminal.say(f"  {label:<13}{_size(step[f'{name}_bytes'])}")
    total, room = step["total_bytes"], step["device_bytes"]
    verdict = "fits in" if room and total <= room else "does not fit in"
    owner = "this machine's" if target == "cpu" else f"one {target}'s"
    fits = f": {verdict} {owner} {room / machine.GB:.0f} GB" if room else ""
    terminal.say(f"  {'total':<13}{_size(total)}{fits}")
    if step["seconds"]:
        terminal.say(
            f"  {'time':<13}at least {1e3 * step['seconds']:,.1f} ms, without the optimizer"
        )


def _show_traffic(traffic: dict[str, Any], target: str) -> None:
    heading = "\nBatch {batch_size}, {max_input_tokens} + {max_new_tokens} tokens, {dtype}"
    heading += ", on each of {ranks} ranks" if traffic["ranks"] > 1 else ""
    terminal.say(heading.format(**traffic), "bold")
    weights, kv, room = (traffic[f"{name}_bytes"] for name in ("weight", "kv", "device"))
    terminal.say(f"  weights   {_size(weights)}\n  KV cache  {_size(kv)}")
    total = f"  total     {_size(weights + kv)} before activations"
    if room:
        owner = "this machine's" if target == "cpu" else f"one {target}'s"
        verdict = "does not fit in" if weights + kv > room else f"{(weights + kv) / room:.0%} of"
        total += f": {verdict} {owner} {room / machine.GB:.0f} GB"
    terminal.say(total)
    terminal.say(f"  warm-up builds about {traffic['warmup_programs']} programs")


def _show_bound(found: dict[str, Any], target: str) -> None:
    if "memory" not in found:
        terminal.say(f"\n{found['note'].capitalize()}")
        return
    terminal.say(f"\nOn one {target}: {found['note']}", "bold")
    for name, label in (("prefill", "prefill"), ("step", "each step")):
        phase = found[name]
        parts = f", in {phase['parts']} parts of the batch" if phase.get("parts", 1) > 1 else ""
        terminal.say(
            f"  {label:<10}at least {1e3 * phase['seconds']:,.2f} ms, "
            f"limited by {phase['limited_by']}{parts}"
        )
        counts = with_unit(phase["flops"], "FLOP"), with_unit(phase["bytes"], "B")
        terminal.say(f"{'':12}{counts[0]}, {counts[1]} moved, {phase['launches']} launches")
        for op in phase["costliest"]:
            terminal.say(
                f"{'':12}{op['share']:.0%} {op['op']} in {op['module'] or 'the top level'}"
            )
    terminal.say(f"  speed     at most {found['tokens_per_second']:,.0f} tokens/s")
    memory = found["memory"]
    sizes = [memory[f"{name}_bytes"] for name in ("weight", "kv", "activation")]
    verdict = "fits in" if memory["fits"] else "does not fit in"
    terminal.say(
        f"  memory    {' + '.join(map(_size, sizes))} of weights, cache and activations: "
        f"{verdict} {memory['device_bytes'] / machine.GB:.0f} GB"
    )


def _size(count: int) -> str:
    return f"{count / machine.GB:.2f} GB" if count >= machine.GB else f"{count / 2**20:.1f} MB"
