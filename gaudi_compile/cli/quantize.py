"""``gaudi-compile quantize``: calibrates a model once, and saves it in fp8."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import gaudi_compile
from gaudi_compile import writable
from gaudi_compile.cli import calibration, flags, loading, terminal
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.distributed.rank import current_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import observers
from gaudi_compile.quant.checkpoint import classes, files, saving
from gaudi_compile.quant.checkpoint.converting import Converter
from gaudi_compile.quant.checkpoint.loading import Request, make_weights
from gaudi_compile.quant.checkpoint.weights import Weight, weights_of
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.quant.config import QuantConfig, load_config
from gaudi_compile.quant.measurements import Measurements, read_measurements
from gaudi_compile.quant.tensor import Fp8Tensor
from gaudi_compile.report.text import with_unit

# Every chip holds Gaudi 2's range, and applies its scales at no cost.
_DEFAULT = {"device_for_scales": "GAUDI2", "blocklist": {"names": ["lm_head"]}}
_MUCH_WORSE = 1.1
_PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "chat_template.json",
)  # fmt: skip


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    out: Annotated[Path, flag("--out", "A new or empty folder for the checkpoint.", "DIR")],
    text: Annotated[
        Path | None,
        flag("--text", "UTF-8 text to calibrate on. Default: built-in prompts.", "FILE"),
    ] = None,
    max_tokens: Annotated[int, flag("--max_tokens", "Read at most this much of it.")] = 16384,
    quant_config: Annotated[
        Path | None, flag("--quant_config", "Its scale method and lists are used.", "FILE")
    ] = None,
    *,
    how: flags.Loading,
) -> Outcome:
    """Calibrate a model, and write it as a compressed-tensors fp8 checkpoint."""
    config = load_config(quant_config or _DEFAULT)
    _check(model, out, config, how)
    tokenizer, limit = loading.load_tokenizer(model, how), loading.load_config(model, how)
    seen, unseen = calibration.windows(tokenizer, limit, text, max_tokens)
    device = choose_machine(None).device
    dtype = torch.bfloat16 if how.bf16 or device.type != "cpu" else "auto"
    settings = {**loading.hub_settings(how), "dtype": dtype, "device_map": device}
    with loading.explained(model):
        request = Request(model, None, settings)
        if reason := "it is quantized already" if request.scheme else request.why_not_ours():
            raise ConfigError(f"{model} cannot be quantized: {reason}")
        named = classes.named_class(request.settings)
        request.model_class = named if named and named.can_generate() else None  # with any tower
        subject, contents, _ = request.load_deferred()
    converter = _OnlyStandard(config, subject)

    before = _perplexity(subject, unseen, "scoring the original")
    with terminal.working("converting the weights"):
        make_weights(subject, contents, converter)
    converted = [weight for weight in weights_of(subject) if isinstance(weight.shard, Fp8Tensor)]
    if config.needs_measurements:
        measured = _measure(subject, seen)
        for weight in converted:
            held = weight.shard
            assert isinstance(held, Fp8Tensor)
            weight.replace(converter.calibrated(weight, held, measured))
    # Without static scales, a config is what rounds the inputs on every target.
    rounding = quant_config if config.dynamic_quantization else NO_FP8
    after = _perplexity(
        gaudi_compile.compile(subject, quant_config=rounding), unseen, "scoring fp8"
    )
    if not after <= _MUCH_WORSE * before:
        terminal.notice("fp8 costs this model much; try a --quant_config with scales per channel")
    with terminal.working(f"writing {out}"), files.staged(out) as staging:
        tokenizer.save_pretrained(staging)
        for found in filter(None, map(request.source.find, _PROCESSOR_FILES)):
            (staging / found.name).write_bytes(found.read_bytes())
        saving.write(subject, staging)
    data = {
        "model": model,
        "out": str(out),
        "fp8_weights": len(converted),
        "calibration_tokens": sum(map(len, seen)) if config.needs_measurements else 0,
        "scored_tokens": sum(map(len, unseen)),
        "perplexity_before": before,
        "perplexity_after": after,
        "bytes": sum(file.stat().st_size for file in out.glob("*.safetensors")),
    }
    return Outcome(data, _show)


def _check(model: str, out: Path, config: QuantConfig, how: flags.Loading) -> None:
    if loading.is_function(model):
        raise ConfigError("quantize needs a checkpoint, not file.py:function")
    if how.ranks not in (None, 1) or current_rank():
        raise ConfigError("quantize runs in one process")
    if config.mode != "quantize":
        raise ConfigError(f"{config.source}: quantize measures by itself; use mode = QUANTIZE")
    writable.check_folder(out, "--out")
    if out.is_dir() and any(path.name != files.STAGING for path in out.iterdir()):
        raise ConfigError(f"--out: {out} is not empty")


class _OnlyStandard(Converter):
    """Leaves the weights alone that compressed-tensors has no place for."""

    def __init__(self, config: QuantConfig, model: torch.nn.Module) -> None:
        super().__init__(config, "gaudi3", None)
        chosen = {weight.name for weight in weights_of(model) if Converter.takes(self, weight)}
        self._names = chosen - saving.beyond_compressed_tensors(model)
        if left := sorted(chosen - self._names):
            terminal.notice(
                f"{len(left)} weights, such as {left[0]}, stay as they are: compressed-tensors "
                "holds only those of nn.Linear, and experts that the files keep one by one"
            )
        if not self._names:
            raise ConfigError("this model has no weight that the checkpoint could hold in fp8")

    def takes(self, weight: Weight) -> bool:
        return weight.name in self._names


@torch.no_grad()
def _perplexity(model: Any, windows: Sequence[Tensor], what: str) -> float:
    loss = 0.0
    for ids in terminal.steps(what, windows):
        ids = ids.to(model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        for rows, wanted in zip(logits.split(32), ids[1:].split(32), strict=True):
            loss += torch.nn.functional.cross_entropy(rows.float(), wanted, reduction="sum").item()
    return math.exp(loss / sum(len(ids) - 1 for ids in windows))


@torch.no_grad()
def _measure(model: Any, windows: Sequence[Tensor]) -> Measurements:
    """The weights are fp8 already, so a model is never whole in high precision."""
    with tempfile.TemporaryDirectory() as folder:
        config = {"mode": "MEASURE", "dump_stats_path": f"{folder}/ranges"}
        compiled = gaudi_compile.compile(model, quant_config=config)
        for ids in terminal.steps("calibrating", windows):
            compiled(input_ids=ids[None].to(model.device), use_cache=False)
        return read_measurements(observers.finish(load_config(config)))


def _show(data: dict[str, Any]) -> None:
    before, after = data["perplexity_before"], data["perplexity_after"]
    terminal.say(
        f"{data['out']}: {with_unit(data['bytes'], 'B')}, {data['fp8_weights']} weights in fp8"
    )
    terminal.say(
        f"perplexity {before:.4g} before, {after:.4g} after ({after / before:.3f} times), on "
        f"{data['scored_tokens']:,} tokens that calibration did not see"
    )
