"""``gaudi.moe`` as Gaudi's ``mixture_of_experts``. A form that it lacks runs as the plain body."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ops.moe import CLAMPED_SWIGLU
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets.hpu.small_ops import is_served

EXPERTS_PER_CALL = 64
ACTIVATIONS = {
    "silu": "silu",
    "relu": "relu",
    "gelu_tanh": "gelu",
}  # Gaudi's "gelu" is the tanh form


def lower(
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
) -> Any:
    has_bias = gate_up_bias is not None or down_bias is not None
    is_clamped = activation == CLAMPED_SWIGLU and interleaved
    if not is_served(x) or not (is_clamped or (activation in ACTIVATIONS and not has_bias)):
        warn_once(
            f"Gaudi's MoE kernel has no form for {activation}{' with biases' * has_bias} in "
            f"{x.dtype}, so every expert runs on every token"
        )
        return NotImplemented
    op, routing = torch.ops.hpu.mixture_of_experts, (x, ids, weights.to(x.dtype))

    def experts(first: int, last: int) -> Tensor:
        def each(stacked: Tensor) -> list[Tensor]:
            return [stacked[expert] for expert in range(first, last + 1)]

        if is_clamped:
            _check_interleaving()
            biases = [
                each(weight.new_zeros(weight.shape[:2]) if bias is None else bias)
                for weight, bias in ((gate_up, gate_up_bias), (down, down_bias))
            ]
            return op.bias_fused_weights(
                *routing, each(gate_up), each(down), *biases, permuted_weights=True,
                experts_min=first, experts_max=last, alpha=alpha, limit=limit,
            )  # fmt: skip
        rest = (each(down), True, ACTIVATIONS[activation], first, last)
        if interleaved:
            return op.default(*routing, each(gate_up[:, 0::2]), each(gate_up[:, 1::2]), *rest)
        return op.fused_weights(*routing, each(gate_up), *rest)

    # Ids outside a call's range add nothing, so the calls are summed.
    count = gate_up.shape[0]
    starts = range(0, count, EXPERTS_PER_CALL)
    parts = [experts(first, min(first + EXPERTS_PER_CALL, count) - 1) for first in starts]
    return functools.reduce(torch.add, parts)


def _check_interleaving() -> None:
    if os.environ.get("PT_HPU_GPT_MOE_WT_INTERLEAVED", "1").lower() in ("0", "false"):
        raise GaudiCompileError(
            "PT_HPU_GPT_MOE_WT_INTERLEAVED=0 makes Gaudi's MoE kernel misread this model's "
            "interleaved gate and up weights; unset it"
        )
