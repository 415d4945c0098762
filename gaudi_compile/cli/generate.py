"""``gaudi-compile generate``, which takes the command lines of ``run_generation.py``."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import gaudi_compile
from gaudi_compile.cli import flags, loading, machine, optimum_flags, terminal, timing, tracing
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import Options, check_size

_PROMPTS = [
    "A compiler is a program that",
    "The quickest way to learn a language is",
    "Here is a recipe for bread:",
    "In the far north, winter",
]
_DEFAULT_CUT = 16  # run_generation.py's, for --max_input_tokens 0


@dataclasses.dataclass(frozen=True)
class Workload:
    prompt: Annotated[list[str] | None, flag("--prompt", "One or more prompts.", "TEXT...")] = None
    use_chat_template: Annotated[bool, flag("--use_chat_template", "Prompt as a user.")] = False
    batch_size: flags.BatchSize = 1
    max_input_tokens: Annotated[
        int, flag("--max_input_tokens", "Pad or cut to this; 0: cut to 16; -1: leave whole.")
    ] = 0
    max_new_tokens: flags.NewTokens = 100
    warmup: Annotated[int, flag("--warmup", "Runs before the timed ones.")] = 3
    n_iterations: Annotated[int, flag("--n_iterations", "Timed runs.")] = 5
    seed: Annotated[int, flag("--seed", "For sampling.")] = 27

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_new_tokens", "n_iterations"):
            check_size(f"--{name}", getattr(self, name))
        check_size("--max_input_tokens", max(self.max_input_tokens, 1))
        if self.warmup < 0:
            raise ConfigError(f"--warmup must be 0 or more, not {self.warmup}")

    def prompts(self) -> list[str]:
        if len(self.prompt or ()) > self.batch_size:
            terminal.notice(f"--batch_size is {self.batch_size}, so later prompts are left out")
        return list(itertools.islice(itertools.cycle(self.prompt or _PROMPTS), self.batch_size))

    def encode(self, tokenizer: Any, prompts: list[str]) -> Any:
        if self.use_chat_template:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True
            )
        is_cut = self.max_input_tokens >= 0
        return tokenizer(
            prompts,
            padding="max_length" if self.max_input_tokens > 0 else True,
            truncation=is_cut,
            max_length=(self.max_input_tokens or _DEFAULT_CUT) if is_cut else None,
            add_special_tokens=not self.use_chat_template,
            return_token_type_ids=False,
            return_tensors="pt",
        )


@dataclasses.dataclass(frozen=True)
class Decoding:
    ignore_eos: Annotated[
        bool, flag("--ignore_eos/--no-ignore_eos", "Go on past the end of the text.")
    ] = True
    do_sample: Annotated[bool, flag("--do_sample", "Sample, rather than take the best.")] = False
    temperature: Annotated[float, flag("--temperature", "For sampling.")] = 1.0
    top_p: Annotated[float, flag("--top_p", "For sampling.")] = 1.0
    top_k: Annotated[int | None, flag("--top_k", "For sampling.")] = None
    num_beams: Annotated[int, flag("--num_beams", "Above 1: beam search.")] = 1
    num_return_sequences: Annotated[int, flag("--num_return_sequences", "For each prompt.")] = 1
    bad_words: Annotated[list[str] | None, flag("--bad_words", "Never generated.", "WORD...")] = (
        None
    )

    def __post_init__(self) -> None:
        for name in ("num_beams", "num_return_sequences", "top_k"):
            if getattr(self, name) is not None:
                check_size(f"--{name}", getattr(self, name))
        if self.do_sample and not (self.temperature > 0 and 0 < self.top_p <= 1):
            raise ConfigError("sampling needs --temperature above 0, and --top_p in (0, 1]")

    def settings(self, tokenizer: Any) -> dict[str, Any]:
        names = ["do_sample", "num_beams", "num_return_sequences"]
        names += ["temperature", "top_p", "top_k"] * self.do_sample
        settings = {name: getattr(self, name) for name in names}
        if self.ignore_eos:
            settings["eos_token_id"] = None
        if self.bad_words:
            settings["bad_words_ids"] = tokenizer(
                self.bad_words, add_special_tokens=False
            ).input_ids
        return {**settings, "pad_token_id": tokenizer.pad_token_id, "use_cache": True}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The flags of ``run_generation.py`` that stand for an option of the backend."""

    use_hpu_graphs: Annotated[bool, flag("--use_hpu_graphs", "--hpu_graphs true")] = False
    limit_hpu_graphs: Annotated[bool, flag("--limit_hpu_graphs", "--hpu_graphs decode")] = False
    reuse_cache: Annotated[bool, flag("--reuse_cache", "--max_length, for this run")] = False
    bucket_internal: Annotated[bool, flag("--bucket_internal", "As --reuse_cache.")] = False
    regional_compile: Annotated[bool, flag("--regional_compile", "--regional")] = False
    use_flash_attention: Annotated[bool, flag("--use_flash_attention", "--softmax_mode fast")] = (
        False
    )
    flash_attention_fast_softmax: Annotated[
        bool, flag("--flash_attention_fast_softmax", "--softmax_mode fast")
    ] = False

    def options(self, found: machine.Machine, cached_tokens: int) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if found.is_lazy and (self.use_hpu_graphs or self.limit_hpu_graphs):
            options["hpu_graphs"] = "decode" if self.limit_hpu_graphs else True
        if self.reuse_cache or self.bucket_internal:
            options["max_length"] = cached_tokens
        if self.regional_compile:
            options["regional"] = True
        if found.target != "cpu" and (
            self.use_flash_attention or self.flash_attention_fast_softmax
        ):
            options["softmax_mode"] = "fast"
        for name in (name for name, is_set in vars(self).items() if is_set):
            if "hpu_graphs" in name and not found.is_lazy:
                terminal.notice(f"--{name} has no effect: HPU graphs need a card in lazy mode")
            if "flash" in name and found.target == "cpu":
                terminal.notice(f"--{name} has no effect: the CPU has one fused attention")
        return options


