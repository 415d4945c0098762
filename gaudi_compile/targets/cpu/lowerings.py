"""Which ops the C++ kernels serve. Inductor compiles the plain bodies of the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gaudi_compile.compat.tensors import multiplies_bf16
from gaudi_compile.ir import aten
from gaudi_compile.ops import (
    Attention,
    AttentionForward,
    Fp8Moe,
    Fp8Projections,
    Moe,
    PackedMoe,
    PagedAttention,
    Projections,
    Rope,
    ShortConv,
    TokenLosses,
    TokenLossesBackward,
)
from gaudi_compile.ops.fp8_casts import rounded
from gaudi_compile.ops.moe import gathers_experts
from gaudi_compile.ops.moe_backward import MoeBackward, MoeBackwardByExpert
from gaudi_compile.passes.lower import Lowerings
from gaudi_compile.targets.plain import PLAIN_LOWERINGS

_DTYPES = (torch.float32, torch.bfloat16)
_MANY_ROWS = 48  # from here ATen is faster in bf16, on a processor with bf16 instructions
_NARROW = 32
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu")
# The normal distribution is 1/2 + z P(z^2) / Q(z^2), within 2e-7. The highest power comes first.
_CDF_LIMIT = 5.5
_CDF = (
    [2.27492543e-08, 6.3521294e-06, 0.00016882752, 0.00467727176, 0.0338528286, 0.398942235],
    [1.19750156e-06, 7.36480896e-05, 0.00188445525, 0.0286459757, 0.251522376, 1.0],
)


def _served(*tensors: Tensor | None) -> bool:
    return all(tensor is None or (tensor.dtype in _DTYPES and tensor.numel()) for tensor in tensors)


def _streams(weight: Tensor) -> bool:
    return 1 in weight.stride()[-2:]


def _is_narrow(x: Tensor, width: int) -> bool:
    """The kernel works on 64 columns at once, so an adapter's few are better taken for rows."""
    return width <= _NARROW and x.numel() > 4 * _NARROW * x.shape[-1]


