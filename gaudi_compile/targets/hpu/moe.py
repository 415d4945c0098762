"""Experts as Gaudi's ``mixture_of_experts``. A form that it lacks runs as the plain body."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ops.moe import CLAMPED_SWIGLU
from gaudi_compile.targets.hpu import fp8
from gaudi_compile.targets.hpu.small_ops import is_served

EXPERTS_PER_CALL = 64
# Gaudi's "gelu" is the tanh form.
ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu_tanh": "gelu"}

Each = Callable[[Tensor], list[Tensor]]


def overload(
    x: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    gate_up_bias: Any,
    down_bias: Any,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    *quantized: Any,
) -> str | None:
    """The overload that serves these arguments of ``moe`` or ``fp8_moe``, if one does."""
    is_clamped = activation == CLAMPED_SWIGLU and interleaved
    is_plain = activation in ACTIVATIONS and gate_up_bias is None and down_bias is None
    if not is_served(x) or not (is_clamped or is_plain):
        return None
    if not quantized:
        return "bias_fused_weights" if is_clamped else "default" if interleaved else "fused_weights"
    _, _, x_scale, hidden_scale, _, block = quantized
    if is_clamped:
        return None if hidden_scale is None else "bias_fp8_fused_weights"
    if interleaved:
        return None
    if x_scale is None:
        return "fp8_fused_weights_blockwise" if block and block[0] == block[1] else None
    return "fp8_fused_weights_dynamic" if hidden_scale is None else "fp8_fused_weights"


def lower(*args: Any) -> Any:
    name = overload(*args)
    if name is None:
        return NotImplemented
    x, ids, weights, gate_up, down, gate_up_bias, down_bias, activation, _, alpha, limit = args[:11]
    op = getattr(torch.ops.hpu.mixture_of_experts, name)
    dtype = torch.bfloat16 if args[11:] else x.dtype  # the fp8 forms are bf16 in all else
    rows, scales = _fp8_arguments(name, x, gate_up, down, *args[11:]) if args[11:] else (x, None)
    routing = (rows, ids, weights.to(dtype))

    def experts(first: int, last: int) -> Tensor:
        def each(stacked: Tensor) -> list[Tensor]:
            return [stacked[expert] for expert in range(first, last + 1)]

        scaling = scales(each) if scales else ()
        if name.startswith("bias"):
            _check_interleaving()
            biases = [
                each(x.new_zeros(weight.shape[:2], dtype=dtype) if bias is None else bias.to(dtype))
                for weight, bias in ((gate_up, gate_up_bias), (down, down_bias))
            ]
            return op(
                *routing, each(gate_up), each(down), *biases, *scaling, permuted_weights=True,
                experts_min=first, experts_max=last, alpha=alpha, limit=limit,
            )  # fmt: skip
        parts = [gate_up[:, 0::2], gate_up[:, 1::2]] if name == "default" else [gate_up]
        matrices = map(each, [*parts, down])
        return op(*routing, *matrices, *scaling, True, ACTIVATIONS[activation], first, last)

    # Ids outside a call's range add nothing, so the calls are summed.
    count = gate_up.shape[0]
    starts = range(0, count, EXPERTS_PER_CALL)
    parts = [experts(first, min(first + EXPERTS_PER_CALL, count) - 1) for first in starts]
    return functools.reduce(torch.add, parts).to(x.dtype)


def _fp8_arguments(
    name: str,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor,
    down_scale: Tensor,
    x_scale: Tensor,
    hidden_scale: Tensor,
    limit: float,
    block: Sequence[int],
) -> tuple[Tensor, Callable[[Each], tuple[Any, ...]]]:
    """The input rows, and a function that gives the scale arguments for a range of experts."""
    scales = [gate_up_scale, down_scale]
    if name.endswith("blockwise"):
        scales = [scale.to(torch.bfloat16) for scale in scales]
        return x.to(torch.bfloat16), lambda each: (*map(each, scales), block[0])
    rows = fp8.quantize(x, x_scale, limit)
    if name.endswith("dynamic"):
        per_row = x_scale.expand(x.shape[0], 1)
        scales = [
            scale.reshape(len(scale), -1).expand(weight.shape[:2])
            for scale, weight in zip(scales, (gate_up, down), strict=True)
        ]
        return rows, lambda each: (per_row, *map(each, scales))
    return rows, lambda each: (x_scale, each(hidden_scale), *map(each, scales))


def _check_interleaving() -> None:
    if os.environ.get("PT_HPU_GPT_MOE_WT_INTERLEAVED", "1").lower() in ("0", "false"):
        raise GaudiCompileError(
            "PT_HPU_GPT_MOE_WT_INTERLEAVED=0 makes Gaudi's MoE kernel misread this model's "
            "interleaved gate and up weights; unset it"
        )
