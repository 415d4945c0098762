"""``gaudi-compile doctor``: does the backend work on this machine?"""

from __future__ import annotations

import functools
import json
import os
import platform
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

import gaudi_compile
from gaudi_compile import writable
from gaudi_compile.cli import checkup, terminal
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import check_size
from gaudi_compile.quant import observers
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.targets import Check
from gaudi_compile.targets.compare import disagreement
from gaudi_compile.targets.machine import Machine

FORMAT = "gaudi-compile doctor 1"
_PACKAGES = ("gaudi-compile", "torch", "transformers", "habana-torch-plugin")
_VARIABLES = ("PT_HPU_LAZY_MODE", "PT_HPU_RECIPE_CACHE_CONFIG", "PT_ENABLE_INT64_SUPPORT")
_NEW_TOKENS = 8


def doctor(
    out: Annotated[Path, flag("--out", "The JSON file to attach to a bug report.", "FILE")] = Path(
        "gaudi-compile-doctor.json"
    ),
    time_limit: Annotated[int, flag("--time_limit", "Seconds that one check may take.", "N")] = 600,
) -> Outcome:
    """Check every kernel and a small generate on the card, or with no card on the CPU."""
    _check_replaceable(out)
    with terminal.working("running the checks"):
        done = checkup.run(_checks, check_size("--time_limit", time_limit))
    found, timings = done.machine, done.timings
    results = [{"name": name, "fault": fault} for name, fault in done.faults.items()]
    data = {
        "format": FORMAT,
        "versions": {"python": platform.python_version(), **dict(_versions())},
        "platform": platform.platform(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "target": found.target,
        "emulated": found.is_emulated,
        "mode": found.mode,
        "checks": results,
        "generate_seconds": timings,
    }
    if is_first_rank():
        out.write_text(json.dumps(data, indent=2) + "\n")
    return Outcome(data, functools.partial(_show, out), any(r["fault"] for r in results))


def _checks(found: Machine, timings: dict[str, float]) -> list[Check]:
    return [*found.checks(), ("generate", functools.partial(_generate_fault, found, timings))]


def _check_replaceable(out: Path) -> None:
    writable.check_file(out, "--out")
    if not out.resolve().parent.is_dir():
        raise ConfigError(f"--out: cannot write to {out}: its folder is missing")
    if os.path.lexists(out) and not (out.is_file() and FORMAT.encode() in _start(out)):
        raise ConfigError(f"{out} exists and is not a doctor's report; choose another --out")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _versions() -> Iterator[tuple[str, str | None]]:
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, None


def _generate_fault(found: Machine, timings: dict[str, float]) -> str | None:
    """Two random Llama layers, compiled on the device, against the same run stock on the CPU."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
    layout = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **layout, initializer_range=0.1, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config).eval()
    ids, mask = torch.randint(1, 256, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
    mask[0, :3] = 0

    def run(name: str, model: Any) -> Tensor:
        start = time.perf_counter()
        output = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=_NEW_TOKENS,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        logits = torch.stack(output.logits).cpu()
        timings[name] = round(time.perf_counter() - start, 4)
        return logits

    stock = run("stock on the CPU", model)
    compiled = gaudi_compile.compile(model.to(found.device), quant_config=NO_FP8)
    with gaudi_compile.record() as report, observers.paused():
        runs = [run("first call, with compiling", compiled), run("second call", compiled)]
    if detail := next(filter(None, (disagreement(ours, stock) for ours in runs)), None):
        return f"the logits differ from stock: {detail}"
    seen = report.to_dict()
    faults = [f"{kernel} was replaced" for kernel in seen["failed_self_checks"]]
    faults += [refusal["reason"] for graph in seen["graphs"] for refusal in graph["refusals"]]
    if not seen["graphs"]:
        faults.append("the backend was never called")
    return f"the result is right, but {'; '.join(faults)}" if faults else None


def _show(out: Path, data: dict[str, Any]) -> None:
    terminal.say(", ".join(f"{name} {v}" for name, v in data["versions"].items() if v))
    if data["target"] == "cpu":
        terminal.say("No Gaudi card was found, so these checks are of the CPU target.")
    elif data["emulated"]:
        terminal.say(f"This is the emulator ({data['target']}, {data['mode']} mode), not a card.")
    else:
        terminal.say(f"Chip: {data['target']}, in {data['mode']} mode.")
    checks = data["checks"]
    terminal.table(
        ["Check", "Result"], [(c["name"], (c["fault"] and "FAILED") or "ok") for c in checks]
    )
    for name, seconds in data["generate_seconds"].items():
        terminal.say(f"generate, {_NEW_TOKENS} tokens, {name}: {seconds:.3f} s")
    failed = [check for check in checks if check["fault"]]
    for check in failed:
        terminal.say(f"{check['name']}: {check['fault']}", "red")
    terminal.say(
        f"{len(checks) - len(failed)} of {len(checks)} checks passed. Wrote {out}.", "bold"
    )
