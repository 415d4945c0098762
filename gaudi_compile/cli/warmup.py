"""``gaudi-compile warmup``: fills a cache folder ahead of time, as when an image is built."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from typing import Annotated, Any

import typer

import gaudi_compile
from gaudi_compile.cli import flags, loading, media, serve, terminal
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import CACHE_VARIABLE, Options, check_size
from gaudi_compile.targets import keep_recipes


@dataclasses.dataclass(frozen=True)
class Settings:
    """Those that requests will have. The default of each is the checkpoint's."""

    do_sample: Annotated[bool | None, flag("--do_sample/--no-do_sample", "Sample.")] = None
    temperature: Annotated[float | None, flag("--temperature", "For sampling.")] = None
    top_p: Annotated[float | None, flag("--top_p", "For sampling.")] = None
    top_k: Annotated[int | None, flag("--top_k", "For sampling.")] = None
    num_beams: Annotated[int | None, flag("--num_beams", "Above 1: beam search.")] = None
    prefill_chunk_size: Annotated[
        int | None, flag("--prefill_chunk_size", "Read prompts in chunks.")
    ] = None

    def given(self) -> dict[str, object]:
        found = {name: value for name, value in vars(self).items() if value is not None}
        for name in found.keys() & {"top_k", "num_beams", "prefill_chunk_size"}:
            check_size(f"--{name}", found[name])
        return found


def warmup(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    batch_sizes: Annotated[str, flag("--batch_sizes", "Prompts in a batch.", "N,N,...")] = "1",
    prompt_lengths: Annotated[str, flag("--prompt_lengths", "In tokens.", "N,N,...")] = "128",
    max_new_tokens: flags.NewTokens = 128,
    chats: Annotated[bool, flag("--chats/--no-chats", "Also shorter prompts and turns.")] = True,
    serving: Annotated[bool, flag("--serving", "For serve, with the same flags.")] = False,
    target: flags.Target = None,
    *,
    settings: Settings,
    batching: serve.Batching,
    with_media: media.Flags,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Compile for some traffic, and keep the result in --cache_dir for later processes."""
    options, given = backend.options(), with_media.given(name)
    parsed = Options.parse(options)
    if not parsed.cache_dir:
        raise ConfigError(f"warmup needs --cache_dir or {CACHE_VARIABLE}, or nothing is kept")
    if loading.is_function(name):
        raise ConfigError("warmup needs a checkpoint, not file.py:function")
    if (settings.given() or given) and serving:
        raise ConfigError("--serving takes no images, audio or settings of generation")
    sizes = flags.sizes("batch_sizes", batch_sizes), flags.sizes("prompt_lengths", prompt_lengths)
    parsed.check_outputs()
    device, start = choose_machine(target).device, time.perf_counter()
    with gaudi_compile.record() as report:
        if serving:
            serve.loader_for(name, batching, how, backend, target, True).load_model_and_processor(
                name
            )
        else:
            keep_recipes(parsed)
            model = loading.load_model(
                name, how, device, parsed.quant_config, with_towers=bool(given)
            )
            gaudi_compile.warmup(
                gaudi_compile.compile(model, **options),
                *sizes,
                max_new_tokens,
                chats=chats,
                images=[list(given.images)] * bool(given.images),
                audio=[list(given.audio)] * bool(given.audio),
                **settings.given(),  # type: ignore[arg-type]
            )
    seconds = time.perf_counter() - start
    return Outcome(
        {"cache_dir": parsed.cache_dir, "seconds": seconds, "report": report.to_dict()}, _show
    )


def _show(data: dict[str, Any]) -> None:
    report, cache = data["report"], data["report"]["cache"]
    graphs, programs = len(report["graphs"]), report["programs"]
    terminal.say(f"{graphs} traces and {programs} programs, in {data['seconds']:.0f} s")
    terminal.say(f"{data['cache_dir']} lacked {cache['misses']} entries")
    left = Counter(
        (x["kind"], x["reason"]) for x in cache["entries"] if x["outcome"] == "not stored"
    )
    for kind, reason in left:
        terminal.say(f"a {kind} is not kept: {reason}")
