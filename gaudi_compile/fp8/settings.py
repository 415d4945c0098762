"""A config with what belongs to it for the life of a compiled model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch

from gaudi_compile.fp8.config import QuantConfig
from gaudi_compile.fp8.measurements import Measurements, load_measurements
from gaudi_compile.fp8.selection import Selector

# A cache's entries are recognised by the very tensor that is their scale, so graphs share them.
_scales: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()


class Fp8Settings:
    def __init__(self, config: QuantConfig) -> None:
        self.config = config
        self.selector = Selector(config)

    @functools.cached_property
    def measurements(self) -> Measurements | None:
        return load_measurements(self.config) if self.config.needs_measurements else None


def scale_tensor(values: float | Sequence[float], device: torch.device) -> torch.Tensor:
    key = (repr(values), device)
    scale = _scales.get(key)
    if scale is None:
        with torch.inference_mode(False):
            scale = _scales[key] = torch.tensor(values, dtype=torch.float32, device=device)
    return scale
