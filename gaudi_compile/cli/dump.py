"""``gaudi-compile dump``."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Any

from gaudi_compile.cli import flags, media, terminal, tracing
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import Options, check_size
from gaudi_compile.report.text import render
from gaudi_compile.tools import dump as dumps


def dump(
    model: flags.Model,
    out: Annotated[str | None, flag("--out", "The folder to write to.", "DIR")] = None,
    target: flags.Target = None,
    no_weights: flags.NoWeights = False,
    batch_size: flags.BatchSize = 1,
    max_input_tokens: flags.InputTokens = 100,
    *,
    with_media: media.Flags,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Write each pass's graph and diff, the lowered programs, report.json and index.html."""
    sizes = (
        check_size("--batch_size", batch_size),
        check_size("--max_input_tokens", max_input_tokens),
    )
    options = {**backend.options(), **({} if out is None else {"dump_dir": out})}
    parsed = Options.parse(options)
    if parsed.dump_dir is None:
        raise ConfigError("say where to write the dump, with --out DIR")
    given = with_media.given(model)
    dumps.start(parsed.dump_dir, title=model)
    try:
        subject = tracing.load(model, how, choose_machine(target), no_weights, parsed, bool(given))
        inputs = tracing.media_inputs(subject, model, how, given, sizes[0])
        tracing.trace(subject, options, *sizes, inputs)
    finally:
        report = dumps.finish(parsed.dump_dir)
    if not report["graphs"]:
        raise ConfigError(f"Dynamo captured no graph from {model}, so there is nothing to dump")
    return Outcome(report, functools.partial(_show, Path(parsed.dump_dir)))


def _show(folder: Path, report: dict[str, Any]) -> None:
    terminal.say(render(report))
    terminal.say(f"Open {folder / 'index.html'}", "bold")
