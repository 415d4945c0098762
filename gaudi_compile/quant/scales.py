"""Scales and casts. A scale ``s`` always means ``real = fp8 * s``, and is float32.

``chip`` is the chip that runs the model, "gaudi2" or "gaudi3". The CPU counts as "gaudi3".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.errors import ConfigError, GaudiCompileError
from gaudi_compile.ops.fp8_casts import FP8, saturating_cast
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.methods import Rounding
from gaudi_compile.quant.wrapper import PackedTensor

FP8_MAX = {"gaudi2": 240.0, "gaudi3": 448.0}
# The exponents of the scales that each chip applies at no cost.
HW_EXPONENTS = {"gaudi2": range(-8, 5, 4), "gaudi3": range(-55, 8)}

SMALLEST_SCALE = 2.0**-55  # the product of two scales, and its inverse, still fit float32
_POW2_CANDIDATES = range(-10, 10)
_HOST_VALUES = 1 << 17


def scale_chip(config: QuantConfig, chip: str) -> str:
    """The chip whose range and aligned scales apply, given ``device_for_scales``."""
    if chip not in FP8_MAX:
        raise GaudiCompileError(f"fp8 needs {' or '.join(FP8_MAX)}, not {chip!r}")
    chosen = config.device_for_scales or chip
    if FP8_MAX[chosen] > FP8_MAX[chip]:
        raise ConfigError(
            f"{config.source}: device_for_scales = {chosen} gives values up to "
            f"{FP8_MAX[chosen]:g}, but {chip} holds at most {FP8_MAX[chip]:g}"
        )
    return chosen


def fp8_max(config: QuantConfig, chip: str) -> float:
    return FP8_MAX[scale_chip(config, chip)]


def _scale(amax: torch.Tensor, backoff: float, rounding: Rounding, chip: str) -> torch.Tensor:
    aligned = HW_EXPONENTS[chip]
    if rounding in ("unit", "largest_hw"):
        return torch.full_like(amax, 1.0 if rounding == "unit" else 2.0 ** aligned[-1])
    # Zero says nothing of the range (an expert that no token reached), and a tiny scale would
    # flatten whatever comes later.
    scale = torch.where(amax == 0, 1.0, amax / (FP8_MAX[chip] * backoff))
    scale = scale.clamp(min=SMALLEST_SCALE)
    if rounding == "none":
        return scale
    if rounding == "pow2":
        return scale.log2().ceil().exp2()
    exponent = (scale.log2() / aligned.step).ceil() * aligned.step
    return exponent.clamp(aligned[0], aligned[-1]).exp2()


def activation_scale(
    amax: float | Sequence[float] | torch.Tensor, config: QuantConfig, chip: str
) -> torch.Tensor:
    """The static scale for each measured ``amax``. The constant methods ignore its value."""
    measured = torch.as_tensor(amax, dtype=torch.float32)
    if not bool((measured.isfinite() & (measured >= 0)).all()):
        raise ConfigError(f"a measured magnitude must be finite and not negative, not {amax}")
    chip = scale_chip(config, chip)
    return _scale(measured, config.method.activation_backoff, config.method.activations, chip)


@torch.no_grad()
def quantize_weight(
    weight: torch.Tensor, config: QuantConfig, chip: str, *, name: str = "a weight"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize ``[out, in]``, or ``[E, out, in]`` one expert at a time, to contiguous fp8.

    The scale is 0-dim or ``[out]``; for experts, ``[E]`` or ``[E, out]``. Pass a weight that is
    stored the other way round as ``weight.mT``. An ``Fp8Tensor`` is requantized.
    """
    if is_fake(weight):  # only the shapes matter
        sizes = weight.shape[: -1 if config.method.per_channel else -2]
        return weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(
            sizes, dtype=torch.float32
        )
    if weight.ndim == 3:
        stacked = torch.empty(weight.shape, dtype=FP8, device=weight.device)
        scales = []
        for expert in range(len(weight)):
            stacked[expert], scale = quantize_weight(weight[expert], config, chip, name=name)
            scales.append(scale)
        return stacked, torch.stack(scales)
    if weight.ndim != 2:
        raise ValueError(f"{name} has the shape {tuple(weight.shape)}; expected 2 or 3 axes")

    chip, method = scale_chip(config, chip), config.method
    values = weight.float() * 1.0 if isinstance(weight, PackedTensor) else weight  # plain, once
    axes = -1 if method.per_channel else (0, 1)
    amax = torch.maximum(values.amax(axes, keepdim=True), -values.amin(axes, keepdim=True)).float()
    largest = amax.max().item()
    if not math.isfinite(largest):
        raise GaudiCompileError(f"{name} holds NaN or infinity and cannot be quantized")
    limit = FP8_MAX[chip]
    scale = _scale(amax, method.weight_backoff, method.weights, chip)
    # Among powers of two, none above the first that avoids clipping can have a smaller error,
    # and those far below it clip too much; so a few candidates stand for all.
    if method.optimised and method.per_channel:
        scale = _least_error(values, [scale / 8, scale / 4, scale / 2], limit)
    elif method.optimised and largest > 0:
        exponents = HW_EXPONENTS[chip] if method.weights == "hw" else _POW2_CANDIDATES
        clipping = sum(2.0**exponent * limit < largest for exponent in exponents)
        near = exponents[: clipping + 1][-6:]
        scale = _least_error(values, [torch.full_like(amax, 2.0**e) for e in near], limit)
    data = torch.empty(values.shape, dtype=FP8, device=values.device)
    pieces = map(in_pieces, (data, values, scale.expand(values.shape)))
    for place, piece, divisor in zip(*pieces, strict=True):
        place.copy_(saturating_cast(piece.float(), divisor[:, :1], limit))
    return data, scale.reshape(-1 if method.per_channel else ())


def in_pieces(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    """On the host, a few rows at a time, which take next to no memory in float32."""
    rows = max(_HOST_VALUES // matrix.shape[1], 1) if matrix.is_cpu else len(matrix)
    return (matrix[start : start + rows] for start in range(0, len(matrix), rows))


def _least_error(
    values: torch.Tensor, candidates: list[torch.Tensor], limit: float
) -> torch.Tensor:
    """For each scale, the first candidate that gives its values the least squared error."""
    values = values.float()

    def error(scale: torch.Tensor) -> torch.Tensor:
        restored = saturating_cast(values, scale, limit).float() * scale
        return (restored - values).square_().sum_to_size(scale.shape)

    best = torch.stack([error(scale) for scale in candidates]).argmin(0, keepdim=True)
    return torch.stack(candidates).gather(0, best)[0]
