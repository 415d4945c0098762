"""The flags that commands share, and the wrapper that turns a function into a command."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated, Any

import torch
import typer

from gaudi_compile.cli import terminal
from gaudi_compile.errors import ConfigError, GaudiCompileError


def flag(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar)


def sizes(name: str, text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise ConfigError(f"--{name} takes sizes such as 8,16, not {text!r}") from None


class TargetName(StrEnum):
    cpu = "cpu"
    gaudi2 = "gaudi2"
    gaudi3 = "gaudi3"


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub name, a local folder, or file.py:function returning (callable, inputs).",
    ),
]
Target = Annotated[
    TargetName | None,
    flag("--target", "With no card, a chip is emulated. Default: the card if any, else cpu."),
]
NoWeights = Annotated[bool, flag("--no-weights", "Trace from the config alone, on fake tensors.")]
BatchSize = Annotated[int, flag("--batch_size", "Prompts in a batch.")]
InputTokens = Annotated[int, flag("--max_input_tokens", "Tokens in each prompt.")]
NewTokens = Annotated[int, flag("--max_new_tokens", "Tokens to generate for each prompt.")]
Prompts = Annotated[list[str] | None, flag("--prompt", "A prompt; may be repeated.", "TEXT")]


@dataclasses.dataclass(frozen=True)
class Loading:
    """How a model is loaded."""

    bf16: Annotated[bool, flag("--bf16", "Use bfloat16 rather than float32.")] = False
    model_revision: Annotated[str | None, flag("--model_revision", "A branch or commit.")] = None
    token: Annotated[str | None, flag("--token", "For gated models; or set HF_TOKEN.")] = None
    trust_remote_code: Annotated[
        bool, flag("--trust_remote_code", "Run Python code that comes with the model.")
    ] = False
    trust_remote_code_tokenizer: Annotated[
        bool, flag("--trust_remote_code_tokenizer", "Run only the tokenizer's code.")
    ] = False
    ranks: Annotated[
        int | None, flag("--ranks", "Shard over this many cards. Default: what torchrun started.")
    ] = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32


@dataclasses.dataclass(frozen=True)
class Backend:
    """One flag for each field of ``Options``."""

    bucket_size: Annotated[
        int | None, flag("--bucket_size", "Round lengths up to multiples of this.")
    ] = None
    buckets: Annotated[str | None, flag("--buckets", "Length buckets.", "N,N,...")] = None
    batch_buckets: Annotated[str | None, flag("--batch_buckets", "Batch buckets.", "N,N,...")] = (
        None
    )
    max_length: Annotated[
        int | None, flag("--max_length", "Size the KV cache once, for this many tokens.")
    ] = None
    quant_config: Annotated[
        str | None, flag("--quant_config", "fp8 settings. Default: $QUANT_CONFIG.", "FILE")
    ] = None
    release_weights: Annotated[
        bool | None, flag("--release_weights", "Free weights that have an fp8 copy.")
    ] = None
    hpu_graphs: Annotated[
        str | None, flag("--hpu_graphs", "What to capture in lazy mode.", "true|false|decode")
    ] = None
    max_graphs: Annotated[int | None, flag("--max_graphs", "HPU graphs to keep.")] = None
    regional: Annotated[
        bool | None, flag("--regional/--no-regional", "Compile by layer, or each step as one.")
    ] = None
    decode_loop: Annotated[
        bool | None, flag("--decode_loop/--no-decode_loop", "Run a steady step as one program.")
    ] = None
    softmax_mode: Annotated[
        str | None, flag("--softmax_mode", "Gaudi's softmax.", "default|fast|fp32")
    ] = None
    verify: Annotated[bool | None, flag("--verify", "Check each call against PyTorch.")] = None
    strict: Annotated[
        bool | None, flag("--strict", "Fail on a refusal or an unbucketed graph.")
    ] = None
    dump_dir: Annotated[str | None, flag("--dump_dir", "Also write a dump here.", "DIR")] = None
    cache_dir: Annotated[
        str | None,
        flag("--cache_dir", "Keep what is compiled. Default: $GAUDI_COMPILE_CACHE.", "DIR"),
    ] = None
    cache_size_mb: Annotated[int | None, flag("--cache_size_mb", "The most that it holds.")] = None

    def options(self) -> dict[str, Any]:
        """What was given, as ``torch.compile`` takes it."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in given.keys() & {"buckets", "batch_buckets"}:
            given[name] = sizes(name, given[name])
        if self.hpu_graphs in ("true", "false"):
            given["hpu_graphs"] = self.hpu_graphs == "true"
        return given


@dataclasses.dataclass(frozen=True)
class _Output:
    as_json: Annotated[bool, flag("--json", "Print the result as JSON.")] = False
    debug: Annotated[bool, flag("--debug", "Show the traceback of an error.")] = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a command found: as data, how to print that, and whether to exit with status 1."""

    data: dict[str, Any]
    show: Callable[[dict[str, Any]], None]
    failed: bool = False


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    found = inspect.signature(function, eval_str=True).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in found]


def command(function: Callable[..., Outcome]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes one flag for each of its fields."""
    own = _parameters(function)
    groups: dict[str, Any] = {
        p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)
    }

    def take(group: Any, values: dict[str, Any]) -> Any:
        return group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})

    def run(**values: Any) -> None:
        output = take(_Output, values)
        try:
            grouped = {name: take(group, values) for name, group in groups.items()}
            # What a user's code prints must not get into the JSON.
            with warnings.catch_warnings(), redirect_stdout(sys.stderr):
                if not output.debug:
                    warnings.showwarning = lambda message, *_: terminal.notice(message)
                outcome = function(**values, **grouped)
            (terminal.print_json if output.as_json else outcome.show)(outcome.data)
        except Exception as error:
            if output.debug:
                raise
            terminal.error(_one_line(error))
            raise typer.Exit(2) from None
        raise typer.Exit(int(outcome.failed))

    shared = [p for group in (*groups.values(), _Output) for p in _parameters(group)]
    parameters = [p for p in own if p.name not in groups] + shared
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    run.__name__, run.__doc__ = function.__name__, function.__doc__
    return run


def _one_line(error: Exception) -> str:
    if isinstance(error, GaudiCompileError):
        return " ".join(str(error).split())
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first} (--debug shows the traceback)"
