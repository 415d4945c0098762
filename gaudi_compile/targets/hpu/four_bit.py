"""Four-bit weights on Gaudi. It has no matmul for them, but expands them in its own ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gaudi_compile.ir import Spec
from gaudi_compile.ops import PackedMoe, Unpack
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.ops.four_bit import INT4_COLUMNS, MXFP4, MXFP4_GROUP, codes_per_word

Call = PackedMoe[Tensor] | PackedMoe[Spec]


def unpacks(call: Unpack[Tensor] | Unpack[Spec]) -> bool:
    is_served = call.dtype in (torch.float32, torch.bfloat16) and call.data.device.type == "hpu"
    return call.layout == INT4_COLUMNS and is_served


def unpack(call: Unpack[Tensor]) -> Tensor | None:
    """Releases before 1.24.1 lack the last argument, so it is passed only if it is needed."""
    if not unpacks(call):
        return None
    order = [] if call.groups is None else [call.groups]
    op = torch.ops.hpu.convert_from_uint4.default
    return op(call.data, call.scale.to(call.dtype), call.zeros, call.dtype, *order)


def group_size(call: Call) -> int | None:
    """If both weights have the same."""
    pairs = (call.gate_up, call.gate_up_scale), (call.down, call.down_scale)
    sizes = {w.shape[2] * codes_per_word(w.dtype) // scale.shape[2] for w, scale in pairs}
    return sizes.pop() if len(sizes) == 1 else None


def _overload(call: Call) -> str:
    if call.layout != MXFP4:
        return "int4_fused_weights"
    return "bias_" * (call.activation == CLAMPED_SWIGLU) + "mxfp4_fused_weights"


def why_no_kernel(call: Call, activations: Sequence[str]) -> str | None:
    size, is_mxfp4 = group_size(call), call.layout == MXFP4
    has_bias = call.gate_up_bias is not None or call.down_bias is not None
    is_plain = call.activation in activations and not has_bias and not call.interleaved
    if not is_plain and not (is_mxfp4 and call.activation == CLAMPED_SWIGLU and call.interleaved):
        return f"the kernel has no form for these {call.layout} {call.activation} experts"
    if call.x.dtype != torch.bfloat16 or call.x.device.type != "hpu":
        return f"the kernel for {call.layout} experts takes bfloat16 only"
    if not hasattr(torch.ops.hpu.mixture_of_experts, _overload(call)):
        return f"{call.layout} experts need release {'1.24.1' if is_mxfp4 else '1.24.2'} or later"
    if call.gate_up_groups is not None or call.down_groups is not None:
        return "the kernel takes no activation order"
    has_same_zeros = (call.gate_up_zeros is None) == (call.down_zeros is None)
    if not size or size % MXFP4_GROUP or not has_same_zeros:
        return f"the kernel needs both weights in like groups of a multiple of {MXFP4_GROUP}"
    return None


def overload(call: Call, activations: Sequence[str]) -> str | None:
    return None if why_no_kernel(call, activations) else _overload(call)


def experts(call: PackedMoe[Tensor], activation: str | None) -> Callable[[int, int], Tensor]:
    """Gives the sum for a range of experts."""
    name, x = _overload(call), call.x
    op = getattr(torch.ops.hpu.mixture_of_experts, name)
    stacks: list[Tensor | None] = [call.gate_up, call.down]
    scales, settings = [call.gate_up_scale, call.down_scale], dict[str, object]()
    if name.startswith("bias"):
        pairs = (call.gate_up, call.gate_up_bias), (call.down, call.down_bias)
        stacks += [x.new_zeros(w.shape[:2]) if b is None else b.to(x.dtype) for w, b in pairs]
        settings |= {"alpha": call.alpha, "limit": call.limit}
    else:
        settings |= {"activation": activation}
    if call.layout == MXFP4:
        ids, stacks = call.ids.to(torch.int32), [*stacks, *scales]  # as vllm-gaudi passes them
        settings |= {"block_size": MXFP4_GROUP, "is_fp4": True}
    else:
        ids, zeros = call.ids, [call.gate_up_zeros, call.down_zeros]
        stacks += [*(scale.to(x.dtype) for scale in scales), *zeros]
        settings |= {"is_signed": call.down_zeros is None}
    routing = x, ids, call.weights.to(x.dtype)

    def run(first: int, last: int) -> Tensor:
        lists = (None if s is None else [s[e] for e in range(first, last + 1)] for s in stacks)
        span = {"experts_min": first, "experts_max": last}
        return op(*routing, *lists, permuted_weights=True, **span, **settings)

    return run
