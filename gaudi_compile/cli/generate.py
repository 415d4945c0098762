"""``gaudi-compile generate``, which takes the command lines of ``run_generation.py``."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

import gaudi_compile
from gaudi_compile import writable
from gaudi_compile.cli import flags, jobs, media, optimum_flags, terminal, timing
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.cli.generate_flags import Decoding, Models, Tuning, Workload
from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import Options
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.targets import keep_recipes, machine


def generate(
    name: Annotated[
        str, flag("--model_name_or_path", "A hub name, a folder or file.py:function.", "MODEL")
    ],
    device: Annotated[str | None, flag("--device", "Default: the card, if any.", "hpu|cpu")] = None,
    output_dir: Annotated[Path | None, flag("--output_dir", "For results.json.", "DIR")] = None,
    show_graphs_count: Annotated[bool, flag("--show_graphs_count", "Count HPU graphs.")] = False,
    optimum_flag: Annotated[list[str] | None, typer.Option("--optimum_flag", hidden=True)] = None,
    *,
    work: Workload,
    decoding: Decoding,
    models: Models,
    tuning: Tuning,
    with_media: media.Flags,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Run and time text generation, with the flags of optimum-habana's run_generation.py.

    Its other flags are accepted with a notice if they are automatic here, and are errors if they
    would change the result.
    """
    _review(optimum_flag or [])
    if backend.bucket_size == -1:  # run_generation.py's "unset"
        backend = dataclasses.replace(backend, bucket_size=None)
    parsed = Options.parse(backend.options())
    parsed.check_outputs()
    keep_recipes(parsed)
    found = _machine(device)
    if output_dir:
        writable.check_file(output_dir / "results.json", "--output_dir")

    job = jobs.load(name, work, decoding, models, how, found, parsed, with_media.given(name))
    options = {**tuning.options(found, job.cached_tokens), **backend.options()}
    compiled = gaudi_compile.compile(job.subject, **options)
    # The config's measurements are the model's, and not its assistant's.
    plain = {**options, "quant_config": NO_FP8, "release_weights": False}
    assistant = job.assistant and gaudi_compile.compile(job.assistant, **plain)

    def runs(what: str, count: int) -> list[timing.Run]:
        done = []
        for number in range(count):
            with terminal.working(f"{what} {number + 1} of {count}"):
                done.append(job.run(compiled, assistant))
        return done

    torch.manual_seed(work.seed)
    with gaudi_compile.record() as report:
        start = time.perf_counter()
        runs("warm-up", work.warmup)
        compilation = time.perf_counter() - start
        timed = runs("run", work.n_iterations)
    if parsed.quant_config and parsed.quant_config.mode == "measure":
        gaudi_compile.save_measurements()

    used, total = found.used_memory(), found.total_memory()
    results = {
        **timing.summarise(timed, len(job.prompts)),
        "input": job.prompts,
        "output": timed[-1].texts,
        "device": str(found),
        "hpu_graphs": report.to_dict()["hpu_graphs"]["captured"] if show_graphs_count else None,
        "memory_allocated_gb": used[0] / machine.GB,
        "max_memory_allocated_gb": max(used) / machine.GB,
        "total_memory_available_gb": total and total / machine.GB,
        "compilation_seconds": compilation,
    }
    if output_dir and is_first_rank():
        output_dir.mkdir(parents=True, exist_ok=True)
        (output_dir / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    return Outcome(results, timing.show)


def _review(given: list[str]) -> None:
    for key in given:
        if key not in optimum_flags.IGNORED:
            instead = optimum_flags.UNSUPPORTED.get(key, "it is unknown")
            raise ConfigError(f"{key.rstrip('=')} is not supported: {instead}")
    for key in given:
        terminal.notice(f"{key.rstrip('=')} has no effect: {optimum_flags.IGNORED[key]}")


def _machine(device: str | None) -> machine.Machine:
    if device not in (None, "cpu", "hpu"):
        raise ConfigError(f"--device must be hpu or cpu, not {device!r}")
    found = choose_machine("cpu" if device == "cpu" else None)
    if not found.has_card and device == "hpu":
        raise ConfigError("--device hpu needs a Gaudi card and Intel's software; none was found")
    if not found.has_card and device is None:
        terminal.notice("no Gaudi card was found, so --device is cpu")
    if found.is_emulated:
        terminal.notice("this is the emulator, whose timings say nothing of a card")
    return found
