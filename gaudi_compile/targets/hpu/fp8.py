"""fp8 casts and linear layers on Gaudi. Its scales are multipliers: 1 / s in, and s out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.fp8.scales import FP8
from gaudi_compile.targets.hpu.chip import fp8_range
from gaudi_compile.targets.hpu.small_ops import is_served


def quantize(x: Tensor, scale: Tensor, limit: float) -> Any:
    if not is_served(x):
        return NotImplemented
    if limit < fp8_range():  # the cast saturates only at the chip's own limit
        x, scale = (x.float() * scale.reciprocal()).clamp(-limit, limit), scale.new_ones(())
    return torch.ops.hpu.cast_to_fp8_v2(x, scale.reciprocal(), False, False, FP8)[0]


def dequantize(data: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Any:
    if scale.ndim or dtype not in (torch.float32, torch.bfloat16):
        return NotImplemented
    return torch.ops.hpu.cast_from_fp8(data, scale, dtype)


def projections(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    scales: Sequence[Tensor],
    x_scale: Tensor,
    limit: float,
) -> Any:
    if not is_served(x):
        return NotImplemented
    x_scale = x_scale.reshape(-1, 1) if x_scale.ndim else x_scale
    rows = quantize(x.reshape(-1, x.shape[-1]), x_scale, limit)
    return [
        torch.ops.hpu.fp8_gemm_v2(
            rows, False, weight, True, None, x.dtype, x_scale, scale, bias, False
        ).reshape(*x.shape[:-1], weight.shape[0])
        for weight, bias, scale in zip(weights, biases, scales, strict=True)
    ]
