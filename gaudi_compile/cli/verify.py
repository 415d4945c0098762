"""``gaudi-compile verify``."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx

import gaudi_compile
from gaudi_compile.cli import flags, loading, media, terminal, tracing
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.media.inputs import Media
from gaudi_compile.options import Options, check_size
from gaudi_compile.targets import machine, memory
from gaudi_compile.targets.compare import disagreement
from gaudi_compile.tools.dump import FORMAT_VERSION
from gaudi_compile.tools.verify import Diverged

_PROMPTS = [
    "The capital of France is",
    "Explain in one sentence why the sky is blue, and why it is",
]


def verify(
    model: flags.Model,
    target: flags.Target = None,
    prompt: flags.Prompts = None,
    max_new_tokens: flags.NewTokens = 8,
    *,
    with_media: media.Flags,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Compare compiled with stock; on a mismatch, name the pass and the module, and exit with 1."""
    check_size("--max_new_tokens", max_new_tokens)
    options = {**backend.options(), "verify": True}
    parsed, found = Options.parse(options), choose_machine(target)
    given = with_media.given(model)
    subject = tracing.load(model, how, found, False, parsed, bool(given))
    is_fp8 = parsed.quant_config is not None and parsed.quant_config.mode == "quantize"
    comparison: _Calls | _Generations
    if isinstance(subject, loading.Function):
        comparison = _Calls(subject)
    else:
        inputs = _inputs(subject, model, how, media.or_usual(given, subject), prompt)
        comparison = (
            _Generations(subject, inputs, max_new_tokens, parsed)
            if subject.can_generate()
            else _Calls(loading.Function(subject, (), inputs))
        )

    mismatch = None
    with tracing.inspecting("running stock"):
        stock = comparison.run(None)
    with tracing.inspecting("compiling and comparing"), gaudi_compile.record() as report:
        try:
            ours = comparison.run(options)
        except Diverged as error:
            detail = str(error).rpartition(": ")[2]
            mismatch = {"stage": error.stage, "module": error.module, "detail": detail}
        else:
            if difference := _difference(ours, stock, coarse=is_fp8 or how.bf16):
                stage = "fp8 rounding" if is_fp8 else "the final results, though each graph agrees"
                mismatch = {"stage": stage, "module": "", "detail": difference}
    seen = report.to_dict()
    if not seen["graphs"]:
        raise ConfigError(f"Dynamo captured no graph from {model}, so there is nothing to verify")
    data = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "target": found.target,
        "emulated": found.is_emulated,
        "compared": comparison.description,
        "mismatch": mismatch,
        "report": seen,
    }
    return Outcome(data, _show, failed=mismatch is not None)


def _inputs(
    model: Any, name: str, how: flags.Loading, given: Media, prompts: list[str] | None
) -> dict[str, torch.Tensor]:
    if given:
        return media.example(name, how, model, given, prompts or [media.PROMPT]).encode()
    tokenizer = loading.load_tokenizer(name, how)
    if tracing.is_decoder(model):
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    else:
        tokenizer.padding_side = "right"
    settings = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batch = tokenizer(prompts or _PROMPTS, **settings)
    if not batch["attention_mask"].any(1).all():
        raise ConfigError("a --prompt is empty")
    return dict(batch.to(model.device))


class _Calls:
    description = "the results of one call"

    def __init__(self, function: loading.Function) -> None:
        self.function = function

    def run(self, options: dict[str, Any] | None) -> list[Any]:
        call = self.function.call
        args, kwargs = copy.deepcopy((self.function.args, self.function.kwargs))  # it may write
        torch.manual_seed(0)
        result = (call if options is None else gaudi_compile.compile(call, **options))(
            *args, **kwargs
        )
        leaves: list[Any] = []
        fx.node.map_aggregate(result, leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]


class _Generations:
    """The compiled run is fed stock's tokens, so that a near tie cannot make the two part."""

    def __init__(
        self, model: Any, inputs: dict[str, torch.Tensor], steps: int, options: Options
    ) -> None:
        self.model, self.steps = model, steps
        rows, length = tracing.prompt_shape(model, inputs)
        tracing.check_positions(model.config, length, steps)
        traffic.check_memory(model.config, options, model.dtype, model.device, rows, length, steps)
        vocabulary = model.config.get_text_config().vocab_size
        what, advice = f"keeping two runs' logits for {steps} steps", "use fewer --max_new_tokens"
        memory.check(2 * steps * rows * vocabulary * 4, model.device, what, advice)
        self.inputs, self.tokens = inputs, torch.empty(0)
        self.description = f"the logits of {steps} steps on {rows} prompt(s)"

    def run(self, options: dict[str, Any] | None) -> list[Any]:
        model = self.model if options is None else gaudi_compile.compile(self.model, **options)
        output = model.generate(
            **self.inputs,
            max_new_tokens=self.steps,
            do_sample=False,
            eos_token_id=None,
            logits_processor=[] if options is None else [self._follow_stock],
            return_dict_in_generate=True,
            output_logits=True,
        )
        self.tokens = output.sequences
        return list(output.logits)

    def _follow_stock(self, so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter(1, self.tokens[:, so_far.shape[1], None], 1.0)


def _difference(ours: list[Any], stock: list[Any], coarse: bool) -> str | None:
    if len(ours) != len(stock):
        return f"{len(ours)} results instead of {len(stock)}"
    return next(filter(None, map(disagreement, ours, stock, [coarse] * len(ours))), None)


def _show(data: dict[str, Any]) -> None:
    where = machine.Machine(data["target"], data["emulated"])
    for warning in data["report"]["warnings"]:
        terminal.say(f"Warning: {warning}", "yellow")
    if mismatch := data["mismatch"]:
        terminal.say(f"MISMATCH: {data['model']} differs from stock on {where}.", "red")
        terminal.say(f"  first at  {mismatch['stage']}")
        if mismatch["module"]:
            terminal.say(f"  module    {mismatch['module']}")
        terminal.say(f"  detail    {mismatch['detail']}")
    else:
        terminal.say(
            f"OK: {data['model']} matches stock on {where}, in {data['compared']}.", "green"
        )
