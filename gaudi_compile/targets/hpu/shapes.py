"""The shapes of the results of Intel's ops, for lazy mode, where Intel's plugin registers none.

Tracing a region needs them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gaudi_compile.compat.operators import has_shape_function
from gaudi_compile.ops.fp8_casts import FP8

_library = torch.library.Library("hpu", "FRAGMENT")


def _with_extras(result: Tensor, count: int) -> tuple[Tensor, ...]:
    """We read none of the extra results."""
    return result, *(result.new_empty(1, dtype=torch.float32) for _ in range(count))


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    result, (requires_backward, mode) = q.new_empty(*q.shape[:-1], v.shape[-1]), rest[4:6]
    if not requires_backward:
        return _with_extras(result, 3)
    wide = torch.float32
    dtypes = wide if mode == "fp32" else q.dtype, q.dtype if mode == "fast" else wide
    statistics = (q.new_empty(*q.shape[:-1], 1, dtype=dtype) for dtype in dtypes)
    return result, *statistics, q.new_empty(1, dtype=torch.int32)


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _fp8_attention(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    output_scale = rest[10]
    dtype = torch.bfloat16 if output_scale is None else FP8
    return _with_extras(q.new_empty(*q.shape[:-1], v.shape[-1], dtype=dtype), 5)


def _rms_norm(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
    dtype = x.dtype if x.dtype == weight.dtype else torch.float32
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _product(
    a: Tensor, turn_a: bool, b: Tensor, turn_b: bool, into: None, dtype: torch.dtype, *_: object
) -> Tensor:
    a, b = a.mT if turn_a else a, b.mT if turn_b else b
    return a.new_empty(*a.shape[:-1], b.shape[-1], dtype=dtype)


def _experts(x: Tensor, *_: object, **__: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bfloat16 if x.dtype == FP8 else x.dtype)


_SHAPES: dict[str, Callable[..., object]] = {
    "sdpa_recomp_fwd": _attention,
    "fp8_sdpa_recomp_fwd": _fp8_attention,
    "rms_norm": _rms_norm,
    "rotary_pos_embedding": lambda x, *_: x.new_empty(x.shape),
    "sdpa_recomp_bwd": lambda dy, q, k, v, *_: _like(q, k, v),
    "rms_norm_backward": lambda dy, x, weight, *_: _like(x, weight),
    "rotary_pos_embedding_backward": lambda dy, *_: dy.new_empty(dy.shape),
    "causal_conv1d_update": lambda x, *_, **__: _with_extras(x.new_empty(x.shape), 1),
    "mixture_of_experts": _experts,
    "cast_to_fp8_v2": lambda x, *_: _with_extras(x.new_empty(x.shape, dtype=FP8), 1),
    "cast_from_fp8": lambda x, scale, dtype, *_: x.new_empty(x.shape, dtype=dtype),
    "fp8_gemm_v2": _product,
}


@functools.cache
def register_missing() -> None:
    for name, shape_of in _SHAPES.items():
        packet = getattr(torch.ops.hpu, name, None)
        for op in [getattr(packet, overload) for overload in packet.overloads()] if packet else []:
            if not has_shape_function(op):
                torch.library.register_fake(op, shape_of, lib=_library)
