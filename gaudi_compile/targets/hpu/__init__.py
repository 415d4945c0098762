"""The HPU target: Intel's fused ops, compiled into recipes by ``hpu_backend``.

It is written against Intel's recorded API and tested on the emulator. It has not run on a card.
"""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass

import torch
from torch import fx

from gaudi_compile.compat import backends
from gaudi_compile.ir import aten
from gaudi_compile.ops import gaudi
from gaudi_compile.passes.outline import Region
from gaudi_compile.targets.base import Kernel, input_specs, lower
from gaudi_compile.targets.hpu import attention, moe, small_ops

_BACKEND_OPTIONS = {"keep_input_mutations": True, "force_static_compile": True}


@dataclass(frozen=True)
class HpuTarget:
    device: torch.device
    softmax_mode: str

    def prefers_layers(self, is_decode: bool) -> bool:
        """Host time bounds a decode step, so it is one recipe. Layers shorten prefill's warm-up."""
        return not is_decode

    def lower(self, region: Region) -> fx.GraphModule:
        importlib.import_module("habana_frameworks.torch")  # registers the ops and the backend
        lowerings = {
            gaudi.attention.default: functools.partial(attention.lower, self.softmax_mode),
            gaudi.moe.default: moe.lower,
            gaudi.rms_norm.default: small_ops.rms_norm,
            gaudi.rope.default: small_ops.rope,
            aten.permute.default: small_ops.permute,
        }
        return lower(region, lowerings)

    def compile(self, region: Region) -> Kernel:
        return backends.hpu_backend(self.lower(region), input_specs(region), _BACKEND_OPTIONS)
