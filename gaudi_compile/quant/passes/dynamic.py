"""The nodes that compute an activation's scale from the activation itself."""

from __future__ import annotations

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, shape, spec
from gaudi_compile.quant import scales
from gaudi_compile.quant.config import QuantConfig


def dynamic_scale(b: Builder, x: fx.Node, config: QuantConfig, chip: str) -> fx.Node:
    """``[..., 1]`` for a per-token method, else 0-dim."""
    magnitude, method = b.pointwise(aten.abs.default, x), config.method
    if method.per_token:
        like = spec(x).like((*shape(x)[:-1], 1))
        peak = b.call(aten.amax.default, magnitude, [-1], True, like=like)
    else:
        peak = b.call(aten.amax.default, magnitude, [], like=spec(x).like(()))
    room = scales.fp8_max(config, chip) * method.activation_backoff
    scale = b.pointwise(aten.div.Tensor, b.cast(peak, torch.float32), room)
    scale = b.pointwise(aten.clamp_min.default, scale, scales.SMALLEST_SCALE)
    if method.activations == "pow2":
        for op in (aten.log2.default, aten.ceil.default, aten.exp2.default):
            scale = b.pointwise(op, scale)
    return scale