def _projections(call: Projections[Tensor]) -> Sequence[Tensor] | None:
    x, weights = call.x, call.weights
    for weight, bias in zip(weights, call.biases, strict=True):
        if not _served(x, weight, bias) or weight.ndim != 2 or not _streams(weight):
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
    widths = [len(weight) for weight in weights]
    if _is_narrow(x, sum(widths)) and all(bias is None for bias in call.biases):
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if _streams(rows) else rows.contiguous()
        turned = torch.ops.gaudi_cpu.linear(torch.cat([*weights]), [rows], [None], [None])
        return turned.T.contiguous().view(*x.shape[:-1], -1).split(widths, -1)
    if x.dtype == torch.bfloat16 and x.numel() >= _MANY_ROWS * x.shape[-1] and multiplies_bf16():
        return None
    joined = torch.ops.gaudi_cpu.linear(x, weights, call.biases, [None] * len(weights), None, 0.0)
    return joined.split(widths, -1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    results = _projections(Projections(x, [weight], [bias]))
    return None if results is None else results[0]


def _fp8_projections(call: Fp8Projections[Tensor]) -> Sequence[Tensor] | None:
    if not _served(call.x, *call.biases) or not all(map(_streams, call.weights)):
        return None
    joined = torch.ops.gaudi_cpu.linear(*call.arguments)
    return joined.split([weight.shape[0] for weight in call.weights], -1)


def _attention(call: Attention[Tensor]) -> Tensor | None:
    bias = None if call.mask is None or call.mask.dtype == torch.bool else call.mask
    has_own_sinks = call.sinks is not None and call.sinks.ndim > 1
    if not _served(call.q, bias) or not call.k.numel() or has_own_sinks or call.dropout:
        return None
    return torch.ops.gaudi_cpu.attention(*call.arguments, **call.keywords)


def _attention_forward(call: AttentionForward[Tensor]) -> list[Tensor] | None:
    result = _attention(call)
    return None if result is None else call.with_blanks(result)


def _at_once(call: TokenLosses[Tensor] | TokenLossesBackward[Tensor]) -> object:
    """Generated code widens each logit as it reads it."""
    return call.in_parts(max(len(call.logits), 1))


def _paged_attention(call: PagedAttention[Tensor]) -> Tensor | None:
    """The attention weights stay in float32, even where a card would round them to fp8."""
    if not _served(call.q, call.sinks):
        return None
    q = call.q
    if call.rounding_scales is not None:
        q = rounded(q, call.rounding_scales[0], call.fp8_limit) * call.rounding_scales[0]
    q = q if call.k_scale is None else q.float() * call.k_scale
    result = torch.ops.gaudi_cpu.paged_attention(q, *call.arguments[1:], call.q2, call.k2)
    return (result if call.v_scale is None else result * call.v_scale).to(call.q.dtype)


def _serves_experts(call: Moe[Tensor]) -> bool:
    is_known = _served(call.x, call.weights) and call.activation.removesuffix("(x)") in _ACTIVATIONS
    return is_known and _streams(call.gate_up) and _streams(call.down)


def _moe(call: Moe[Tensor]) -> Tensor | None:
    return torch.ops.gaudi_cpu.moe(*call.arguments) if _serves_experts(call) else None


def _packed_moe(call: PackedMoe[Tensor]) -> Tensor | None:
    """The plain body expands only the chosen experts, which is less while they are few."""
    is_few = gathers_experts(call.ids.numel(), len(call.down))
    return None if is_few else _moe(call.expanded())


def _fp8_moe(call: Fp8Moe[Tensor]) -> Tensor | None:
    if call.block or not _serves_experts(call):
        return None
    gate_up_scale, down_scale = (
        scale.reshape(*scale.shape[:1] or (1,), -1).expand(weight.shape[:2])
        for scale, weight in ((call.gate_up_scale, call.gate_up), (call.down_scale, call.down))
    )
    *per_channel, _block = replace(
        call, gate_up_scale=gate_up_scale, down_scale=down_scale
    ).arguments
    return torch.ops.gaudi_cpu.moe(*per_channel)


def _rope(call: Rope[Tensor]) -> Tensor:
    """With no ``cat``, for which Inductor would make buffers and views in Python at each call."""
    axis, split = (-1, (-1, 2)) if call.pairs else (-2, (2, -1))
    x, cos, sin = (each.unflatten(-1, split) for each in (call.x, call.cos, call.sin))
    sign = torch.arange(-1, 2, 2, device=x.device).to(x.dtype)
    turned = x.flip(axis) * (sign if call.pairs else sign.unsqueeze(-1))
    return (x * cos + turned * sin).flatten(-2).contiguous()


def _short_conv(call: ShortConv[Tensor]) -> Tensor:
    """Inductor makes no vectors of channels that lie apart, and drops any copy but a stack."""
    return replace(call, weight=torch.stack(call.weight.unbind())).body()


def _gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    """A ratio of polynomials is several times as fast as ``erf``, and as near in float32."""
    if approximate != "none" or not _served(x):
        return None
    wide = x.float()
    z = wide.clamp(-_CDF_LIMIT, _CDF_LIMIT)
    square = z * z
    above, below = (square * first + second for first, second, *_ in _CDF)
    for p, q in zip(*(terms[2:] for terms in _CDF), strict=True):
        above, below = above * square + p, below * square + q
    return (wide * torch.where(wide < -_CDF_LIMIT, 0, 0.5 + z * above / below)).to(x.dtype)


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    """Two plain reductions are several times as fast as Inductor's one that carries an index."""
    if dim not in (-1, x.ndim - 1) or not x.ndim or not _served(x) or x.shape[-1] >= 2**31:
        return None
    is_peak = (x == x.amax(-1, keepdim=True)) | x.isnan()
    places = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    return torch.where(is_peak, places, x.shape[-1]).amin(-1, keepdim=keepdim).long()


LOWERINGS: Lowerings = {
    **PLAIN_LOWERINGS,
    aten.argmax.default: _argmax,
    aten.gelu.default: _gelu,
    aten.linear.default: _linear,
    Projections.op: Projections.taking(_projections),
    Fp8Projections.op: Fp8Projections.taking(_fp8_projections),
    Attention.op: Attention.taking(_attention),
    AttentionForward.op: AttentionForward.taking(_attention_forward),
    TokenLosses.op: TokenLosses.taking(_at_once),
    TokenLossesBackward.op: TokenLossesBackward.taking(_at_once),
    PagedAttention.op: PagedAttention.taking(_paged_attention),
    Rope.op: Rope.taking(_rope),
    ShortConv.op: ShortConv.taking(_short_conv),
    Moe.op: Moe.taking(_moe),
    MoeBackward.op: MoeBackwardByExpert.op,
    PackedMoe.op: PackedMoe.taking(_packed_moe),
    Fp8Moe.op: Fp8Moe.taking(_fp8_moe),
}
