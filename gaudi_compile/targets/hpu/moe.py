"""Experts as Gaudi's ``mixture_of_experts``. A form that it lacks runs as the plain body."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat.operators import schema_of
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ir import Spec
from gaudi_compile.ops import Fp8Moe, Moe, PackedMoe
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.ops.moe import gathers_experts
from gaudi_compile.passes.lower import known_value
from gaudi_compile.targets.hpu import chip, four_bit, fp8
from gaudi_compile.targets.hpu.small_ops import is_served

EXPERTS_PER_CALL = 64
_INTERLEAVED = "PT_HPU_GPT_MOE_WT_INTERLEAVED"
_SMALLEST_PEAK = 2.0**-40  # for a row of zeros
# Gaudi's "gelu" is the tanh form.
_SQUARED = "relu2(x)"  # has no gate, but is `relu(x) * x`: the one weight is passed as both
ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu_tanh": "gelu", _SQUARED: "relu"}

Each = Callable[[Any], list[Tensor | float]]


def overload(call: Moe[Tensor] | Moe[Spec]) -> str | None:
    """The overload that serves a call of any op for experts, if one does."""
    if isinstance(call, PackedMoe):
        if name := four_bit.overload(call, gated_activations()):
            return name
        if gathers_experts(math.prod(call.ids.shape), call.down.shape[0]):
            return None  # the plain body expands only the chosen experts
    is_clamped = call.activation == CLAMPED_SWIGLU and call.interleaved
    has_bias = call.gate_up_bias is not None or call.down_bias is not None
    is_plain = call.activation in _activations() and not has_bias
    if call.activation == _SQUARED and isinstance(call, Fp8Moe):
        return None
    if not is_served(call.x) or not (is_clamped or is_plain) or would_hang(call):
        return None
    if not isinstance(call, Fp8Moe):
        plain = "default" if call.interleaved or call.activation == _SQUARED else "fused_weights"
        return "bias_fused_weights" if is_clamped else plain
    scales = (call.x_scale, call.hidden_scale, call.gate_up_scale, call.down_scale)
    ending = "_scalars" if all(known_value(scale) is not None for scale in scales) else ""
    if is_clamped:
        return None if call.hidden_scale is None else "bias_fp8_fused_weights" + ending
    if call.interleaved:
        return None
    if call.x_scale is None:
        if not call.block:
            return "fp8_fused_weights_dynamic"
        is_square = call.block[0] == call.block[1]
        return "fp8_fused_weights_blockwise" if is_square else None
    return "fp8_fused_weights" + ("_dynamic" if call.hidden_scale is None else ending)


def is_packed(overload: str) -> bool:
    return "int4" in overload or "mxfp4" in overload


def gated_activations() -> list[str]:
    return [name for name in ACTIVATIONS if name != _SQUARED]


def would_hang(call: Moe[Tensor] | Moe[Spec]) -> bool:
    """The kernel for clamped SwiGLU is reported to hang a Gaudi 2, except in fp8."""
    is_fp8 = isinstance(call, Fp8Moe)
    return call.activation == CLAMPED_SWIGLU and not is_fp8 and chip.name() == "gaudi2"


def _activations() -> dict[str, str]:
    """The release that added the argument ``is_gated`` also added the squared ReLU."""
    op = getattr(
        getattr(torch.ops.hpu, "mixture_of_experts", None), "fp8_fused_weights_dynamic", None
    )
    is_newer = op is not None and any(a.name == "is_gated" for a in schema_of(op).arguments)
    return {**ACTIVATIONS, "relu2": "relu2"} if is_newer else ACTIVATIONS


def depends_on() -> str:
    """All that ``lower`` reads from Intel's software."""
    packet = getattr(torch.ops.hpu, "mixture_of_experts", None)
    schemas = [str(schema_of(getattr(packet, x))) for x in (packet.overloads() if packet else ())]
    return f"{sorted(schemas)} {os.environ.get(_INTERLEAVED)}"


