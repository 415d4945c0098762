"""Remembers which models were warmed up, so that a later compile is not silent."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gaudi_compile.report.events import warn_once

_weights = WeakTensorKeyDictionary()


def mark(weights: Iterable[Tensor], is_warm: bool) -> None:
    for weight in weights:
        _weights[weight] = is_warm


def note_miss(bucket: str, weight: Tensor | None) -> None:
    if weight is not None and _weights.get(weight):
        warn_once(f"warm-up did not cover this call, so it waits for a compile ({bucket})")
