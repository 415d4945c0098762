"""fp8 casts, linear layers and experts. A scale ``s`` always means ``real = fp8 * s``.

``limit`` is the largest fp8 value of the chip. Products of fp8 values are summed in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_compile.fp8 import layout
from gaudi_compile.fp8.scales import FP8, saturating_cast
from gaudi_compile.ops.library import define
from gaudi_compile.ops.moe import chosen_experts, gated, mix


def rounded(x: Tensor, scale: Tensor, limit: float) -> Tensor:
    """The fp8 values of ``x``, held in fp32."""
    return saturating_cast(x, scale, limit).float()


@define(lambda x, *_: x.new_empty(x.shape, dtype=FP8))
def quantize(x: Tensor, scale: Tensor, limit: float) -> Tensor:
    return saturating_cast(x, scale, limit).contiguous()


@define(lambda data, _, __, dtype: data.new_empty(data.shape, dtype=dtype))
def dequantize(data: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """``scale`` covers the leading axes or, if ``block`` is not empty, blocks of that size."""
    return layout.dequantize(data, scale, _block(block), dtype).contiguous()


def _block(block: Sequence[int]) -> layout.Block | None:
    return (block[0], block[1]) if block else None


@define(lambda x, weights, *_: [x.new_empty(*x.shape[:-1], w.shape[0]) for w in weights])
def fp8_projections(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    scales: Sequence[Tensor],
    x_scale: Tensor,
    limit: float,
) -> list[Tensor]:
    """Linear layers with fp8 weights ``[out, in]`` that share one input, which is cast once.

    A weight's scale is 0-dim or ``[out]``, and ``x_scale`` is 0-dim or ``[..., 1]``.
    """
    rows, results = rounded(x, x_scale, limit), []
    for weight, bias, scale in zip(weights, biases, scales, strict=True):
        y = (rows @ weight.float().t()) * x_scale * scale
        results.append((y if bias is None else y + bias).to(x.dtype))
    return results


@define(lambda x, *_: x.new_empty(x.shape))
def fp8_moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    gate_up_scale: Tensor,
    down_scale: Tensor,
    x_scale: Tensor | None,
    hidden_scale: Tensor | None,
    fp8_limit: float,
    block: Sequence[int],
) -> Tensor:
    """``moe`` with fp8 weights, whose scales are ``[E]``, ``[E, out]`` or per ``block``.

    With ``x_scale`` the input is cast to fp8, and so is each expert's hidden layer: by
    ``hidden_scale`` ``[E]``, or without it by each row's own range.
    """
    first, second = (
        layout.dequantize(data, scale, _block(block), torch.float32).transpose(1, 2)
        for data, scale in ((gate_up, gate_up_scale), (down, down_scale))
    )
    z = (x.float() if x_scale is None else rounded(x, x_scale, fp8_limit) * x_scale) @ first
    z = z if gate_up_bias is None else z + gate_up_bias.unsqueeze(1)
    hidden = gated(z, activation, interleaved, alpha, limit)
    if x_scale is not None:
        if hidden_scale is None:
            scale = (hidden.abs().amax(-1, keepdim=True) + 1e-8) / fp8_limit
        else:
            scale = hidden_scale.reshape(-1, 1, 1)
        hidden = rounded(hidden, scale, fp8_limit) * scale
    y = hidden @ second
    return mix(y if down_bias is None else y + down_bias.unsqueeze(1), ids, weights).to(x.dtype)


@define(lambda x, ids, gate_up, *_: x.new_empty(gate_up.shape[0], dtype=torch.float32))
def moe_peaks(
    x: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
) -> Tensor:
    """For measuring: the largest magnitude in each expert's hidden layer, over its own tokens."""
    z = x @ gate_up.transpose(1, 2)
    z = z if gate_up_bias is None else z + gate_up_bias.unsqueeze(1)
    peaks = gated(z, activation, interleaved, alpha, limit).abs().amax(-1).float()
    return torch.where(chosen_experts(ids, gate_up.shape[0]).any(-1), peaks, 0.0).amax(-1)