def lower(call: Moe[Tensor]) -> Tensor | None:
    name = overload(call)
    if name is None:
        return None
    if is_packed(name):
        assert isinstance(call, PackedMoe)
        if name.startswith("bias"):
            _check_interleaving()
        return _summed(four_bit.experts(call, ACTIVATIONS.get(call.activation)), len(call.down))
    call = call.expanded() if isinstance(call, PackedMoe) else call
    x, op = call.x, getattr(torch.ops.hpu.mixture_of_experts, name)
    rows, scales = _fp8_arguments(name, call) if isinstance(call, Fp8Moe) else (x, None)
    dtype = torch.bfloat16 if scales else x.dtype  # the fp8 forms are bf16 in all else
    routing = (rows, call.ids, call.weights.to(dtype))
    matrices = [call.gate_up, call.down]
    # The plain form also takes weights that lie in memory as [in, out].
    out_by_in = name != "fused_weights" or not all(w.mT.is_contiguous() for w in matrices)
    if call.activation == _SQUARED:
        matrices = [call.gate_up, *matrices]
    elif name == "default":
        matrices = [call.gate_up[:, 0::2], call.gate_up[:, 1::2], call.down]
    matrices = [(w if out_by_in else w.mT).contiguous() for w in matrices]

    def experts(first: int, last: int) -> Tensor:
        def each(stacked: Tensor | Sequence[float]) -> list[Tensor | float]:
            return [stacked[expert] for expert in range(first, last + 1)]

        given = [*routing, *map(each, matrices)]
        scaling = scales(each) if scales else ()
        if not name.startswith("bias"):
            return op(*given, *scaling, out_by_in, _activations()[call.activation], first, last)
        _check_interleaving()
        biases = [
            each(x.new_zeros(weight.shape[:2], dtype=dtype) if bias is None else bias.to(dtype))
            for weight, bias in zip(matrices, (call.gate_up_bias, call.down_bias), strict=True)
        ]
        return op(
            *given, *biases, *scaling, permuted_weights=True, experts_min=first, experts_max=last,
            alpha=call.alpha, limit=call.limit,
        )  # fmt: skip

    return _summed(experts, len(call.down)).to(x.dtype)


def _summed(experts: Callable[[int, int], Tensor], count: int) -> Tensor:
    """Ids outside a call's range add nothing."""
    starts = range(0, count, EXPERTS_PER_CALL)
    parts = [experts(first, min(first + EXPERTS_PER_CALL, count) - 1) for first in starts]
    return functools.reduce(torch.add, parts)


def _fp8_arguments(
    name: str, call: Fp8Moe[Tensor]
) -> tuple[Tensor, Callable[[Each], tuple[object, ...]]]:
    """The input rows, and a function that gives the scale arguments for a range of experts."""
    scales, x_scale, hidden = [call.gate_up_scale, call.down_scale], call.x_scale, call.hidden_scale
    if name.endswith("blockwise"):
        scales = [scale.to(torch.bfloat16) for scale in scales]
        return call.x.to(torch.bfloat16), lambda each: (*map(each, scales), call.block[0])
    limit = call.fp8_limit
    if x_scale is None:  # no form takes the input as it is with these scales
        limit = chip.fp8_range()
        x_scale = call.x.abs().amax(-1, keepdim=True).float().clamp(min=_SMALLEST_PEAK) / limit
    rows = fp8.cast(call.x, fp8.as_given(x_scale), limit)
    if hidden is None:  # dynamic
        per_row = x_scale.expand(call.x.shape[0], 1)
        scales = [
            scale.reshape(len(scale), -1).expand(weight.shape[:2])
            for scale, weight in zip(scales, (call.gate_up, call.down), strict=True)
        ]
        return rows, lambda each: (per_row, *map(each, scales))
    static: list[Any] = [x_scale, hidden, *scales]
    of_x, *others = map(known_value, static) if name.endswith("scalars") else static
    return rows, lambda each: (of_x, *map(each, others))


def _check_interleaving() -> None:
    if os.environ.get(_INTERLEAVED, "1").lower() in ("0", "false"):
        raise GaudiCompileError(
            "PT_HPU_GPT_MOE_WT_INTERLEAVED=0 makes Gaudi's MoE kernel misread this model's "
            "interleaved gate and up weights; unset it"
        )