def generate(
    name: Annotated[str, flag("--model_name_or_path", "A hub name or a local folder.", "MODEL")],
    device: Annotated[str | None, flag("--device", "Default: the card, if any.", "hpu|cpu")] = None,
    output_dir: Annotated[Path | None, flag("--output_dir", "For results.json.", "DIR")] = None,
    show_graphs_count: Annotated[bool, flag("--show_graphs_count", "Count HPU graphs.")] = False,
    parallel_strategy: Annotated[str, flag("--parallel_strategy", "Only none.", "none")] = "none",
    optimum_flag: Annotated[list[str] | None, typer.Option("--optimum_flag", hidden=True)] = None,
    *,
    work: Workload,
    decoding: Decoding,
    tuning: Tuning,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Run and time text generation, with the flags of optimum-habana's run_generation.py.

    Its other flags are accepted with a notice if they are automatic here, and are errors if they
    would change the result.
    """
    _review(optimum_flag or [])
    if parallel_strategy != "none":
        raise ConfigError("--parallel_strategy is not supported: run this command under torchrun")
    if loading.is_function(name):
        raise ConfigError("generate needs a language model, not file.py:function")
    if backend.bucket_size == -1:  # run_generation.py's "unset"
        backend = dataclasses.replace(backend, bucket_size=None)
    quant_config = Options.parse(backend.options()).quant_config
    found = _machine(device)
    if output_dir:
        _prepare(output_dir)

    tokenizer, prompts = loading.load_tokenizer(name, how), work.prompts()
    encode = functools.partial(work.encode, tokenizer, prompts)
    if not encode()["attention_mask"].any(1).all():
        raise ConfigError("a --prompt is empty")
    tokens = encode()["input_ids"].shape[1] + work.max_new_tokens
    options = {**tuning.options(found, cached_tokens=tokens - 1), **backend.options()}
    model = loading.load_model(name, how, found.device)
    tracing.check_fits(model, tokens)
    compiled = gaudi_compile.compile(model, **options)
    settings = {**decoding.settings(tokenizer), "max_new_tokens": work.max_new_tokens}

    def runs(what: str, count: int) -> list[timing.Run]:
        done = []
        for number in range(count):
            with terminal.working(f"{what} {number + 1} of {count}"):
                done.append(timing.run(compiled, tokenizer, encode, found, **settings))
        return done

    torch.manual_seed(work.seed)
    with gaudi_compile.record() as report:
        start = time.perf_counter()
        runs("warm-up", work.warmup)
        compilation = time.perf_counter() - start
        timed = runs("run", work.n_iterations)
    if quant_config and quant_config.mode == "measure":
        gaudi_compile.save_measurements()

    used, total = found.used_memory(), found.total_memory()
    results = {
        **timing.summarise(timed, work.batch_size),
        "input": prompts,
        "output": timed[-1].texts,
        "device": str(found),
        "hpu_graphs": report.to_dict()["hpu_graphs"]["captured"] if show_graphs_count else None,
        "memory_allocated_gb": used[0] / machine.GB,
        "max_memory_allocated_gb": max(used) / machine.GB,
        "total_memory_available_gb": total and total / machine.GB,
        "compilation_seconds": compilation,
    }
    if output_dir and terminal.is_first_rank():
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
    found = machine.select("cpu" if device == "cpu" else None)
    if found.target == "cpu" and device == "hpu":
        raise ConfigError("--device hpu needs a Gaudi card and Intel's software; none was found")
    if found.target == "cpu" and device is None:
        terminal.notice("no Gaudi card was found, so --device is cpu")
    if found.is_emulated:
        terminal.notice("this is the emulator, whose timings say nothing of a card")
    return found


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make --output_dir {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write to --output_dir {folder}")
