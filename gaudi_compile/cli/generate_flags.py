"""The flags that ``generate`` shares with ``run_generation.py``, in groups."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Annotated, Any

from gaudi_compile.cli import flags, terminal
from gaudi_compile.cli.flags import flag
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import check_size
from gaudi_compile.targets import machine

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

    def settings(self) -> dict[str, Any]:
        """For ``model.generate``: those that need no tokenizer."""
        names = ["do_sample", "num_beams", "num_return_sequences"]
        names += ["temperature", "top_p", "top_k"] * self.do_sample
        settings = {name: getattr(self, name) for name in names}
        if self.ignore_eos:
            settings["eos_token_id"] = None
        return {**settings, "use_cache": True}


@dataclasses.dataclass(frozen=True)
class Models:
    """What runs beside the model, and how ranks share it."""

    peft_model: Annotated[str | None, flag("--peft_model", "An adapter.", "MODEL")] = None
    assistant_model: Annotated[
        str | None, flag("--assistant_model", "A small model that drafts tokens.", "MODEL")
    ] = None
    parallel_strategy: Annotated[
        str, flag("--parallel_strategy", "Under torchrun. none: the model's plans.", "none|tp|ep")
    ] = "none"

    def __post_init__(self) -> None:
        if self.parallel_strategy not in ("none", "tp", "ep"):
            raise ConfigError(
                f"--parallel_strategy is none, tp or ep, not {self.parallel_strategy!r}"
            )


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
        bool | None,
        flag(
            "--flash_attention_fast_softmax/--no-flash_attention_fast_softmax",
            "--softmax_mode fast",
        ),
    ] = None

    def options(self, found: machine.Machine, cached_tokens: int | None) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if found.is_lazy and (self.use_hpu_graphs or self.limit_hpu_graphs):
            options["hpu_graphs"] = "decode" if self.limit_hpu_graphs else True
        if self.reuse_cache or self.bucket_internal:
            options["max_length"] = cached_tokens
        if self.regional_compile:
            options["regional"] = True
        is_fast = self.flash_attention_fast_softmax
        if found.has_card and (self.use_flash_attention if is_fast is None else is_fast):
            options["softmax_mode"] = "fast"
        for name in (name for name, is_set in vars(self).items() if is_set):
            if "hpu_graphs" in name and not found.is_lazy:
                terminal.notice(f"--{name} has no effect: HPU graphs need a card in lazy mode")
            if "flash" in name and not found.has_card:
                terminal.notice(f"--{name} has no effect: the CPU has one fused attention")
        return options
