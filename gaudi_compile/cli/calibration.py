"""The text that ``quantize`` calibrates on and scores."""

from __future__ import annotations

from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.options import check_size

_WINDOW, _LEAST_TOKENS = 128, 16
_SCORED_SHARE, _MOST_SCORED = 4, 16  # every fourth window, up to so many
_CHARACTERS_PER_TOKEN = 16  # more than any text has, so that a huge file is not read whole


def windows(
    tokenizer: Any, config: Any, file: Path | None, most: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs of tokens to calibrate on, and others to score. Each starts as a prompt would."""
    source = file or resources.files(__package__) / "calibration.txt"
    try:
        with source.open("r", encoding="utf-8-sig") as opened:
            text = opened.read(check_size("--max_tokens", most) * _CHARACTERS_PER_TOKEN)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"--text: {file} cannot be read as UTF-8: {error}") from None
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:most]
    if len(ids) < _LEAST_TOKENS:
        raise ConfigError(f"calibrating needs {_LEAST_TOKENS} tokens or more, and has {len(ids)}")
    start = [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
    size = min(_WINDOW, traffic.positions(config) or _WINDOW, len(ids) // 2) - len(start)
    runs = [torch.tensor(start + ids[at : at + size]) for at in range(0, len(ids) - size + 1, size)]
    scored = range(1, len(runs), _SCORED_SHARE)[:_MOST_SCORED]
    return [run for at, run in enumerate(runs) if at not in scored], [runs[at] for at in scored]
